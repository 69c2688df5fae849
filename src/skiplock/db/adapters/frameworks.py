"""Adapters for SQLAlchemy and Django.

Statements go through the framework and not to the driver under it. Both frameworks begin
transactions lazily, so a job written directly to the driver could survive a rollback.
"""

import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any, TypeVar

from skiplock.db.adapters.adapter import Adapter
from skiplock.db.adapters.libraries import rows_of
from skiplock.db.adapters.routing import writer_of
from skiplock.db.connection import Rows
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.placeholders import Style

T = TypeVar("T")

STYLES: dict[str, Style] = {"format": "%s", "pyformat": "%s", "qmark": "?", "numeric_dollar": "$1"}


class SQLAlchemy(Adapter):
    def __init__(self, connection: Any, dialect: Dialect) -> None:
        # A scoped session is a proxy for the current session.
        if hasattr(connection, "session_factory"):
            connection = connection()
        super().__init__(connection, dialect)
        bind = self._bind = writer_of(connection) if hasattr(connection, "get_bind") else connection
        self.kind = bind.dialect.name.replace("mariadb", "mysql")
        self.style = STYLES.get(bind.dialect.paramstyle, "?")
        self._engine = getattr(bind, "sync_engine", None) or bind.engine

    def origin(self) -> object:
        return self._engine

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        return self._fetch(self.connection, sql, values)

    def _fetch(self, connection: Any, sql: str, values: Sequence[object]) -> Rows:
        if hasattr(connection, "get_bind"):
            connection = connection.connection(bind_arguments={"bind": self._bind})
        if self.is_workers and connection.in_transaction():
            # The worker has begun this transaction, and no caller awaits SQLAlchemy's own errors.
            return self._fetch_from_driver(connection, sql, values)
        result = connection.exec_driver_sql(sql, tuple(values))
        if result.returns_rows:
            return result.fetchall()  # type: ignore[no-any-return]
        return [(result.lastrowid, result.rowcount)] if self.kind == "mysql" else []

    def _fetch_from_driver(self, connection: Any, sql: str, values: Sequence[object]) -> Rows:
        pooled = connection.connection
        try:
            with closing(pooled.cursor()) as cursor:
                cursor.execute(sql, tuple(values))
                return rows_of(cursor, self.kind)
        except BaseException as error:
            # As SQLAlchemy would. Otherwise its rollback would raise another error over this one.
            was_interrupted = not isinstance(error, Exception)
            if was_interrupted or connection.dialect.is_disconnect(error, pooled, None):
                connection.invalidate(error)
            raise


class AsyncSQLAlchemy(SQLAlchemy):
    is_async = True

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        return await self.connection.run_sync(self._fetch, sql, values)  # type: ignore[no-any-return]


class _DjangoDatabase:
    """Identifies one entry of DATABASES, whose connections may each last for only one request."""

    def __init__(self, *address: object) -> None:
        self.address = address


_django_database = lru_cache(maxsize=1024)(_DjangoDatabase)


class Django(Adapter):
    def __init__(self, connection: Any, dialect: Dialect) -> None:
        super().__init__(connection, dialect)
        self.kind = connection.vendor
        # Whether the tagged transaction is only a savepoint, within another `atomic()`.
        self.is_nested = False

    async def tag_transaction(self) -> None:
        self.is_nested = len(self.connection.atomic_blocks) > 1
        await super().tag_transaction()

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, values)
            return rows_of(cursor, self.kind)

    def origin(self) -> object:
        entry = self.connection.settings_dict  # The test runner changes it.
        return _django_database(
            self.connection.alias, str(entry["NAME"]), entry["HOST"], entry["PORT"]
        )

    def surely_in_transaction(self) -> bool:
        return bool(self.connection.in_atomic_block)

    def arun(
        self, operation: Callable[..., Coroutine[Any, Any, T]], *args: Any
    ) -> Coroutine[Any, Any, T]:
        # Run on the thread of Django's own async queries, since each connection belongs to a
        # thread. On the event loop, `connections[alias]` is only a placeholder for that thread's
        # connection.
        connections, alias = sys.modules["django.db"].connections, self.connection.alias
        unopened = self.connection.connection is None
        if unopened and alias in connections and connections[alias] is self.connection:
            proxy = sys.modules["django.utils.connection"].ConnectionProxy
            self.connection = proxy(connections, alias)
        return sys.modules["asgiref.sync"].sync_to_async(self.run)(operation, *args)  # type: ignore[no-any-return]
