"""The transaction of the `Transaction` handler that the calling code is part of."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar

from skiplock.db.url import Address
from skiplock.errors import UsageError


class TransactionEnded(UsageError):
    """A call got the lock on a handler's transaction only after the handler had returned."""


class Ambient:
    """Lets calls in its block join the transaction. Unless `is_async`, it never suspends."""

    def __init__(self, address: Address, connection: object, is_async: bool) -> None:
        self.address = address
        self.connection = connection
        self.is_async = is_async
        # False once the handler has returned. Tasks or threads that it started may still be
        # running.
        self.is_open = True
        # Calls run one at a time, since database locks do not separate calls on one connection.
        self.async_turn = asyncio.Lock()
        self.turn = threading.Lock()
        # Writes that must not join the transaction, and cannot be made while it is open.
        self.afterwards: list[Callable[[], object]] = []

    async def __aenter__(self) -> None:
        self._token = current.set(self)

    async def __aexit__(self, *exception: object) -> None:
        self.is_open = False
        current.reset(self._token)
        # Wait for the calls that have joined, so that they end before the transaction does.
        if self.is_async:
            await self.async_turn.acquire()
            self.async_turn.release()
        else:
            with self.turn:
                pass


current: ContextVar[Ambient | None] = ContextVar("skiplock_transaction", default=None)
