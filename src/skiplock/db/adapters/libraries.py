"""Adapters for database libraries. Each asks for plain rows, since callers may set a row type."""

import sys
from collections.abc import Callable, Coroutine, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

from skiplock.db.adapters.adapter import Adapter
from skiplock.db.connection import Rows
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.coroutines import finish_now

T = TypeVar("T")

_IDLE, _IN_TRANSACTION = 0, 2  # libpq's PQTRANS_IDLE and PQTRANS_INTRANS
_MYSQL_DRIVERS = ("pymysql", "MySQLdb", "aiomysql", "asyncmy")


class _Blocking(Adapter):
    def cursor(self) -> Any:
        return self.connection.cursor()

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        cursor = self.cursor()
        try:
            cursor.execute(sql, values)
            return rows_of(cursor, self.kind)
        finally:
            cursor.close()


def rows_of(cursor: Any, kind: str) -> Rows:
    if cursor.description:
        return cursor.fetchall()  # type: ignore[no-any-return]
    return [(cursor.lastrowid, cursor.rowcount)] if kind == "mysql" else []


class Psycopg(Adapter):
    kind = "postgresql"

    def __init__(self, connection: Any, dialect: Dialect) -> None:
        super().__init__(connection, dialect)
        if "Raw" in connection.cursor_factory.__name__:
            self.style = "$1"
        self._cursor = connection.cursor(row_factory=sys.modules["psycopg.rows"].tuple_row)

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        self._cursor.execute(sql, values)
        return self._cursor.fetchall() if gives_rows(sql) else []

    def surely_in_transaction(self) -> bool:
        connection = self.connection
        return not connection.autocommit or connection.pgconn.transaction_status == _IN_TRANSACTION

    def surely_idle(self) -> bool:
        return bool(self.connection.pgconn.transaction_status == _IDLE)


def gives_rows(sql: str) -> bool:
    # In pipeline mode, a cursor cannot tell until its rows are fetched.
    return "RETURNING" in sql or sql.startswith(("SELECT", "SHOW", "PRAGMA", "WITH held"))


class AsyncPsycopg(Psycopg):
    is_async = True

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        await self._cursor.execute(sql, values)
        return await self._cursor.fetchall() if gives_rows(sql) else []


class Psycopg2(_Blocking):
    kind = "postgresql"

    def cursor(self) -> Any:
        return self.connection.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor)

    def surely_in_transaction(self) -> bool:
        return not self.connection.autocommit


class Asyncpg(Adapter):
    kind = "postgresql"
    style = "$1"
    is_async = True

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        return await self.connection.fetch(sql, *values)  # type: ignore[no-any-return]

    def origin(self) -> object:
        # A pool makes a new proxy for each use.
        return getattr(self.connection, "_con", self.connection)

    def surely_in_transaction(self) -> bool:
        return bool(self.connection.is_in_transaction())

    def surely_idle(self) -> bool:
        return not self.connection.is_in_transaction()


def _plain_cursor(connection: Any) -> Any:
    """The default cursor class of whichever MySQL driver this is."""
    libraries = (kind.__module__.partition(".")[0] for kind in type(connection).__mro__)
    library = next(name for name in libraries if name in _MYSQL_DRIVERS)
    return sys.modules[f"{library}.cursors"].Cursor


class MySQLAdapter(_Blocking):
    """PyMySQL and mysqlclient."""

    kind = "mysql"

    def cursor(self) -> Any:
        return self.connection.cursor(_plain_cursor(self.connection))

    def surely_in_transaction(self) -> bool:
        return not self.connection.get_autocommit()


class AsyncMySQLAdapter(MySQLAdapter):
    """aiomysql and asyncmy."""

    is_async = True

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        async with self.cursor() as cursor:
            await cursor.execute(sql, values)
            return await cursor.fetchall() if cursor.description else rows_of(cursor, self.kind)


class Sqlite3(_Blocking):
    kind = "sqlite"
    style = "?"

    def cursor(self) -> Any:
        cursor = self.connection.cursor()
        cursor.row_factory = None
        return cursor

    def surely_in_transaction(self) -> bool:
        return bool(self.connection.in_transaction)


class Aiosqlite(Sqlite3):
    is_async = True

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        # One call, so that the statement is never left half run between two awaits.
        rows = await self.connection.execute_fetchall(sql, values)
        return [tuple(row.values()) if isinstance(row, dict) else row for row in rows]


class Own(Adapter):
    """Adapts the `Connection` that `Transaction()` gives a handler."""

    def __init__(self, connection: Any, dialect: Dialect) -> None:
        super().__init__(connection, dialect)
        self.kind = connection.kind
        self.style = "?" if self.kind == "sqlite" else "%s"

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        return rows_of(self.connection._cursor(sql, values), self.kind)

    def origin(self) -> object:
        return self.connection._driver

    async def in_transaction(self) -> bool:
        return True

    def surely_idle(self) -> bool:
        return bool(self.connection._idle())

    async def limit_idling(self) -> None:
        self.connection._limit_idling()


class AsyncOwn(Own):
    is_async = True

    def __init__(self, connection: Any, dialect: Dialect) -> None:
        super().__init__(connection._blocking, dialect)
        self._off_loop = connection._off_loop

    async def arun(self, operation: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        # The whole operation runs in one call, since a switch of thread costs as much as a
        # statement.
        run = copy_context().run
        return await self._off_loop(run, lambda: finish_now(operation(self, *args)))  # type: ignore[no-any-return]
