"""Maintenance that any worker may do at any time. Each batch is bounded, and skips locked rows."""

from collections import Counter

from skiplock.db.connection import Params, Rows, StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.store import activity

BATCH_SIZE = 2_000
FIRST_CHECK = 60
LONGEST_WAIT = 86_400


def next_check(d: Dialect) -> str:
    """When to check a row again. The checks get rarer as its `written_at` grows older."""
    now = d.epoch(d.now)
    age = f"{now} - written_at + {FIRST_CHECK}"
    return f"{now} + CASE WHEN {age} < {LONGEST_WAIT} THEN {age} ELSE {LONGEST_WAIT} END"


async def promote(db: StoreConnection) -> Counter[str]:
    """Make due jobs ready, and count them by queue."""
    d = db.dialect
    due = f"{d.scheduled} AND {d.due_at} <= {d.now} ORDER BY {d.due_at}"
    return _by_queue(await _update_batch(db, d.job, "job_scheduled", due, {}, "state = 'ready'"))


async def release(db: StoreConnection, waits_for: str) -> Counter[str]:
    """Make ready the jobs that are blocked on `waits_for`."""
    ready, params = "state = 'ready', waits_for = NULL", {"key": waits_for}
    chosen = db.dialect.job, "job_blocked", "waits_for = :key"
    return _by_queue(await _update_batch(db, *chosen, params, ready))


async def rescue(db: StoreConnection, worker: int, dead_at: float) -> Counter[str]:
    """Make ready the jobs that a worker claimed before `dead_at`, when it was found dead."""
    d = db.dialect
    then = d.instant(":dead_at")
    # The worker may have sent a heartbeat since then, while this statement waited for a lock.
    seen_since = f"SELECT 1 FROM {d.worker} AS w WHERE w.id = :worker AND w.seen_at > {then}"
    claimed = f"""state = 'running' AND worker = :worker AND started_at < {then}
        AND NOT EXISTS ({seen_since})"""
    ready = "state = 'ready', worker = 0, rescues = rescues + 1"
    params = {"worker": worker, "dead_at": dead_at}
    if rows := await _update_batch(db, d.job, "job_running", claimed, params, ready):
        await activity.note_rescue(db, worker, [row[0] for row in rows])
    return _by_queue(rows)


async def prune(db: StoreConnection) -> Counter[str]:
    """Delete history whose retention has expired."""
    d = db.dialect
    expired = d.expired.format(now=d.now)
    return _by_queue(await _update_batch(db, d.history, "history_expiring", expired, {}, None))


def _by_queue(rows: Rows) -> Counter[str]:
    return Counter(row[1] for row in rows)


async def _update_batch(
    db: StoreConnection,
    table: str,
    index: str,
    chosen: str,
    params: Params,
    assignments: str | None,
) -> Rows:
    """Update a batch, or delete it if `assignments` is None. Return each row's id and queue."""
    d = db.dialect
    select = f"SELECT id, queue FROM {table} AS j {d.using(index)} WHERE {chosen}"
    # A plain read comes first, so that an idle worker takes no lock and writes nothing.
    if not await db.execute(f"{select} LIMIT 1", params):
        return []
    write = d.by_ids(table).update(assignments) if assignments else d.delete_by_ids(table)
    async with db.transaction():
        rows = await db.execute(f"{select} LIMIT {BATCH_SIZE} {d.skip_locked}", params)
        if rows:
            ids = d.pack_ids(sorted([row[0] for row in rows]))
            await db.execute(write, {"ids": ids})
    return rows
