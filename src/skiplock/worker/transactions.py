"""Calling a handler inside a transaction that also completes its jobs."""

import math
from contextlib import AsyncExitStack
from time import monotonic
from typing import Any

from skiplock.client import Client
from skiplock.connections import sources
from skiplock.connections.borrowed import adapt
from skiplock.connections.borrowed.adapter import Adapter
from skiplock.connections.pool import Pool
from skiplock.definition import Binding
from skiplock.errors import SchemaError, UsageError
from skiplock.outcome import RolledBack, Snooze, summarise
from skiplock.worker.run import Run
from skiplock.worker.threads import log
from skiplock.worker.turns import Turns

# A handler's statements may rightly be slow, so this only ends a wait on a dead socket.
DEADLINE = 3600


class _RollBack(Exception):
    """Leaves the transaction when there is nothing to complete."""


class Transactions:
    def __init__(self, client: Client) -> None:
        self._dialect = client.target.dialect
        self._sqlite = self._dialect.kind == "sqlite"
        size = 1 if self._sqlite else client.pool_size
        self._pool = Pool(client.target.for_handlers(), size, DEADLINE)
        self._turns = Turns(size)
        self._checked: set[object] = set()

    def close(self) -> None:
        self._pool.close()

    async def call(self, run: Run, binding: Binding) -> None:
        """For a plain def this never suspends."""
        definition = run.definition
        assert definition.transaction
        name, request = definition.transaction
        args, kwargs = binding
        completed = False
        try:
            async with AsyncExitStack() as stack:
                given, db = await self._begin(stack, run, request.source)
                if any(arg is request for arg in args):
                    args = tuple(given if arg is request else arg for arg in args)
                else:
                    kwargs = kwargs | {name: given}
                if run.notice_interruption():
                    raise _RollBack
                result = definition.function(*args, **kwargs)
                if definition.is_async:
                    result = await result
                if not (completed := await self._use(db, run, run.complete_all, result)):
                    raise _RollBack
        except _RollBack:
            return
        if not completed:  # The library swallowed the handler's exception, as psycopg's Rollback.
            raise RolledBack("The handler rolled its transaction back.")
        run.committed = True

    async def _begin(self, stack: AsyncExitStack, run: Run, source: object) -> tuple[Any, Adapter]:
        is_async = run.definition.is_async
        if source is None or self._sqlite:
            run.began = math.inf  # Waiting for a turn is no part of the job's time.
            try:
                await self._turns.take(is_async=is_async)
            finally:
                run.began = monotonic()
            stack.callback(self._turns.give_back)
        try:
            given = await sources.begin(stack, source, self._pool, is_async=is_async)
            db = adapt(given, self._dialect)
            # On SQLite, asking also takes the write lock before the handler's first read.
            if self._sqlite or source not in self._checked:
                if not await self._use(db, run, type(db).in_transaction):
                    raise UsageError("Transaction: its source is in autocommit mode.")
                self._checked.add(source)
        except (UsageError, SchemaError):
            raise
        except Exception as error:
            # The handler has not run, so an outage or a full pool costs the job no attempt.
            log.warning("Could not begin the transaction of %s: %s", str(run), summarise(error))
            raise Snooze(1) from None
        db.known_in_transaction = True
        return given, db

    async def _use(self, db: Adapter, run: Run, operation: Any, *args: object) -> Any:
        if run.definition.is_async:
            return await db.arun(operation, *args)
        return db.run(operation, *args)
