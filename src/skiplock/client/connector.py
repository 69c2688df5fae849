"""`Connector`: how an app reaches its database when a call is given no connection.

This class keeps a pool of our own. In a Django project, a subclass uses Django's connections.
"""

import asyncio
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple, ParamSpec, TypeVar

from skiplock.db import identity
from skiplock.db.connection import Operation, StoreConnection
from skiplock.db.database import Database
from skiplock.db.drivers.driver import AccessDenied, DatabaseReadOnly, Target, missing_schema
from skiplock.db.identity import Identity
from skiplock.errors import ConnectionLost, DatabaseBusy, DatabaseUnavailable, SchemaError
from skiplock.store import job_ids

P = ParamSpec("P")
T = TypeVar("T")

DEADLINE = 30
MIGRATION_DEADLINE = 600
# For a migration that a caller's open transaction may be blocking.
BRIEF_DEADLINE = 3


class Features(NamedTuple):
    """The parts of an app and its workers that a connector can turn off."""

    # Without them, `executor="process"` runs on a thread, and a worker has no companion.
    child_processes: bool = True
    statistics: bool = True
    remote_tasks: bool = True
    # The seconds that a worker waits for a throttled queue before it counts as idle.
    throttle_timeout: float = math.inf
    # Whether a durable function may wait in memory for a moment, before it is parked.
    brief_waits: bool = True
    # Whether watchers listen for notifications, on a connection that outlasts them.
    pushed_updates: bool = True


# A child process would import the app again, with its real database and services. A test has no
# remote tasks to read, may count queries, and should not wait for a limit or a sleep.
TEST_FEATURES = Features(False, False, False, 1, False, False)


class Connector:
    # Whether its connections are the caller's, so that a call may join an open transaction.
    is_callers = False
    # Whether its tables are temporary, and also hold the jobs of queues with an external source.
    is_temporary = False
    # Whether a test wants each durable function to be replayed after each of its steps.
    replays_always = False
    # Whether a running job has the only connection, so that its own writes must use that too.
    is_lent_to_jobs = False
    # The source for a Transaction() that names none. None means a connection of our own.
    transaction_source: object = None

    def __init__(self, target: Target, pool_size: int) -> None:
        self.target = target
        self.pool_size = pool_size
        # Whether the app has checked the tables, and stored its declarations in them.
        self.prepared = False
        # When the database last refused the writes of that preparation, if they are still to do.
        self.refused_at: float | None = None
        self.pool = Database(target, size=pool_size, deadline=DEADLINE)
        self.pool.on_connect = self._check_ids
        self.after_fork()

    def after_fork(self) -> None:
        self._threads = ThreadPoolExecutor(self.pool_size, "skiplock-database")

    @property
    def features(self) -> Features:
        return TEST_FEATURES if self.is_temporary else Features()

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return self.pool.run(operation, *args, **kwargs)
        except SchemaError:
            self.prepared = False
            raise

    def join_transaction(self) -> None:
        """Make the next `run`, which may write, part of a framework's open transaction."""

    def run_separately(self, operation: Operation[..., T], *args: object) -> T:
        """Run an operation outside any transaction of the caller's."""
        return self.run(operation, *args)

    async def off_loop(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a blocking call on a database thread, where cancellation cannot interrupt it."""
        call = partial(function, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def read(self, operation: Operation[..., T], *args: object) -> T:
        """Run a read that must not wait for the caller's transaction, as preparing might."""
        if self.prepared or not (path := self.target.address.params.get("path")):
            with suppress(ConnectionLost):  # A read is safe to repeat, on a new connection.
                return self.pool.run(operation, *args)
            try:
                return self.pool.run(operation, *args)
            except ConnectionLost as error:  # It would suggest that a write may have committed.
                raise DatabaseUnavailable(f"Nothing was written. {error}") from error
        if not os.path.exists(path):
            raise missing_schema(f"there is no file {path}")
        try:
            return self.change_schema(operation, *args, deadline=BRIEF_DEADLINE)
        except DatabaseBusy as error:  # Only the first opening needs a lock, to set WAL mode.
            raise missing_schema(f"{path} is locked, and not yet in WAL mode") from error

    def read_and_close(self, operation: Operation[..., T]) -> T:
        try:
            return self.read(operation)
        finally:
            if not self.prepared:  # A process that uses only callers' connections keeps none open.
                self.pool.close()

    def identify(self) -> Identity:
        if path := self.target.address.params.get("path"):
            return Identity(os.path.realpath(path))
        return self.read_and_close(identity.read)

    def change_schema(
        self, operation: Operation[..., T], *args: object, deadline: float = MIGRATION_DEADLINE
    ) -> T:
        # Use a new connection, since a migration may wait longer and changes session settings.
        with closing(self.database(size=1, deadline=deadline)) as database:
            return database.run(operation, *args)

    def database(self, *, size: int, deadline: float, lock_wait: float | None = None) -> Database:
        """Create a pool that is separate from the app's, such as for a worker."""
        return Database(replace(self.target, lock_wait=lock_wait), size=size, deadline=deadline)

    def on_own_thread(self) -> AbstractContextManager[object]:
        """The context for calls of `run` that one of Skiplock's own threads may make."""
        return nullcontext()

    def not_migrated(self, behind: int) -> SchemaError:
        return SchemaError(
            f"Skiplock's tables lack {behind} migration(s), and auto_migrate is off. "
            "Call migrate(), or run `skiplock migrate`."
        )

    def nesting(self) -> object:
        """Which of the caller's transactions and savepoints a write would now be part of."""
        return None

    def check_durable_call(self) -> None:
        """Raise if the calling thread is in a transaction, which a step or a wait must not be."""

    def close(self) -> None:
        self.pool.close()
        self.prepared = False

    async def _check_ids(self, db: StoreConnection) -> None:
        if self.prepared:  # A new connection may lead to a copy of the database.
            try:
                await job_ids.keep_ahead(db)
            except (DatabaseReadOnly, AccessDenied):
                self.refused_at = monotonic()
