"""Looking after Django's connections, which belong to threads, around each job."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from types import SimpleNamespace

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import DatabaseError, connections

from skiplock import DatabaseBusy
from skiplock.db.transaction_sources import elsewhere


class Sharing:
    """A test's connections, which alone see its uncommitted rows, lent to every thread in turn."""

    current: "Sharing | None" = None

    def __init__(self) -> None:
        self._turn = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        while not self._turn.acquire(timeout=0.1):
            self._check()
        try:
            self._check()
            yield
        finally:
            self._turn.release()

    @contextmanager
    def users_turn(self) -> Iterator[None]:
        """A query that fails must not end the test's transaction, which a job knows nothing of."""
        with self.turn():
            marks = [(c, c.savepoint()) for c in connections.all() if c.in_atomic_block]
            try:
                yield
            finally:
                for connection, mark in marks:
                    assert mark
                    try:
                        connection.savepoint_commit(mark)
                    except DatabaseError:
                        connection.set_rollback(False)
                        connection.savepoint_rollback(mark)

    def _check(self) -> None:
        if Sharing.current is not self:
            raise DatabaseBusy("The test has taken its connection back.")


@contextmanager
def shared() -> Iterator[None]:
    """Enter this on the test's thread."""
    theirs = {alias: connections[alias] for alias in connections}
    by_thread = connections._connections  # type: ignore[attr-defined]
    for connection in theirs.values():
        connection.inc_thread_sharing()
    connections._connections = SimpleNamespace(**theirs)  # type: ignore[attr-defined]
    Sharing.current = Sharing()
    try:
        yield
    finally:
        Sharing.current = None
        connections._connections = by_thread  # type: ignore[attr-defined]
        for connection in theirs.values():
            connection.dec_thread_sharing()


class _Tidy:
    """What Django does before and after a request."""

    def __enter__(self) -> None:
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        for connection in connections.all(initialized_only=True):
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()


class _OwnThread(ThreadSensitiveContext):
    """As for a request under ASGI: an async job's queries get a thread, if it makes any."""

    for_one_job = True

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self in SyncToAsync.context_to_thread_executor:
                await sync_to_async(connections.close_all)()
        finally:
            await super().__aexit__(*exception)  # type: ignore[no-untyped-call]


_TIDY = _Tidy()


def on_thread() -> AbstractContextManager[None]:
    return Sharing.current.users_turn() if Sharing.current else _TIDY


def around_job() -> AbstractContextManager[None] | AbstractAsyncContextManager[object]:
    if not asyncio._get_running_loop():
        return on_thread()
    if not Sharing.current:
        return _OwnThread()
    return elsewhere(on_thread(), lambda call, *args: sync_to_async(call)(*args))
