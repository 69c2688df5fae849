"""Finding a moment at which a process with a hung handler can be replaced, harming no job."""

from time import monotonic

from skiplock.worker.claiming.claimer import Claimer
from skiplock.worker.claiming.in_flight import InFlight
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.slots import Slots

# Claiming is held for one lease in this many.
HOLD_EVERY = 6


class Replacement:
    def __init__(self, slots: Slots, claimer: Claimer, in_flight: InFlight, lease: float) -> None:
        self._slots, self._claimer, self._in_flight, self._lease = slots, claimer, in_flight, lease
        self._hold_at = 0.0

    def is_due(self) -> bool:
        """Whether a handler is hung, and no other job is at work.

        To find such a moment, this holds claiming for up to a lease while the other jobs are young.
        """
        if not self._slots.hung:
            return False
        now, lease = monotonic(), self._lease
        working = [each for each in self._others() if each.phase != "preparing"]
        if now >= self._hold_at and all(now - each.claim.claimed_at < lease for each in working):
            self._claimer.held_until, self._hold_at = now + lease, now + HOLD_EVERY * lease
        return not working

    def only_hung_jobs_remain(self) -> bool:
        """For a worker that takes no more jobs. Jobs that are preparing are kept from starting."""
        return bool(self._slots.hung) and all(each.withdraw() for each in self._others())

    def _others(self) -> list[Execution]:
        """All but the hung jobs, and those that a blocked event loop has kept from beginning."""
        hung, too_late = set(self._slots.hung), monotonic() - self._lease
        return [
            each
            for each in self._in_flight.older_than(0)
            if each not in hung
            and not (each.phase in ("claimed", "recorded") and each.claim.claimed_at < too_late)
        ]
