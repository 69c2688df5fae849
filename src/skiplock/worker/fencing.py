"""Stopping the jobs under an order or a cap before another worker may rescue them.

A worker that cannot write its heartbeats cannot tell an outage from being cut off. Other jobs run
on, since a second copy of those breaks no limit.
"""

from time import monotonic

from skiplock.worker import log
from skiplock.worker.execution import cancelling
from skiplock.worker.execution.slots import Slots
from skiplock.worker.heartbeat import Heartbeat


class Fencing:
    def __init__(self, slots: Slots, heartbeat: Heartbeat, lease: float) -> None:
        self._slots, self._heartbeat = slots, heartbeat
        # Handlers are interrupted this many seconds before the lease expires.
        self._margin = lease / 5
        self._looked_at, self._resume_at = monotonic(), 0.0
        self._was_safe = True

    def look(self) -> None:
        running = list(self._slots.running)
        now, before, self._looked_at = monotonic(), self._looked_at, monotonic()
        if at_risk := [each for each in running if each.lease.until - now < self._margin]:
            self._heartbeat.hear_companion()
        # After this process has stalled, the heartbeat gets a moment to ask about the claims.
        if self._was_safe and now - before > self._margin:
            self._resume_at = now + self._margin
        self._was_safe = not at_risk
        for execution in at_risk if now >= self._resume_at else ():
            left = execution.lease.until - now
            if left >= self._margin or not execution.began or not execution.is_capped():
                continue
            if not execution.interruption:
                log.warning(
                    "Interrupting %s, which is under an order or a concurrency limit, because this "
                    "worker cannot confirm its lease.",
                    str(execution),
                )
                self._slots.interrupt(execution, "lease")
                self._heartbeat.lengthen_lease()
            elif left < self._margin / 2:
                cancelling.cancel(execution)
