"""Cleaning up Django's connections, which belong to threads, around each job and each step."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import copy_context
from typing import Self, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import connections

from skiplock.db.transaction_sources import on_thread
from skiplock.integrations.django.connection_state import reset

T = TypeVar("T")


class ThreadForJob(ThreadSensitiveContext):
    """As for a request under ASGI: an async job's queries get a thread, if it makes any."""

    async def __aenter__(self) -> Self:
        _send_queries_to(self)
        # The event loop has connection objects too. They make no queries, but can hold a tenant.
        for inherited in connections.all(initialized_only=True):
            del connections[inherited.alias]
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if thread := SyncToAsync.context_to_thread_executor.get(self):
                # Cancelled while it waits behind a slow query, it would leave a pool one short.
                await asyncio.shield(asyncio.wrap_future(thread.submit(_close_all)))
        finally:
            await super().__aexit__(*exception)  # type: ignore[no-untyped-call]


class ThreadForCaller(ThreadSensitiveContext):
    """The same for the async code that a blocking caller starts, as with `asyncio.run`."""

    def __enter__(self) -> None:
        self._callers = getattr(AsyncToSync.executors, "current", None)
        _send_queries_to(self)

    def __exit__(self, *exception: object) -> None:
        assert self.token
        SyncToAsync.thread_sensitive_context.reset(self.token)
        if self._callers:
            AsyncToSync.executors.current = self._callers
        if thread := SyncToAsync.context_to_thread_executor.pop(self, None):
            thread.shutdown(wait=False)


class ResettingConnections(ThreadForCaller):
    """For a thread that runs one job after another."""

    def __enter__(self) -> None:
        _reset_all()
        self._before_job = copy_context()
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        if thread := SyncToAsync.context_to_thread_executor.get(self):
            thread.submit(_close_all).result()
        super().__exit__()
        # Receivers of `connection_created` prepare the next job's session, and may read a tenant.
        self._before_job.run(_reset_all)


def _send_queries_to(context: ThreadSensitiveContext) -> None:
    """asgiref would use the thread of a request or an `async_to_sync` around the worker."""
    context.token = SyncToAsync.thread_sensitive_context.set(context)
    # Even if it seems unset: another thread's value is hidden only until the first `sync_to_async`.
    AsyncToSync.executors.current = None


def _reset_all() -> None:
    for connection in connections.all(initialized_only=True):
        reset(connection)


def _close_all() -> None:
    for connection in connections.all(initialized_only=True):
        with suppress(Exception):  # The job has done its work, and a retry would repeat it.
            connection.close()


def on_djangos_thread(manager: AbstractContextManager[T]) -> AbstractAsyncContextManager[T]:
    """Enter a blocking context manager on the thread that makes the caller's async queries."""
    return on_thread(manager, lambda call, *args: sync_to_async(call)(*args))


@contextmanager
def closing_connections() -> Iterator[None]:
    """For a thread that ends with its step, and so has no later use for a connection."""
    try:
        yield
    finally:
        _close_all()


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
