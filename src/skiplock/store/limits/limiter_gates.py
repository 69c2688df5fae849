"""Locking the limiters that an admission meets, reading their gates, and storing what it took."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects import galera
from skiplock.errors import InvalidOption
from skiplock.model.limiters import KeysAndCosts, LimiterKey
from skiplock.model.limits import Limits, Rate
from skiplock.store import queues, records
from skiplock.store.limits import limiter_keys, limiters
from skiplock.store.limits.gates import Gate, Gates
from skiplock.store.limits.limiter_keys import KeyState
from skiplock.store.queues import StoredSettings

# A key's row expires at a multiple of this many seconds, so that most writes leave its index alone.
_EXPIRY_STEP = 10


class LimiterBusy(Exception):
    """Another transaction has locked a limiter. Nothing has been written yet."""


class LimiterGates:
    """Lasts for one admission's transaction, and may load gates for several `Gates` in turn."""

    def __init__(
        self, db: StoreConnection, queue: str, own: Mapping[str, str | None], now: float
    ) -> None:
        """`own` has the caller's declarations, whose limits apply as well as the stored limits."""
        self._db, self._queue, self._own, self._now = db, queue, own, now
        # The limits of each locked limiter, and until when it admits nothing.
        self.limits: dict[str, Limits] = {}
        self._closed_until: dict[str, float] = {}
        self._running: Counter[LimiterKey] = Counter()
        self._limits_of: dict[str, Callable[[str], tuple[float, Rate | None]]] = {}
        # The keys that have been read, and the state of those that have a row.
        self._read: set[LimiterKey] = set()
        self._states: dict[LimiterKey, KeyState] = {}

    async def load(self, gates: Gates, used: Iterable[KeysAndCosts]) -> None:
        """Add the gates of these keys. Raises `LimiterBusy`."""
        keys = {key for keys in {each[0] for each in used} for key in keys}
        if not (keys := keys.difference(gates.of_limiters)):
            return
        if names := {limiter for limiter, _ in keys}.difference(self.limits):
            await self._lock(names)
        if unread := keys - self._read:
            found = await limiter_keys.read(self._db, unread)
            await drop_void_reservations(self._db, found.values(), self._queue)
            self._read, self._states = self._read | unread, self._states | found
        for key in keys:
            gates.add_limiter(self._gate(key))

    async def _lock(self, names: set[str]) -> None:
        db = self._db
        # No lock is waited for, so admissions cannot deadlock, and a frozen worker blocks nothing
        # but the limiters that it holds.
        found = await limiters.read(db, names, db.dialect.skip_locked)
        if missing := names.difference(found):
            if await limiters.read(db, missing):
                raise LimiterBusy
            found |= {name: await limiters.lock(db, name) for name in sorted(missing)}
        for name, settings in found.items():
            settings = settings.with_own(self._own.get(name))
            self.limits[name], self._closed_until[name] = limits_of(settings)
            self._limits_of[name] = self.limits[name]._lookup()
        if any(any(self.limits[name].group_concurrency.values()) for name in names):
            # After the lock, so that this sees the claims of every earlier admission.
            self._running = await limiter_keys.running(db)

    def _gate(self, key: LimiterKey) -> Gate:
        state, now = self._states.get(key), self._now
        slots, rate = self._limits_of[key[0]](key[1])
        slots -= self._running.get(key, 0)
        gate = Gate.of(slots, rate, state.admitted if state else (), now, key[1])
        gate.limiter, gate.paused_until = key[0], self._closed_until[key[0]]
        if state:
            gate.paused_until = max(gate.paused_until, state.paused_after(now))
            live = {q: r for q, r in state.reservations.items() if gate.keeps(r, now)}
            state.reservations, gate.own = live, live.get(self._queue)
            gate.others = [each for queue, each in live.items() if queue != self._queue]
        return gate

    async def save(self, gates: Gates, now: float) -> None:
        """Store what the admission took and reserved. `now` is a time after its claims."""
        changed = []
        for key, gate in gates.of_limiters.items():
            state = self._states.get(key)
            stored = state.reservations.get(self._queue) if state else None
            if not (gate.rate and gate.spent) and gate.own == stored:
                continue
            state = state or KeyState(*key)
            state.admitted = gate.recorded(now)
            others = {q: r for q, r in state.reservations.items() if q != self._queue}
            state.reservations = others | {self._queue: gate.own} if gate.own else others
            times = [now, *map(gate.keeps_until, state.reservations.values())]
            times += [state.admitted[-1][0] + gate.rate.per] if gate.rate and state.admitted else []
            state.expires_at = (max(times) // _EXPIRY_STEP + 1) * _EXPIRY_STEP
            changed.append(state)
        await limiter_keys.save(self._db, changed)
        await galera.hold_limiters(self._db, self.limits)


async def drop_void_reservations(
    db: StoreConnection, states: Iterable[KeyState], open_queue: str | None = None
) -> None:
    """Forget the reservations whose jobs are gone or no longer due, or whose queues are paused."""
    d, states = db.dialect, [each for each in states if each.reservations]
    jobs = {each.job for state in states for each in state.reservations.values()} - {0}
    if jobs:
        select = f"SELECT j.id FROM {d.by_ids(d.job)} AND {records.live_state(d)} <> 'scheduled'"
        jobs -= {id for (id,) in await db.execute(select, {"ids": d.pack_ids(sorted(jobs))})}
    others = {queue for state in states for queue in state.reservations if queue != open_queue}
    paused = {name for name, each in (await queues.read(db, others)).items() if each.paused}
    for state in states:
        kept = state.reservations.items()
        state.reservations = {q: r for q, r in kept if r.job not in jobs and q not in paused}


def limits_of(settings: StoredSettings) -> tuple[Limits, float]:
    """A limiter's limits, and until when it admits nothing.

    A limiter admits nothing while no code has declared it, or its settings are a newer release's.
    """
    try:
        limits = settings.limits()
    except InvalidOption:
        return Limits(), math.inf
    is_closed = not (settings.declared or settings.overrides) or settings.paused
    return limits, (settings.paused_until or math.inf) if is_closed else 0


def gate_of(state: KeyState, limits: Limits, running: int, now: float) -> Gate:
    slots, rate = limits.slots(state.key) - running, limits.group_rate.of(state.key)
    gate = Gate.of(slots, rate, state.admitted, now, state.key)
    gate.limiter, gate.paused_until = state.limiter, state.paused_after(now)
    return gate
