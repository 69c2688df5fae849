"""Reading jobs."""

from collections.abc import Collection, Sequence
from itertools import starmap
from operator import attrgetter

from skiplock.db.connection import NO_PARAMS, Params, StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.record import Record

# On MySQL the column has a value even before the first claim.
STARTED_AT = "CASE WHEN j.claim > 0 THEN j.started_at END"
# Whether a job must be admitted under limiters. See `StoredUses` for the other values.
HAS_LIMITERS = "(limiters IS NOT NULL AND SUBSTR(limiters, 1, 1) = '[')"


def _shared_columns(
    d: Dialect, payload: str, started_at: str, claim: str, key_seed: str, micros: bool = False
) -> str:
    time = d.micros if micros else d.epoch
    return f"""
        j.id, j.task, {payload}, j.priority, j.options, j.headers, j.errors, j.failures,
        {time("j.created_at")}, COALESCE({time("j.run_at")}, 0), {time(started_at)},
        j.queue, {claim}, j.group_key, j.origin, {key_seed}, j.limiters"""


def live_columns(
    d: Dialect,
    payload: str,
    started_at: str,
    claim: str = "j.claim",
    key_seed: str = "j.key_seed",
    *,
    micros: bool = False,
) -> str:
    """A `Record`'s leading fields, in order. With `micros`, three times are in microseconds."""
    return f"""{_shared_columns(d, payload, started_at, claim, key_seed, micros)},
        {d.epoch("j.deadline")}, j.rescues, j.open_starts, j.cancelling"""


def live_state(d: Dialect) -> str:
    """A job that is due counts as ready, even before a worker has promoted it."""
    return f"CASE WHEN j.state = 'scheduled' AND j.run_at <= {d.now} THEN 'ready' ELSE j.state END"


def _whole(d: Dialect, table: str, payload: str, result: str) -> str:
    stored = (payload, STARTED_AT, "j.claim", "j.key_seed")
    if table == d.job:
        return f"{live_columns(d, *stored)}, {live_state(d)}, NULL, NULL, NULL"
    return f"""{_shared_columns(d, *stored)}, NULL, 0, 0, FALSE,
        j.state, {result}, {d.epoch("j.finished_at")}, j.dead_letter"""


async def get(db: StoreConnection, job_id: int) -> Record | None:
    return next(iter(await get_many(db, [job_id])), None)


async def get_many(db: StoreConnection, ids: Sequence[int], largest: int = 0) -> list[Record]:
    """With `largest`, a payload or a result of more bytes is read as empty."""
    d = db.dialect
    payload, result = (
        f"CASE WHEN {d.size(column)} > {largest} THEN '' ELSE {column} END" if largest else column
        for column in ("j.payload", "j.result")
    )
    # One statement, so that a job moving between the tables is seen in exactly one of them.
    parts = (
        f"""SELECT {_whole(d, table, d.raw(payload), result)}
            FROM {d.by_ids(table)}"""
        for table in (d.job, d.history)
    )
    rows = await db.execute(" UNION ALL ".join(parts), {"ids": d.pack_ids(ids)})
    return sorted(starmap(Record, rows), key=attrgetter("id"))


async def lock(
    db: StoreConnection,
    ids: Sequence[int],
    lock: str,
    condition: str = "TRUE",
    params: Params = NO_PARAMS,
    table: str | None = None,
) -> list[Record]:
    """Lock live jobs, or those of another `table`, and read them without payloads or results."""
    d = db.dialect
    if lock and db.is_callers and d.kind == "mysql":
        # Under REPEATABLE READ, locking an id that is not there would lock the gap around it, and
        # stop every insert into that table until the caller commits.
        ended = await _present(db, d.history, ids)
        ids = [job_id for job_id in ids if (job_id in ended) == (table == d.history)]
    rows = await db.execute(
        f"""SELECT {_whole(d, table or d.job, "''", "NULL")}
            FROM {d.by_ids(table or d.job)} AND {condition} {lock}""",
        {**params, "ids": d.pack_ids(sorted(ids))},
    )
    return list(starmap(Record, rows))


async def now(db: StoreConnection) -> float:
    d = db.dialect
    return float((await db.execute(f"SELECT {d.epoch(d.now)}"))[0][0])


async def is_live(db: StoreConnection, job_id: int) -> bool:
    select = f"SELECT 1 FROM {db.dialect.job} AS j WHERE id = :id"
    return bool(await db.execute(select, {"id": job_id}))


async def live_among(db: StoreConnection, ids: Sequence[int]) -> set[int]:
    return await _present(db, db.dialect.job, ids)


async def never_started(db: StoreConnection, found: Collection[Record], lock: str = "") -> set[int]:
    """The ids of the jobs that have had no claim, other than one to derive their keys."""
    d, claimed = db.dialect, [each.id for each in found if each.claim and each.limiters]
    select = f"SELECT j.id FROM {d.by_ids(d.job)} AND j.claim = j.derived {lock}"
    rows = await db.execute(select, {"ids": d.pack_ids(sorted(claimed))}) if claimed else ()
    return {each.id for each in found if not each.claim} | {row[0] for row in rows}


async def kept_among(db: StoreConnection, ids: Sequence[int]) -> set[int]:
    """The ids among these that are live or in history."""
    d = db.dialect
    parts = (f"SELECT j.id FROM {d.by_ids(table)}" for table in (d.job, d.history))
    return {row[0] for row in await db.execute(" UNION ALL ".join(parts), {"ids": d.pack_ids(ids)})}


async def _present(db: StoreConnection, table: str, ids: Sequence[int]) -> set[int]:
    d = db.dialect
    select = f"SELECT j.id FROM {d.by_ids(table)}"
    return {row[0] for row in await db.execute(select, {"ids": d.pack_ids(ids)})} if ids else set()


async def standing_claims(db: StoreConnection, ids: Sequence[int]) -> dict[tuple[int, int], bool]:
    """Map the (id, claim) of each of these jobs that is running to whether to cancel it."""
    d = db.dialect
    select = f"SELECT j.id, j.claim, j.cancelling FROM {d.by_ids(d.job)} AND j.worker <> 0"
    rows = await db.execute(select, {"ids": d.pack_ids(ids)})
    return {(job_id, claim): bool(cancelling) for job_id, claim, cancelling in rows}


async def completed_claims(db: StoreConnection, ids: Sequence[int]) -> set[tuple[int, int]]:
    """The (id, claim) that completed each of these jobs, where history has one."""
    d = db.dialect
    select = f"SELECT j.id, j.claim FROM {d.by_ids(d.history)} AND j.state = 'completed'"
    rows = await db.execute(select, {"ids": d.pack_ids(ids)})
    return {(job_id, claim) for job_id, claim in rows}
