"""`Client`: runs an app's store operations, on the caller's connection or on our own."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import ParamSpec, TypeVar

from skiplock.client import notifications
from skiplock.client.connector import Connector
from skiplock.client.enqueue import Declarations, EnqueuePipeline
from skiplock.client.group_commit import GroupCommit
from skiplock.client.notifications import Notification
from skiplock.client.preparation import Preparation
from skiplock.client.remote_tasks import RemoteTasks
from skiplock.client.update_listener import UpdateListener
from skiplock.client.waiters import Waiters
from skiplock.db import ambient
from skiplock.db.adapters.caller_connections import CallerConnections
from skiplock.db.connection import Operation
from skiplock.db.forks import at_fork
from skiplock.errors import DatabaseError
from skiplock.model.record import NewJob
from skiplock.store.insert import send_notification

P = ParamSpec("P")
T = TypeVar("T")


class Client(Preparation):
    """Safe to use from any thread or event loop."""

    def __init__(
        self, connector: Connector, code: Declarations, *, auto_migrate: bool, notify: bool
    ) -> None:
        super().__init__(code, auto_migrate=auto_migrate)
        self._notify = notify
        # Whether an enqueue hook reads state that a framework keeps on its database thread.
        self.hooks_need_thread = False
        self.task_policies = code.policy
        self.codebook = code.codebook
        self.remote_tasks = RemoteTasks()
        self.pipeline = EnqueuePipeline(code, self.sources, self.remote_tasks)
        self._throttle = notifications.Throttle()
        self._separate_throttle = notifications.SeparateThrottle()
        self.use(connector)
        self._after_fork()
        _clients.add(self)

    def use(self, connector: Connector) -> None:
        """Reach the database through this connector from now on."""
        self.connector = connector
        self.dialect = connector.target.dialect
        self.off_loop = connector.off_loop
        self.notifies = self._notify and self.dialect.kind == "postgresql"
        self.caller_connections = CallerConnections(self.dialect, connector.identify, self.off_loop)
        self.sources.external = {} if connector.is_temporary else self.sources.declared
        self.remote_tasks.use(connector)
        self._ready_for_callers = connector.is_callers
        # When `fetch` next runs the maintenance that workers normally do.
        self.maintain_at = 0.0

    def _after_fork(self) -> None:
        """Create the state that does not survive a fork. Threads start only when needed."""
        self.connector.after_fork()
        self.event_bus.reset()
        self._preparing = threading.Lock()
        self._commits = GroupCommit(partial(self.write, connection=False), "enqueues")
        self.waiters = Waiters(lambda: self.connector)
        self.update_listener = UpdateListener(lambda: self.connector)
        # Callbacks that wake this process's workers without a database notification.
        self.watchers: tuple[Callable[[Notification], None], ...] = ()

    def chosen(self, connection: object) -> object:
        """Resolve `connection=` to the caller's or the handler's connection, or else None."""
        if connection is None and (handler := ambient.current.get()):
            joins = handler.is_open and handler.address == self.connector.target.address
            return handler.connection if joins else None
        return None if connection is False else connection

    def is_callers(self, connection: object) -> bool:
        return self.connector.is_callers or self.chosen(connection) is not None

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an operation on the app's default connection."""
        if not (self.connector.is_callers or self.is_prepared(to_write=False)):
            self.prepare(to_write=False)
        return self.connector.run(operation, *args, **kwargs)

    def run_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run a write on the caller's connection, or else on the app's default one."""
        if connection is False and self.connector.is_callers:
            return self.connector.run_separately(operation, *args)
        if (chosen := self.chosen(connection)) is None:
            if not (self.connector.is_callers or self.is_prepared(to_write=True)):
                self.prepare()
            self.connector.join_transaction()
            return self.connector.run(operation, *args)
        if not self._ready_for_callers:
            for first in self._prepare_for_caller(connection):
                self.caller_connections.run(chosen, *first)
        try:
            return self.caller_connections.run(chosen, operation, *args)
        except ambient.TransactionEnded:
            if connection is not None:
                raise
        # The handler's transaction has just ended, so run as any later call would.
        return self.run(operation, *args)

    async def arun_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if (chosen := self.chosen(connection)) is None:
            return await self.off_loop(self.run_on, connection, operation, *args)
        if not self._ready_for_callers:
            for first in await self.off_loop(self._prepare_for_caller, connection):
                await self.caller_connections.arun(chosen, *first)
        try:
            return await self.caller_connections.arun(chosen, operation, *args)
        except ambient.TransactionEnded:
            if connection is not None:
                raise
        return await self.off_loop(self.run, operation, *args)

    async def as_caller(self, build: Callable[..., T], *args: object) -> T:
        """From async code, call a function that runs the enqueue hooks."""
        return await self.off_loop(build, *args) if self.hooks_need_thread else build(*args)

    def control(
        self, operation: Operation[..., object], *args: object, joins: bool = False
    ) -> None:
        """Change a setting, in a way that no rollback of a handler's transaction undoes.

        With `joins`, the change may be part of the transaction that a framework has open.
        """
        if handler := self._write_lock_holder():
            handler.afterwards.append(partial(self.control, operation, *args))
        elif joins or self.dialect.kind == "sqlite":  # Its one writer may be the caller.
            self.run(operation, *args)
        else:
            self.run_on(False, operation, *args)

    async def acontrol(self, change: Callable[[], None]) -> None:
        """Call a function that does no I/O other than `control`."""
        if self._write_lock_holder():
            change()
        else:
            await self.off_loop(change)

    def _write_lock_holder(self) -> ambient.Ambient | None:
        is_held = self.dialect.kind == "sqlite" and self.chosen(None) is not None
        return ambient.current.get() if is_held else None

    def enqueue(self, job: NewJob, connection: object) -> int:
        # A unique key may wait for another transaction, which must not delay a group commit.
        if job.unique_key or self.is_callers(connection):
            return self.write([job], connection)[0]
        return self._commits.add(job)

    async def aenqueue(self, job: NewJob, connection: object) -> int:
        if job.unique_key or self.is_callers(connection):
            return (await self.awrite([job], connection))[0]
        return await self._commits.add_soon(job)

    def write(self, jobs: Sequence[NewJob], connection: object) -> list[int]:
        if not jobs:
            return []
        if not (self.is_prepared(to_write=True) or self.is_callers(connection)):
            self.prepare()
        if self._has_encrypted_keys(jobs):
            self.remote_tasks.current()
        subject = notifications.subject(jobs)
        notification, began = self.notification(subject), monotonic()
        ids = self.run_on(connection, self.sources.put, jobs, notification)
        if notification is not None:
            self._throttle.took(notification, monotonic() - began)
        if subject is not None and self.chosen(connection) is None:
            self.wake_here(subject)
            if notification is None and self.notifies and not self.connector.is_callers:
                self._notify_separately(subject)
        return ids

    def _notify_separately(self, subject: str) -> None:
        if self._separate_throttle.allow():
            began = monotonic()
            with suppress(DatabaseError):  # The jobs are committed, and workers poll as well.
                self.connector.pool.run_once(send_notification, subject)
            self._separate_throttle.took(monotonic() - began)

    async def awrite(self, jobs: Sequence[NewJob], connection: object) -> list[int]:
        if self.chosen(connection) is None or not jobs:
            return await self.off_loop(self.write, jobs, connection)
        if self._has_encrypted_keys(jobs):
            self.remote_tasks.in_use = True
            await self.remote_tasks.refresh()
        notification = self.notification(notifications.subject(jobs))
        return await self.arun_on(connection, self.sources.put, jobs, notification)

    def _has_encrypted_keys(self, jobs: Sequence[NewJob]) -> bool:
        """Such keys are stored according to `has_old_workers`, which is read with remote tasks."""
        return bool(self.codebook.ciphers) and any(job.unique_key for job in jobs)

    def change(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run an operation that may let jobs start, and wake the workers once it is committed."""
        result = self.run_on(connection, operation, *args)
        if result and self.chosen(connection) is None:
            self.wake_all(connection)
        return result

    async def achange(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if self.chosen(connection) is None:
            return await self.off_loop(self.change, connection, operation, *args)
        return await self.arun_on(connection, operation, *args)

    def wake_all(self, connection: object) -> None:
        self.wake_here("")
        if (notification := self.notification("")) is not None:
            with suppress(DatabaseError):  # The change is committed, and workers poll as well.
                self.run_on(connection, send_notification, notification)

    def wake_here(self, subject: str) -> None:
        for wake in self.watchers:
            wake(Notification(subject))

    def notification(self, subject: str | None) -> str | None:
        """Return the notification to send to other processes, or None to send nothing."""
        return self._throttle.allow(subject) if self.notifies and subject is not None else None


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _after_fork() -> None:
    for client in _clients:
        client._after_fork()


at_fork(after_in_child=_after_fork)
