"""An application's way to the store, from any thread or event loop."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from secrets import token_hex
from time import monotonic
from typing import Any, ParamSpec, TypeVar
from urllib.parse import quote

from skiplock.audience import Audience
from skiplock.connections import ambient, hints
from skiplock.connections.borrowed.borrower import Borrower
from skiplock.connections.database import Database
from skiplock.connections.hints import Hint
from skiplock.connections.owned.driver import Target, missing_schema
from skiplock.connections.shared_commits import SharedCommits
from skiplock.connections.url import parse_url
from skiplock.errors import DatabaseError, InvalidOption, SchemaError
from skiplock.events import Closed, Migration
from skiplock.manifest import Manifest
from skiplock.options import STORED_CHECKS, Pgmq, load_options
from skiplock.outgoing import Code, Outgoing
from skiplock.pgmq import install
from skiplock.record import NewJob
from skiplock.remote_tasks import RemoteTasks
from skiplock.sources import Sources
from skiplock.store import identity, job_ids, manifests, migrate
from skiplock.store.connection import Connection, Operation
from skiplock.store.dialects import DIALECTS
from skiplock.store.dialects.dialect import TEST_SCHEMA
from skiplock.store.identity import Identity
from skiplock.store.insert import send_hint

P = ParamSpec("P")
T = TypeVar("T")

DEADLINE = 30
MIGRATION_DEADLINE = 600
# For a migration that a caller's open transaction may be holding up.
BRIEF_DEADLINE = 3


class Client:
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
        self.code = code
        self.task_policies = code.policy
        self.codebook = code.codebook
        self.declared: dict[str, str | None] = {}
        self.sources = Sources(code.policy, code.codebook)
        self.remote_tasks = RemoteTasks(self._read_apart, self.off_loop, self.under_test)
        self.outgoing = Outgoing(code, self.sources, self.remote_tasks)
        self.audience = Audience()
        self.closed = False
        self.pool_size = pool_size
        self._auto_migrate = auto_migrate
        self._notify = notify
        self._throttle = hints.Throttle()
        self._point_at(target)
        self._start_afresh()
        _clients.add(self)

    def _point_at(self, target: Target) -> None:
        self.target = target
        self.dialect = target.dialect
        self.notifies = self._notify and self.dialect.kind == "postgresql"
        self._database = Database(target, size=self.pool_size, deadline=DEADLINE)
        self._database.on_connect = self._check_ids
        self._prepared = False
        self._may_borrow = self.borrows
        self.borrower = Borrower(self.dialect, self._identify, self.off_loop)
        self.remote_tasks.forget()
        # When a fetch by hand next does the upkeep that workers would.
        self.upkeep_at = 0.0

    def _start_afresh(self) -> None:
        """Make what does not survive a fork. No thread starts until it is needed."""
        self.audience.start_afresh()
        self._preparing = threading.Lock()
        self._threads = ThreadPoolExecutor(self.pool_size, "skiplock-database")
        self._commits = SharedCommits(partial(self.write, connection=False))
        # Workers in this process, which can be woken without the database's help.
        self.watchers: tuple[Callable[[Hint], None], ...] = ()

    def database(self, *, size: int, deadline: float) -> Database:
        """Connections apart from the app's, for a worker or a migration."""
        # Others lock pgmq's tables, and one of those must not hold up a worker's other queues.
        target = replace(self.target, lock_wait=0.1) if self.sources.pgmq else self.target
        return Database(target, size=size, deadline=deadline)

    @property
    def in_kit(self) -> bool:
        return self.sources.pgmq is not self.sources.declared

    @in_kit.setter
    def in_kit(self, value: bool) -> None:
        self.sources.pgmq = {} if value else self.sources.declared

    def declare(self, queue: str, options: str | None, source: Pgmq | None) -> None:
        with self._preparing:
            if self.declared.get(queue, options) != options:
                raise InvalidOption(
                    f"queue {queue!r}: it is already declared, with other options. Give them all "
                    "in one place, or change them at run time with override()."
                )
            if source and self.dialect.kind != "postgresql" and not self.in_kit:
                raise InvalidOption(
                    f"queue {queue!r}: pgmq needs PostgreSQL, and this is {self.dialect.title}."
                )
            if source:
                self.sources.declare(queue, source)
            self.declared[queue] = options
            self._prepared = False

    def manifest(self) -> Manifest:
        return self.code.manifest(self.declared)

    async def _check_ids(self, db: Connection) -> None:
        if self._prepared:  # A new connection may lead to a copy of the database.
            await job_ids.keep_ahead(db)

    def _check_queues(self) -> None:
        """Not as each is declared, since a queue may name one that comes further down."""
        for queue, options in self.declared.items():
            letters = load_options(options, STORED_CHECKS).get("dead_letter")
            self.sources.check_move(f"queue {queue!r}", queue, letters)

    def prepare(self) -> None:
        """Before first use: check the schema or make it, and store the declared queues."""
        with self._preparing:
            if self._prepared:
                return
            self._check_queues()
            if behind := len(self._database.run(migrate.pending)):
                if not self._auto_migrate:
                    raise SchemaError(
                        f"Skiplock's tables lack {behind} migration(s), and auto_migrate is off. "
                        "Call migrate(), or run `skiplock migrate`."
                    )
                self._upgrade()
            pgmq = list(self.sources.pgmq.values())
            needed = partial(install.needed, may_change=self._auto_migrate)
            if len(pgmq) > 0 and self._database.run(needed, pgmq):
                self._change_schema(install.install, pgmq)
            if self._database.run(manifests.introduce, manifest := self.manifest()):
                # Its workers store it too, so a lock or a role that only reads stops nothing.
                with suppress(DatabaseError):
                    self._change_schema(manifests.store, manifest, deadline=1)
            self._database.run(job_ids.keep_ahead)
            self._prepared = self._may_borrow = True
            self.closed = False

    def migrate(self) -> int:
        try:
            applied = self._upgrade()
            if self.sources.pgmq:
                self._change_schema(install.install, list(self.sources.pgmq.values()))
        finally:
            self.audience.flush()
        self._prepared = False
        self.prepare()
        return applied

    def _upgrade(self, deadline: float = MIGRATION_DEADLINE) -> int:
        told: list[Migration] = []

        def tell(event: Migration) -> None:
            if event not in told:  # A step that loses a race for a lock starts again.
                told.append(event)
                self.audience.tell(event)

        try:
            return self._change_schema(migrate.migrate, tell, deadline=deadline)
        except BaseException:
            if told and told[-1].status == "started":
                tell(Migration(told[-1].version, "failed"))
            raise

    def destroy(self) -> None:
        self._change_schema(migrate.destroy)
        self.close()

    def _change_schema(
        self, operation: Operation[..., T], *args: object, deadline: float = MIGRATION_DEADLINE
    ) -> T:
        # On a connection of its own, which may wait longer and is left with other settings.
        database = self.database(size=1, deadline=deadline)
        try:
            return database.run(operation, *args)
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

    def _read_apart(self, operation: Operation[..., T], *args: object) -> T:
        """Read without preparing, which writes, and so might wait for the caller's transaction."""
        if self._prepared or not (path := self.target.address.params.get("path")):
            return self._database.run(operation, *args)
        if not os.path.exists(path):
            raise missing_schema(f"there is no file {path}")
        # Opening a file for the first time needs a lock, to put it in WAL mode.
        return self._change_schema(operation, *args, deadline=BRIEF_DEADLINE)

    def _identify(self) -> Identity:
        if path := self.target.address.params.get("path"):
            return Identity(os.path.realpath(path))
        return self._read_and_close(identity.read)

    def _read_and_close(self, operation: Operation[..., T]) -> T:
        try:
            return self._read_apart(operation)
        finally:
            if not self._prepared:  # A process that only borrows connections keeps none open.
                self._database.close()

    def _prepare_for_borrowing(self, given: object) -> list[tuple[Any, ...]]:
        """Upgrade the tables of an earlier release, and store the app's manifest if it has none.

        On SQLite the caller may hold the one write lock, so those are returned for it to run.
        """
        manifest, is_sqlite = self.manifest(), self.dialect.kind == "sqlite"
        if given is None and not is_sqlite:  # Outside a handler, this call would make the tables.
            self.prepare()
            return []
        # Whatever this leaves undone, the caller's own statement reports.
        with suppress(DatabaseError):
            self._may_borrow = is_sqlite  # A file that is locked is not tried again for each call.
            if self._auto_migrate and self._read_and_close(_is_outdated):
                if is_sqlite:
                    self._may_borrow = False
                    return [(migrate.migrate, lambda event: None)]
                self._upgrade(BRIEF_DEADLINE)
            self._may_borrow = True
            if manifest.tasks and self._read_and_close(manifests.read_fleet).lacks(manifest):
                if is_sqlite:
                    return [(manifests.store, manifest)]
                self._change_schema(manifests.store, manifest, deadline=1)
        return []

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
                self.borrower.run(chosen, *first)
        try:
            return self.borrower.run(chosen, operation, *args)
        except ambient.TransactionEnded:
            if connection is not None:
                raise
        return self.run(operation, *args)  # As if it had come a moment later.

    async def arun_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if (chosen := self.chosen(connection)) is None:
            return await self.off_loop(self.run_on, connection, operation, *args)
        if not self._may_borrow:
            for first in await self.off_loop(self._prepare_for_borrowing, connection):
                await self.borrower.arun(chosen, *first)
        try:
            return await self.borrower.arun(chosen, operation, *args)
        except ambient.TransactionEnded:
            if connection is not None:
                raise
        return await self.off_loop(self.run, operation, *args)

    def enqueue(self, job: NewJob, connection: object) -> int:
        # A key may wait for another's transaction, which must not hold up a shared commit.
        if job.hold or self.is_borrowing(connection):
            return self.write([job], connection)[0]
        return self._commits.add(job)

    async def aenqueue(self, job: NewJob, connection: object) -> int:
        if job.hold or self.is_borrowing(connection):
            return (await self.awrite([job], connection))[0]
        return await self._commits.add_soon(job)

    def write(self, jobs: Sequence[NewJob], connection: object) -> list[int]:
        if not jobs:
            return []
        if self._has_encrypted_keys(jobs):
            self.remote_tasks.current()
        subject = hints.subject(jobs)
        hint, began = self.hint(subject), monotonic()
        ids = self.run_on(connection, self.sources.put, jobs, hint)
        if hint is not None:
            self._throttle.took(hint, monotonic() - began)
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
            connection, self.sources.put, jobs, self.hint(hints.subject(jobs))
        )

    def _has_encrypted_keys(self, jobs: Sequence[NewJob]) -> bool:
        """Then their form depends on `has_old_workers`, which is read along with remote tasks."""
        return bool(self.codebook.ciphers) and any(job.hold for job in jobs)

    def change(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        """Run an operation that may let jobs start, and tell the workers once it is committed."""
        answer = self.run_on(connection, operation, *args)
        if answer and self.chosen(connection) is None:
            self.wake_here("")
            if (hint := self.hint("")) is not None:
                with suppress(DatabaseError):  # It is done, and workers poll as well.
                    self.run_on(connection, send_hint, hint)
        return answer

    async def achange(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if self.chosen(connection) is None:
            return await self.off_loop(self.change, connection, operation, *args)
        return await self.arun_on(connection, operation, *args)

    def wake_here(self, subject: str) -> None:
        for wake in self.watchers:
            wake(Hint(subject))

    def hint(self, subject: str | None) -> str | None:
        """What to notify other processes of, if anything."""
        return self._throttle.hint(subject) if self.notifies and subject is not None else None

    def nesting(self) -> object:
        """Which of the caller's transactions and savepoints a write would now be part of."""
        return None

    def under_test(self) -> bool:
        return self.in_kit

    @contextmanager
    def isolated(self, url: str | None) -> Iterator[None]:
        """For a test: use empty tables of its own, at `url` or in a new SQLite file."""
        from tempfile import TemporaryDirectory  # Slow to import, and only for tests.

        real = self.target
        with TemporaryDirectory(prefix="skiplock-") as folder:
            address = parse_url(url or f"sqlite:///{quote(folder)}/jobs.db")
            # Not the app's own names, which a borrowed connection might find in a real database.
            dialect = DIALECTS[address.kind](f"{TEST_SCHEMA}{token_hex(5)}", self.dialect.prefix)
            password = real.password if address == real.address else None
            with ExitStack() as undo:
                self._database.close()
                self._point_at(Target(address, dialect, password))
                # A handler that outlives the test must not go on to reach the real database.
                undo.callback(lambda: None if self.audience.loops else self._point_at(real))
                self._change_schema(migrate.migrate, lambda event: None)
                if url:
                    undo.callback(self._change_schema, migrate.destroy)
                undo.callback(self._database.close)
                yield

    @contextmanager
    def lent_to_worker(self) -> Iterator[dict[str, Any]]:
        """For a test: let a worker see what the test sees, under the options that this yields."""
        yield {}

    def close(self) -> None:
        self._database.close()
        self._prepared = False
        self.closed = True
        self.audience.tell(Closed())
        self.audience.flush()


async def _is_outdated(db: Connection) -> bool:
    return 0 < await migrate.version(db) < len(migrate.scripts(db.dialect))


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _after_fork() -> None:
    for client in _clients:
        client._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
