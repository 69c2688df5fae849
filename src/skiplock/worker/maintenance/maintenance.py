"""Failing expired jobs, advancing workflows and pruning. Every worker does each."""

from contextlib import suppress
from time import monotonic

from skiplock.errors import DatabaseBusy, InvalidOption, SchemaError
from skiplock.store import (
    activity,
    endings,
    job_ids,
    maintenance,
    progress,
    unique_keys,
)
from skiplock.store.durable import cleanup
from skiplock.store.limits import limiters
from skiplock.store.queries import diagnosis
from skiplock.store.source import STORE
from skiplock.store.workflows.maintenance import maintain
from skiplock.worker import log
from skiplock.worker.claiming.discovery import Discovery, ServedQueue
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.maintenance.declarer import Declarer
from skiplock.worker.maintenance.table_access import TableAccess
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

MANY_DEAD_ROWS = 20_000


class Maintenance:
    def __init__(self, shared: Shared, declarer: Declarer, discovery: Discovery) -> None:
        self._database, self._sources = shared.database, shared.client.sources
        self._settings, self._registry = shared.settings, shared.registry
        self._declarer, self._discovery = declarer, discovery
        self._on_ready, self._workflow_lock = Notifier(shared).made_ready, shared.workflow_lock
        self._prune_at: dict[str, float] = {}
        self._progress_at = 0.0
        self.table_access = TableAccess(shared)
        self._diagnose_at = monotonic() + 3 * shared.settings.lease
        self.repeater = Repeater("maintenance", self._step)

    def _step(self) -> float:
        began = monotonic()
        if began >= self._diagnose_at:
            self._diagnose_at = began + 3 * self._settings.lease
            self._diagnose()
            self._database.run(activity.prune)
        self._declarer.step()
        run, registry = self._database.run, self._registry
        known = list(registry.tasks), list(registry.handlers), registry.policy
        expired = run(endings.expire, *known, self._declarer.off_limits.queues)
        for queue, count in expired.items():
            log.warning("%d job(s) of %r expired while they waited.", count, queue)
        counts = [expired.total(), run(maintenance.prune).total(), run(unique_keys.prune).total()]
        counts += [self._maintain_workflows(), self._prune_progress(began)]
        counts.append(run(limiters.prune, maintenance.BATCH_SIZE))
        external = [each for each in self._discovery.served if each.source is not STORE]
        most = max(*counts, *map(self._maintain_external, external))
        took = monotonic() - began
        # With more to do, rest as long as the work took, so that it leaves time for jobs.
        return took if most >= maintenance.BATCH_SIZE else max(0, self._settings.beat - took)

    def _maintain_workflows(self) -> int:
        with self._workflow_lock:
            woke, more = self._database.run(maintain)
        for queue in woke:
            self._on_ready(queue)
        return maintenance.BATCH_SIZE * more

    def _prune_progress(self, now: float) -> int:
        if now < self._progress_at:
            return 0
        places = {source.place: source for source in self._sources.all()}
        self._progress_at, count = now + self._settings.lease, 0
        with suppress(SchemaError, DatabaseBusy):  # An external queue that is dropped or locked.
            for table in ("progress", "log"):
                count = max(count, self._database.run_once(progress.prune, places, table).total())
            count = max(count, self._database.run_once(cleanup.prune, places))
        if count >= maintenance.BATCH_SIZE:
            self._progress_at = 0
        return count

    def _maintain_external(self, queue: ServedQueue) -> int:
        began, deleted = monotonic(), 0
        if began >= self._prune_at.get(queue.name, 0):
            with suppress(InvalidOption, SchemaError, DatabaseBusy):  # The claimer reports these.
                run = self._database.run_once
                for name in run(queue.source.maintain_steps, self._registry.policy):
                    self._on_ready(name)
                if queue.is_own:
                    deleted = run(queue.source.prune, queue.settings)
            # A prune reads past the rows that are kept for longer, and there may be many.
            rest = 0 if deleted >= maintenance.BATCH_SIZE else 50 * (monotonic() - began)
            self._prune_at[queue.name] = began + rest
        return deleted

    def _diagnose(self) -> None:
        self.table_access.check()
        if self._database.run(job_ids.keep_ahead):
            log.warning("The id sequence was behind the ids in use, and has been moved on.")
        old = self._database.run(diagnosis.oldest_snapshot)
        if old and old.seconds > 3 * self._settings.lease and old.dead_rows > MANY_DEAD_ROWS:
            log.warning(
                "The transaction of backend %d (%r) has been open for %.0f s, and keeps vacuum "
                "from removing dead jobs (%d so far). Claims get slower until it ends.",
                *old,
            )
            self._diagnose_at += 30 * self._settings.lease
