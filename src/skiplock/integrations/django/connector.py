"""The connector for a Django project: every call but a worker's is on Django's connection.

So a job joins whatever `atomic()` is open, a test sees what it enqueued, and a web process opens
no connection of Skiplock's.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, closing, nullcontext
from functools import partial
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.core import mail
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from skiplock import Fail, InvalidOption, SchemaError, UsageError
from skiplock.client.connector import DEADLINE, TEST_FEATURES, Connector, Features
from skiplock.db import identity
from skiplock.db.adapters.frameworks import Django
from skiplock.db.connection import Operation
from skiplock.db.database import Database
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.drivers.driver import Target
from skiplock.db.identity import Identity
from skiplock.db.url import Address, parse_url
from skiplock.integrations.django.connections import (
    ResettingConnections,
    ThreadForJob,
    closing_connections,
    keeping_async_connections,
    keeping_connections,
)
from skiplock.integrations.django.databases import url_for
from skiplock.integrations.django.engine import current_entry, current_password
from skiplock.integrations.django.linked_transaction import LinkedTransaction, is_in_atomic
from skiplock.model.coroutines import finish_now

P = ParamSpec("P")
T = TypeVar("T")


class DjangoConnector(Connector):
    is_callers = True

    def __init__(
        self,
        alias: str,
        dialect: Dialect,
        worker_url: str | None,
        password: str | Callable[[], str] | None,
    ) -> None:
        self.alias = self.transaction_source = alias
        self.dialect = dialect
        self._worker_url, self._password = worker_url, password
        self._real_names = {each: entry["NAME"] for each, entry in connections.settings.items()}
        # The real address is read when it is needed, since the test runner changes it.
        address = Address(dialect.kind, {}, f"Django's database {alias!r}")
        super().__init__(Target(address, dialect), pool_size=1)

    def is_test_database(self, alias: str | None = None) -> bool:
        """Django's test runner creates `mail.outbox`, and renames each database that it creates."""
        entry = connections[alias := alias or self.alias].settings_dict
        is_real = entry["NAME"] == self._real_names[alias] != entry["TEST"]["NAME"]
        return hasattr(mail, "outbox") and not is_real

    @property
    def features(self) -> Features:
        return TEST_FEATURES if self.is_test_database() else Features()

    def join_transaction(self) -> None:
        if self.alias == DEFAULT_DB_ALIAS:
            return
        if self.is_test_database(DEFAULT_DB_ALIAS) and not self.is_test_database():
            raise UsageError(
                f"A test would write to the real database {self.alias!r}. Add it to the test's "
                "`databases`. For a migration, have it created first: list it in "
                "DATABASES['default']['TEST']['DEPENDENCIES'], and set its own DEPENDENCIES to []."
            )
        usual = connections[self.alias]
        if is_in_atomic(usual) or LinkedTransaction.of(usual):
            return
        if leader := next(filter(is_in_atomic, self._others()), None):
            LinkedTransaction(usual, leader)

    def _others(self) -> list[BaseDatabaseWrapper]:
        """The connections whose `atomic()` a job may follow, with the default one first."""
        if self.alias == DEFAULT_DB_ALIAS:
            return []
        others = [c for c in connections.all(initialized_only=True) if c.alias != self.alias]
        return sorted(others, key=lambda each: each.alias != DEFAULT_DB_ALIAS)

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        usual = connections[self.alias]
        try:
            if not (linked := LinkedTransaction.of(usual)) or is_in_atomic(usual):
                return finish_now(operation(Django(usual, self.dialect), *args, **kwargs))
            with linked.writing() as connection:
                return finish_now(operation(Django(connection, self.dialect), *args, **kwargs))
        except SchemaError as error:
            if error.__cause__ is None:
                raise
            raise self.not_migrated(0) from error.__cause__

    def run_separately(self, operation: Operation[..., T], *args: object) -> T:
        if self.is_test_database():  # The job must go when the test's transaction is rolled back.
            return self.run(operation, *args)
        with closing(self.database(size=1, deadline=DEADLINE)) as database:
            return database.run(operation, *args)

    async def off_loop(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await sync_to_async(function)(*args, **kwargs)

    def read(self, operation: Operation[..., T], *args: object) -> T:
        if asyncio._get_running_loop():  # Django allows no query there.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._read_on_new_thread, operation, *args).result()
        if self.dialect.kind == "sqlite" and connections[self.alias].in_atomic_block:
            # This takes the write lock. A transaction that began by reading could not wait for it.
            self.run(Django.in_transaction)  # type: ignore[arg-type]
        return self.run(operation, *args)

    def _read_on_new_thread(self, operation: Operation[..., T], *args: object) -> T:
        with closing(connections[self.alias]):
            return self.run(operation, *args)

    def identify(self) -> Identity:
        return self.run(identity.read)

    def change_schema(self, operation: Operation[..., T], *args: object, deadline: float = 0) -> T:
        return _Migrating(connections[self.alias], self.dialect).run(operation, *args)

    def database(self, *, size: int, deadline: float, lock_wait: float | None = None) -> Database:
        connection = connections[self.alias]
        if self.dialect.kind == "sqlite" and connection.is_in_memory_db():  # type: ignore[attr-defined]
            raise UsageError(
                "A worker cannot reach an SQLite database that is in memory. In a test, use "
                "skiplock.testing.Kit and its drain()."
            )
        # In a test, SKIPLOCK["WORKER_URL"] would lead to the real database.
        url, password = self._worker_url, self._password
        if url and self.is_test_database():
            url = password = None
        entry = connection.settings_dict
        if not url and self.dialect.kind != "sqlite":
            entry = current_entry(self.alias)
            if entry["PASSWORD"] and password is None:
                password = partial(current_password, self.alias)
        try:
            address = parse_url(url or url_for(self.dialect.kind, entry | {"PASSWORD": ""}))
        except InvalidOption as error:
            where = "SKIPLOCK['WORKER_URL']" if url else f"DATABASES[{self.alias!r}]"
            raise InvalidOption(f"A worker cannot connect as {where} says: {error}") from None
        self.target = Target(address, self.dialect, password)
        return super().database(size=size, deadline=deadline, lock_wait=lock_wait)

    def on_own_thread(self) -> AbstractContextManager[object]:
        # That thread would never close the connection that it opens here.
        connection = connections[self.alias]
        return closing(connection) if connection.connection is None else nullcontext()

    def not_migrated(self, behind: int) -> SchemaError:
        where = "" if self.alias == DEFAULT_DB_ALIAS else f" --database {self.alias}"
        return SchemaError(
            f"Skiplock's tables are missing or out of date. Run `manage.py migrate{where}`. "
            "A migration that enqueues must depend on ('skiplock', '0002_manifests')."
        )

    def nesting(self) -> object:
        if asyncio._get_running_loop():
            return []  # There is no atomic() in async code.
        return [
            tuple(c.atomic_blocks)
            for c in (connections[self.alias], *self._others())
            if c.atomic_blocks
        ]

    def check_durable_call(self) -> None:
        if self._is_in_jobs_atomic():
            raise Fail(
                "A step or a wait cannot be inside atomic(), since a rollback would undo a step's "
                "writes and keep its record. Give the step a Transaction instead."
            )

    def _is_in_jobs_atomic(self) -> bool:
        return any(each.in_atomic_block for each in connections.all(initialized_only=True))

    def around_blocking(self) -> AbstractContextManager[None]:
        """The context for each blocking job and event handler."""
        return ResettingConnections()

    def around_async(self) -> AbstractAsyncContextManager[object]:
        """The context for each async job."""
        return ThreadForJob()

    def around_blocking_step(self, *, shares_connection: bool) -> AbstractContextManager[None]:
        """The context for each attempt of a plain `def` step."""
        return keeping_connections() if shares_connection else closing_connections()

    def around_async_step(self, *, shares_connection: bool) -> AbstractAsyncContextManager[object]:
        """The context for each attempt of an async step."""
        return keeping_async_connections() if shares_connection else ThreadForJob()


class _Migrating(Django):
    async def in_transaction(self) -> bool:
        # The usual check needs our tables, which may not exist yet.
        return self.surely_in_transaction()
