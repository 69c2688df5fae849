"""Keeping the ids of new jobs higher than the ids in history.

Copying the tables, as logical replication does, may leave the job table's sequence behind. The
usual repair sets the sequence from the job table alone, which is nearly empty.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import DatabaseBusy, SchemaError
from skiplock.store.queries.filters import last_id

# More ids than are given out between reading the sequence and setting it, so that the sequence
# never goes back.
MARGIN = 100_000


async def behind(db: StoreConnection) -> int | None:
    """The highest id in use if the sequence would give that id out again, or else None."""
    highest = await last_id(db)  # Read first, since both values only rise.
    last = await _last_given(db) if highest else None
    return highest if last is not None and last < highest else None


async def _last_given(db: StoreConnection) -> int | None:
    """The last id that the sequence gave out, or None if this role may not read it."""
    d = db.dialect
    if d.kind == "mysql":
        # MySQL's information_schema has it too, but up to a day late.
        [(_, definition)] = await db.execute(f"SHOW CREATE TABLE {d.job}")
        if found := re.search(r"AUTO_INCREMENT=(\d+)", definition):
            return int(found[1]) - 1
        return 0 if "ENGINE=" in definition else None  # Some SQL modes leave its options out.
    if d.kind == "sqlite":
        select = f"""SELECT MAX(COALESCE(MAX(seq), 0), (SELECT COALESCE(MAX(id), 0) FROM {d.job}))
            FROM sqlite_sequence WHERE name = '{d.job}'"""
    else:
        select = f"""SELECT CASE WHEN has_sequence_privilege(name, 'SELECT, USAGE')
                THEN COALESCE(pg_sequence_last_value(CAST(name AS regclass)), 0) END
            FROM {_sequence(d)} AS name"""
    return (await db.execute(select))[0][0]  # type: ignore[no-any-return]


def cause(d: Dialect, highest: int) -> str:
    return (
        f"The id sequence of {d.job} is behind the ids in use, which go up to {highest:,}, so new "
        "jobs get the ids of old ones."
    )


def remedy(d: Dialect, highest: int) -> list[str]:
    """The statements that advance the sequence."""
    first = highest + MARGIN
    if d.kind == "postgresql":
        return [f"SELECT setval({_sequence(d)}, {first})"]
    # An insert advances the sequence too, and needs no right to alter the table.
    return [
        f"INSERT INTO {d.job} (id, queue, payload) VALUES ({first}, '', '')",
        f"DELETE FROM {d.job} WHERE id = {first}",
    ]


async def keep_ahead(db: StoreConnection) -> bool:
    """Move the sequence past every id in use, and return whether it was behind."""
    if not await _is_behind(db):
        return False
    d = db.dialect
    async with db.transaction():
        await _lock_repair(db)
        duplicates = f"""SELECT id FROM {d.job} AS j
            WHERE (SELECT h.id FROM {d.history} AS h WHERE h.id = j.id) IS NOT NULL"""
        await _renumber(db, [job_id for (job_id,) in await db.execute(duplicates)])
        if highest := await behind(db):
            if not await _may_move(db):
                raise _not_allowed(d, highest)
            for statement in remedy(d, highest):
                await db.execute(statement)
    return True


async def _is_behind(db: StoreConnection) -> bool:
    if db.dialect.kind != "postgresql":
        return bool(await behind(db))
    # An enqueue must not wait for the history table, which VACUUM FULL may have locked. Workers
    # check again later.
    with suppress(DatabaseBusy):
        async with db.transaction():
            if not db.is_callers:
                await db.execute("SET LOCAL lock_timeout = '50ms'")
            await _keep_workflows_ahead(db)
            return bool(await behind(db))
    return False


async def keep_ahead_if_allowed(db: StoreConnection) -> None:
    with suppress(SchemaError):  # A worker's maintenance reports the problem.
        await keep_ahead(db)


async def _keep_workflows_ahead(db: StoreConnection) -> None:
    """Advance the workflow sequence on PostgreSQL. Elsewhere a sequence follows its table."""
    d = db.dialect
    await db.execute(
        f"""SELECT CASE
                WHEN NOT has_sequence_privilege(name, 'UPDATE') THEN NULL
                WHEN NOT has_sequence_privilege(name, 'SELECT, USAGE') THEN NULL
                WHEN COALESCE(pg_sequence_last_value(CAST(name AS regclass)), 0) < highest
                THEN setval(name, highest + {MARGIN}) END
            FROM pg_get_serial_sequence('{d.workflow}', 'id') AS name,
                 (SELECT MAX(id) AS highest FROM {d.workflow}) AS workflows"""
    )


async def renumber_duplicates(db: StoreConnection, ids: Sequence[int]) -> str | None:
    """Renumber ended jobs that have these live jobs' ids, so that the live jobs can end.

    Return a description of the problem, or None if no id was used twice.
    """
    d, params = db.dialect, {"ids": db.dialect.pack_ids(ids)}
    duplicates = f"""SELECT j.id FROM {d.by_ids(d.history)}
        AND (SELECT live.id FROM {d.job} AS live WHERE live.id = j.id) IS NOT NULL"""
    if not await db.execute(duplicates, params):
        return None
    async with db.transaction():
        await _lock_repair(db)
        rows = await db.execute(duplicates, params)
        await _renumber(db, [job_id for (job_id,) in rows])
        highest = await last_id(db)
        if not await _may_move(db):
            return str(_not_allowed(d, highest))
    await keep_ahead(db)
    return f"{cause(d, highest)} The sequence has been advanced."


async def _renumber(db: StoreConnection, ids: Sequence[int]) -> None:
    """Give ended jobs new ids. The live job keeps the id, since handles wait for the live job."""
    d = db.dialect
    if ids:
        await db.execute(
            d.by_ids(d.history).update(f"id = id + {d.typed(':step', 'int')}"),
            {"ids": d.pack_ids(ids), "step": await last_id(db) + MARGIN - min(ids)},
        )


async def _lock_repair(db: StoreConnection) -> None:
    d = db.dialect
    # This is not the first migration's row, because callers' transactions lock that row on MySQL.
    await db.execute(f"SELECT 1 FROM {d.migration} AS j WHERE skiplock_version = -2 {d.lock}")


async def _may_move(db: StoreConnection) -> bool:
    select = f"SELECT has_sequence_privilege({_sequence(db.dialect)}, 'UPDATE')"
    return db.dialect.kind != "postgresql" or bool((await db.execute(select))[0][0])


def _not_allowed(d: Dialect, highest: int) -> SchemaError:
    statement = "; ".join(remedy(d, highest))
    return SchemaError(
        f"{cause(d, highest)} This role may not change it. As its owner: {statement}"
    )


def _sequence(d: Dialect) -> str:
    return f"pg_get_serial_sequence('{d.job}', 'id')"
