"""Installing pgmq, its queues and their triggers, where they are missing."""

import zlib

from skiplock.db.connection import StoreConnection
from skiplock.errors import MissingExtra
from skiplock.store.migrate import LOCK_TIMEOUT
from skiplock.store.pgmq.tables import PgmqTables


async def needed(db: StoreConnection, t: PgmqTables, *, notify: bool) -> bool:
    await t.require_current(db)
    return not await t.exist(db) or (notify and await _lacks_trigger(db, t))


async def install(db: StoreConnection, t: PgmqTables, *, notify: bool) -> None:
    if not await needed(db, t, notify=notify):
        return
    async with db.transaction():
        await db.execute(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s'")
        key = zlib.crc32(b"skiplock pgmq")
        await db.execute(f"SELECT CAST(pg_advisory_xact_lock({key}) AS text)")
        await _install_pgmq(db)
        call = "SELECT CAST(pgmq.{}(CAST(:name AS text)) AS text)".format
        if not await t.exist(db):
            await db.execute(call("create"), {"name": t.name})
            await t.require_current(db)  # An error also undoes the installation.
        if notify and await _lacks_trigger(db, t):
            await db.execute(call("enable_notify_insert"), {"name": t.name})


async def _install_pgmq(db: StoreConnection) -> None:
    if await _has_function(db, "create"):
        return
    if await db.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'pgmq'"):
        await db.execute(
            """DO $$ BEGIN CREATE EXTENSION pgmq;
               EXCEPTION WHEN insufficient_privilege THEN NULL; END $$"""
        )
        if await _has_function(db, "create"):
            return
    try:
        from pgmq.install import get_embedded_install_sql
    except ImportError:
        raise MissingExtra("Installing pgmq without its extension", "pgmq") from None
    # The script is sent as a value, since a query with parameters can hold only one statement, and
    # its colons would be read as placeholders.
    select = "SELECT length(set_config('skiplock.script', :script, true))"
    await db.execute(select, {"script": get_embedded_install_sql()})
    await db.execute("DO $$ BEGIN EXECUTE current_setting('skiplock.script'); END $$")


async def _has_function(db: StoreConnection, name: str) -> bool:
    select = """SELECT 1 FROM pg_catalog.pg_proc AS p
        JOIN pg_catalog.pg_namespace AS n ON n.oid = p.pronamespace
        WHERE n.nspname = 'pgmq' AND p.proname = :name"""
    return bool(await db.execute(select, {"name": name}))


async def _lacks_trigger(db: StoreConnection, t: PgmqTables) -> bool:
    if await notifies(db, t):
        return False
    is_owner = f"""SELECT 1 FROM pg_catalog.pg_class
        WHERE oid = CAST('{t.live}' AS regclass) AND pg_has_role(relowner, 'USAGE')"""
    if not (await _may_use_triggers(db, "INSERT") and await db.execute(is_owner)):
        return False
    # pgmq's trigger looks the queue up by its table's name, so it never fires for a queue with
    # capitals in its name.
    select = "SELECT 1 FROM pgmq.meta WHERE queue_name = :name"
    return bool(await db.execute(select, {"name": t.name}))


async def _may_use_triggers(db: StoreConnection, right: str) -> bool:
    # The table is unlogged, so a standby cannot read it.
    allowed = """SELECT 1 WHERE has_table_privilege('pgmq.notify_insert_throttle', :right)
        AND NOT pg_is_in_recovery()"""
    return await _has_function(db, "enable_notify_insert") and bool(
        await db.execute(allowed, {"right": right})
    )


async def notifies(db: StoreConnection, t: PgmqTables) -> bool:
    """Whether the queue's insert trigger is on.

    pgmq keeps the trigger's row in an unlogged table, so a crash of the server turns the trigger
    off.
    """
    select = "SELECT 1 FROM pgmq.notify_insert_throttle WHERE queue_name = :name"
    may_read = await _may_use_triggers(db, "SELECT")
    return may_read and bool(await db.execute(select, {"name": t.name}))
