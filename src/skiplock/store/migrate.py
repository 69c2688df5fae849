"""Creating, upgrading and dropping Skiplock's tables.

A release refuses tables whose highest recorded version it does not know. So a migration that only
adds, whose file ends in `.additive.sql`, records its version as a negative number, and older
releases keep working.
"""

import re
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import TABLES, Dialect
from skiplock.errors import DatabaseBusy, DatabaseError, InvalidOption, SchemaError
from skiplock.events import Migration
from skiplock.model import validation
from skiplock.store import row_security

MIGRATIONS = Path(__file__).with_name("migrations")

# DDL that waits for a lock makes every later statement on its table wait behind it. So it gives
# up after this many seconds, and is tried again.
LOCK_TIMEOUT = 1
# PostgreSQL cancels an autovacuum only once it has blocked a statement for a whole second.
_POSTGRESQL_LOCK_TIMEOUT = 1.2


class Script(NamedTuple):
    """One migration. Its last statement records its version."""

    version: int
    is_additive: bool
    new_tables: list[str]
    statements: list[str]


def scripts(d: Dialect) -> list[Script]:
    names = {name: d.table(name) for name in TABLES}
    names |= {"prefix": d.prefix, "namespace": d.namespace, "now": d.now}
    found = []
    for version, path in enumerate(sorted((MIGRATIONS / d.kind).glob("*.sql")), start=1):
        text, is_additive = path.read_text("utf-8"), path.name.endswith(".additive.sql")
        recorded = -version if is_additive else version
        statements = [
            *filter(None, map(str.strip, text.format_map(names).split(";\n"))),
            f"INSERT INTO {d.migration} (skiplock_version) VALUES ({recorded})",
        ]
        new_tables = re.findall(r"CREATE TABLE (?:IF NOT EXISTS )?\{(\w+)}", text)
        found.append(Script(version, is_additive, new_tables, statements))
    return found


def target_version(d: Dialect, to: int | None) -> int:
    """Check the version that a caller has asked for. None stands for the newest."""
    newest = len(scripts(d))
    if to is not None and validation.integer(1, 10**6)("to", to) > newest:
        raise InvalidOption(
            f"to: this release of Skiplock knows versions of its schema up to {newest}, got {to}. "
            "Upgrade the skiplock package."
        )
    return to or newest


def statements(d: Dialect, after: int, to: int | None = None) -> list[str]:
    """Every statement that takes the schema from version `after` to version `to`."""
    if after > (last := target_version(d, to)) and to:
        raise InvalidOption(f"after={after} is above to={to}, and a migration cannot be undone.")
    first = [_create_schema(d)] if d.kind == "postgresql" and not after else []
    return first + [statement for each in scripts(d)[after:last] for statement in each.statements]


async def recorded(db: StoreConnection) -> tuple[int, int]:
    """The version of the schema, and the version that a release must know to use it."""
    rows = await db.execute(f"SELECT skiplock_version FROM {db.dialect.migration}")
    numbers = [number for (number,) in rows]
    # Without version 1, these rows were left by an interrupted destroy().
    return (max(map(abs, numbers)), max(numbers)) if 1 in numbers else (0, 0)


async def version(db: StoreConnection) -> int:
    """The version of the schema: 0 if it has not been made."""
    if not await db.execute(db.dialect.has_table("migration")):
        return 0
    (found, needed), known = await recorded(db), len(scripts(db.dialect))
    if not found:
        await row_security.require_version_visible(db)
    if needed > known:
        raise SchemaError(
            f"The database has version {found} of Skiplock's schema, and this release of Skiplock "
            f"knows versions up to {known}. Upgrade the skiplock package."
        )
    return found


async def pending(db: StoreConnection, to: int | None = None) -> list[Script]:
    """The migrations that have yet to be applied."""
    return scripts(db.dialect)[await version(db) : to]


async def migrate(
    db: StoreConnection, tell: Callable[[Migration], None], to: int | None = None
) -> int:
    """Upgrade the schema to version `to` or the newest. Return how many migrations that took."""
    applied = 0
    while left := await pending(db, to):
        applied += await _apply(db, left[0], tell)
    return applied


async def _apply(db: StoreConnection, script: Script, tell: Callable[[Migration], None]) -> bool:
    """Apply one migration. Return False if another process has applied it meanwhile."""
    d = db.dialect
    *changes, record = script.statements
    # Lock one table at a time, so that the migration cannot deadlock with the application's
    # transactions.
    apart = script.is_additive and d.kind == "postgresql" and not db.is_callers
    parts = [[statement] for statement in changes] if apart else [changes]
    for part in parts:
        async with _migration_lock(db):
            if await version(db) >= script.version:
                return False
            if part is parts[0]:
                tell(Migration(script.version, "started"))
                await _prepare_schema(db, script)
            for statement in part:
                await _change(db, statement)
            if part is parts[-1]:
                # On Galera each node lets one migrator in, and another migrator may have finished
                # first.
                again = d.on_duplicate("skiplock_version", "skiplock_version = skiplock_version")
                await db.execute(f"{record} {again}" if d.kind == "mysql" else record)
    tell(Migration(script.version, "completed"))
    return True


async def _change(db: StoreConnection, statement: str) -> None:
    try:
        await db.execute(statement)
    except Exception as error:
        # MySQL commits each statement, and has no IF NOT EXISTS for a column.
        if db.dialect.kind != "mysql" or not re.search("Duplicate (column|key) name", str(error)):
            raise


async def destroy(db: StoreConnection) -> None:
    d = db.dialect
    async with _migration_lock(db):
        # Without our own version table, tables of these names may well be someone else's.
        if not await db.execute(d.has_table("migration")):
            return
        # The version table is emptied first and dropped last, so that migrate() or destroy() can
        # recover from an interruption.
        await db.execute(f"DELETE FROM {d.migration} WHERE skiplock_version <> 0")
        first = scripts(d)[0].new_tables
        for name in TABLES:
            if name in first or await _has_our_column(db, name):
                await db.execute(f"DROP TABLE IF EXISTS {d.table(name)}")
    # A refusal would abort a caller's transaction.
    if d.kind == "postgresql" and d.schema.partition("_")[0] == "skiplock" and not db.is_callers:
        with suppress(DatabaseError):  # The schema holds other objects, or we may not drop it.
            await db.execute(f'DROP SCHEMA "{d.schema}"')


async def _prepare_schema(db: StoreConnection, script: Script) -> None:
    d = db.dialect
    for name in script.new_tables:
        if await db.execute(d.has_table(name)) and not await _has_our_column(db, name):
            if script.version == 1 and await db.execute(d.has_table("migration")):
                return  # The migration was interrupted, or has begun on another node of a cluster.
            raise SchemaError(
                f"The table {d.table(name)} exists, and is not Skiplock's. "
                "Rename it, or pass another schema or prefix to Skiplock()."
            )
    # Even IF NOT EXISTS needs the right to create schemas.
    if d.kind == "postgresql" and not await db.execute(
        "SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = :name", {"name": d.schema}
    ):
        await db.execute(_create_schema(d))


async def _has_our_column(db: StoreConnection, table: str) -> bool:
    """Whether a table has a `skiplock_` column, which shows that the table is ours.

    Each table that a later migration adds has such a column, since an older release's destroy()
    leaves those tables behind.
    """
    columns = await db.execute(db.dialect.column_names(table))
    return any(name.startswith("skiplock_") for (name,) in columns)


def _create_schema(d: Dialect) -> str:
    return f'CREATE SCHEMA IF NOT EXISTS "{d.schema}"'


@asynccontextmanager
async def _migration_lock(db: StoreConnection) -> AsyncIterator[None]:
    """Let one migrator in at a time, and give its DDL a short lock timeout.

    Nothing is retried on a caller's connection, so that connection keeps its own timeouts.
    """
    d = db.dialect
    if d.kind != "mysql":
        async with db.transaction():
            if d.kind == "postgresql":
                if not db.is_callers:
                    await db.execute(f"SET LOCAL lock_timeout = '{_POSTGRESQL_LOCK_TIMEOUT}s'")
                key = zlib.crc32(f"skiplock {d.schema}".encode())
                await db.execute(f"SELECT CAST(pg_advisory_xact_lock({key}) AS text)")
            yield
        return
    # A named lock spans the whole server, and its name is limited to 64 characters.
    name = f"CONCAT('skiplock ', CRC32(CONCAT(DATABASE(), ' {d.namespace}')))"
    [(usual,)] = await db.execute("SELECT @@lock_wait_timeout")
    timeout = usual if db.is_callers else LOCK_TIMEOUT
    if (await db.execute(f"SELECT GET_LOCK({name}, {timeout})"))[0][0] != 1:
        raise DatabaseBusy("Another process is migrating Skiplock's tables.")
    await db.execute(f"SET SESSION lock_wait_timeout = {timeout}")
    try:
        yield
    finally:
        with suppress(DatabaseError):  # A broken connection has released the lock already.
            await db.execute(f"SET SESSION lock_wait_timeout = {usual}")
            await db.execute(f"SELECT RELEASE_LOCK({name})")
