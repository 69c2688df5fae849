"""Taking ready jobs for one worker."""

from collections.abc import Mapping
from itertools import accumulate
from operator import attrgetter

from skiplock.job import Record
from skiplock.store.connection import Connection
from skiplock.store.dialects.dialect import Dialect
from skiplock.store.records import live_columns

_BEYOND_PRIORITIES = 2**31 - 1


async def claim(
    db: Connection, worker: int, queue: str, count: int, size: int, positions: Mapping[int, int]
) -> list[Record]:
    """Claim up to `count` jobs, most urgent first, stopping once they pass `size` bytes.

    For each priority in `positions` the scan resumes after the given id, which spares it the dead
    index entries of earlier claims.
    """
    params: dict[str, object] = {"worker": worker, "queue": queue, "count": count}
    if db.dialect.kind == "postgresql":
        records = await _claim_at_once(db, params, size, positions)
    else:
        records = await _claim_in_steps(db, params, size, positions)
    records.sort(key=attrgetter("id"))
    records.sort(key=attrgetter("priority"), reverse=True)
    return records


def _size(d: Dialect) -> str:
    return " + ".join(map(d.size, ("payload", "headers", "errors")))


def _mark_running(d: Dialect) -> str:
    return f"state = 'running', worker = :worker, claim = claim + 1, started_at = {d.now}"


async def _claim_at_once(
    db: Connection, params: dict[str, object], size: int, positions: Mapping[int, int]
) -> list[Record]:
    d = db.dialect
    # The positions cut the index into stretches, each from one position to the next priority
    # that has one. ARRAY(...) is evaluated once, so LIMIT cannot be applied a second time.
    priorities = sorted(positions, reverse=True)
    ranks = [-priority for priority in priorities]
    rows = await db.execute(
        f"""UPDATE {d.job} AS j SET {_mark_running(d)}
            WHERE j.id = ANY(ARRAY(
                SELECT id FROM (
                    SELECT id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS size_before
                    FROM (
                        SELECT found.id, found.size
                        FROM unnest(
                            CAST(:ranks AS int[]), CAST(:afters AS bigint[]), CAST(:ends AS int[])
                        ) AS stretch(rank, after, next_rank),
                        LATERAL (
                            SELECT id, {_size(d)} AS size FROM {d.job}
                            WHERE state = 'ready' AND queue = :queue
                              AND (-priority, id) > (stretch.rank, stretch.after)
                              AND -priority < stretch.next_rank
                            ORDER BY {d.claim_order} LIMIT :count {d.skip_locked}
                        ) AS found
                        LIMIT :count
                    ) AS locked
                ) AS sized
                WHERE size_before < :size
            ))
            RETURNING {live_columns(d)}""",
        params
        | {
            "size": size,
            "ranks": d.pack_ids([-_BEYOND_PRIORITIES, *ranks]),
            "afters": d.pack_ids([0, *(positions[priority] for priority in priorities)]),
            "ends": d.pack_ids([*ranks, _BEYOND_PRIORITIES]),
        },
    )
    return [Record(*row) for row in rows]


async def _claim_in_steps(
    db: Connection, params: dict[str, object], size: int, positions: Mapping[int, int]
) -> list[Record]:
    d = db.dialect
    resume = ""
    if d.kind == "mysql":  # SQLite leaves no dead entries to skip.
        for n, (priority, after) in enumerate(positions.items()):
            resume += f" AND (priority <> :p{n} OR (priority = :p{n} AND id > :after{n}))"
            params |= {f"p{n}": priority, f"after{n}": after}
    async with db.transaction():
        found = await db.execute(
            f"""SELECT id, {_size(d)} FROM {d.job} AS j {d.using("job_ready")}
                WHERE state = 'ready' AND queue = :queue {resume}
                ORDER BY {d.claim_order} LIMIT :count {d.skip_locked}""",
            params,
        )
        if not found:
            return []
        sizes_before = accumulate((row[1] for row in found), initial=0)
        ids = [row[0] for row, before in zip(found, sizes_before, strict=False) if before < size]
        source, condition = d.by_ids(d.job)
        params["ids"] = d.pack_ids(ids)
        await db.execute(f"UPDATE {source} SET {_mark_running(d)} WHERE {condition}", params)
        rows = await db.execute(f"SELECT {live_columns(d)} FROM {source} WHERE {condition}", params)
    return [Record(*row) for row in rows]
