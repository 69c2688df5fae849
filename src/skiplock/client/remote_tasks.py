"""A cache of the tasks that other processes declare, for jobs that are sent by name."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic

from skiplock.client.connector import Connector
from skiplock.db.connection import StoreConnection
from skiplock.errors import SchemaError
from skiplock.model.manifest import Fleet, Manifest, TaskInfo
from skiplock.store import manifests, tasks, workers

# How long the cache is used before it is read again.
CACHE_SECONDS = 5


# Returns what is declared for a queue and a task.
Lookup = Callable[[str, str | None], TaskInfo | None]


class RemoteTasks:
    """Any thread may use this cache. A race costs only an extra read."""

    def __init__(self) -> None:
        # Whether this app has prepared a job for a task that it does not declare.
        self.in_use = False

    def use(self, connector: Connector) -> None:
        self._connector = connector
        self._fleet, self._stale_at = Fleet(), 0.0
        self._lookup: Lookup = self._fleet.find

    def current(self) -> Lookup:
        """Read the tasks if the cache is stale, and return a lookup that does no I/O."""
        if monotonic() >= self._stale_at:
            self._read()
        return self._lookup

    async def refresh(self) -> None:
        """Await this before calling `current` on an event loop, so that `current` does no I/O."""
        if self.in_use and monotonic() >= self._stale_at - 1:
            await self._connector.off_loop(self._read)

    def _read(self) -> None:
        # The write that follows creates the tables, or raises the error.
        with suppress(SchemaError):
            if self._connector.features.remote_tasks:
                self._fleet = self._connector.read(_read, self._fleet)
        self._lookup = lru_cache(maxsize=1024)(self._fleet.find)
        self._stale_at = monotonic() + CACHE_SECONDS


async def _read(db: StoreConnection, last: Fleet) -> Fleet:
    try:
        fleet = await manifests.read_fleet(db, last.stored)
    except SchemaError:
        if db.is_callers:
            raise
        # The write that follows upgrades the tables of release 0.1.
        fleet = Fleet(has_old_workers=bool(await workers.alive(db)))
    db.dialect.has_old_workers = fleet.has_old_workers
    if fleet.has_old_workers or not fleet.stored:
        # Workers of release 0.1 list their tasks only in the table for the board.
        return fleet._replace(stored={"": Manifest({}, await tasks.known(db)), **fleet.stored})
    return fleet
