"""Cleaning up Django's connections, which belong to threads, around each job."""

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
