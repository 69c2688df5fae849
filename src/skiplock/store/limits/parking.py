"""Locking the jobs that an admission has chosen, and moving jobs into and out of lanes."""

from collections.abc import Sequence
from itertools import accumulate

from skiplock.db.connection import StoreConnection
from skiplock.model.limiters import load_uses
from skiplock.model.sentinels import is_lane, lane
from skiplock.store.claim import job_size
from skiplock.store.limits.candidates import group_name
from skiplock.store.limits.selection import Choice, JobSelector
from skiplock.store.lists import fetch


async def lock(
    db: StoreConnection, queue: str, selector: JobSelector, jobs: Sequence[Choice]
) -> dict[int, int]:
    """Lock the jobs that are free, and return the size of each that is unchanged since the read."""
    d = db.dialect
    if not (places := {job_id: (key[0], rank) for job_id, key, rank in jobs}):
        return {}
    rows = await fetch(
        db,
        f"j.id, {job_size(d)}, j.group_key, j.priority, j.waits_for, j.limiters",
        f"""FROM {d.by_ids(d.job)}
            AND CASE WHEN j.queue = :queue THEN j.state END IN ('ready', 'blocked')
            {d.skip_locked}""",
        {"ids": d.pack_ids(sorted(places)), "queue": queue},
    )
    ordered, read = selector.limits.ordered, selector.limiters
    return {
        job_id: size
        for job_id, size, group, priority, waits_for, limiters in rows
        if (waits_for is None or is_lane(waits_for))
        and places[job_id][0] == group_name(group)
        and limiters == read.get(job_id)
        and (ordered or waits_for or places[job_id][1] == -priority)
    }


async def lock_pending(
    db: StoreConnection, selector: JobSelector, most: int, size: int
) -> list[int]:
    """Lock ready jobs that lack keys. They pass no gate, since they will not start."""
    d = db.dialect
    if not selector.pending:
        return []
    rows = await fetch(
        db,
        f"j.id, {job_size(d)}, j.state, j.limiters",
        f"FROM {d.by_ids(d.job)} {d.skip_locked}",
        {"ids": d.pack_ids(sorted(selector.pending[:most]))},
    )
    rows = sorted(tuple(row) for row in rows if row[2] == "ready" and load_uses(row[3]).pending)
    return [row[0] for row in rows[: count_within([row[1] for row in rows], size)]]


def count_within(sizes: Sequence[int], size: int) -> int:
    """How many jobs a claim takes, if it stops once they pass `size` bytes."""
    if sum(sizes) <= size:
        return len(sizes)
    return next(count for count, total in enumerate(accumulate(sizes), 1) if total >= size)


async def park(db: StoreConnection, selector: JobSelector, jobs: Sequence[Choice]) -> None:
    d = db.dialect
    lanes = {each[1:] for each in jobs}
    keys = {(key, rank): lane(selector.entries[key].group.digest, rank) for key, rank in lanes}
    if len(keys) == 1:
        await db.execute(
            d.by_ids(d.job).update("state = 'blocked', waits_for = :key"),
            {"key": keys.popitem()[1], "ids": d.pack_ids([each[0] for each in jobs])},
        )
    elif keys:
        assignments = {"state": "'blocked'", "waits_for": "r.lane"}
        await db.execute(
            d.update_each({"id": "int", "lane": "text"}, assignments),
            {"rows": d.pack([{"id": each[0], "lane": keys[each[1:]]} for each in jobs])},
        )


async def release(db: StoreConnection, ids: Sequence[int]) -> int:
    """Make parked jobs ready, so that the next admission finds their lanes, and count them."""
    d = db.dialect
    if not ids:
        return 0
    rows = await db.execute(
        f"SELECT j.id, j.waits_for FROM {d.by_ids(d.job)} {d.skip_locked}",
        {"ids": d.pack_ids(sorted(ids))},
    )
    parked = [job_id for job_id, waits_for in rows if waits_for and is_lane(waits_for)]
    update = d.by_ids(d.job).update("state = 'ready', waits_for = NULL")
    await db.execute(update, {"ids": d.pack_ids(parked)})
    return len(parked)
