"""Locking the jobs that an admission has chosen, and moving jobs into and out of lanes."""

from collections.abc import Sequence
from itertools import accumulate

from skiplock.db.connection import StoreConnection
from skiplock.model.sentinels import is_lane, lane
from skiplock.store.claim import job_size
from skiplock.store.limits.candidates import group_name
from skiplock.store.limits.selection import Choice, JobSelector
from skiplock.store.lists import fetch


async def lock(
    db: StoreConnection, queue: str, selector: JobSelector, jobs: Sequence[Choice]
) -> set[int]:
    """Lock jobs, and note their sizes. Return those that another has locked or changed."""
    d, sizes = db.dialect, selector.sizes
    if not (places := {id: (key[0], rank) for id, key, rank in jobs if id not in sizes}):
        return set()
    rows = await fetch(
        db,
        f"j.id, {job_size(d)}, j.group_key, j.priority, j.waits_for, j.limiters",
        f"""FROM {d.by_ids(d.job)}
            AND CASE WHEN j.queue = :queue THEN j.state END IN ('ready', 'blocked')
            {d.skip_locked}""",
        {"ids": d.pack_ids(sorted(places)), "queue": queue},
    )
    ordered, read = selector.limits.ordered, selector.limiters
    sizes |= {
        job_id: size
        for job_id, size, group, priority, waits_for, limiters in rows
        if (waits_for is None or is_lane(waits_for))
        and places[job_id][0] == group_name(group)
        and limiters == read.get(job_id)
        and (ordered or waits_for or places[job_id][1] == -priority)
    }
    return {job_id for job_id in places if job_id not in sizes}


def count_within(sizes: Sequence[int], size: int) -> int:
    """How many jobs a claim takes, if it stops once they pass `size` bytes."""
    if sum(sizes) <= size:
        return len(sizes)
    return next(count for count, total in enumerate(accumulate(sizes), 1) if total >= size)


async def park(db: StoreConnection, selector: JobSelector, jobs: Sequence[Choice]) -> None:
    if not jobs:
        return
    d, entries = db.dialect, selector.entries
    lanes = sorted([(job_id, lane(entries[key].group.digest, rank)) for job_id, key, rank in jobs])
    await db.execute(*d.block_each(*zip(*lanes, strict=True)))


async def release(db: StoreConnection, ids: Sequence[int]) -> int:
    """Make parked jobs ready, so that the next admission finds their lanes, and count them."""
    d = db.dialect
    if not ids:
        return 0
    rows = await db.execute(
        f"SELECT j.id, j.waits_for FROM {d.by_ids(d.job)} {d.skip_locked}",
        {"ids": d.pack_ids(sorted(set(ids)))},
    )
    parked = [job_id for job_id, waits_for in rows if waits_for and is_lane(waits_for)]
    update = d.by_ids(d.job).update("state = 'ready', waits_for = NULL")
    await db.execute(update, {"ids": d.pack_ids(parked)})
    return len(parked)
