"""Reading what an admission needs to know about a queue's groups and their next jobs."""

import math
from collections import Counter
from collections.abc import Sequence

from skiplock.db.connection import Rows, StoreConnection
from skiplock.model.limiters import PENDING_GROUP, split
from skiplock.model.sentinels import PARENTS, is_lane, lane
from skiplock.store.claim import job_size
from skiplock.store.limits import groups
from skiplock.store.limits.groups import LINE, OPEN, RESTING, Group
from skiplock.store.limits.limiter_gates import LimiterGates
from skiplock.store.limits.selection import Holding, JobSelector
from skiplock.store.lists import fetch

# The most ready jobs, the most due groups or due jobs, and the most lines that one admission reads.
MOST_SEEN = 5_000
MOST_DUE = 1_000
MOST_LINES = 16


class CandidateReader:
    """Fills a selector with enough to admit `count` jobs, even if `spare` of them are locked."""

    def __init__(
        self,
        db: StoreConnection,
        queue: str,
        selector: JobSelector,
        limiters: LimiterGates,
        count: int,
        spare: int,
    ) -> None:
        self._db, self._queue, self._selector, self._limiters = db, queue, selector, limiters
        self._count, self._spare = count, spare
        self._from_lines = 0

    async def read_groups(self, running: Counter[str]) -> None:
        """Read the groups that are next. Raises `LimiterBusy`."""
        selector, count = self._selector, self._count + self._spare
        # A group with no free slot keeps its turn, so the read must reach past all such groups.
        full = {name for name, taken in running.items() if taken >= selector.limits.slots(name)}
        reach = count + len(full)
        most = max(MOST_DUE, count)
        found: dict[int, list[Group]] = {OPEN: [], RESTING: [], LINE: []}
        for group in await groups.due(self._db, self._queue, selector.now, reach, most):
            found[group.stored.resting if group.stored else OPEN].append(group)
        selector.more_groups = len(found[OPEN]) == reach or most in map(len, found.values())
        # An open group that is full stays as it is.
        not_full = [group for group in found[OPEN] if group.limiters or group.name not in full]
        await self._add(not_full + found[RESTING], found[LINE])
        lines = list(map(selector.add_line, found[LINE]))
        # In a strict order, a group's next job may have gone, and the one after needs no room.
        ordered = selector.limits.ordered
        with_room = [e for e in lines if e.room >= 1 or (ordered and e.group.away_since)]
        with_room.sort(key=lambda entry: entry.group.turn)
        selector.more_groups |= len(with_room) > MOST_LINES
        for entry in with_room[:MOST_LINES]:
            wanted = int(min(count, entry.room + self._spare)) if entry.room >= 1 else MOST_DUE
            # One extra group shows whether the line has more.
            waiting = await groups.in_line(self._db, entry.group.digest, wanted + 1)
            if len(waiting) <= wanted:
                entry.emptied = entry.group.lanes
            self._from_lines += len(waiting)
            await self._add(waiting)

    async def read_jobs(self, look: int) -> None:
        """Read ready jobs, with `look` extra, and the first jobs of lanes. Raises `LimiterBusy`."""
        selector, ordered = self._selector, self._selector.limits.ordered
        d, least = self._db.dialect, look + self._count + self._spare
        look = MOST_SEEN if selector.limits.fair else min(least, MOST_SEEN)
        # A strict order has to see the jobs that are locked, too.
        ready = await _ready(self._db, self._queue, look, "" if ordered else d.skip_locked)
        selector.sizes = {} if ordered else {row[0]: row[4] for row in ready}
        selector.more_ready = len(ready) == look
        await self._add_ready(ready)
        if ordered:
            await self._read_holders()
        await self._read_lanes()
        if ordered:
            selector.horizon = await _horizon(self._db, self._queue, selector, ready, look)

    async def _add(self, found: Sequence[Group], lines: Sequence[Group] = ()) -> None:
        selector = self._selector
        with_limiters = [group for group in found if group.limiters]
        selector.add([group for group in found if not group.limiters] if with_limiters else found)
        await self._limiters.load(selector.gates, [g.used for g in (*with_limiters, *lines)])
        if selector.limits.group_rate:
            # A group's window is in the row that has its jobs without limiters.
            named = with_limiters + [line for line in lines if not line.limiters]
            if keys := {(group.name, "") for group in named}.difference(selector.entries):
                selector.add(await groups.named(self._db, self._queue, keys, selector.now))
        selector.add(with_limiters)

    async def _add_ready(self, ready: Rows) -> None:
        selector, ordered = self._selector, self._selector.limits.ordered
        stored = {row[0]: row[3] for row in ready if row[3] is not None}
        if pending := set(await self._add_limiters(stored)):
            lacking = [row for row in ready if row[0] in pending]
            selector.pending = [(row[0], (group_name(row[2]), ""), -row[1]) for row in lacking]
            ready = [row for row in ready if row[0] not in pending]
        kind_of = selector.kind_of
        keys = [(group_name(row[2]), kind_of(row[0]) if row[3] else "") for row in ready]
        if others := set(keys).difference(selector.entries):
            # A new group goes behind the groups that wait, and ahead of those that are served now.
            await self._add(await groups.named(self._db, self._queue, others, selector.now - 1e-4))
        entries = selector.entries
        for row, key in zip(ready, keys, strict=True):
            entries[key].ready.append((0 if ordered else -row[1], row[0]))

    async def _add_limiters(self, stored: dict[int, str]) -> list[int]:
        """Note jobs' `limiters` columns. Return the ids of the jobs that pass no gate."""
        selector = self._selector
        used = {job_id: found for job_id, text in stored.items() if (found := split(text))}
        selector.limiters |= stored
        selector.used |= used
        await self._limiters.load(selector.gates, used.values())
        pending = [] if len(used) == len(stored) else [each for each in stored if each not in used]
        if selector.limits.ordered:  # A job whose group is known keeps its place.
            return [each for each in pending if stored[each].startswith(PENDING_GROUP)]
        return pending

    async def _read_holders(self) -> None:
        """For a strict order: read the state of the job that last started in each group."""
        d, selector = self._db.dialect, self._selector
        entries = selector.entries.values()
        if not (
            by_holder := {entry.group.holder: entry for entry in entries if entry.group.holder}
        ):
            return
        # A job that was claimed only to derive its keys has not started.
        # One statement, so that a job moving between the tables is seen in exactly one of them.
        rows = await self._db.execute(
            f"""SELECT j.id, j.group_key, j.state, j.waits_for, j.limiters FROM {d.by_ids(d.job)}
                    AND j.queue = :queue AND j.claim > COALESCE(j.derived, 0)
                UNION ALL
                SELECT j.id, j.group_key, j.state, NULL, NULL FROM {d.by_ids(d.history)}
                    AND j.state = 'failed' AND j.dead_letter IS NULL""",
            {"ids": d.pack_ids(list(by_holder)), "queue": self._queue},
        )
        stored: dict[int, str] = {}
        for job_id, group, state, waits_for, limiters in rows:
            if waits_for == PARENTS:
                continue  # The step gives up its place, since its parents may be in this group.
            entry = by_holder[job_id]
            holding: Holding = "running" if state == "running" else "away"
            if state == "ready" or (state == "blocked" and is_lane(waits_for)):
                holding = "waiting"
                stored |= {} if limiters is None else {job_id: limiters}
            blocks = state != "failed" or selector.limits.failure_blocks
            if blocks and group_name(group) == entry.group.name:
                entry.holding = holding
        await self._add_limiters(stored)

    async def _read_lanes(self) -> None:
        selector, spare = self._selector, self._spare
        count = self._count + spare
        lanes, depth = selector.lanes_to_read(count, count + self._from_lines)
        if not lanes:
            return
        depth += spare // len(lanes) + bool(spare)
        keys = [lane(entry.group.digest, rank) for entry, rank in lanes]
        ids: dict[str, list[int]] = {key: [] for key in keys}
        stored = {}
        for key, job_id, limiters in await self._db.execute(
            *self._db.dialect.first_blocked(keys, depth)
        ):
            ids[key].append(job_id)
            if limiters is not None:
                stored[job_id] = limiters
        selector.misplaced += await self._add_limiters(stored)
        for key, (entry, rank) in zip(keys, lanes, strict=True):
            entry.parked = {**entry.parked, rank: sorted(ids[key])}
            if len(ids[key]) < depth:
                entry.emptied |= {rank}
            if stored or entry.group.limiters:
                kind = entry.group.limiters
                selector.misplaced += [each for each in ids[key] if selector.kind_of(each) != kind]


async def any_with_limiters(db: StoreConnection, queue: str, count: int) -> bool:
    """Whether any of the next `count` ready jobs has limiters, or lacks keys."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT 1 FROM (
                SELECT limiters FROM {d.job} AS j {d.using("job_ready")}
                WHERE state = 'ready' AND queue = :queue ORDER BY {d.claim_order} LIMIT :count
            ) AS head WHERE limiters IS NOT NULL LIMIT 1""",
        {"queue": queue, "count": count},
    )
    return bool(rows)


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


async def _ready(db: StoreConnection, queue: str, count: int, lock: str = "") -> Rows:
    d = db.dialect
    return await fetch(
        db,
        f"id, priority, group_key, limiters, {job_size(d)}",
        f"""FROM {d.job} AS j {d.using("job_ready")} WHERE state = 'ready' AND queue = :queue
            ORDER BY {d.claim_order} LIMIT :count {lock}""",
        {"queue": queue, "count": count},
    )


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
        if its_queue == queue and (entry := selector.entries.get((group_name(group), ""))):
            entry.barrier = min(entry.barrier, job_id)
    # A job may have been promoted, or edited out of its lane, since the ready jobs were read.
    seen = {row[0] for row in ready}
    ready = await _ready(db, queue, look)
    horizon = min((row[0] - 1 for row in ready if row[0] not in seen), default=math.inf)
    if len(ready) < look:
        return horizon
    last_id, priority, *_ = max(ready, key=lambda row: (-row[1], row[0]))
    less_urgent = await db.execute(
        f"""SELECT 1 FROM {d.job} AS j {d.using("job_ready")}
            WHERE state = 'ready' AND queue = :queue AND {d.less_urgent} LIMIT 1""",
        {"queue": queue, "priority": priority},
    )
    return 0 if less_urgent else min(horizon, last_id)
