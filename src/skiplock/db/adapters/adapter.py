"""`Adapter`: the logic that all adapters share. A subclass only has to run one statement."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar

from skiplock.db.connection import NO_PARAMS, Params, Rows
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.drivers.driver import missing_schema
from skiplock.db.placeholders import Style, positional
from skiplock.errors import UsageError
from skiplock.model.coroutines import finish_now

T = TypeVar("T")

_MISSING = re.compile(r"no such (table|column)|table \w+ has no column")


class Adapter(ABC):
    kind: str
    style: Style = "%s"
    is_async = False
    is_callers = True
    # Whether a worker runs its own statements through this adapter, for a `Transaction`.
    is_workers = False

    def __init__(self, connection: Any, dialect: Dialect) -> None:
        self.connection = connection
        self.dialect = dialect
        self.known_in_transaction = False

    @abstractmethod
    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        """Run a statement in the library's own style, and return its rows as sequences."""

    def origin(self) -> object:
        """The longest-lived object that leads to the same database for as long as it exists."""
        return self.connection

    def surely_in_transaction(self) -> bool:
        """Whether the library knows that a transaction is open, which saves a query."""
        return False

    def surely_idle(self) -> bool:
        """Whether the library knows that the server has no transaction open."""
        return False

    async def limit_idling(self) -> None:
        """Set the idle timeout before a job's row is locked. Only our own connections get one."""
        return

    def run(self, operation: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        if self.is_async:
            raise UsageError(
                "This connection is async, and this call is blocking. "
                "Await its async twin, such as aenqueue or acomplete. In a Transaction handler, "
                "a call joins that transaction unless it has connection=False."
            )
        return finish_now(operation(self, *args))

    def arun(
        self, operation: Callable[..., Coroutine[Any, Any, T]], *args: Any
    ) -> Coroutine[Any, Any, T]:
        # A blocking connection is used on this thread, since it may be tied to this thread.
        return operation(self, *args)

    async def execute(self, sql: str, params: Params = NO_PARAMS) -> Rows:
        sql, names = positional(sql, self.style)
        try:
            return await self.fetch(sql, [params[name] for name in names])
        except Exception as error:
            # Any other error is raised unchanged, since the caller knows the library's errors.
            if _lacks_schema(error):
                self.dialect.refuse_wrong_database()
                raise missing_schema(f"{self.dialect.job} on this connection") from error
            raise

    async def in_transaction(self) -> bool:
        """Whether the next statement would be part of the caller's transaction.

        Libraries begin lazily, and hide autocommit in many ways, so the database is asked.
        """
        if self.kind == "sqlite":
            # A write makes the library begin its transaction, if it is going to, and takes the
            # write lock. A transaction that began with a read could not wait for that lock later.
            await self.execute(f"DELETE FROM {self.dialect.job} WHERE FALSE")
        if self.surely_in_transaction():
            return True
        if self.kind == "postgresql":
            began = "SELECT CAST(transaction_timestamp() AS text)"
            first, second = await self.execute(began), await self.execute(began)
            return bool(first[0][0] == second[0][0])
        if self.kind == "mysql":
            await self.execute("SAVEPOINT skiplock_probe")
            return not await self._refused("RELEASE SAVEPOINT skiplock_probe", "1305")
        if await self._refused("BEGIN", "within a transaction"):
            return True
        await self.execute("ROLLBACK")
        return False

    async def _refused(self, sql: str, reason: str) -> bool:
        """Run a statement, and return whether it failed with `reason` in its error."""
        try:
            await self.execute(sql)
        except Exception as error:
            if reason not in str(error):
                raise
            return True
        return False

    async def tag_transaction(self) -> None:
        """Tag the open transaction, so that `is_same_transaction` can tell it from later ones."""
        # MySQL and SQLite end a transaction by themselves on some errors, which a handler may have
        # caught. PostgreSQL never does, so it needs no savepoint.
        if self.kind != "postgresql":
            await self.execute("SAVEPOINT skiplock_job")

    async def is_same_transaction(self) -> bool:
        if self.surely_idle():
            return False
        if self.kind == "postgresql":
            return True
        reason = "1305" if self.kind == "mysql" else "no such savepoint"
        return not await self._refused("RELEASE SAVEPOINT skiplock_job", reason)

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return nullcontext() if self.known_in_transaction else self._transaction()

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
        begin = "BEGIN IMMEDIATE" if self.kind == "sqlite" else "BEGIN"
        keep, undo = "COMMIT", ["ROLLBACK"]
        if await self.in_transaction():
            if self.kind == "postgresql":
                yield
                return
            # In MySQL and SQLite a transaction survives an error, so the caller could commit half
            # of an operation.
            begin = "SAVEPOINT skiplock"
            keep = f"RELEASE {begin}"
            undo = [f"ROLLBACK TO {begin}", keep]
        try:
            await self.execute(begin)
            self.known_in_transaction = True
            yield
            await self.execute(keep)
        except BaseException:
            with suppress(Exception):
                for statement in undo:
                    await self.execute(statement)
            raise
        finally:
            self.known_in_transaction = False


def _lacks_schema(error: BaseException | None) -> bool:
    while error is not None:
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        first = error.args[0] if error.args else None
        if isinstance(first, dict):  # pg8000
            code = first.get("C")
        has_code = code in ("42P01", "3F000", "42703") or first in (1146, 1054)
        if has_code or _MISSING.match(str(first)):
            return True
        error = error.__cause__
    return False
