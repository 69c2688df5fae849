"""Gates: the limits that a job must pass in order to start. No I/O and no clock.

A queue, each of its groups and each key of a limiter is a gate, with slots and a rate. A job starts
only if all of its gates have room, and then takes from all of them.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from skiplock.model.limiters import LEAST_COST, KeysAndCosts, LimiterKey, join
from skiplock.model.limits import TOLERANCE, Limits, Rate, Window

# A job's place among those that wait: (rank, id). The rank is minus the priority.
Place = tuple[int, int]
LAST_PLACE: Place = (2**31, 0)

# A job under a rate should start as soon as it is claimed. So beyond a worker's free slots, one
# admission takes only what the rate admits in this many seconds.
AHEAD_SECONDS = 0.02
# A queue that has had its share of a rate leaves the rest to other queues for this long.
SHARE_SECONDS = 0.05
# A job that gives way to a reservation is checked again this soon, in case that is withdrawn.
RESERVED_SECONDS = 1
# For how long a reservation is kept after its job could have started: a slot, and at most a rate.
SLOT_KEPT_SECONDS = 3
RATE_KEPT_SECONDS = 60


class Reservation(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Room at a limiter's gate that is kept for a queue's next job, so that it is not starved.

    Other queues give way to it unless their own reservation is older. In its own queue, the jobs
    of other groups give way from its `place` on.
    """

    since: float
    # When the gate is expected to have room.
    at: float
    cost: float
    # The digest of the group that waits.
    group: str
    place: Place

    @property
    def job(self) -> int:
        """The id of the job that waits, or 0 if the job has not been read."""
        return self.place[1]


class Gate(msgspec.Struct, eq=False, gc=False):
    # The free slots, and what is left of the rate, as the admission began.
    slots: float = math.inf
    budget: float = math.inf
    # The cost that one admission may claim beyond its worker's free slots.
    ahead: float = math.inf
    rate: Rate | None = None
    window: Window = ()
    # The name of the group, or the limiter's key.
    key: str = ""
    limiter: str = ""
    paused_until: float = 0
    # The reservations of other queues, and that of this queue.
    others: Sequence[Reservation] = ()
    own: Reservation | None = None
    # What this admission has taken.
    taken: int = 0
    spent: float = 0

    @classmethod
    def of(
        cls, slots: float, rate: Rate | None, window: Window, now: float, key: str = ""
    ) -> "Gate":
        if rate is None:
            return cls(slots, math.inf, math.inf, None, (), key)
        ahead = rate.count / rate.per * AHEAD_SECONDS
        return cls(slots, rate.room(window, now) + TOLERANCE, ahead, rate, window, key)

    @property
    def room(self) -> float:
        """How many more jobs may start, if each costs 1."""
        return min(self.slots - self.taken, self.budget - self.spent)

    def least(self, cost: float) -> float:
        """What jobs of about this cost have in common. Jobs that differ in this wait apart."""
        return float(cost) if not cost or (self.rate and cost > self.rate.count) else LEAST_COST

    def reserved_before(self, since: float, group: str, place: Place) -> list[Reservation]:
        """The reservations that a job gives way to. `since` is that of its queue's oldest."""
        reserved, own = [each for each in self.others if each.since < since], self.own
        return [*reserved, own] if own and own.group != group and own.place <= place else reserved

    def opens_at(self, cost: float, now: float, reserved: Sequence[Reservation] = ()) -> float:
        """When a job may pass: 0 if at once, and `now` if it waits for a slot."""
        if self.paused_until > now:
            return self.paused_until
        if cost and self.rate:
            if at := self._rate_opens_at(cost, now):
                return at
            if reserved and (
                at := self._rate_opens_at(cost + sum([r.cost for r in reserved]), now)
            ):
                return min(at, now + RESERVED_SECONDS)
            share = self.budget / (len(self.others) + 1)
            if self.spent and self.spent + cost > share:
                return now + SHARE_SECONDS
        slots = (
            sum([-SLOT_KEPT_SECONDS < each.at - now < 1 for each in reserved]) if reserved else 0
        )
        return now if self.taken + slots >= self.slots else 0

    def _rate_opens_at(self, cost: float, now: float) -> float:
        if not self.rate or self.spent + cost <= self.budget:
            return 0
        return max(self.rate.opens_at([*self.window, (now, self.spent)], cost), now + 0.001)

    def recorded(self, now: float) -> Window:
        """The window to store. To be safe, `now` is a time after the jobs were claimed."""
        if self.rate and self.spent:
            return self.rate.record(self.window, self.spent, now)
        return self.rate.recent(self.window, now) if self.rate else ()

    def keeps(self, reservation: Reservation, now: float) -> bool:
        """An override may have lowered the rate, so that the job can never start."""
        fits = not self.rate or reservation.cost <= self.rate.count
        return fits and self.keeps_until(reservation) > now

    def keeps_until(self, reservation: Reservation) -> float:
        per = min(self.rate.per, RATE_KEPT_SECONDS) if self.rate else 0
        return reservation.at + max(per, SLOT_KEPT_SECONDS)


# The gates of a job, each with the job's cost there.
Demands = tuple[tuple[Gate, float], ...]


class GateRefusal(msgspec.Struct, gc=False):
    """The gate that a job has to wait longest for."""

    gate: Gate
    cost: float
    # See `Gate.opens_at`.
    until: float
    # Whether all of the job's other gates have room.
    is_sole: bool


class Gates:
    """The gates of groups and limiters that one admission has met."""

    def __init__(self, limits: Limits, running: Mapping[str, int], now: float) -> None:
        self._limits_of, self._running, self._now = limits._lookup(), running, now
        self._by_group = limits.by_group
        self.of_groups: dict[str, Gate] = {}
        self.of_limiters: dict[tuple[str, str], Gate] = {}
        self._stored_own: dict[Gate, Reservation | None] = {}
        self._least_count = math.inf
        self.has_rate = any(limits.group_rate.values())

    def add_limiter(self, gate: Gate) -> None:
        self.of_limiters[gate.limiter, gate.key] = gate
        if gate.own:
            self._stored_own[gate] = gate.own
        if gate.rate:
            self._least_count, self.has_rate = min(self._least_count, gate.rate.count), True

    def of_group(self, name: str, window: Window) -> Demands:
        """The first call for a group gives its window."""
        if not self._by_group:
            return ()
        if not (gate := self.of_groups.get(name)):
            slots, rate = self._limits_of(name)
            slots -= self._running.get(name, 0)
            gate = self.of_groups[name] = Gate.of(slots, rate, window, self._now, name)
        return ((gate, 1),)

    def of_job(self, used: KeysAndCosts) -> Demands:
        keys, costs = used
        gates = self.of_limiters
        return tuple([(gates[key], costs[at]) for at, key in enumerate(keys)])

    def kind(self, used: KeysAndCosts) -> str:
        """A job's `limiters`, in the form that is the same for all jobs that can wait together."""
        keys, costs = used
        if min(costs) and max(costs) <= self._least_count:
            return _usual_kind(keys)
        return kind_of(self.of_job(used))

    def reset(self) -> None:
        """Undo every `take` and `reserve`."""
        for gate in (*self.of_groups.values(), *self.of_limiters.values()):
            gate.taken, gate.spent, gate.own = 0, 0, self._stored_own.get(gate)

    def refusal(self, demands: Demands, group: str, place: Place) -> GateRefusal | None:
        """Why a job of the group with this digest may not start, or None if it may."""
        for gate, cost in demands:
            if gate.taken >= gate.slots or gate.spent + cost > gate.budget:
                break
            if gate.own or gate.others or gate.paused_until:
                break
        else:
            return None
        if not gate.limiter and len(demands) == 1:
            return GateRefusal(gate, cost, gate.opens_at(cost, self._now), True)
        # One age for all of the job's gates, so that two jobs never give way to each other.
        since = min([gate.own.since for gate, _ in demands if gate.own], default=math.inf)
        worst, count = None, 0
        for gate, cost in demands:
            if until := gate.opens_at(cost, self._now, gate.reserved_before(since, group, place)):
                count += 1
                if worst is None or until > worst[2]:
                    worst = gate, cost, until
        return None if worst is None else GateRefusal(*worst, count == 1)

    def take(self, demands: Demands, group: str) -> None:
        for gate, cost in demands:
            gate.taken += 1
            gate.spent += cost
            if gate.own and (gate.own.group == group or gate.own.place == LAST_PLACE):
                gate.own = None

    def reserve(self, refusal: GateRefusal, group: str, place: Place, waited: float) -> None:
        """Keep room for a job that was refused, unless a job with a better claim has done so."""
        gate, now, old = refusal.gate, self._now, refusal.gate.own
        if not gate.limiter or gate.paused_until > now or math.isinf(refusal.until):
            return
        is_renewal = old is not None and old.group == group
        # A slot that is kept stands empty for a moment, so only a long wait is worth one.
        is_long = waited >= RESERVED_SECONDS and not gate.taken
        if refusal.until <= now and not (refusal.is_sole and (is_long or is_renewal)):
            return
        cost = refusal.cost if place[1] else max(refusal.cost, 1)
        new = Reservation(old.since if old else now, refusal.until, cost, group, place)
        if old is None:
            gate.own = new
        elif is_renewal and (not new.job or new.job == old.job):
            if abs(new.at - old.at) > 1 and (new.job or new.at > old.at):
                gate.own = msgspec.structs.replace(old, at=new.at)
        elif is_renewal or _displaces(new, old, gate):
            gate.own = new


def may_claim_ahead(demands: Demands) -> bool:
    for gate, cost in demands:  # noqa: SIM110 - a generator would cost as much as the rest
        if gate.spent + cost > gate.ahead:
            return False
    return True


def _displaces(new: Reservation, old: Reservation, gate: Gate) -> bool:
    if old.place == LAST_PLACE:
        return new.place != LAST_PLACE
    is_costly = gate.spent + new.cost > gate.budget
    return bool(new.job) and (new.place < old.place if old.job else is_costly)


def kind_of(demands: Demands) -> str:
    keys = tuple([(gate.limiter, gate.key) for gate, _ in demands])
    return join(keys, [gate.least(cost) for gate, cost in demands])


@lru_cache(maxsize=16_384)
def _usual_kind(keys: tuple[LimiterKey, ...]) -> str:
    return join(keys, [LEAST_COST] * len(keys))
