"""Claiming ready jobs for one worker."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.record import Record
from skiplock.store.lists import MOST_CHARACTERS, fetch_items
from skiplock.store.records import HAS_LIMITERS, live_columns

_BEYOND_PRIORITIES = 2**31 - 1

# A `Record` that is decoded straight from a JSON array, with no list for the garbage collector to
# track. It checks no type, so that a bad row cannot fail the claim.
_DEFAULTS = dict(
    zip(Record.__struct_fields__[::-1], Record.__struct_defaults__[::-1], strict=False)
)
JsonRecord: Any = msgspec.defstruct(
    "JsonRecord",
    [(name, Any, _DEFAULTS.get(name)) for name in Record.__struct_fields__],
    bases=(Record,),
    module=__name__,
    array_like=True,
)
_ITEMS = list[JsonRecord | dict[str, int]]


async def claim(
    db: StoreConnection,
    worker: int,
    queue: str,
    count: int,
    size: int,
    positions: Mapping[int, int],
    *,
    admitted: bool = False,
) -> list[Record]:
    """Claim up to `count` jobs, most urgent first, stopping once they pass `size` bytes.

    For each priority in `positions` the scan resumes after the given id, so it skips the dead index
    entries of earlier claims. A queue with limits gives no jobs, unless `admitted` is set. A job
    that has its keys for a limiter is never claimed here.
    """
    d = db.dialect
    params: dict[str, object] = {"worker": worker, "queue": queue, "count": count}
    ready = f"state = 'ready' AND queue = :queue AND NOT {HAS_LIMITERS}"
    if not admitted:
        # Workers learn of a pause or a limit within a second. This check applies it at once.
        is_closed = f"SELECT {d.paused} OR limited FROM {d.queue} WHERE name = :queue"
        ready += f" AND ({is_closed}) IS NOT TRUE"
    if d.kind == "postgresql":
        records = await _claim_at_once(db, ready, params, size, positions)
    else:
        # SQLite leaves no dead entries to skip.
        resume = await _resume(db, params, positions) if positions and d.kind == "mysql" else ""
        chosen = f"""{d.job} AS j {d.using("job_ready")} WHERE {ready} {resume}
            ORDER BY {d.claim_order} LIMIT :count {d.skip_locked}"""
        records = await _claim_in_steps(db, chosen, "", params, size // count, size)
    records.sort(key=attrgetter("id"))
    records.sort(key=attrgetter("priority"), reverse=True)
    return records


async def take(db: StoreConnection, worker: int, ids: Sequence[int]) -> list[Record]:
    """Claim the jobs that this transaction has locked, in the order given."""
    d = db.dialect
    by_ids = d.by_ids(d.job)
    params: dict[str, object] = {"worker": worker, "ids": d.pack_ids(ids)}
    unparked = ", waits_for = NULL"
    if d.kind == "postgresql":
        update = by_ids.update(_mark_running(_next_key_seed(d), d.now) + unparked)
        rows = await db.execute(f"{update} RETURNING {_claimed(d)}", params)
        records = list(starmap(Record, rows))
    else:
        records = await _claim_in_steps(
            db, str(by_ids), unparked, params, MOST_CHARACTERS, math.inf
        )
    by_id = {record.id: record for record in records}
    return [by_id[job_id] for job_id in ids]


def job_size(d: Dialect) -> str:
    return " + ".join(map(d.size, ("payload", "headers", "errors")))


def _mark_running(key_seed: str, now: str) -> str:
    # The seed is assigned first, since MySQL would otherwise compute it from the new claim.
    return f"""key_seed = {key_seed}, state = 'running', worker = :worker,
        claim = claim + 1, started_at = {now}"""


def _next_key_seed(d: Dialect) -> str:
    """See `Record.key_seed`."""
    first = "0" if d.has_old_workers else "CASE WHEN j.claim = 0 THEN 1 ELSE 0 END"
    return f"j.key_seed | {first}"


def _claimed(d: Dialect) -> str:
    return live_columns(d, "j.payload", "j.started_at")


async def _claim_at_once(
    db: StoreConnection,
    ready: str,
    params: dict[str, object],
    size: int,
    positions: Mapping[int, int],
) -> list[Record]:
    """Claim in one statement, on PostgreSQL."""
    d = db.dialect
    priorities = sorted(positions, reverse=True)
    ranks = [-priority for priority in priorities]
    rows = await db.execute(
        _claim_sql(d, d.now, _next_key_seed(d), ready),
        params
        | {
            "size": size,
            "ranks": d.pack_ids([-_BEYOND_PRIORITIES, *ranks]),
            "afters": d.pack_ids([0, *(positions[priority] for priority in priorities)]),
            "ends": d.pack_ids([*ranks, _BEYOND_PRIORITIES]),
        },
    )
    return list(starmap(Record, rows))


@lru_cache(maxsize=64)
def _claim_sql(d: Dialect, now: str, key_seed: str, ready: str) -> str:
    """`now` is a parameter for the cache's sake, since a test may move the clock."""
    # The positions split the index into ranges, each from one position to the next priority that
    # has a position. ARRAY(...) is evaluated once, so LIMIT cannot be applied a second time.
    return f"""UPDATE {d.job} AS j SET {_mark_running(key_seed, now)}
        WHERE j.ctid = ANY(ARRAY(
            SELECT ctid FROM (
                SELECT ctid, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS size_before
                FROM (
                    SELECT found.ctid, found.size
                    FROM unnest(
                        CAST(:ranks AS int[]), CAST(:afters AS bigint[]), CAST(:ends AS int[])
                    ) AS stretch(rank, after, next_rank),
                    LATERAL (
                        SELECT ctid, {job_size(d)} AS size FROM {d.job}
                        WHERE {ready}
                          AND (-priority, id) > (stretch.rank, stretch.after)
                          AND -priority < stretch.next_rank
                        ORDER BY {d.claim_order} LIMIT :count {d.skip_locked}
                    ) AS found
                    LIMIT :count
                ) AS locked
            ) AS sized
            WHERE size_before < :size
        ))
        RETURNING {_claimed(d)}"""


async def _claim_in_steps(
    db: StoreConnection, chosen: str, also: str, params: dict[str, object], share: int, size: float
) -> list[Record]:
    """Claim by a locking read and then an update, on MySQL and SQLite."""
    d = db.dialect
    key_seed = _next_key_seed(d)  # Once, so that the read and the write agree.
    marks = _mark_running(key_seed, d.instant(":now")) + also
    after = d.now, "j.claim + 1", key_seed
    # Times come as integers, since writing floats as text was half of SQLite's work on this read.
    record = f"JSON_ARRAY({live_columns(d, 'j.payload', *after, micros=True)})"
    async with db.transaction():
        # A job within its equal share of the bytes is read whole. For a larger job, only its size
        # is read.
        found = await fetch_items(
            db,
            f"""SELECT CASE WHEN {job_size(d)} <= :share THEN {record}
                            ELSE JSON_OBJECT('id', id, 'size', {job_size(d)}) END AS item
                FROM {chosen}""",
            params | {"share": min(share, MOST_CHARACTERS)},
            _ITEMS,
        )
        records: list[Record] = found
        if dict in set(map(type, found)):
            columns = live_columns(d, d.raw("j.payload"), *after, micros=True)
            large = d.pack_ids(_within(size, found))
            rows = await db.execute(f"SELECT {columns} FROM {d.by_ids(d.job)}", {"ids": large})
            records = [*(each for each in found if type(each) is not dict), *starmap(Record, rows)]
        if records:
            # The time of the read is stored, so that the handler and the row show the same start.
            now = (records[0].started_at or 0) / 1e6
            params |= {"ids": d.pack_ids([each.id for each in records]), "now": now}
            await db.execute(d.by_ids(d.job).update(marks), params)
    for each in records:
        each.created_at = (each.created_at or 0) / 1e6
        each.run_at /= 1e6
        each.started_at = now
    return records


async def _resume(
    db: StoreConnection, params: dict[str, object], positions: Mapping[int, int]
) -> str:
    """The condition that skips jobs before the positions. Its values are added to `params`."""
    d = db.dialect
    params["lowest"] = lowest = min(positions)
    # InnoDB scans past the end of a range until it meets a live entry. So even an empty range of
    # more urgent jobs would cross all the dead entries, unless it is read backwards.
    more_urgent = await db.execute(
        f"""SELECT 1 FROM {d.job} AS j {d.using("job_ready")}
            WHERE state = 'ready' AND queue = :queue AND priority > :lowest
            ORDER BY priority, id DESC LIMIT 1""",
        params,
    )
    condition = "" if more_urgent else "AND priority <= :lowest"
    for n, priority in enumerate(positions if more_urgent else [lowest]):
        condition += f" AND (priority <> :p{n} OR (priority = :p{n} AND id > :after{n}))"
        params |= {f"p{n}": priority, f"after{n}": positions[priority]}
    return condition


def _within(size: float, found: list[Any]) -> list[int]:
    """Truncate `found` where its large jobs pass `size`. Return the ids of the large jobs kept."""
    large: list[int] = []
    for index, row in enumerate(found):
        if type(row) is dict:
            large.append(row["id"])
            if (size := size - row["size"]) <= 0:
                del found[index + 1 :]
                break
    return large
