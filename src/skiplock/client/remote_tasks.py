"""What other processes declare of the tasks that this one sends jobs to by name."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic

from skiplock.client.connector import Connector
from skiplock.db.connection import StoreConnection
from skiplock.errors import SchemaError
from skiplock.model.manifest import Fleet, Manifest, TaskInfo
from skiplock.store import manifests, tasks, workers

# Seconds for which a reading is used.
FRESH_FOR = 5


# Gives what is declared for a queue and a task.
Lookup = Callable[[str, str | None], TaskInfo | None]


class RemoteTasks:
    """Any thread may use it. A race costs only a second reading."""

    def __init__(self) -> None:
        # Whether this app has prepared a job for code that it lacks.
        self.in_use = False

    def use(self, connector: Connector) -> None:
        self._connector = connector
        self._fleet, self._stale_at = Fleet(), 0.0
        self._lookup: Lookup = self._fleet.find

    def current(self) -> Lookup:
        """A function that does no I/O."""
        if monotonic() >= self._stale_at:
            self._read()
        return self._lookup

    async def refresh(self) -> None:
        """Before `current` is called on an event loop, so that it need not block that loop."""
        if self.in_use and monotonic() >= self._stale_at - 1:
            await self._connector.off_loop(self._read)

    def _read(self) -> None:
        # The write that follows makes the tables, or says why not.
        with suppress(SchemaError):
            if self._connector.features.remote_tasks:
                self._fleet = self._connector.read(_read, self._fleet)
        self._lookup = lru_cache(maxsize=1024)(self._fleet.find)
        self._stale_at = monotonic() + FRESH_FOR


async def _read(db: StoreConnection, last: Fleet) -> Fleet:
    try:
        fleet = await manifests.read_fleet(db, last.stored)
    except SchemaError:
        if db.borrowed:
            raise
        # The write that follows upgrades the tables of release 0.1.
        fleet = Fleet(has_old_workers=bool(await workers.alive(db)))
    db.dialect.has_old_workers = fleet.has_old_workers
    if fleet.has_old_workers or not fleet.stored:
        # Workers of release 0.1 list their tasks only in the table for the board.
        return fleet._replace(stored={"": Manifest({}, await tasks.known(db)), **fleet.stored})
    return fleet
