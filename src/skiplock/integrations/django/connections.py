"""Cleaning up Django's connections, which belong to threads, around each job and each step."""

from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Self, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import connections

from skiplock.db.transaction_sources import on_thread
from skiplock.integrations.django.connection_state import reset

T = TypeVar("T")


class _Resetting:
    """For a thread that runs one job after another."""

    def __enter__(self) -> None:
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        for connection in connections.all(initialized_only=True):
            reset(connection)


class ThreadForJob(ThreadSensitiveContext):
    """As for a request under ASGI: an async job's queries get a thread, if it makes any."""

    async def __aenter__(self) -> Self:
        # The base class would share the thread of a request or `async_to_sync` around the worker.
        self.token = SyncToAsync.thread_sensitive_context.set(self)
        if getattr(AsyncToSync.executors, "current", None):
            AsyncToSync.executors.current = None
        # The event loop has connection objects too. They make no queries, but can hold a tenant.
        for inherited in connections.all(initialized_only=True):
            del connections[inherited.alias]
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self in SyncToAsync.context_to_thread_executor:
                await sync_to_async(connections.close_all)()
        finally:
            await super().__aexit__(*exception)  # type: ignore[no-untyped-call]


RESETTING_CONNECTIONS = _Resetting()


def on_djangos_thread(manager: AbstractContextManager[T]) -> AbstractAsyncContextManager[T]:
    """Enter a blocking context manager on the thread that makes the caller's async queries."""
    return on_thread(manager, lambda call, *args: sync_to_async(call)(*args))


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
    try:
        yield
    finally:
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
