"""Admitting claimed jobs again, because they are starting later than their claim allowed."""

import math
from collections.abc import Mapping, Sequence

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects import galera
from skiplock.model.limiters import split
from skiplock.model.limits import TOLERANCE, Window
from skiplock.model.record import Record
from skiplock.store import records
from skiplock.store.limits import groups
from skiplock.store.limits.candidates import group_name
from skiplock.store.limits.gates import Gate, Gates
from skiplock.store.limits.limiter_gates import LimiterGates
from skiplock.store.queues import StoredSettings


async def renew(
    db: StoreConnection,
    jobs: Sequence[Record],
    own: str | None,
    own_limiters: Mapping[str, str | None],
) -> bool:
    """Move what the jobs of one claim took from rates to now. Return False if they may not start.

    They keep their slots. Raises `LimiterBusy`.
    """
    d, queue = db.dialect, jobs[0].queue
    async with db.transaction():
        rows = await db.execute(
            f"""SELECT declared, overrides, {d.paused}, admitted
                FROM {d.queue} AS j WHERE name = :queue {d.lock}""",
            {"queue": queue},
        )
        declared, overrides, paused, window = rows[0] if rows else (None, None, False, None)
        limits = StoredSettings(declared, overrides).with_own(own).limits()
        now = await records.now(db)
        of_queue = Gate.of(
            math.inf, limits.rate, msgspec.json.decode(window or "[]", type=Window), now
        )
        gates, limiters = Gates(limits, {}, now), LimiterGates(db, queue, own_limiters, now)
        used = {job.id: found for job in jobs if (found := split(job.limiters or ""))}
        await limiters.load(gates, used.values())
        names = {(group_name(job.group), "") for job in jobs if limits.group_rate}
        stored = await groups.named(db, queue, names, now) if names else []
        windows = {group.name: group.admitted for group in stored}
        demands = [
            demand
            for job in jobs
            for name in [group_name(job.group)]
            for demand in (
                (of_queue, 1),
                *gates.of_group(name, windows.get(name, ())),
                *(gates.of_job(used[job.id]) if job.id in used else ()),
            )
        ]
        if paused or not all(_move(*each, jobs[0].started_at or 0, now) for each in demands):
            return False
        now = await records.now(db)
        if of_queue.rate:
            await db.execute(
                f"UPDATE {d.queue} SET admitted = :window WHERE name = :queue",
                {"queue": queue, "window": msgspec.json.encode(of_queue.recorded(now)).decode()},
            )
        await groups.set_windows(
            db, queue, [(g, gates.of_groups[g.name].recorded(now)) for g in stored]
        )
        await limiters.save(gates, now)
        await galera.hold_queue(db, queue)
    return True


def _move(gate: Gate, cost: float, claimed_at: float, now: float) -> bool:
    if gate.paused_until > now:
        return False
    if not (gate.rate and cost):
        return True
    gate.window = gate.rate.without(gate.window, cost, claimed_at, now)
    gate.spent += cost
    return gate.spent <= gate.rate.room(gate.window, now) + TOLERANCE
