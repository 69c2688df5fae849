"""The connections that `Transaction()` gives a handler when it has no source."""

import re
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from skiplock.db.drivers.driver import Driver
from skiplock.errors import UsageError

_ENDS_TRANSACTION = re.compile(
    r"\s*(COMMIT|END|ABORT|START\s+TRANSACTION|BEGIN(?!\s+NOT\b)|ROLLBACK(?!.*\bTO\b))\b",
    re.IGNORECASE | re.DOTALL,
)
_PLACEHOLDER = re.compile("%[s%]")


class Connection:
    """The connection that `Transaction()`, with no source, gives a plain `def` handler.

    Its transaction commits together with the job's completion, and rolls back if the handler
    raises. The connection cannot be used after the job has ended.
    """

    def __init__(self, driver: Driver) -> None:
        self.kind = driver.dialect.kind
        self._driver: Driver | None = driver
        self._lock = threading.Lock()

    def execute(self, sql: str, params: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        """Run one statement in the job's transaction.

        Errors from the database are the library's own: psycopg's, PyMySQL's or sqlite3's.

        Args:
            sql: The statement, with `%s` placeholders on every database. When there are
                `params`, write `%%` for a percent sign.
            params: The value of each placeholder, in order.

        Returns:
            The rows as tuples, or an empty list if the statement returns no rows.

        Raises:
            UsageError: The statement would begin or end a transaction, or the transaction has
                already ended.
        """
        if _ENDS_TRANSACTION.match(sql):
            raise UsageError("A Transaction commits with its job, so do not begin or end it.")
        if params and self.kind == "sqlite":
            sql = _PLACEHOLDER.sub(lambda found: "?" if found[0] == "%s" else "%", sql)
        cursor = self._cursor(sql, params)
        return list(cursor.fetchall()) if cursor.description else []

    def _sever(self) -> None:
        with self._lock:
            if self._driver:
                self._driver.sever()

    def _detach(self) -> None:
        with self._lock:
            self._driver = None

    def _limit_idling(self) -> None:
        if self._driver:
            self._driver.limit_idling()

    def _idle(self) -> bool:
        """Whether the transaction has ended. MySQL cannot tell, but its autocommit is off."""
        if self._driver is None or self.kind == "mysql":
            return self._driver is None
        if self.kind == "sqlite":
            return not self._driver.connection.in_transaction
        return not self._driver.connection.pgconn.transaction_status

    def _cursor(self, sql: str, params: Sequence[object]) -> Any:
        if self._driver is None:
            raise UsageError("This transaction ended with its job.")
        if self._idle():  # The statement would commit by itself.
            raise UsageError("An earlier statement or error ended this transaction.")
        cursor = self._driver.connection.cursor()
        cursor.execute(sql, *[params] if params else [])
        return cursor


class AsyncConnection:
    """The connection that `Transaction()`, with no source, gives an `async def` handler.

    Its transaction commits together with the job's completion, and rolls back if the handler
    raises. The connection cannot be used after the job has ended. Statements run on a thread, in
    the order in which they were given.
    """

    def __init__(self, blocking: Connection, off_loop: Callable[..., Awaitable[Any]]) -> None:
        self.kind = blocking.kind
        self._blocking = blocking
        self._off_loop = off_loop
        self._sever = blocking._sever

    async def execute(self, sql: str, params: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        """Run one statement in the job's transaction.

        Errors from the database are the library's own: psycopg's, PyMySQL's or sqlite3's.

        Args:
            sql: The statement, with `%s` placeholders on every database. When there are
                `params`, write `%%` for a percent sign.
            params: The value of each placeholder, in order.

        Returns:
            The rows as tuples, or an empty list if the statement returns no rows.

        Raises:
            UsageError: The statement would begin or end a transaction, or the transaction has
                already ended.
        """
        return await self._off_loop(self._blocking.execute, sql, params)  # type: ignore[no-any-return]
