"""Waking a process's watchers by PostgreSQL's notifications. They share one connection."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from time import monotonic

from skiplock.client.connector import DEADLINE, Connector
from skiplock.db.connection import StoreConnection
from skiplock.db.drivers.driver import Driver
from skiplock.errors import SkiplockError
from skiplock.store.durable import updates

# Seconds between checks that the connection is alive, and that anyone is still watching.
CHECK_EVERY = 5
# Seconds before listening is tried again, when it has failed or a pooler does not allow it.
RETRY_AFTER = 30


class UpdateListener:
    def __init__(self, connector: Callable[[], Connector]) -> None:
        self._connector = connector
        # Guards the fields below.
        self._lock = threading.Lock()
        self._watchers: dict[int, set[Callable[[], object]]] = defaultdict(set)
        self._has_thread = self.is_listening = False
        self._retry_at = 0.0

    @contextmanager
    def waking(self, job: int, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._watchers[job].add(wake)
            if not self._has_thread and monotonic() >= self._retry_at:
                with suppress(RuntimeError):  # No more threads can be started.
                    threading.Thread(
                        target=self._serve, name="skiplock updates", daemon=True
                    ).start()
                    self._has_thread = True
        try:
            yield
        finally:
            with self._lock:
                self._watchers[job].discard(wake)
                if not self._watchers[job]:
                    del self._watchers[job]

    def _serve(self) -> None:
        was_needed = True
        try:
            with (
                suppress(SkiplockError),  # Watchers poll as well.
                closing(self._connector().database(size=1, deadline=DEADLINE)) as database,
            ):
                was_needed = database.run_once(self._listen)
        finally:
            with self._lock:
                self._has_thread = self.is_listening = False
                self._retry_at = monotonic() + RETRY_AFTER * was_needed
            self._wake("")

    async def _listen(self, db: StoreConnection) -> bool:
        """Return whether listening is impossible, as opposed to no longer needed."""
        while isinstance(db, Driver) and db.listen([updates.channel(db)]):
            if not self.is_listening:
                self.is_listening = True
                self._wake("")  # For what was written before the listening began.
            until, was_used = monotonic() + CHECK_EVERY, False
            while (left := until - monotonic()) > 0:
                for _, ids in db.notifications(left):
                    was_used |= self._wake(ids)
            if not (was_used or self._watchers):
                return False
        return True

    def _wake(self, ids: str) -> bool:
        with self._lock:
            jobs = [int(id) for id in ids.split() if id.isdecimal()] or list(self._watchers)
            wakes = [wake for job in jobs for wake in self._watchers.get(job, ())]
        for wake in wakes:
            wake()
        return bool(wakes)
