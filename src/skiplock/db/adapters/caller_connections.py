"""Running operations on the caller's connection, after checking that it is to our database."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from skiplock.db import ambient, identity
from skiplock.db.adapters import adapt
from skiplock.db.adapters.adapter import Adapter
from skiplock.db.adapters.frameworks import Django
from skiplock.db.connection import Operation
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.identity import Identity
from skiplock.errors import UsageError

T = TypeVar("T")


class CallerConnections:
    """Thread-safe: a race only causes a connection to be checked twice."""

    def __init__(
        self,
        dialect: Dialect,
        identify: Callable[[], Identity],
        off_loop: Callable[..., Awaitable[Any]],
    ) -> None:
        """`identify` reads the identity of the app's own database."""
        self._dialect = dialect
        self._identify = identify
        self._off_loop = off_loop
        self._own: Identity | None = None
        self._checked: WeakValueDictionary[int, object] = WeakValueDictionary()

    def run(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if not ((handler := ambient.current.get()) and connection is handler.connection):
            return self.checked(connection).run(operation, *args)
        with handler.turn:
            if not handler.is_open:
                raise ambient.TransactionEnded(
                    "This transaction ended with its job. Nothing was written."
                )
            return self.checked(connection).run(operation, *args)

    async def arun(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if not ((handler := ambient.current.get()) and connection is handler.connection):
            return await (await self.achecked(connection)).arun(operation, *args)
        if not (handler.is_async or isinstance(adapt(connection, self._dialect), Django)):
            return self.run(connection, operation, *args)  # It blocks in any case.
        async with handler.async_turn:
            return await (await self.achecked(connection)).arun(operation, *args)

    def checked(self, connection: object) -> Adapter:
        db = adapt(connection, self._dialect)
        if id(db.origin()) not in self._checked:
            own = self._own or self._read_own()
            theirs = db.run(identity.read, own)
            # After a mismatch our own identity is read again, since the server may have restarted.
            self._compare(db, theirs, own if own.matches(theirs) else self._read_own())
        return db

    async def achecked(self, connection: object) -> Adapter:
        db = adapt(connection, self._dialect)
        if id(db.origin()) not in self._checked:
            own = self._own or await self._off_loop(self._read_own)
            theirs = await db.arun(identity.read, own)
            own = own if own.matches(theirs) else await self._off_loop(self._read_own)
            self._compare(db, theirs, own)
        return db

    def _read_own(self) -> Identity:
        self._own = self._identify()
        return self._own

    def _compare(self, db: Adapter, theirs: Identity, own: Identity) -> None:
        if not own.matches(theirs):
            self._dialect.refuse_wrong_database()
            where = "on another server" if theirs.name == own.name else repr(theirs.name)
            raise UsageError(
                f"The connection is to another database ({where}) than the one that this app keeps "
                "its jobs in. A job can only join a transaction in the database that holds it."
            )
        with suppress(TypeError):  # An object that allows no weak reference is checked each time.
            self._checked[id(db.origin())] = db.origin()
