"""Keeping the ids of new jobs ahead of history's.

A copy of the tables, as by logical replication, may leave the job table's sequence behind, and the
usual repair sets it from that table alone, which is nearly empty.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import DatabaseBusy, SchemaError
from skiplock.store.queries.filters import last_id

# More ids than are given out between a look at the sequence and its change, so it never goes back.
MARGIN = 100_000


async def behind(db: StoreConnection) -> int | None:
    """The highest id in use, if the sequence would give that out again."""
    highest = await last_id(db)  # First, since both only rise.
    last = await _last_given(db) if highest else None
    return highest if last is not None and last < highest else None


async def _last_given(db: StoreConnection) -> int | None:
    """None if this role may not see it."""
    d = db.dialect
    if d.kind == "mysql":
        # MySQL's information_schema has it too, but up to a day late.
        [(_, definition)] = await db.execute(f"SHOW CREATE TABLE {d.job}", {})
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
    return (await db.execute(select, {}))[0][0]  # type: ignore[no-any-return]


def cause(d: Dialect, highest: int) -> str:
    return (
        f"The id sequence of {d.job} is behind the ids in use, which go up to {highest:,}, so new "
        "jobs get the ids of old ones."
    )


def remedy(d: Dialect, highest: int) -> list[str]:
    """The statements that move the sequence on."""
    first = highest + MARGIN
    if d.kind == "postgresql":
        return [f"SELECT setval({_sequence(d)}, {first})"]
    # An insert moves it too, and needs no right to alter the table.
    return [
        f"INSERT INTO {d.job} (id, queue, payload) VALUES ({first}, '', '')",
        f"DELETE FROM {d.job} WHERE id = {first}",
    ]


async def keep_ahead(db: StoreConnection) -> bool:
    """Move the sequence past every id in use, and return whether it was behind."""
    if not await _look(db):
        return False
    d = db.dialect
    async with db.transaction():
        await _take_turn(db)
        twice = f"""SELECT id FROM {d.job} AS j
            WHERE (SELECT h.id FROM {d.history} AS h WHERE h.id = j.id) IS NOT NULL"""
        await _renumber(db, [job_id for (job_id,) in await db.execute(twice, {})])
        if highest := await behind(db):
            if not await _may_move(db):
                raise _not_allowed(d, highest)
            for statement in remedy(d, highest):
                await db.execute(statement, {})
    return True


async def _look(db: StoreConnection) -> bool:
    if db.dialect.kind != "postgresql":
        return bool(await behind(db))
    # An enqueue must not wait for history, which a VACUUM FULL may have. Workers look again.
    with suppress(DatabaseBusy):
        async with db.transaction():
            if not db.borrowed:
                await db.execute("SET LOCAL lock_timeout = '50ms'", {})
            await _keep_workflows_ahead(db)
            return bool(await behind(db))
    return False


async def keep_ahead_if_allowed(db: StoreConnection) -> None:
    with suppress(SchemaError):  # The upkeep reports it.
        await keep_ahead(db)


async def _keep_workflows_ahead(db: StoreConnection) -> None:
    """For PostgreSQL. Elsewhere a sequence follows its own table."""
    d = db.dialect
    await db.execute(
        f"""SELECT CASE
                WHEN NOT has_sequence_privilege(name, 'UPDATE') THEN NULL
                WHEN NOT has_sequence_privilege(name, 'SELECT, USAGE') THEN NULL
                WHEN COALESCE(pg_sequence_last_value(CAST(name AS regclass)), 0) < highest
                THEN setval(name, highest + {MARGIN}) END
            FROM pg_get_serial_sequence('{d.workflow}', 'id') AS name,
                 (SELECT MAX(id) AS highest FROM {d.workflow}) AS workflows""",
        {},
    )


async def make_way(db: StoreConnection, ids: Sequence[int]) -> str | None:
    """Let these live jobs move to history, if ended ones have their ids. Return what was wrong."""
    d, params = db.dialect, {"ids": db.dialect.pack_ids(ids)}
    twice = f"""SELECT j.id FROM {d.by_ids(d.history)}
        AND (SELECT live.id FROM {d.job} AS live WHERE live.id = j.id) IS NOT NULL"""
    if not await db.execute(twice, params):
        return None
    async with db.transaction():
        await _take_turn(db)
        rows = await db.execute(twice, params)
        await _renumber(db, [job_id for (job_id,) in rows])
        highest = await last_id(db)
        if not await _may_move(db):
            return str(_not_allowed(d, highest))
    await keep_ahead(db)
    return f"{cause(d, highest)} It has been moved on."


async def _renumber(db: StoreConnection, ids: Sequence[int]) -> None:
    """Give ended jobs other ids, since anyone who waits on a handle waits for the live job."""
    d = db.dialect
    if ids:
        await db.execute(
            d.by_ids(d.history).update(f"id = id + {d.typed(':step', 'int')}"),
            {"ids": d.pack_ids(ids), "step": await last_id(db) + MARGIN - min(ids)},
        )


async def _take_turn(db: StoreConnection) -> None:
    d = db.dialect
    # Not the first migration's row, which callers' transactions lock on MySQL.
    await db.execute(f"SELECT 1 FROM {d.migration} AS j WHERE skiplock_version = -2 {d.lock}", {})


async def _may_move(db: StoreConnection) -> bool:
    select = f"SELECT has_sequence_privilege({_sequence(db.dialect)}, 'UPDATE')"
    return db.dialect.kind != "postgresql" or bool((await db.execute(select, {}))[0][0])


def _not_allowed(d: Dialect, highest: int) -> SchemaError:
    statement = "; ".join(remedy(d, highest))
    return SchemaError(
        f"{cause(d, highest)} This role may not change it. As its owner: {statement}"
    )


def _sequence(d: Dialect) -> str:
    return f"pg_get_serial_sequence('{d.job}', 'id')"
