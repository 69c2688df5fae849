"""The way to the store in a Django project: every call but a worker's is on Django's connection.

So a job joins whatever `atomic()` is open, a test sees what it enqueued, and a web process opens
no connection of Skiplock's.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.core import mail
from django.db import DEFAULT_DB_ALIAS, connections

from skiplock import InvalidOption, SchemaError, UsageError
from skiplock.client.client import Client
from skiplock.client.connector import DEADLINE
from skiplock.db import identity
from skiplock.db.adapters.frameworks import Django
from skiplock.db.connection import Operation, finish_now
from skiplock.db.database import Database
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.drivers.driver import Target
from skiplock.db.identity import Identity
from skiplock.db.url import Address, parse_url
from skiplock.integrations.django.connections import Sharing, on_thread, shared
from skiplock.integrations.django.databases import url_for
from skiplock.store import job_ids, manifests, migrate
from skiplock.store.pgmq import install
from skiplock.tasks.registry import Registry

P = ParamSpec("P")
T = TypeVar("T")


class DjangoClient(Client):
    borrows = True

    def __init__(
        self, alias: str, dialect: Dialect, url: str | None, registry: Registry, *, notify: bool
    ) -> None:
        self.alias = self.transaction_source = alias
        self._url = url
        self._real_name = connections[alias].settings_dict["NAME"]
        # The real address is read when it is needed, since the test runner changes it.
        target = Target(Address(dialect.kind, {}, f"Django's database {alias!r}"), dialect)
        super().__init__(
            target,
            registry,
            pool_size=1,
            auto_migrate=False,
            notify=notify,
        )
        self.event_bus.around = on_thread

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        db = Django(connections[self.alias], self.dialect)
        try:
            return finish_now(operation(db, *args, **kwargs))
        except SchemaError as error:
            if error.__cause__ is None:
                raise
            raise self._not_migrated() from error.__cause__

    def _not_migrated(self) -> SchemaError:
        where = "" if self.alias == DEFAULT_DB_ALIAS else f" --database {self.alias}"
        return SchemaError(
            f"Skiplock's tables are missing or out of date. Run `manage.py migrate{where}`. "
            "A migration that enqueues must depend on ('skiplock', '0002_manifests')."
        )

    async def off_loop(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await sync_to_async(function)(*args, **kwargs)

    def run_on(self, connection: object, operation: Operation[..., T], *args: object) -> T:
        if connection is not False or self.under_test():
            return super().run_on(connection, operation, *args)
        with closing(self.database(size=1, deadline=DEADLINE)) as apart:
            return apart.run(operation, *args)

    def _read_apart(self, operation: Operation[..., T], *args: object) -> T:
        if asyncio._get_running_loop():  # Django allows no query there.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._read_on_new_thread, operation, *args).result()
        connection = connections[self.alias]
        if self.dialect.kind == "sqlite" and connection.in_atomic_block:
            # This takes the write lock. A transaction that began by reading could not wait for it.
            self.run(Django.in_transaction)  # type: ignore[arg-type]
        return self.run(operation, *args)

    def _read_on_new_thread(self, operation: Operation[..., T], *args: object) -> T:
        with closing(connections[self.alias]):
            return self.run(operation, *args)

    def _identify(self) -> Identity:
        return self.run(identity.read)

    def prepare(self) -> None:
        connection = connections[self.alias]
        was_closed = connection.connection is None
        try:
            if self.run(migrate.pending):
                raise self._not_migrated()
            self._check_queues()
            self.run(install.needed, self.sources.pgmq.values(), may_change=False)
            if self.run(manifests.introduce, manifest := self.manifest()):
                self.run(manifests.store, manifest)
            self.run(job_ids.keep_ahead)
        finally:
            if was_closed:  # A worker's thread would keep it for ever.
                connection.close()

    def _change_schema(self, operation: Operation[..., T], *args: object, deadline: float = 0) -> T:
        return _Migrating(connections[self.alias], self.dialect).run(operation, *args)

    def database(self, *, size: int, deadline: float) -> Database:
        if Sharing.current:
            return _Shared(self, Sharing.current)
        connection = connections[self.alias]
        if self.dialect.kind == "sqlite" and connection.is_in_memory_db():  # type: ignore[attr-defined]
            raise UsageError(
                "A worker cannot reach an SQLite database that is in memory. In a test, use "
                "skiplock.testing.Kit and its drain()."
            )
        # In a test, SKIPLOCK["WORKER_URL"] would lead to the real database.
        url = None if self.under_test() else self._url
        try:
            address = parse_url(url or url_for(self.dialect.kind, connection.settings_dict))
        except InvalidOption as error:
            where = "SKIPLOCK['WORKER_URL']" if url else f"DATABASES[{self.alias!r}]"
            raise InvalidOption(f"A worker cannot connect as {where} says: {error}") from None
        self.target = Target(address, self.dialect)
        return super().database(size=size, deadline=deadline)

    def nesting(self) -> object:
        if asyncio._get_running_loop():
            return ()  # There is no atomic() in async code.
        return tuple(connections[self.alias].atomic_blocks)

    def under_test(self) -> bool:
        """Django's test runner makes the outbox, and renames each database that it makes."""
        entry = connections[self.alias].settings_dict
        is_real = entry["NAME"] == self._real_name != entry["TEST"]["NAME"]
        return hasattr(mail, "outbox") and not is_real

    def empty(self) -> None:
        self.run(migrate.empty)
        self.run(install.empty, self.sources.declared.values())

    @contextmanager
    def isolated(self, url: str | None) -> Iterator[None]:
        if url:
            raise InvalidOption(
                "Kit: in a Django project, jobs are in the test database. Drop url."
            )
        if not self.under_test():
            raise UsageError(
                f"Kit: DATABASES[{self.alias!r}] is not a test database. Use a TestCase, or "
                "pytest-django's `db` fixture."
            )
        yield  # The test's own rollback or flush removes its jobs.

    @contextmanager
    def lent_to_worker(self) -> Iterator[dict[str, Any]]:
        with shared():
            # Nothing is heard from a worker while its job has the connection.
            yield {"concurrency": 1, "lease": 3600}


class _Migrating(Django):
    async def in_transaction(self) -> bool:
        # The usual way to ask needs our tables.
        return self.surely_in_transaction()


class _Shared(Database):
    """Stands in for a worker's own connections."""

    def __init__(self, client: DjangoClient, sharing: Sharing) -> None:
        super().__init__(client.target, size=1, deadline=1)
        self._client = client
        self._sharing = sharing

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._sharing.turn():
            return self._client.run(operation, *args, **kwargs)

    run_once = run
