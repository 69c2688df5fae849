"""Telling whether two connections lead to the same database."""

import os
from contextlib import suppress
from typing import NamedTuple

from skiplock.db.connection import StoreConnection, decoded


class Identity(NamedTuple):
    # The database's name, or the path of SQLite's file.
    name: str
    # Distinguishes the database's server from other servers. None if unknown.
    server: object = None

    def matches(self, other: "Identity") -> bool:
        if self.name == other.name:
            return self.server == other.server or None in (self.server, other.server)
        with suppress(OSError):
            return os.path.isabs(self.name) and os.path.samefile(self.name, other.name)
        return False


async def read(db: StoreConnection, expected: Identity | None = None) -> Identity:
    """Read the database's identity, without starting a snapshot in the open transaction."""
    d = db.dialect
    if d.kind == "postgresql":
        # A pooler may send a read to a standby, which is another server of the same database.
        [row] = await db.execute(
            """SELECT CAST(current_database() AS text), CASE WHEN NOT pg_is_in_recovery()
                   THEN CAST(date_part('epoch', pg_postmaster_start_time()) * 1e6 AS bigint) END"""
        )
    elif d.kind == "mysql":
        # The id is stored in a table, since every node of a cluster has the same tables and takes
        # writes.
        rows = await db.execute(
            f"""SELECT DATABASE(), installation FROM {d.migration} WHERE skiplock_version = 1
                LOCK IN SHARE MODE"""
        )
        row = [each and decoded(each) for each in rows[0]] if rows else [""]
    else:
        row = (await _file(db, expected),)
    return Identity(*row)


async def _file(db: StoreConnection, expected: Identity | None) -> str:
    main, *attached = [decoded(row[2]) for row in await db.execute("PRAGMA database_list")]
    # A table's name refers to the main database, if the main database has such a table.
    for file in attached:
        if expected and expected.matches(Identity(file)):
            return main if await db.execute(db.dialect.has_table("job")) else file
    return main
