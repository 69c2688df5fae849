"""An application's way to the store, from any thread or event loop."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import ParamSpec, TypeVar

from skiplock.connections import hints
from skiplock.connections.borrowed import adapt
from skiplock.connections.database import Database, Operation
from skiplock.connections.hints import Hint
from skiplock.connections.owned.driver import Target
from skiplock.connections.shared_commits import SharedCommits
from skiplock.errors import DatabaseError, InvalidOption, SchemaError
from skiplock.job import NewJob
from skiplock.store import migrate, queues
from skiplock.store.insert import send_hint
from skiplock.store.keys import put
from skiplock.store.queues import TaskPolicies

P = ParamSpec("P")
T = TypeVar("T")

DEADLINE = 30
MIGRATION_DEADLINE = 600


class Client:
    def __init__(
        self,
        target: Target,
        task_policies: TaskPolicies,
        *,
        pool_size: int,
        auto_migrate: bool,
        notify: bool,
    ) -> None:
        self.target = target
        self.task_policies = task_policies
        self.notifies = notify and target.address.kind == "postgresql"
        self.closed = False
        self.pool_size = pool_size
        self._auto_migrate = auto_migrate
        self._database = Database(target, size=pool_size, deadline=DEADLINE)
        self._throttle = hints.Throttle()
        self.declared: dict[str, str | None] = {}
        self._prepared = False
        # When a fetch by hand next does the upkeep that workers would.
        self.upkeep_at = 0.0
        self._start_afresh()
        _clients.add(self)

    def _start_afresh(self) -> None:
        """Make what does not survive a fork. No thread starts until it is needed."""
        self._preparing = threading.Lock()
        self._threads = ThreadPoolExecutor(self.pool_size, "skiplock-database")
        self._commits = SharedCommits(self.write, self._threads)
        # Workers in this process, which can be woken without the database's help.
        self.watchers: tuple[Callable[[Hint], None], ...] = ()

    def declare(self, queue: str, options: str | None) -> None:
        with self._preparing:
            if self.declared.setdefault(queue, options) != options:
                raise InvalidOption(
                    f"queue {queue!r}: it is already declared, with other options. Give them all "
                    "in one place, or change them at run time with override()."
                )
            self._prepared = False

    def prepare(self) -> None:
        """Before first use: check the schema or make it, and store the declared queues."""
        with self._preparing:
            if self._prepared:
                return
            if behind := len(self._database.run(migrate.pending)):
                if not self._auto_migrate:
                    raise SchemaError(
                        f"Skiplock's tables lack {behind} migration(s), and auto_migrate is off. "
                        "Call migrate(), or run `skiplock migrate`."
                    )
                self._change_schema(migrate.migrate)
            self._database.run(queues.declare, self.declared)
            self._prepared = True
            self.closed = False

    def migrate(self) -> int:
        applied = self._change_schema(migrate.migrate)
        self._prepared = False
        self.prepare()
        return applied

    def destroy(self) -> None:
        self._change_schema(migrate.destroy)
        self.close()

    def _change_schema(self, operation: Operation[[], T]) -> T:
        # On a connection of its own, which may wait longer and is left with other settings.
        database = Database(self.target, size=1, deadline=MIGRATION_DEADLINE)
        try:
            return database.run(operation)
        finally:
            database.close()

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if not self._prepared:
            self.prepare()
        try:
            return self._database.run(operation, *args, **kwargs)
        except SchemaError:
            self._prepared = False
            raise

    async def off_loop(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a whole blocking call on a database thread, where cancelling cannot cut it short."""
        call = partial(function, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def run_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run an operation on the caller's connection, or with None on one of our own."""
        if connection is None:
            return self.run(operation, *args)
        return adapt(connection, self.target.dialect).run(operation, *args)

    async def arun_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if connection is None:
            return await self.off_loop(self.run, operation, *args)
        return await adapt(connection, self.target.dialect).arun(operation, *args)

    def enqueue(self, job: NewJob, connection: object) -> int:
        # A key may wait for another's transaction, which must not hold up a shared commit.
        if connection is None and not job.hold:
            return self._commits.add(job)
        return self.write([job], connection)[0]

    async def aenqueue(self, job: NewJob, connection: object) -> int:
        if connection is None and not job.hold:
            return await self._commits.add_soon(job)
        return (await self.awrite([job], connection))[0]

    def write(self, jobs: Sequence[NewJob], connection: object = None) -> list[int]:
        if not jobs:
            return []
        subject = hints.subject(jobs)
        hint, began = self.hint(subject), monotonic()
        ids = self.run_on(connection, put, jobs, hint)
        if hint is not None:
            self._throttle.took(hint, monotonic() - began)
        if subject is not None and connection is None:
            self.wake_here(subject)
        return ids

    async def awrite(self, jobs: Sequence[NewJob], connection: object) -> list[int]:
        if connection is None or not jobs:
            return await self.off_loop(self.write, jobs)
        return await self.arun_on(connection, put, jobs, self.hint(hints.subject(jobs)))

    def change(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run an operation that may let jobs start, and tell the workers once it is committed."""
        answer = self.run_on(connection, operation, *args)
        if answer and connection is None:
            self.wake_here("")
            if (hint := self.hint("")) is not None:
                with suppress(DatabaseError):  # It is done, and workers poll as well.
                    self.run(send_hint, hint)
        return answer

    async def achange(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if connection is None:
            return await self.off_loop(self.change, None, operation, *args)
        return await self.arun_on(connection, operation, *args)

    def wake_here(self, subject: str) -> None:
        for wake in self.watchers:
            wake(Hint(subject))

    def hint(self, subject: str | None) -> str | None:
        """What to notify other processes of, if anything."""
        return self._throttle.hint(subject) if self.notifies and subject is not None else None

    def close(self) -> None:
        self._database.close()
        self._prepared = False
        self.closed = True


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _after_fork() -> None:
    for client in _clients:
        client._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
