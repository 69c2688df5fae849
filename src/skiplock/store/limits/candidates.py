"""Reading what an admission needs to know about a queue's groups, with no lock on any job."""

import math
from collections import Counter

from skiplock.db.connection import Rows, StoreConnection
from skiplock.model.sentinels import PARENTS, is_lane, lane
from skiplock.store.limits import groups
from skiplock.store.limits.selection import Holding, JobSelector
from skiplock.store.lists import fetch

# The most ready jobs, and the most due groups or due jobs, that one admission reads.
MOST_SEEN = 5_000
MOST_DUE = 1_000


async def read(
    db: StoreConnection, queue: str, selector: JobSelector, count: int, look: int, spare: int
) -> None:
    """Fill `selector` with enough to admit `count` jobs, even if `spare` of them are locked."""
    look = MOST_SEEN if selector.limits.fair else min(max(look, count + spare), MOST_SEEN)
    ready = await _ready(db, queue, look)
    selector.more_ready = len(ready) == look
    selector.more_groups = await _read_groups(db, queue, selector, ready, count + spare)
    await _read_lanes(db, selector, count, spare)
    if selector.limits.ordered:
        selector.horizon = await _horizon(db, queue, selector, ready, look)


async def running(db: StoreConnection, queue: str) -> Counter[str]:
    d = db.dialect
    rows = await fetch(
        db,
        "group_key",
        f"""FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND queue = :queue""",
        {"queue": queue},
    )
    return Counter([group_name(group) for (group,) in rows])


def group_name(group: str | None) -> str:
    # Jobs without a group form one group, so that omitting the group never avoids a limit.
    if group is None or group.isascii():
        return group or ""
    return group.encode(errors="backslashreplace").decode()[:255]


async def _ready(db: StoreConnection, queue: str, count: int) -> Rows:
    d = db.dialect
    return await fetch(
        db,
        "id, priority, group_key",
        f"""FROM {d.job} AS j {d.using("job_ready")} WHERE state = 'ready' AND queue = :queue
            ORDER BY {d.claim_order} LIMIT :count""",
        {"queue": queue, "count": count},
    )


async def _read_groups(
    db: StoreConnection, queue: str, selector: JobSelector, ready: Rows, count: int
) -> bool:
    """Read the groups that are next, and those of `ready`. Return whether others are due too."""
    limits, now = selector.limits, selector.now
    # A group with no free slot keeps its turn, so the read must reach past all such groups.
    reach = count + sum(taken >= limits.slots(name) for name, taken in selector.running.items())
    in_turn = await groups.due(db, queue, resting=False, now=now, count=reach)
    rested = await groups.due(db, queue, resting=True, now=now, count=MOST_DUE)
    selector.add(in_turn + rested)
    names = [group_name(group) for _, _, group in ready]
    if others := set(names) - selector.entries.keys():
        # A new group goes behind the groups that wait, and ahead of the groups that are served now.
        selector.add(await groups.named(db, queue, others, now - 1e-4))
    for (job_id, priority, _), name in zip(ready, names, strict=True):
        selector.entries[name].ready.append((0 if limits.ordered else -priority, job_id))
    if limits.ordered:
        await _read_holders(db, queue, selector)
    return len(in_turn) == reach or len(rested) == MOST_DUE


async def _read_holders(db: StoreConnection, queue: str, selector: JobSelector) -> None:
    """For a strict order: read the state of the job that last started in each group."""
    d = db.dialect
    entries = selector.entries.values()
    by_holder = {entry.group.holder: entry for entry in entries if entry.group.holder}
    if not by_holder:
        return
    # One statement, so that a job moving between the tables is seen in exactly one of them.
    rows = await db.execute(
        f"""SELECT j.id, j.group_key, j.state, j.waits_for FROM {d.by_ids(d.job)}
                AND j.queue = :queue
            UNION ALL
            SELECT j.id, j.group_key, j.state, NULL FROM {d.by_ids(d.history)}
                AND j.state = 'failed' AND j.dead_letter IS NULL""",
        {"ids": d.pack_ids(list(by_holder)), "queue": queue},
    )
    for job_id, group, state, waits_for in rows:
        if waits_for == PARENTS:
            continue  # The step gives up its place, since its parents may be in this group.
        entry = by_holder[job_id]
        holding: Holding = "running" if state == "running" else "away"
        if state == "ready" or (state == "blocked" and is_lane(waits_for)):
            holding = "waiting"
        blocks = state != "failed" or selector.limits.failure_blocks
        if blocks and group_name(group) == entry.group.name:
            entry.holding = holding


async def _read_lanes(db: StoreConnection, selector: JobSelector, count: int, spare: int) -> None:
    lanes, depth = selector.lanes_to_read(count + spare)
    if not lanes:
        return
    depth += spare // len(lanes) + bool(spare)
    keys = [lane(entry.group.digest, rank) for entry, rank in lanes]
    ids: dict[str, list[int]] = {key: [] for key in keys}
    for key, job_id in await db.execute(*db.dialect.first_blocked(keys, depth)):
        ids[key].append(job_id)
    for key, (entry, rank) in zip(keys, lanes, strict=True):
        entry.parked[rank] = sorted(ids[key])
        if len(ids[key]) < depth:
            entry.emptied.add(rank)


async def _horizon(
    db: StoreConnection, queue: str, selector: JobSelector, ready: Rows, look: int
) -> float:
    """The id up to which every due job has been read. A strict order may start no later job."""
    d = db.dialect
    # Due jobs that no worker has promoted yet, such as a job inserted by plain SQL.
    due = await fetch(
        db,
        "id, queue, group_key",
        f"""FROM {d.job} AS j {d.using("job_scheduled")}
            WHERE {d.scheduled} AND {d.due_at} <= {d.now} ORDER BY {d.due_at} LIMIT {MOST_DUE}""",
        {},
    )
    if len(due) == MOST_DUE:
        return 0
    for job_id, its_queue, group in due:
        if its_queue == queue and (entry := selector.entries.get(group_name(group))):
            entry.barrier = min(entry.barrier, job_id)
    # A job may have been promoted, or edited out of its lane, since the ready jobs were read.
    seen = {row[0] for row in ready}
    ready = await _ready(db, queue, look)
    horizon = min((row[0] - 1 for row in ready if row[0] not in seen), default=math.inf)
    if len(ready) < look:
        return horizon
    last_id, priority, _ = max(ready, key=lambda row: (-row[1], row[0]))
    less_urgent = await db.execute(
        f"""SELECT 1 FROM {d.job} AS j {d.using("job_ready")}
            WHERE state = 'ready' AND queue = :queue AND {d.less_urgent} LIMIT 1""",
        {"queue": queue, "priority": priority},
    )
    return 0 if less_urgent else min(horizon, last_id)
