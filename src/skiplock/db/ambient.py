"""The transaction of the `Transaction` handler that the calling code is part of."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from skiplock.db.url import Address
from skiplock.errors import UsageError


class TransactionEnded(UsageError):
    """A call got the lock on a handler's transaction only after the handler had returned."""


class Ambient:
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


current: ContextVar[Ambient | None] = ContextVar("skiplock_transaction", default=None)


@asynccontextmanager
async def offering(address: Address, connection: object, is_async: bool) -> AsyncIterator[None]:
    """Let calls in the block join this transaction. Unless `is_async`, this never suspends."""
    token = current.set(ambient := Ambient(address, connection, is_async))
    try:
        yield
    finally:
        ambient.is_open = False
        current.reset(token)
        # Wait for the calls that have joined, so that they end before the transaction does.
        if is_async:
            async with ambient.async_turn:
                pass
        else:
            with ambient.turn:
                pass
