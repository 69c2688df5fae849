"""The state of limiters, and which of them keeps a job from starting. Nothing here takes a lock."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model.limiters import LimiterKey, Use, load_uses
from skiplock.model.record import Record
from skiplock.monitor.shown import ShownUse
from skiplock.monitor.words import cost, limiter_key, pause_end, per, span
from skiplock.store import records
from skiplock.store.limits import limiter_keys, limiters
from skiplock.store.limits.gates import Gate, Reservation
from skiplock.store.limits.limiter_gates import drop_void_reservations, gate_of, limits_of
from skiplock.store.limits.limiter_keys import KeyState
from skiplock.store.metrics import limiter_use
from skiplock.store.metrics.limiter_use import LimiterStats
from skiplock.store.queues import StoredSettings

# Why a limiter admits no job, other than a pause.
Problem = Literal["undeclared", "unreadable"]
PROBLEMS: dict[Problem, str] = {
    "undeclared": "No code has declared the limiter {}. Deploy a worker that declares it.",
    "unreadable": "The settings of the limiter {} cannot be read. Does it need a newer release?",
}


@dataclass(frozen=True, slots=True)
class LimiterStatus:
    stats: LimiterStats
    problem: Problem | None

    @property
    def problem_text(self) -> str | None:
        return self.problem and PROBLEMS[self.problem].format(self.stats.name)


class Hold(NamedTuple):
    """Why one limiter keeps a job from starting."""

    limiter: str
    # When the job may pass. It is infinite if somebody has to act, and now if it waits for a slot.
    until: float
    text: str
    # The id of the job that room is kept for.
    behind: int | None = None


async def read(db: StoreConnection, name: str | None) -> list[LimiterStatus]:
    """One limiter, or all. Only stored limits count, since the workers may run other code."""
    settings = await limiters.read(db, [name] if name else None)
    return [
        LimiterStatus(stats, _problem(settings.get(stats.name, StoredSettings())))
        for stats in await limiter_use.read(db, name, {})
    ]


def _problem(settings: StoredSettings) -> Problem | None:
    try:
        settings.limits()
    except InvalidOption:
        return "unreadable"
    return None if settings.declared or settings.overrides else "undeclared"


def paused_until(settings: StoredSettings) -> float:
    """When the pause of a queue or a limiter ends: 0 without a pause, and infinite with no end."""
    return (settings.paused_until or math.inf) if settings.paused else 0


async def pause_of(db: StoreConnection, name: str, key: str | None) -> float:
    """When the pause of a limiter, or a key's own pause, ends. See `paused_until`."""
    settings = (await limiters.read(db, [name])).get(name, StoredSettings())
    if key is None:
        return paused_until(settings)
    state = (await limiter_keys.read(db, [(name, key)])).get((name, key), KeyState(name, key))
    return gate_of(state, limits_of(settings)[0], 0, await records.now(db)).paused_until


async def longest_hold(db: StoreConnection, job: Record, shown: Sequence[ShownUse]) -> Hold | None:
    """The limiter that a job has to wait longest for. `shown` has its keys with secrets masked."""
    uses, pending = load_uses(job.limiters)
    if pending or not uses:
        return None
    stored = await limiters.read(db, {use.limiter for use in uses})
    states = await limiter_keys.read(db, [(use.limiter, use.key) for use in uses])
    running, now = await limiter_keys.running(db), await records.now(db)
    await drop_void_reservations(db, states.values())
    gates, holds = {}, []
    for use, masked in zip(uses, shown, strict=True):
        name, key = use.limiter, (use.limiter, use.key)
        settings = stored.get(name, StoredSettings())
        limits, closed_until = limits_of(settings)
        gate = gates[key] = gate_of(states.get(key) or KeyState(*key), limits, running[key], now)
        subject = f"The {limiter_key(name, masked.key)}"
        if problem := _problem(settings):
            holds.append(Hold(name, math.inf, PROBLEMS[problem].format(name)))
        for until, paused in ((closed_until, f"The limiter {name}"), (gate.paused_until, subject)):
            if until > now:
                holds.append(Hold(name, until, f"{paused} is paused {pause_end(until, now)}."))
        # The rate may hold the job for longer than the pause does.
        gate.paused_until = 0
        if until := gate.opens_at(use.cost, now):
            holds.append(
                Hold(name, until, f"{subject} {_lack(gate, use, running[key], until, now)}")
            )
    if holds:
        return max(holds, key=lambda hold: hold.until)
    ahead = _reservations_ahead(job, gates, states, now)
    for use, masked in zip(uses, shown, strict=True):
        reserved = ahead.get(key := (use.limiter, use.key), [])
        if until := gates[key].opens_at(use.cost, now, reserved):
            first = min(reserved, key=lambda each: each.since)
            other = "costs more" if first.cost > use.cost else "has waited longer"
            text = f"The {limiter_key(use.limiter, masked.key)} keeps room for a job that {other}."
            return Hold(use.limiter, until, text, first.job or None)
    return None


def _lack(gate: Gate, use: Use, running: int, until: float, now: float) -> str:
    if until <= now or gate.rate is None:
        return f"is at its limit of {gate.slots + running:,.0f} running at a time."
    rate, price = per(gate.rate), cost(use.cost)
    if math.isinf(until):
        return f"admits only {rate}, and this job costs {price}. Raise the rate, or cancel the job."
    wait = span(max(1, until - now))
    return (
        f"has too little left of its rate of {rate}. It has room for a cost of {price} in {wait}."
    )


def _reservations_ahead(
    job: Record,
    gates: Mapping[LimiterKey, Gate],
    states: Mapping[LimiterKey, KeyState],
    now: float,
) -> dict[LimiterKey, list[Reservation]]:
    """The reservations that a job gives way to, at each of its keys. See `Reservation`."""
    kept = [
        (key, queue, each)
        for key, state in states.items()
        for queue, each in state.reservations.items()
        if gates[key].keeps(each, now)
    ]
    since = min([each.since for _, queue, each in kept if queue == job.queue], default=math.inf)
    ahead: dict[LimiterKey, list[Reservation]] = {}
    for key, queue, each in kept:
        # In its own queue, a reservation that names no job may be for this very job.
        is_earlier = each.job and each.place < (-job.priority, job.id)
        if is_earlier if queue == job.queue else each.since < since:
            ahead.setdefault(key, []).append(each)
    return ahead
