"""The transaction of the `Transaction` handler that the calling code is part of."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from skiplock.connections.url import Address


class Ambient:
    def __init__(self, address: Address, connection: object) -> None:
        self.address = address
        # None once the handler has returned, for code that it left running.
        self.connection: object = connection
        # A connection takes one statement at a time, and a handler may gather its enqueues.
        self.turn = asyncio.Lock()


current: ContextVar[Ambient | None] = ContextVar("skiplock_transaction", default=None)


@asynccontextmanager
async def offering(address: Address, connection: object, is_async: bool) -> AsyncIterator[None]:
    """Unless `is_async`, this never suspends."""
    token = current.set(ambient := Ambient(address, connection))
    try:
        yield
    finally:
        ambient.connection = None
        current.reset(token)
        if is_async:
            async with ambient.turn:  # The calls that have joined end before the transaction.
                pass
