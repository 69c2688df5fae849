"""Temporary tables for a test, and an app that uses them in place of its real database."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from skiplock.client.client import Client
from skiplock.client.connector import Connector
from skiplock.db.dialects import DIALECTS
from skiplock.db.drivers.driver import Target
from skiplock.db.url import parse_url
from skiplock.store import migrate


def temporary_tables(client: Client, url: str | None) -> AbstractContextManager[None]:
    if not client.connector.is_callers:
        return _new_tables(client, url)
    from skiplock.integrations.django import testing

    return testing.temporary_tables(client, url)


def shared_with_worker(client: Client) -> AbstractContextManager[dict[str, Any]]:
    """Let a worker see what the test sees. This yields the options that the worker must have."""
    if not client.connector.is_callers:
        return nullcontext({})
    from skiplock.integrations.django import testing

    return testing.shared_with_worker(client)


def blocking_test(client: Client) -> AbstractContextManager[None]:
    """Keep a worker's async queries off the test's thread, which waits for the worker."""
    if not client.connector.is_callers:
        return nullcontext()
    from skiplock.integrations.django.connections import ThreadForCaller

    return ThreadForCaller()


@contextmanager
def _new_tables(client: Client, url: str | None) -> Iterator[None]:
    """Empty tables at `url`, or in a new SQLite file."""
    real = client.connector
    # Windows cannot delete a file that a handler which outlives the test still has open.
    temporary_folder = TemporaryDirectory(prefix="skiplock-", ignore_cleanup_errors=True)
    with temporary_folder as folder, ExitStack() as undo:
        address = parse_url(url or f"sqlite:///{quote(folder)}/jobs.db")
        # A random schema, since a caller's connection might find the app's in a real database.
        dialect = DIALECTS[address.kind](f"skiplock_test_{token_hex(5)}", client.dialect.prefix)
        dialect.wrong_database = (
            "This connection is to another database than the test kit's. Give the kit the same "
            "one: Kit(jobs, url=...), or the fixture skiplock_url."
        )
        password = real.target.password if address == real.target.address else None
        temporary = Connector(Target(address, dialect, password), real.pool_size)
        temporary.is_temporary = True
        real.close()
        client.use(temporary)
        # A handler that outlives the test must not go on to reach the real database.
        undo.callback(lambda: client.use(temporary if client.event_bus.loops else real))
        undo.callback(setattr, temporary, "is_temporary", False)
        temporary.change_schema(migrate.migrate, lambda event: None)
        if url:
            undo.callback(temporary.change_schema, migrate.destroy)
        undo.callback(temporary.close)
        yield
