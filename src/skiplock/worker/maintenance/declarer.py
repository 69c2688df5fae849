"""Publishing what a worker's code declares, and following what the other workers' code does."""

from time import monotonic

from msgspec.structs import replace

from skiplock.model.manifest import Fleet, OffLimits, TaskInfo
from skiplock.store import manifests, tasks
from skiplock.tasks.definition import TaskDefinition
from skiplock.worker import log
from skiplock.worker.shared import Shared

# Seconds between renewals of the stored manifest, and removals of those that nobody runs.
RENEW_EVERY = 3600


class Declarer:
    """Only the maintenance thread calls `step`. Any thread may read the fields, or call `look`."""

    def __init__(self, shared: Shared) -> None:
        self._database, self._client = shared.database, shared.client
        self._registry, self._interval = shared.registry, shared.settings.lease / 2
        self._declarations = self._count_declarations()
        self.manifest = shared.client.manifest()
        self.off_limits = OffLimits()
        self._fleet = Fleet()
        self._reported: set[str] = set()
        self._reconcile_at = self._renew_at = 0.0

    def look(self) -> Fleet:
        fleet = self._fleet = self._database.run(manifests.read_fleet, self._fleet.stored)
        self._client.dialect.has_old_workers = fleet.has_old_workers
        self.off_limits = fleet.off_limits(self.manifest)
        return fleet

    def step(self) -> None:
        now, manifest = monotonic(), self.manifest
        if (count := self._count_declarations()) != self._declarations:
            manifest, self._renew_at = self._client.manifest(), 0
        if now >= self._renew_at:
            # Stored before a heartbeat names it, so that the worker's limits are never unknown.
            self._database.run(manifests.store, manifest)
            self.manifest, self._declarations = manifest, count
            self._database.run(tasks.publish, self._with_arguments())
            self._database.run(manifests.forget_unused, self.look(), manifest)
            self._renew_at, self._reconcile_at = now + RENEW_EVERY, 0
        if now >= self._reconcile_at:
            fleet = self.look()
            self._database.run(manifests.reconcile, manifest, fleet)
            self._report_conflicts(fleet)
            self._reconcile_at = now + self._interval
            if manifest.digest not in fleet.stored:  # It was silent for long, and taken for dead.
                self._renew_at = 0

    def _count_declarations(self) -> tuple[int, ...]:
        registry = self._registry
        return len(registry.definitions), len(registry.limiters), len(self._client.declared)

    def _with_arguments(self) -> list[TaskInfo]:
        found = []
        for definition in list(self._registry.definitions):
            info = self._registry.info(definition)
            if isinstance(definition, TaskDefinition):
                names, required = definition.arguments.names, definition.arguments.required
                info = replace(info, arguments=tuple(names), required=tuple(required))
            found.append(info)
        return found

    def _report_conflicts(self, fleet: Fleet) -> None:
        for name, places in fleet.conflicts().items():
            if name in self.manifest.by_name and name not in self._reported:
                self._reported.add(name)
                log.warning(
                    "Running workers give the task name %r to different code: %s. Unless a deploy "
                    "is moving that task, rename one, or give each app a schema of its own.",
                    name,
                    " and ".join(places),
                )
