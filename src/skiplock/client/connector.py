"""An application's own connections, and the tables that they must find prepared."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from secrets import token_hex
from typing import Any, ParamSpec, TypeVar
from urllib.parse import quote

from skiplock.client.enqueue import Code
from skiplock.client.event_bus import EventBus
from skiplock.db import identity
from skiplock.db.connection import Operation, StoreConnection
from skiplock.db.database import Database
from skiplock.db.dialects import DIALECTS
from skiplock.db.dialects.dialect import TEST_SCHEMA
from skiplock.db.drivers.driver import Target, missing_schema
from skiplock.db.identity import Identity
from skiplock.db.url import parse_url
from skiplock.errors import (
    ConnectionLost,
    DatabaseBusy,
    DatabaseError,
    DatabaseUnavailable,
    InvalidOption,
    SchemaError,
)
from skiplock.events import Closed, Migration
from skiplock.model.manifest import Manifest
from skiplock.model.options import STORED_CHECKS, Pgmq, load_options
from skiplock.store import job_ids, manifests, migrate
from skiplock.store.pgmq import install
from skiplock.store.sources import Sources

P = ParamSpec("P")
T = TypeVar("T")

DEADLINE = 30
MIGRATION_DEADLINE = 600
# For a migration that a caller's open transaction may be holding up.
BRIEF_DEADLINE = 3


class Connector:
    def __init__(self, target: Target, code: Code, *, pool_size: int, auto_migrate: bool) -> None:
        self.code = code
        self.declared: dict[str, str | None] = {}
        self.sources = Sources(code.policy, code.codebook)
        self.event_bus = EventBus()
        self.closed = False
        self.pool_size = pool_size
        self._auto_migrate = auto_migrate
        self._point_at(target)
        self._start_afresh()

    def _point_at(self, target: Target) -> None:
        self.target = target
        self.dialect = target.dialect
        self._database = Database(target, size=self.pool_size, deadline=DEADLINE)
        self._database.on_connect = self._check_ids
        self._prepared = self._may_borrow = False

    def _start_afresh(self) -> None:
        """Make what does not survive a fork. No thread starts until it is needed."""
        self.event_bus.start_afresh()
        self._preparing = threading.Lock()
        self._threads = ThreadPoolExecutor(self.pool_size, "skiplock-database")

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

    async def _check_ids(self, db: StoreConnection) -> None:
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
            self.event_bus.flush()
        self._prepared = False
        self.prepare()
        return applied

    def _upgrade(self, deadline: float = MIGRATION_DEADLINE) -> int:
        told: list[Migration] = []

        def tell(event: Migration) -> None:
            if event not in told:  # A step that loses a race for a lock starts again.
                told.append(event)
                self.event_bus.tell(event)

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
            with suppress(ConnectionLost):  # A read is safe to repeat, on a new connection.
                return self._database.run(operation, *args)
            try:
                return self._database.run(operation, *args)
            except ConnectionLost as error:  # That would put the caller's write in doubt.
                raise DatabaseUnavailable(f"Nothing was written. {error}") from error
        if not os.path.exists(path):
            raise missing_schema(f"there is no file {path}")
        try:
            return self._change_schema(operation, *args, deadline=BRIEF_DEADLINE)
        except DatabaseBusy as error:  # Only the first opening needs a lock, to set WAL mode.
            raise missing_schema(f"{path} is locked, and not yet in WAL mode") from error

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
                undo.callback(lambda: None if self.event_bus.loops else self._point_at(real))
                self._change_schema(migrate.migrate, lambda event: None)
                if url:
                    undo.callback(self._change_schema, migrate.destroy)
                undo.callback(self._database.close)
                yield

    def close(self) -> None:
        self._database.close()
        self._prepared = False
        self.closed = True
        self.event_bus.tell(Closed())
        self.event_bus.flush()


async def _is_outdated(db: StoreConnection) -> bool:
    return 0 < await migrate.version(db) < len(migrate.scripts(db.dialect))
