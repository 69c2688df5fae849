"""Reading how much of each limiter is in use."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from skiplock.db.connection import StoreConnection
from skiplock.model.job import to_datetime
from skiplock.model.limits import Limits, Rate
from skiplock.store import records
from skiplock.store.limits import limiter_keys, limiters
from skiplock.store.limits.limiter_gates import gate_of, limits_of
from skiplock.store.limits.limiter_keys import KeyState
from skiplock.store.queues import StoredSettings

MOST_KEYS = 100


@dataclass(frozen=True, slots=True)
class LimiterKeyStats:
    """The use of one key of a limiter.

    Attributes:
        key: The key, or None for the jobs that have no key.
        running: How many jobs are claimed.
        concurrency: The most jobs that may run at once, or None for no limit.
        used: The cost of the jobs that started within the rate's period.
        rate: The key's rate, or None for no limit.
        paused: Whether this key has a pause of its own.
        paused_until: When that pause ends by itself, or None.
    """

    key: str | None
    running: int
    concurrency: int | None
    used: float
    rate: Rate | None
    paused: bool
    paused_until: datetime | None

    @property
    def utilization(self) -> float:
        """The part of the concurrency or of the rate that is in use, whichever is greater."""
        slots = self.running / self.concurrency if self.concurrency else 0
        return max(slots, self.used / self.rate.count if self.rate else 0)


@dataclass(frozen=True, slots=True)
class LimiterStats:
    """A limiter's settings, with any overrides, and how much of it is in use.

    Attributes:
        name: The limiter's name.
        concurrency: The concurrency of each key, by the key or by a prefix that ends in `*`.
        rate: The rate of each key, in the same form.
        overridden: Whether it has overrides.
        paused: Whether the whole limiter is paused.
        paused_until: When that pause ends by itself, or None.
        running: How many claimed jobs use it. A job counts once for each of its keys.
        used: The cost of the jobs that started within the rate's period, for all keys together.
        keys: Up to 100 keys that are in use: those that are paused, and then the busiest.
        key_count: How many keys are in use.
        utilization: The `utilization` of the busiest key.
    """

    name: str
    concurrency: Mapping[str, int | None]
    rate: Mapping[str, Rate | None]
    overridden: bool
    paused: bool
    paused_until: datetime | None
    running: int
    used: float
    keys: tuple[LimiterKeyStats, ...]
    key_count: int
    utilization: float


async def read(
    db: StoreConnection, name: str | None, own: Mapping[str, str | None]
) -> list[LimiterStats]:
    """The use of one limiter, or of all in order of name. `own` has the caller's declarations."""
    found = {name: StoredSettings()} if name else {}
    found |= await limiters.read(db, [name] if name else None)
    if not found:
        return []
    running, now, stats = await limiter_keys.running(db), await records.now(db), []
    for limiter, settings in sorted(found.items()):
        limits, _ = limits_of(settings.with_own(own.get(limiter)))
        counts = Counter({key: n for (its, key), n in running.items() if its == limiter})
        states = {key: KeyState(limiter, key) for key in counts}
        states |= {each.key: each for each in await limiter_keys.read_all(db, limiter)}
        keys = [_key_stats(state, limits, counts[key], now) for key, state in states.items()]
        keys = [each for each in keys if each.running or each.used or each.paused]
        keys.sort(key=lambda each: (not each.paused, -each.utilization, each.key or ""))
        stats.append(
            LimiterStats(
                limiter,
                dict(limits.group_concurrency),
                dict(limits.group_rate),
                bool(settings.overrides),
                settings.paused,
                to_datetime(settings.paused_until or None),
                counts.total(),
                round(sum([each.used for each in keys]), 6),
                tuple(keys[:MOST_KEYS]),
                len(keys),
                max([each.utilization for each in keys], default=0),
            )
        )
    return stats


def _key_stats(state: KeyState, limits: Limits, running: int, now: float) -> LimiterKeyStats:
    gate = gate_of(state, limits, running, now)
    used = round(sum([cost for _, cost in gate.recorded(now)]), 6)
    until = to_datetime(gate.paused_until) if 0 < gate.paused_until < math.inf else None
    concurrency = limits.group_concurrency.of(state.key)
    paused = bool(gate.paused_until)
    return LimiterKeyStats(state.key or None, running, concurrency, used, gate.rate, paused, until)
