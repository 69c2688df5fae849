"""The test kit in a Django project: a worker that shares the test's connections.

Only those connections see the test's uncommitted rows, so every thread uses them in turn.
"""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

from django.db import DatabaseError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from skiplock import DatabaseBusy, InvalidOption, UsageError
from skiplock.client.client import Client
from skiplock.db.connection import Operation
from skiplock.db.database import Database
from skiplock.integrations.django.connections import on_djangos_thread
from skiplock.integrations.django.connector import DjangoConnector
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.context import current_function
from skiplock.worker.execution.semaphore import FairSemaphore

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def temporary_tables(client: Client, url: str | None) -> Iterator[None]:
    """The tables are the test database's. The test's own rollback or flush removes its jobs."""
    real = cast(DjangoConnector, client.connector)
    if url:
        raise InvalidOption("Kit: in a Django project, jobs are in the test database. Drop url.")
    if not real.is_test_database():
        raise UsageError(
            f"Kit: DATABASES[{real.alias!r}] is not a test database. Use a TestCase, or "
            "pytest-django's `db` fixture."
        )
    real.is_temporary = True
    client.use(real)
    try:
        yield
    finally:
        real.is_temporary = False
        client.use(real)


@contextmanager
def shared_with_worker(client: Client) -> Iterator[dict[str, Any]]:
    """Enter this on the test's thread. It yields the options that the worker must have."""
    real = cast(DjangoConnector, client.connector)
    shared = {alias: connections[alias] for alias in connections}
    by_thread = connections._connections  # type: ignore[attr-defined]
    for connection in shared.values():
        connection.inc_thread_sharing()
    connections._connections = SimpleNamespace(**shared)  # type: ignore[attr-defined]
    client.use(connector := _SharedConnector(real))
    try:
        # No heartbeat can be written while a job has the connection.
        yield {"concurrency": 1, "lease": 3600}
    finally:
        connector.is_open = False
        client.use(real)
        connections._connections = by_thread  # type: ignore[attr-defined]
        for connection in shared.values():
            connection.dec_thread_sharing()


class _SharedConnector(DjangoConnector):
    is_lent_to_jobs = True

    def __init__(self, real: DjangoConnector) -> None:
        vars(self).update(vars(real))
        self.is_open = True
        self._lock = threading.Lock()
        # Within a durable job's turn, its steps and the writes of its records take turns too.
        self._step_turn = FairSemaphore(1)
        self._savepoints: list[tuple[BaseDatabaseWrapper, str | None]] = []
        self._test_blocks = self._count_atomic_blocks()

    def database(self, *, size: int, deadline: float, lock_wait: float | None = None) -> Database:
        return _SharedDatabase(self)

    @contextmanager
    def turn(self) -> Iterator[None]:
        while not self._lock.acquire(timeout=0.1):
            self._check_open()
        try:
            self._check_open()
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _in_savepoints(self) -> Iterator[None]:
        """Use savepoints, so that a job's failed query does not abort the test's transaction."""
        with self.turn(), _without_tenant():
            self._renew_savepoints()
            try:
                yield
            finally:
                self._end_savepoints()

    def _renew_savepoints(self) -> None:
        """Keep what has been written so far, even if a later query of the job fails."""
        self._end_savepoints()
        self._savepoints = [(c, c.savepoint()) for c in connections.all() if c.in_atomic_block]

    def _end_savepoints(self) -> None:
        savepoints, self._savepoints = self._savepoints, []
        for connection, savepoint in savepoints:
            assert savepoint
            try:
                connection.savepoint_commit(savepoint)
            except DatabaseError:
                connection.set_rollback(False)
                connection.savepoint_rollback(savepoint)

    def _count_atomic_blocks(self) -> int:
        return sum(len(each.atomic_blocks) for each in connections.all())

    def _is_in_jobs_atomic(self) -> bool:
        return self._count_atomic_blocks() > self._test_blocks

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = super().run(operation, *args, **kwargs)
        if current_function.get() and not self._is_in_jobs_atomic():
            self._renew_savepoints()  # It may have stored a record.
        return result

    async def off_loop(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if not current_function.get():
            return await super().off_loop(function, *args, **kwargs)
        # Or a record could be written in the transaction of another branch's step.
        async with self._async_step_turn():
            return await super().off_loop(function, *args, **kwargs)

    @asynccontextmanager
    async def _async_step_turn(self) -> AsyncIterator[None]:
        # Not on the job's thread, which the step that has the turn may need for its queries.
        await self._step_turn.acquire(is_async=True)
        try:
            yield
        finally:
            self._step_turn.release()

    @contextmanager
    def _step_savepoints(self) -> Iterator[None]:
        self._renew_savepoints()
        try:
            yield
        finally:
            self._renew_savepoints()

    def around_blocking(self) -> AbstractContextManager[None]:
        return self._in_savepoints()

    def around_async(self) -> AbstractAsyncContextManager[object]:
        return on_djangos_thread(self._in_savepoints())

    @contextmanager
    def around_blocking_step(self, *, shares_connection: bool) -> Iterator[None]:
        finish_now(self._step_turn.acquire(is_async=False))
        try:
            with self._step_savepoints():
                yield
        finally:
            self._step_turn.release()

    @asynccontextmanager
    async def around_async_step(self, *, shares_connection: bool) -> AsyncIterator[None]:
        async with self._async_step_turn(), on_djangos_thread(self._step_savepoints()):
            yield

    def _check_open(self) -> None:
        if not self.is_open:
            raise DatabaseBusy("The test has taken its connection back.")


@contextmanager
def _without_tenant() -> Iterator[None]:
    """As in a worker, a job begins in django-tenants' public schema. The test keeps its own."""
    each: list[Any] = [c for c in connections.all() if hasattr(c, "set_schema_to_public")]
    with ExitStack() as stack:
        for connection in each:
            stack.callback(
                connection.set_tenant, connection.tenant, connection.include_public_schema
            )
            connection.set_schema_to_public()
        yield


class _SharedDatabase(Database):
    """Replaces a worker's own connections with the test's connection."""

    def __init__(self, connector: _SharedConnector) -> None:
        super().__init__(connector.target, size=1, deadline=1)
        self._connector = connector

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._connector.turn():
            return self._connector.run(operation, *args, **kwargs)

    run_once = run
