"""Calling a handler inside a transaction that also completes its jobs."""

from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from time import monotonic, sleep
from typing import Any

from skiplock.client.client import Client
from skiplock.db import ambient, transaction_sources
from skiplock.db.adapters.adapter import Adapter
from skiplock.db.adapters.frameworks import Django
from skiplock.db.pool import Pool
from skiplock.errors import DatabaseError, SchemaError, UsageError
from skiplock.model.outcome import SUCCEEDED
from skiplock.outcome import Fail, Interrupted, RolledBack, Snooze
from skiplock.store.limits import renewal
from skiplock.store.limits.limiter_gates import LimiterBusy
from skiplock.tasks.definition import Binding, supply
from skiplock.worker import log
from skiplock.worker.durable.step_execution import StepExecution
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.semaphore import FairSemaphore, semaphore_of
from skiplock.worker.hosting import hosting

# How much of the application's pool the jobs of an embedded worker may take.
EMBEDDED_SHARE = 2 / 3


class _RollBack(Exception):
    """Leaves the transaction when there is nothing to complete."""


def _roll_back_if_any_failed(execution: Execution, rejected: set[int]) -> None:
    # What was written for a job that failed would be written again by its retry. So nothing is
    # kept, and the rest of its batch runs again with no attempt spent.
    marked = execution.marked or {}
    for job_id in marked.keys() - rejected:
        if marked[job_id].state in SUCCEEDED:
            continue
        if execution.policy.retry.attempts == 1:
            raise RolledBack("Another job of its batch failed, and it has only one attempt.")
        raise Snooze(0)


class Transactions:
    def __init__(self, client: Client, deadline: float) -> None:
        """`deadline` is for our own statements. A handler's statements have none."""
        self._callers, self._address = client.caller_connections, client.connector.target.address
        self._usual_source = client.connector.transaction_source
        self._off_loop, self._run = client.off_loop, client.connector.run
        self._in_project = client.connector.is_callers
        self._sqlite = client.dialect.kind == "sqlite"
        size = 1 if self._sqlite else client.connector.pool_size
        self._pool = Pool(client.connector.target.for_handlers(), size, deadline)
        self._semaphore = FairSemaphore(size)
        self._share = EMBEDDED_SHARE if hosting.get() == "embedded" else 1
        self.stopping = False
        self._checked: set[object] = set()

    def close(self) -> None:
        self._pool.close()

    async def call(self, execution: Execution, binding: Binding) -> None:
        """For a plain `def` handler this blocks, so a thread can run it with no event loop."""
        definition = execution.definition
        assert definition.transaction
        name, request = definition.transaction
        source = self._usual_source if request.source is None else request.source
        completed, joined = False, None
        rejected = set(execution.marked or ())  # The handler is not given these.
        turn = ExitStack()
        try:
            async with AsyncExitStack() as stack:
                given, db = await self._begin(stack, turn, execution, source)
                binding = supply(binding, name, request, given)
                # On a server, a read of our own would take a snapshot and locks in its transaction.
                if not self._sqlite and execution.in_doubt():
                    await execution.wait_while_in_doubt(is_async=definition.is_async)
                if not execution.proceed(monotonic()):
                    raise _RollBack
                joined = ambient.Ambient(self._address, given, definition.is_async)
                async with joined:
                    result = execution.call_handler(binding)
                    if definition.is_async:
                        result = await result
                execution.is_outside_handler = True
                completed = await self._use(
                    db, execution, self._complete, execution, result, rejected
                )
                if not completed:
                    raise _RollBack
        except _RollBack:
            if execution.interruption:  # Middleware must not take this for a success.
                raise Interrupted("It was told to stop, so nothing was committed.") from None
            return
        finally:
            with turn:  # The next job must find a pause that this job has asked for.
                for write in joined.afterwards if joined else ():
                    await self._write_afterwards(execution, write)
        execution.is_outside_handler = False
        if not completed:  # The library swallowed the handler's exception, as psycopg's Rollback.
            raise RolledBack("The handler rolled its transaction back.")
        # Inside another atomic() it was only a savepoint, so the settler has to check the commit.
        if not (isinstance(db, Django) and db.is_nested):
            execution.note_committed()

    async def _write_afterwards(self, execution: Execution, write: Callable[[], object]) -> None:
        try:
            await self._off_loop(write) if execution.definition.is_async else write()
        except DatabaseError as error:  # The job's own outcome stands.
            log.error(f"A change that {execution} made to a queue or a limiter is lost", error)

    async def _complete(
        self, db: Adapter, execution: Execution, result: object, rejected: set[int]
    ) -> bool:
        """Return whether to commit."""
        _roll_back_if_any_failed(execution, rejected)
        if not await db.is_same_transaction():
            raise Fail(
                "Its transaction ended before the handler did: by a COMMIT, a ROLLBACK, DDL or an "
                "error that was caught. Some of its writes may stand, so it is not retried."
            )
        completed = await execution.complete_all(db, result)
        _roll_back_if_any_failed(execution, rejected)  # The result may have been refused.
        return completed

    async def _begin(
        self, stack: AsyncExitStack, turn: ExitStack, execution: Execution, source: object
    ) -> tuple[Any, Adapter]:
        is_async = execution.definition.is_async
        execution.prepare(monotonic())
        try:
            resolved = await transaction_sources.resolve(source, is_async=is_async)
            if semaphore := self._semaphore_for(resolved):
                await self._wait_for_connection(turn, execution, semaphore)
            if self.stopping or execution.worker.paused:
                execution.interrupt("stop")
            if execution.notice_interruption():
                raise _RollBack
            async with transaction_sources.opening_deadline(is_async):
                given = await transaction_sources.begin(
                    stack, resolved, self._pool, is_async=is_async, in_project=self._in_project
                )
                if source is None:
                    execution.sever = given._sever
                db = (
                    await self._callers.achecked(given)
                    if is_async
                    else self._callers.checked(given)
                )
                await self._use(db, execution, self._prepare, execution, source)
        except (_RollBack, UsageError, SchemaError):
            raise
        except Exception as error:
            # The handler has not run, so an outage or a full pool costs the job no attempt.
            log.error(
                f"Could not begin the transaction of {execution}: {type(error).__name__}", error
            )
            raise Snooze(1) from None
        return given, db

    async def _wait_for_connection(
        self, turn: ExitStack, execution: Execution, semaphore: FairSemaphore
    ) -> None:
        """The wait may outlast what limits and pauses allow between a claim and its start."""
        claim, is_async = execution.claim, execution.definition.is_async
        claim.queue.awaiting_connection[execution] = claim.start_by
        try:
            has_waited = await semaphore.acquire(is_async=is_async)
            turn.callback(semaphore.release)
            is_late = has_waited and monotonic() > claim.start_by
            # A step is within its job, which has started.
            if is_late and not isinstance(execution, StepExecution):
                may_start = partial(self._may_start_late, execution)
                if not (await self._off_loop(may_start) if is_async else may_start()):
                    execution.interrupt("stop")
        finally:
            del claim.queue.awaiting_connection[execution]

    def _may_start_late(self, execution: Execution) -> bool:
        queue, jobs = execution.claim.queue, execution.records
        limits, own = queue.limits(), (queue.reader.declared, queue.reader.declared_limiters)
        if queue.settings.paused:
            return False
        while limits.rate or limits.group_rate or any(job.limiters for job in jobs):
            try:
                return self._run(renewal.renew, jobs, *own)
            except LimiterBusy:
                if execution.interruption or self.stopping:
                    return False
                sleep(0.004)
        return True

    def _semaphore_for(self, resolved: object) -> FairSemaphore | None:
        """Jobs wait here, and not in the pool, where the application would wait behind them."""
        if resolved is None or self._sqlite:
            return self._semaphore
        if not (found := transaction_sources.pool_of(resolved)):
            return None
        pool, size = found
        return semaphore_of(pool, max(1, int(size * self._share)))

    async def _prepare(self, db: Adapter, execution: Execution, source: object) -> None:
        db.is_workers, fixed = True, transaction_sources.is_fixed(source)
        # On SQLite, asking also takes the write lock before the handler's first read.
        if self._sqlite or not (fixed and source in self._checked):
            if not await db.in_transaction():
                raise UsageError("Transaction: its source is in autocommit mode.")
            if fixed:
                self._checked.add(source)
        db.known_in_transaction = True
        await db.tag_transaction()
        store = execution.claim.queue.source
        await store.guard(db, execution.records)
        # The heartbeat cannot check the claims, since it waits for this transaction's lock.
        if self._sqlite and execution.in_doubt():
            standing = await store.standing(db, [record.id for record in execution.records])
            if why := execution.reason_to_stop(standing):
                execution.interrupt(why)

    async def _use(self, db: Adapter, execution: Execution, operation: Any, *args: object) -> Any:
        if execution.definition.is_async:
            return await db.arun(operation, *args)
        return db.run(operation, *args)
