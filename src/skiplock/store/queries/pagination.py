"""Paging through jobs in bounded time, however many there are and however few of them match.

Each statement reads a limited range of one index. When time runs out, the caller gets the jobs
found so far, and the id to resume from.
"""

from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.record import ENDED, State
from skiplock.store.queries import filters
from skiplock.store.queries.filters import LAST_ID, JobQuery, values_of

# The most entries of an index that `next_up` reads.
DEEPEST = 20_000


class Found(NamedTuple):
    ids: list[int]
    # The id to resume from, or None at the end. From `next_up`, 0 means only that there are more.
    resume: int | None


class _Budget:
    """Sizes each range by how long the last range took."""

    def __init__(self, count: int, seconds: float) -> None:
        self.reach = 2 * count + 10
        self._began = monotonic()
        self._until = self._began + seconds

    def goes_on(self) -> bool:
        took, self._began = (now := monotonic()) - self._began, now
        self.reach = min(int(self.reach * min(4, (self._until - now) / max(took, 1e-6))), 10**7)
        return self.reach > 10


async def newest(
    db: StoreConnection,
    wanted: JobQuery,
    place: int | None,
    count: int,
    seconds: float,
    indexed: bool,
) -> Found:
    """Find jobs, newest first. Only Skiplock's own tables are `indexed` by state."""
    d, budget = db.dialect, _Budget(count, seconds)
    found: list[int] = []
    before = place or LAST_ID
    while True:
        if wanted.ids is not None or wanted.workflow or wanted.digest:
            ids, resume = await filters.scan(db, wanted, before, filters.PAGE, descending=True)
        else:
            parts = _parts(d, wanted, indexed)
            ids, resume = await _scan_range(
                db, wanted, parts, before, budget.reach, count - len(found)
            )
        found += ids
        if len(found) > count:
            return Found(found[:count], found[count - 1])
        if resume is None or len(found) == count or not budget.goes_on():
            return Found(found, resume)
        before = resume


def _parts(d: Dialect, wanted: JobQuery, indexed: bool) -> list[tuple[str, str]]:
    """Each table that may have such jobs, with a FROM and a WHERE that give it in order of id."""
    parts = []
    for table in wanted.tables(d):
        if table == d.history and indexed and "completed" not in wanted.states:
            for state in sorted(wanted.states & ENDED):
                rows = f"{table} AS j {d.using(f'history_{state}')} WHERE state = '{state}'"
                parts += [(table, f"{rows} AND {part}") for part in d.history_parts]
        else:
            parts.append((table, f"{table} AS j {d.by_id} WHERE TRUE"))
    return parts


async def _scan_range(
    db: StoreConnection,
    wanted: JobQuery,
    parts: Sequence[tuple[str, str]],
    before: int,
    reach: int,
    count: int,
) -> tuple[list[int], int | None]:
    d = db.dialect
    if not parts:
        return [], None
    params = wanted.params(d) | {"before": before, "reach": reach, "count": count}
    floors = (
        f"(SELECT j.id FROM {rows} AND j.id < :before ORDER BY j.id DESC LIMIT 1 OFFSET :reach)"
        for _, rows in parts
    )
    [row] = await db.execute(f"SELECT {', '.join(floors)}", params)
    params["floor"] = floor = max(each or 0 for each in row)
    # One statement, so that a job moving between the tables is seen in exactly one of them.
    selects = (
        f"""SELECT id FROM (
                SELECT j.id FROM {rows} AND j.id < :before AND j.id >= :floor
                  AND {wanted.condition(d, table)} ORDER BY j.id DESC LIMIT :count
            ) AS part{n}"""
        for n, (table, rows) in enumerate(parts)
    )
    hits = await db.execute(" UNION ALL ".join(selects), params)
    ids = sorted([row[0] for row in hits], reverse=True)[:count]
    return await _matching(db, wanted, ids), ids[-1] if len(ids) == count else floor or None


async def _matching(db: StoreConnection, wanted: JobQuery, ids: list[int]) -> list[int]:
    kept = await wanted.sift(db, ids) if ids and wanted.reads_jobs else set(ids)
    return [each for each in ids if each in kept]


def _index_scans(d: Dialect, state: State, queue_count: int, indexed: bool) -> list[str]:
    """The SQL that follows the table's alias, for each index that has jobs in this state."""
    if not indexed:
        return ["ORDER BY j.id"]
    ready = f"{d.using('job_ready')} WHERE state = 'ready'"
    queues = [f"AND queue = {d.text(f':queue{n}')}" for n in range(queue_count)] or [""]
    due = f"{d.using('job_scheduled')} WHERE {d.scheduled} AND {d.due_at}"
    return {
        "ready": [
            *(f"{ready} {queue} ORDER BY queue, {d.claim_order}" for queue in queues),
            f"{due} <= {d.now} ORDER BY {d.due_at}",
        ],
        "scheduled": [f"{due} > {d.now} ORDER BY {d.due_at}"],
        "blocked": [f"{d.using('job_blocked')} WHERE waits_for IS NOT NULL ORDER BY waits_for, id"],
        "running": [f"{d.using('job_running')} WHERE state = 'running'"],
    }[state]


async def next_up(
    db: StoreConnection, wanted: JobQuery, count: int, seconds: float, indexed: bool
) -> Found:
    """The next jobs of one live state.

    There is no second page, because a position in a queue means nothing once jobs have left the
    queue.
    """
    d, budget = db.dialect, _Budget(count, seconds)
    [state] = wanted.states
    found: list[int] = []
    seen: set[int] = set()
    for scan in _index_scans(d, state, len(values_of(wanted.queue)), indexed):
        reach = 2 * count + 10
        while True:
            params = wanted.params(d) | {"reach": reach}
            head = await db.execute(f"SELECT j.id FROM {d.job} AS j {scan} LIMIT :reach", params)
            fresh = [id for (id,) in head if id not in seen]
            seen.update(fresh)
            select = f"SELECT j.id FROM {d.by_ids(d.job)}"
            rows = await db.execute(
                f"{select} AND {wanted.condition(d, d.job)}", params | {"ids": d.pack_ids(fresh)}
            )
            hits = list(filter({id for (id,) in rows}.__contains__, fresh))
            room = count - len(found)
            found += await _matching(db, wanted, hits[:room])
            if len(hits) <= room and len(head) < reach:
                break
            deeper = len(hits) <= room and budget.goes_on() and min(budget.reach, DEEPEST) > reach
            if len(found) == count or not deeper:
                return Found(found, 0)
            reach = min(budget.reach, DEEPEST)
    return Found(found, None)
