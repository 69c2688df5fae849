"""Ending jobs from outside a worker's claim: by a cancel, or at their deadline."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from skiplock.db.connection import StoreConnection
from skiplock.model import outcome
from skiplock.model.options import Policy
from skiplock.model.outcome import Ending
from skiplock.model.record import Record
from skiplock.model.sentinels import ENDING
from skiplock.store import queues, records
from skiplock.store.maintenance import BATCH_SIZE
from skiplock.store.queues import TaskPolicies
from skiplock.store.settle import finish


async def cancel_locked(
    db: StoreConnection, found: Sequence[Record], declared: TaskPolicies
) -> None:
    await _set(db, [record for record in found if record.state == "running"], "cancelling = TRUE")
    waiting = [record for record in found if record.state != "running"]
    if stale := await _ran_since_snapshot(db, waiting):
        # This transaction cannot see their records, so the next claim ends them.
        ready = "cancelling = TRUE, state = 'ready', waits_for = NULL"
        await _set(db, [record for record in waiting if record.id in stale], ready)
    await _end(db, [each for each in waiting if each.id not in stale], declared, outcome.cancelled)


async def _ran_since_snapshot(db: StoreConnection, locked: Sequence[Record]) -> set[int]:
    """MySQL lets a caller's transaction lock rows that have changed since its snapshot."""
    d, started = db.dialect, {(record.id, record.claim) for record in locked if record.claim}
    if not (started and db.is_callers and d.kind == "mysql"):
        return set()
    select = f"SELECT j.id, j.claim FROM {d.by_ids(d.job)} AND j.worker = 0"
    seen = await db.execute(select, {"ids": d.pack_ids(sorted(id for id, _ in started))})
    return {id for id, _ in started.difference(map(tuple, seen))}


async def expire(
    db: StoreConnection,
    tasks: Collection[str],
    whole_queues: Collection[str],
    declared: TaskPolicies,
    except_queues: Collection[str] = (),
) -> Counter[str]:
    """Fail waiting jobs that are past their deadlines, and count them by queue.

    Only jobs of these tasks and queues are failed. Code that this process lacks may declare how
    other jobs end.
    """
    d = db.dialect
    overdue = f"j.deadline <= {d.now} AND j.state <> 'running'"
    rows = await db.execute(
        f"""SELECT id FROM {d.job} AS j {d.using("job_deadline")}
            WHERE {d.may_expire} AND {overdue}
              AND ({d.among("j.task", ":tasks")} OR {d.among("j.queue", ":queues")})
              AND NOT {d.among("j.queue", ":others")}
            ORDER BY deadline LIMIT {BATCH_SIZE}""",
        {
            "tasks": d.pack(list(tasks)),
            "queues": d.pack(list(whole_queues)),
            "others": d.pack(list(except_queues)),
        },
    )
    if not rows:
        return Counter()
    async with db.transaction():
        found = await records.lock(db, [row[0] for row in rows], d.skip_locked, overdue)
        now = await records.now(db)
        await _end(db, found, declared, lambda record, policy: outcome.expired(record, policy, now))
    await queues.wake_groups(db, found)
    return Counter(record.queue for record in found)


async def _end(
    db: StoreConnection,
    waiting: Sequence[Record],
    declared: TaskPolicies,
    ending: Callable[[Record, Policy], Ending],
) -> None:
    await _set(db, waiting, f"worker = {ENDING}")
    policies = await queues.policies(db, waiting, declared)
    await finish(db, list(map(ending, waiting, policies)), db.dialect.lock)


async def _set(db: StoreConnection, found: Sequence[Record], assignment: str) -> None:
    if found:
        d = db.dialect
        ids = d.pack_ids([record.id for record in found])
        await db.execute(d.by_ids(d.job).update(assignment), {"ids": ids})
