"""Installing pgmq, its queues and their triggers, where they are missing."""

import zlib
from collections.abc import Iterable

from skiplock.db.connection import StoreConnection
from skiplock.errors import MissingExtra
from skiplock.store.migrate import LOCK_TIMEOUT
from skiplock.store.pgmq.source import PgmqSource
from skiplock.store.pgmq.tables import PgmqTables


async def needed(db: StoreConnection, sources: Iterable[PgmqSource], *, may_change: bool) -> bool:
    """Whether `install` has something to do. Raises if a queue is missing and must stay so."""
    for source in sources:
        if not may_change:
            await source.tables.require(db)
        elif not await source.tables.exist(db) or await _lacks_trigger(db, source):
            return True
    return False


async def install(db: StoreConnection, sources: Iterable[PgmqSource]) -> None:
    for source in sources:
        if not await needed(db, [source], may_change=True):
            continue
        async with db.transaction():
            await db.execute(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s'", {})
            key = zlib.crc32(b"skiplock pgmq")
            await db.execute(f"SELECT CAST(pg_advisory_xact_lock({key}) AS text)", {})
            await _install_pgmq(db)
            name = {"name": source.tables.name}
            if not await source.tables.exist(db):
                await db.execute("SELECT CAST(pgmq.create(CAST(:name AS text)) AS text)", name)
            if await _lacks_trigger(db, source):
                await db.execute(
                    "SELECT CAST(pgmq.enable_notify_insert(CAST(:name AS text)) AS text)", name
                )


async def empty(db: StoreConnection, sources: Iterable[PgmqSource]) -> None:
    """For tests: delete every message."""
    for source in sources:
        if await source.tables.exist(db):
            for table in (source.tables.live, source.tables.archive):
                await db.execute(f"DELETE FROM {table}", {})


async def _install_pgmq(db: StoreConnection) -> None:
    if await _has_function(db, "create"):
        return
    if await db.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'pgmq'", {}):
        await db.execute(
            """DO $$ BEGIN CREATE EXTENSION pgmq;
               EXCEPTION WHEN insufficient_privilege THEN NULL; END $$""",
            {},
        )
        if await _has_function(db, "create"):
            return
    try:
        from pgmq.install import get_embedded_install_sql
    except ImportError:
        raise MissingExtra("Installing pgmq without its extension", "pgmq") from None
    # As a value, since a statement with parameters can be only one, and has its colons rewritten.
    await db.execute(
        "SELECT length(set_config('skiplock.script', :script, true))",
        {"script": get_embedded_install_sql()},
    )
    await db.execute("DO $$ BEGIN EXECUTE current_setting('skiplock.script'); END $$", {})


async def _has_function(db: StoreConnection, name: str) -> bool:
    return bool(
        await db.execute(
            """SELECT 1 FROM pg_catalog.pg_proc AS p
               JOIN pg_catalog.pg_namespace AS n ON n.oid = p.pronamespace
               WHERE n.nspname = 'pgmq' AND p.proname = :name""",
            {"name": name},
        )
    )


async def _lacks_trigger(db: StoreConnection, source: PgmqSource) -> bool:
    if not source.options.notify or await notifies(db, source.tables):
        return False
    is_owner = f"""SELECT 1 FROM pg_catalog.pg_class
        WHERE oid = CAST('{source.tables.live}' AS regclass) AND pg_has_role(relowner, 'USAGE')"""
    if not (await _may_use_triggers(db, "INSERT") and await db.execute(is_owner, {})):
        return False
    # pgmq's trigger looks for the queue under its table's name, so a mixed-case one never fires.
    return bool(
        await db.execute(
            "SELECT 1 FROM pgmq.meta WHERE queue_name = :name", {"name": source.tables.name}
        )
    )


async def _may_use_triggers(db: StoreConnection, right: str) -> bool:
    allowed = "SELECT 1 WHERE has_table_privilege('pgmq.notify_insert_throttle', :right)"
    return await _has_function(db, "enable_notify_insert") and bool(
        await db.execute(allowed, {"right": right})
    )


async def notifies(db: StoreConnection, t: PgmqTables) -> bool:
    """pgmq keeps the trigger's row in an unlogged table, so a crash of the server turns it off."""
    return await _may_use_triggers(db, "SELECT") and bool(
        await db.execute(
            "SELECT 1 FROM pgmq.notify_insert_throttle WHERE queue_name = :name", {"name": t.name}
        )
    )
