"""The running workers, and what the code of the database's apps declares."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model.manifest import Fleet, TaskInfo
from skiplock.model.sentinels import FETCHED, home_queue
from skiplock.store import manifests, polling, queues, tasks, workers
from skiplock.store.queues import StoredSettings
from skiplock.store.workers import WorkerStatus


@dataclass(frozen=True)
class Deployment:
    workers: Sequence[WorkerStatus]
    settings: Mapping[str, StoredSettings]
    # Every task that any worker has ever published.
    published: Sequence[TaskInfo]
    fleet: Fleet
    # The queues that have a job which `fetch` has claimed.
    fetched: Collection[str]

    def settings_of(self, queue: str) -> StoredSettings:
        return self.settings.get(home_queue(queue), StoredSettings())

    def serving(self, queue: str) -> list[WorkerStatus]:
        return [each for each in self.workers if home_queue(queue) in each.queues]

    @cached_property
    def tasks(self) -> list[TaskInfo]:
        """The tasks and handlers of current code. Release 0.1 stores no manifest."""
        found = [task for each in self.fleet.stored.values() for task in each.tasks]
        return [*found, *self.published] if self.fleet.has_old_workers or not found else found

    @cached_property
    def declared_queues(self) -> frozenset[str]:
        declared = {name for name, each in self.settings.items() if each.declared}
        return frozenset(declared | {each.queue for each in self.tasks})

    def stale_options(self, queue: str) -> dict[str, Any]:
        """A stored declaration that the running workers lack. The code may no longer have it."""
        fleet, declared = self.fleet, self.settings_of(queue).declared
        if self.serving(queue) and not (
            fleet.has_old_workers or fleet.declarations("queues", queue)
        ):
            with suppress(InvalidOption):
                options = StoredSettings(declared).options()
                return {} if "source" in options else options
        return {}


async def read(db: StoreConnection) -> Deployment:
    running = await polling.running_kinds(db)
    return Deployment(
        await workers.alive(db),
        await queues.read_all(db),
        await tasks.known(db),
        await manifests.read_fleet(db),
        {queue for worker, queue, _ in running if worker == FETCHED},
    )
