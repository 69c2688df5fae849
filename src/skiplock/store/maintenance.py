"""Upkeep that any worker may do at any time: each sweep is bounded, and skips what is locked."""

from collections import Counter

from skiplock.db.connection import Params, StoreConnection

BATCH_SIZE = 2_000


async def promote(db: StoreConnection) -> Counter[str]:
    """Make due jobs ready, and count them by queue."""
    d = db.dialect
    due = f"{d.scheduled} AND {d.due_at} <= {d.now} ORDER BY {d.due_at}"
    return await _update_batch(db, d.job, "job_scheduled", due, {}, "state = 'ready'")


async def release(db: StoreConnection, waits_for: str) -> Counter[str]:
    """Make ready the jobs that were blocked on this."""
    ready, params = "state = 'ready', waits_for = NULL", {"key": waits_for}
    return await _update_batch(db, db.dialect.job, "job_blocked", "waits_for = :key", params, ready)


async def rescue(db: StoreConnection, worker: int, dead_at: float) -> Counter[str]:
    """Make ready what a worker had claimed by the time that it was seen to be dead."""
    d = db.dialect
    then = d.instant(":dead_at")
    # It may have been heard since, while this waited for a lock.
    heard = f"SELECT 1 FROM {d.worker} AS w WHERE w.id = :worker AND w.seen_at > {then}"
    claimed = f"""state = 'running' AND worker = :worker AND started_at < {then}
        AND NOT EXISTS ({heard})"""
    ready = "state = 'ready', worker = 0, rescues = rescues + 1"
    params = {"worker": worker, "dead_at": dead_at}
    return await _update_batch(db, d.job, "job_running", claimed, params, ready)


async def prune(db: StoreConnection) -> Counter[str]:
    """Delete history whose retention has run out."""
    d = db.dialect
    expired = d.expired.format(now=d.now)
    return await _update_batch(db, d.history, "history_expiring", expired, {}, None)


async def _update_batch(
    db: StoreConnection,
    table: str,
    index: str,
    chosen: str,
    params: Params,
    assignments: str | None,
) -> Counter[str]:
    d = db.dialect
    select = f"SELECT id, queue FROM {table} AS j {d.using(index)} WHERE {chosen}"
    # A plain read comes first, so that an idle worker takes no lock and writes nothing.
    if not await db.execute(f"{select} LIMIT 1", params):
        return Counter()
    write = d.by_ids(table).update(assignments) if assignments else d.delete_by_ids(table)
    async with db.transaction():
        rows = await db.execute(f"{select} LIMIT {BATCH_SIZE} {d.skip_locked}", params)
        if rows:
            ids = d.pack_ids(sorted([row[0] for row in rows]))
            await db.execute(write, {"ids": ids})
    return Counter(row[1] for row in rows)
