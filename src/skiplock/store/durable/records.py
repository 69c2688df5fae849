"""Writing and reading jobs' records. Only the claim that holds a job can write them.

A write locks the job's row. So a rescue comes either before the write, which then fails, or after
its commit, and the next claim reads the record.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import lru_cache
from itertools import starmap
from operator import attrgetter

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect, Reach, insert_select
from skiplock.errors import ClaimLost
from skiplock.model.durable.records import TAG_LENGTH, DurableRecord
from skiplock.model.record import Record
from skiplock.store.lists import batches, column_types, write_rows

_COLUMNS = column_types(DurableRecord, without="written_at")
_COPIED = "claim", "began", "title", "arguments", "value", "secret", "place"
_READ = """j.job, j.claim, j.skiplock_name, j.began, j.title, j.arguments, j.value, j.secret,
    NULL, NULL, j.written_at"""
_size = attrgetter("size")

KIND = "SUBSTR(j.skiplock_name, 1, 1)"
TAG = f"SUBSTR(j.skiplock_name, 2, {TAG_LENGTH})"


def of_jobs(d: Dialect) -> Reach:
    return d.by_column(d.job_record, "job", "record_job")


# Few records come at a time, so `PackedRows` would cost more than it saves.
@lru_cache(maxsize=64)
def _insert_sql(d: Dialect, clock: str, *, checks_claims: bool) -> str:
    """`clock` is `d.now`, which a test may move."""
    now, rows = d.epoch(clock), d.rows(_COLUMNS)
    values = {"job": "r.id", "skiplock_name": "r.name", "written_at": now}
    values |= {name: f"r.{name}" for name in _COPIED} | {"check_at": f"{now} + r.check_in"}
    if not checks_claims:
        return insert_select(d.job_record, values, f"FROM {rows}")
    held = d.jobs_beside(rows, "j.claim = r.claim AND j.worker <> 0", d.skip_locked)
    statement = insert_select(d.job_record, values | {"job": "j.id"}, held)
    if d.kind == "postgresql":
        return f"WITH new AS ({statement} RETURNING 1) SELECT NULL, count(*) FROM new"
    return statement


async def insert(db: StoreConnection, found: Sequence[DurableRecord]) -> None:
    """The caller has checked the claims, and keeps them from changing."""
    await write_rows(db, _insert_sql(db.dialect, db.dialect.now, checks_claims=False), found, _size)


async def insert_at_once(db: StoreConnection, found: Sequence[DurableRecord]) -> bool:
    """Check the claims and insert in one statement. Return False if any record may be left out."""
    d = db.dialect
    if next(batches(found, _size)) is not found:
        return False
    reply = await db.execute(_insert_sql(d, d.now, checks_claims=True), {"rows": d.pack(found)})
    if d.kind == "sqlite":
        return bool((await db.execute("SELECT changes()"))[0][0] == len(found))
    return bool(reply[0][1] == len(found))


async def lock_job(db: StoreConnection, job: Record) -> None:
    d = db.dialect
    held = f"SELECT 1 FROM {d.job} AS j WHERE id = :id AND claim = :claim AND worker <> 0 {d.lock}"
    if not await db.execute(held, {"id": job.id, "claim": job.claim}):
        raise ClaimLost(f"Job {job.id} has ended, or another worker has taken it over.")


async def once(
    db: StoreConnection,
    job: Record,
    names: Sequence[str],
    make: Callable[[StoreConnection], Awaitable[DurableRecord | None]] | None = None,
) -> DurableRecord | None:
    """Return the record with one of these names, or else store the one that `make` returns.

    The writes of `make` commit with its record, so this is safe to repeat after a lost reply.
    """
    async with db.transaction():
        await lock_job(db, job)
        if found := await named(db, job, names):
            return found
        if made := make and await make(db):
            await insert(db, [made])
        return made


async def named(db: StoreConnection, job: Record, names: Sequence[str]) -> DurableRecord | None:
    """Any record of this job that has one of these names."""
    params = {f"name{n}": name for n, name in enumerate(names)}
    rows = await db.execute(
        f"""SELECT {_READ} FROM {db.dialect.job_record} AS j
            WHERE job = :job AND skiplock_name IN ({", ".join(f":{name}" for name in params)})""",
        {"job": job.id, **params},
    )
    return DurableRecord(*rows[0]) if rows else None


async def read(db: StoreConnection, job: int, tag: str) -> list[DurableRecord]:
    select = f"SELECT {_READ} FROM {db.dialect.job_record} AS j WHERE job = :job AND {TAG} = :tag"
    return list(starmap(DurableRecord, await db.execute(select, {"job": job, "tag": tag})))


async def read_range(
    db: StoreConnection, job: int, after: str, before: str, count: int
) -> list[DurableRecord]:
    """A job's first records with names between these two."""
    rows = await db.execute(
        f"""SELECT {_READ} FROM {db.dialect.job_record} AS j
            WHERE job = :job AND skiplock_name > :after AND skiplock_name < :before
            ORDER BY skiplock_name LIMIT :count""",
        {"job": job, "after": after, "before": before, "count": count},
    )
    return list(starmap(DurableRecord, rows))


async def of_kinds(
    db: StoreConnection, jobs: Collection[int], kinds: str = "", *, whole: bool = False
) -> list[DurableRecord]:
    """These jobs' records of some kinds, or of all. Unless `whole`, only their names are read."""
    d = db.dialect
    columns = _READ if whole else "j.job, j.claim, j.skiplock_name, j.began"
    wanted = f"AND {KIND} IN ({', '.join(map(repr, kinds))})" if kinds else ""
    select = f"SELECT {columns} FROM {of_jobs(d)} {wanted}"
    rows = await db.execute(select, {"ids": d.pack_ids(sorted(jobs))}) if jobs else ()
    return list(starmap(DurableRecord, rows))


async def delete(db: StoreConnection, tags: Collection[tuple[int, str]]) -> None:
    """Delete all records with these jobs' ids and tags."""
    d = db.dialect
    source, condition = of_jobs(d)
    pairs = "CONCAT(j.job, ' ', {})" if d.kind == "mysql" else "(j.job || ' ' || {})"
    by_pair = d.among(pairs.format(TAG), ":pairs")
    if tags:
        ids = d.pack_ids(sorted({job for job, _ in tags}))
        listed = d.pack([f"{job} {tag}" for job, tag in tags])
        await db.execute(
            d.delete(source, f"{condition} AND {by_pair}"), {"ids": ids, "pairs": listed}
        )
