"""The test kit in a Django project: a worker that shares the test's connections.

Only those connections see the test's uncommitted rows, so every thread uses them in turn.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

from asgiref.sync import sync_to_async
from django.db import DatabaseError, connections

from skiplock import DatabaseBusy, InvalidOption, UsageError
from skiplock.client.client import Client
from skiplock.db.connection import Operation
from skiplock.db.database import Database
from skiplock.db.transaction_sources import on_thread
from skiplock.integrations.django.connector import DjangoConnector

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
        with self.turn():
            savepoints = [(c, c.savepoint()) for c in connections.all() if c.in_atomic_block]
            try:
                yield
            finally:
                for connection, savepoint in savepoints:
                    assert savepoint
                    try:
                        connection.savepoint_commit(savepoint)
                    except DatabaseError:
                        connection.set_rollback(False)
                        connection.savepoint_rollback(savepoint)

    def around_blocking(self) -> AbstractContextManager[None]:
        return self._in_savepoints()

    def around_async(self) -> AbstractAsyncContextManager[object]:
        return on_thread(self._in_savepoints(), lambda call, *args: sync_to_async(call)(*args))

    def _check_open(self) -> None:
        if not self.is_open:
            raise DatabaseBusy("The test has taken its connection back.")


class _SharedDatabase(Database):
    """Replaces a worker's own connections with the test's connection."""

    def __init__(self, connector: _SharedConnector) -> None:
        super().__init__(connector.target, size=1, deadline=1)
        self._connector = connector

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._connector.turn():
            return self._connector.run(operation, *args, **kwargs)

    run_once = run
