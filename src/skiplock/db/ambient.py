"""The transaction of the `Transaction` handler that the calling code is part of."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from skiplock.db.url import Address
from skiplock.errors import UsageError


class TransactionEnded(UsageError):
    """A call's turn on a handler's transaction came after the handler had returned."""


class Ambient:
    def __init__(self, address: Address, connection: object, is_async: bool) -> None:
        self.address = address
        self.connection = connection
        self.is_async = is_async
        # False once the handler has returned, for code that it left running.
        self.is_open = True
        # Calls take turns, since one connection's locks do not keep them from each other.
        self.async_turn = asyncio.Lock()
        self.turn = threading.Lock()


current: ContextVar[Ambient | None] = ContextVar("skiplock_transaction", default=None)


@asynccontextmanager
async def offering(address: Address, connection: object, is_async: bool) -> AsyncIterator[None]:
    """Unless `is_async`, this never suspends."""
    token = current.set(ambient := Ambient(address, connection, is_async))
    try:
        yield
    finally:
        ambient.is_open = False
        current.reset(token)
        # The calls that have joined end before the transaction does.
        if is_async:
            async with ambient.async_turn:
                pass
        else:
            with ambient.turn:
                pass
