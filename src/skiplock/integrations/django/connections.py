"""Cleaning up Django's connections, which belong to threads, around each job and each step."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import connections


class _CleanUp:
    """What Django does before and after a request."""

    def __enter__(self) -> None:
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        for connection in connections.all(initialized_only=True):
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()


class ThreadForJob(ThreadSensitiveContext):
    """As for a request under ASGI: an async job's queries get a thread, if it makes any."""

    for_one_job = True

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self in SyncToAsync.context_to_thread_executor:
                await sync_to_async(connections.close_all)()
        finally:
            await super().__aexit__(*exception)  # type: ignore[no-untyped-call]


LIKE_A_REQUEST = _CleanUp()


@contextmanager
def closing_connections() -> Iterator[None]:
    """For a thread that ends with its step, and so has no later use for a connection."""
    try:
        yield
    finally:
        connections.close_all()


@contextmanager
def keeping_connections() -> Iterator[None]:
    """For a step on its function's thread, where the function may have a cursor open."""
    opened = [(c, c.connection, c.close_at) for c in connections.all(initialized_only=True)]
    for connection, _, _ in opened:
        connection.close_at = None  # A Transaction closes a connection that is past CONN_MAX_AGE.
    try:
        yield
    finally:
        for connection, underlying, close_at in opened:
            if connection.connection is underlying:
                connection.close_at = close_at
        _close_broken()


@asynccontextmanager
async def keeping_async_connections() -> AsyncIterator[None]:
    """For an async step in its function's task, which has the thread of `ThreadForJob`."""
    try:
        yield
    except Exception:
        if SyncToAsync.thread_sensitive_context.get(None) in SyncToAsync.context_to_thread_executor:
            await sync_to_async(_close_broken)()
        raise


def _close_broken() -> None:
    """Otherwise every later attempt of the step would fail on the same connection."""
    for connection in connections.all(initialized_only=True):
        if connection.errors_occurred and connection.connection and not connection.is_usable():
            connection.close()
