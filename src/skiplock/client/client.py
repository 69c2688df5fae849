"""An application's way to the store, from any thread or event loop, on whichever connection."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from skiplock.client import notifications
from skiplock.client.connector import Connector
from skiplock.client.enqueue import Code, EnqueuePipeline
from skiplock.client.group_commit import GroupCommit
from skiplock.client.notifications import Notification
from skiplock.client.remote_tasks import RemoteTasks
from skiplock.db import ambient
from skiplock.db.adapters.caller_connections import CallerConnections
from skiplock.db.connection import Operation
from skiplock.db.drivers.driver import Target
from skiplock.errors import DatabaseError
from skiplock.model.record import NewJob
from skiplock.store.insert import send_notification

T = TypeVar("T")


class Client(Connector):
    # Whether calls that name no connection run on the caller's even so.
    borrows = False
    # What a Transaction() that names no source opens. None is a connection of our own.
    transaction_source: object = None

    def __init__(
        self,
        target: Target,
        code: Code,
        *,
        pool_size: int,
        auto_migrate: bool,
        notify: bool,
    ) -> None:
        self._notify = notify
        self.remote_tasks = RemoteTasks(self._read_apart, self.off_loop, self.under_test)
        super().__init__(target, code, pool_size=pool_size, auto_migrate=auto_migrate)
        self.task_policies = code.policy
        self.codebook = code.codebook
        self.pipeline = EnqueuePipeline(code, self.sources, self.remote_tasks)
        self._throttle = notifications.Throttle()
        _clients.add(self)

    def _point_at(self, target: Target) -> None:
        super()._point_at(target)
        self.notifies = self._notify and self.dialect.kind == "postgresql"
        self._may_borrow = self.borrows
        self.caller_connections = CallerConnections(self.dialect, self._identify, self.off_loop)
        self.remote_tasks.forget()
        # When a fetch by hand next does the upkeep that workers would.
        self.maintain_at = 0.0

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._commits = GroupCommit(partial(self.write, connection=False))
        # Workers in this process, which can be woken without the database's help.
        self.watchers: tuple[Callable[[Notification], None], ...] = ()

    def chosen(self, connection: object) -> object:
        """The connection that a call runs on, given its `connection=`. None for the app's usual."""
        if connection is None and (handler := ambient.current.get()):
            joins = handler.is_open and handler.address == self.target.address
            return handler.connection if joins else None
        return None if connection is False else connection

    def is_borrowing(self, connection: object) -> bool:
        return self.borrows or self.chosen(connection) is not None

    def run_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run an operation on the caller's connection, or else on one of our own."""
        if (chosen := self.chosen(connection)) is None:
            return self.run(operation, *args)
        if not self._may_borrow:
            for first in self._prepare_for_borrowing(connection):
                self.caller_connections.run(chosen, *first)
        try:
            return self.caller_connections.run(chosen, operation, *args)
        except ambient.TransactionEnded:
            if connection is not None:
                raise
        return self.run(operation, *args)  # As if it had come a moment later.

    async def arun_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if (chosen := self.chosen(connection)) is None:
            return await self.off_loop(self.run_on, connection, operation, *args)
        if not self._may_borrow:
            for first in await self.off_loop(self._prepare_for_borrowing, connection):
                await self.caller_connections.arun(chosen, *first)
        try:
            return await self.caller_connections.arun(chosen, operation, *args)
        except ambient.TransactionEnded:
            if connection is not None:
                raise
        return await self.off_loop(self.run, operation, *args)

    def enqueue(self, job: NewJob, connection: object) -> int:
        # A key may wait for another's transaction, which must not hold up a shared commit.
        if job.unique_key or self.is_borrowing(connection):
            return self.write([job], connection)[0]
        return self._commits.add(job)

    async def aenqueue(self, job: NewJob, connection: object) -> int:
        if job.unique_key or self.is_borrowing(connection):
            return (await self.awrite([job], connection))[0]
        return await self._commits.add_soon(job)

    def write(self, jobs: Sequence[NewJob], connection: object) -> list[int]:
        if not jobs:
            return []
        if self._has_encrypted_keys(jobs):
            self.remote_tasks.current()
        subject = notifications.subject(jobs)
        notification, began = self.hint(subject), monotonic()
        ids = self.run_on(connection, self.sources.put, jobs, notification)
        if notification is not None:
            self._throttle.took(notification, monotonic() - began)
        if subject is not None and self.chosen(connection) is None:
            self.wake_here(subject)
        return ids

    async def awrite(self, jobs: Sequence[NewJob], connection: object) -> list[int]:
        if self.chosen(connection) is None or not jobs:
            return await self.off_loop(self.write, jobs, connection)
        if self._has_encrypted_keys(jobs):
            self.remote_tasks.in_use = True
            await self.remote_tasks.refresh()
        return await self.arun_on(
            connection, self.sources.put, jobs, self.hint(notifications.subject(jobs))
        )

    def _has_encrypted_keys(self, jobs: Sequence[NewJob]) -> bool:
        """Then their form depends on `has_old_workers`, which is read along with remote tasks."""
        return bool(self.codebook.ciphers) and any(job.unique_key for job in jobs)

    def change(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run an operation that may let jobs start, and tell the workers once it is committed."""
        answer = self.run_on(connection, operation, *args)
        if answer and self.chosen(connection) is None:
            self.wake_here("")
            if (notification := self.hint("")) is not None:
                with suppress(DatabaseError):  # It is done, and workers poll as well.
                    self.run_on(connection, send_notification, notification)
        return answer

    async def achange(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if self.chosen(connection) is None:
            return await self.off_loop(self.change, connection, operation, *args)
        return await self.arun_on(connection, operation, *args)

    def wake_here(self, subject: str) -> None:
        for wake in self.watchers:
            wake(Notification(subject))

    def hint(self, subject: str | None) -> str | None:
        """What to notify other processes of, if anything."""
        return self._throttle.hint(subject) if self.notifies and subject is not None else None

    def nesting(self) -> object:
        """Which of the caller's transactions and savepoints a write would now be part of."""
        return None

    @contextmanager
    def lent_to_worker(self) -> Iterator[dict[str, Any]]:
        """For a test: let a worker see what the test sees, under the options that this yields."""
        yield {}


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _after_fork() -> None:
    for client in _clients:
        client._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
