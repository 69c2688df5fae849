"""Finding out which queues a worker serves, and which of them have work."""

import math
from collections.abc import Callable, Collection
from time import monotonic

from skiplock.client.client import Client
from skiplock.client.notifications import Notification
from skiplock.db.database import Database
from skiplock.errors import InvalidOption
from skiplock.model.options import check_together
from skiplock.model.sentinels import FORWARDED, MissingHandler, step_queue
from skiplock.store import maintenance, polling, queues
from skiplock.store.limits import groups
from skiplock.store.source import STORE
from skiplock.store.workflows.maintenance import maintain
from skiplock.tasks.definition import TaskDefinition
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.claiming.pgmq_state import PgmqState, Surroundings
from skiplock.worker.claiming.pgmq_steps import PgmqSteps
from skiplock.worker.claiming.prefetch import Due, rest_after
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.maintenance.declarer import Declarer


class Discovery:
    """Used by the claimer's thread alone."""

    def __init__(
        self,
        database: Database,
        registry: Registry,
        client: Client,
        declarer: Declarer,
        worker: Surroundings,
        announce: Callable[[str], None],
    ) -> None:
        self._database = database
        self._registry = registry
        self._declared = client.declared
        self._declarer = declarer
        self._not_followed: set[tuple[str, str | None]] = set()
        self._lacked_fields: set[tuple[TaskDefinition, str]] = set()
        self._sources = client.sources
        self._under_test = client.under_test()
        self._pipeline = client.pipeline
        self._worker = worker
        self._settings = worker.settings
        self._announce = announce
        self.queues: dict[str, QueueState] = {}
        # A pgmq queue has a line of each kind, for jobs from a process that does not declare it.
        self.pgmq_queues: dict[str, PgmqState] = {}
        self._poll = Due()
        self._rested_at = self._refresh_at = self._search_at = 0.0
        self._promote_at = math.inf

    def serves(self, queue: str, task: str | None) -> bool:
        """Unless its queues are named, a worker follows its tasks into any queue but another's."""
        if queue in self.queues:
            return True
        if not (self._settings.serves(queue) and self._registry.find(queue, task)):
            return False
        if self._is_own(queue):
            return True
        if self._may_follow(queue, task):
            self._declarer.look()  # The app that the queue belongs to may be new.
        if self._may_follow(queue, task):
            return True
        if (queue, task) not in self._not_followed:
            self._not_followed.add((queue, task))
            log.warning(
                "This worker leaves the jobs of %r in the queue %r alone, since other code has "
                "that queue or that name. To run them here, name the queue with --queue.",
                task,
                queue,
            )
        return False

    def _is_own(self, queue: str) -> bool:
        """Whether the worker's options or its code name the queue."""
        named = self._settings.queues or (each.queue for each in self._registry.definitions)
        return queue in named

    def _may_follow(self, queue: str, task: str | None) -> bool:
        off_limits = self._declarer.off_limits
        return queue not in off_limits.queues and task not in off_limits.names

    def _contested_in(self, queue: str) -> frozenset[str]:
        names = self._declarer.off_limits.names
        return names if names and not self._is_own(queue) else frozenset()

    def hint(self, notification: Notification, now: float) -> None:
        for pgmq_state in self.pgmq_queues.values():
            if notification.queue in ("", pgmq_state.name):
                pgmq_state.due.hint(now, throttled=notification.throttled)
        if state := self.queues.get(notification.queue):
            state.due.hint(now, throttled=notification.throttled)
            if notification.behind:
                state.look_behind_soon()
        elif not notification.queue:
            self._poll.hint(now, throttled=notification.throttled)
        elif self._settings.queues is None:
            self._poll.hint(now)

    def expect(self, at: float) -> None:
        """A scheduled job will be due then."""
        self._promote_at = min(self._promote_at, at)

    def look(self, now: float) -> float:
        """Do whatever is due, and return when something next will be."""
        if now >= self._refresh_at:
            self._refresh()
        if now >= max(self._poll.at, self._rested_at):
            self._look_around()
        if now >= self._promote_at:
            self._promote()
        return min(self._refresh_at, max(self._poll.at, self._rested_at), self._promote_at)

    def all_quiet(self) -> bool:
        """Whether no job in these queues is running anywhere, ready or due."""
        self._refresh()
        # Running jobs come first, since one may be handed back at any moment.
        running = self._database.run(polling.running_kinds)
        if any(self.serves(queue, task) for worker, queue, task in running if worker != FORWARDED):
            return False
        if self._database.run(maintain)[1]:  # News that was left may release steps.
            return False
        self._search_at = 0
        self._look_around()
        if any(
            name in self.queues
            for name in self._database.run(groups.queues_with_work, or_later=True)
        ):
            return False
        if not all(state.is_quiet(self._database) for state in self.pgmq_queues.values()):
            return False
        due = [state for state in self.due_queues(monotonic()) if state.source is STORE]
        return self._promote_at > monotonic() and not due

    def all_queues(self) -> list[QueueState]:
        return [*self.queues.values(), *self.pgmq_queues.values()]

    def due_queues(self, now: float) -> list[QueueState]:
        # A test would rather see what a breaker held back than wait for it to close.
        timeout = now + 1 if self._under_test else math.inf
        queues = [state for state in self.all_queues() if state.rests_until < timeout]
        return [state for state in queues if state.due.at <= now and not state.settings.paused]

    def _refresh(self) -> None:
        named = self._settings.queues or [each.queue for each in self._registry.definitions]
        if self._sources.pgmq:
            self._refresh_pgmq(named)
        for name in self._declarer.off_limits.queues.difference(named):
            self.queues.pop(name, None)
        self._read_settings({*filter(self._settings.serves, named), *self.queues})
        self._refresh_at = monotonic() + self._settings.beat
        self._find_parked()
        for key, need in self._database.run(polling.blocked_on).items():
            if self._meets(need):
                self._made_ready(self._database.run(maintenance.release, key))

    def _meets(self, need: MissingHandler) -> bool:
        if need.codec and self._registry.codebook.lacks(need.codec):
            return False
        if need.task in self._contested_in(need.queue) or not self.serves(need.queue, need.task):
            return False
        definition = self._registry.find(need.queue, need.task)
        if need.refused_by and isinstance(definition, TaskDefinition):
            # Remembered, or two releases that both lack a field would pass its jobs back and forth.
            if need.refused_by == definition.fingerprint:
                self._lacked_fields.add((definition, need.field))
            return (definition, need.field) not in self._lacked_fields
        return definition is not None

    def _refresh_pgmq(self, named: Collection[str]) -> None:
        registry, sources = self._registry, dict(self._sources.pgmq)
        tasks = list(registry.tasks)
        names = [
            name for name in sources if self._settings.serves(name) and (tasks or name in named)
        ]
        stored = self._database.run(queues.read_restoring, names, self._declared)
        for name, settings in stored.items():
            handler = registry.handlers.get(name)
            state = self.pgmq_queues.get(name)
            settings = self._usable(name, settings, state, source="pgmq")
            if state is None:
                size = (handler and handler.batch_size) or 1
                state = self.pgmq_queues[name] = PgmqState(
                    sources[name], size, settings, self._worker
                )
                self.queues[step_queue(name)] = PgmqSteps(state, registry, self._pipeline)
            self._follow(state, settings)
            followed = [task for task in tasks if self._may_follow(name, task)]
            state.guest_tasks = None if name in named else followed
            state.usual_task = getattr(registry.sole(name), "name", None)

    def _follow(self, state: QueueState, settings: queues.StoredSettings) -> None:
        if state.settings != settings:
            state.due.hint(monotonic())
        state.settings = settings

    def _find_parked(self) -> None:
        """Parked jobs are not ready, so no look for ready ones finds their queues."""
        for queue in self._database.run(groups.queues_with_work):
            if queue not in self.queues and self._settings.queues is None:
                tasks = self._database.run(groups.parked_tasks, queue)
                if any(self.serves(queue, task) for task in tasks):
                    self._read_settings([queue])
            if state := self.queues.get(queue):
                state.due.hint(monotonic())

    def _read_settings(self, names: Collection[str]) -> None:
        for name, settings in self._database.run(
            queues.read_restoring, names, self._declared
        ).items():
            settings = self._usable(name, settings, state := self.queues.get(name))
            if state:
                self._follow(state, settings)
            else:
                handler = self._registry.handlers.get(name)
                state = self.queues[name] = QueueState(
                    name, (handler and handler.batch_size) or 1, settings
                )
            state.declared, state.contested = (
                self._declared.get(name),
                self._contested_in(state.home),
            )

    def _usable(
        self, name: str, settings: queues.StoredSettings, state: QueueState | None, **implied: str
    ) -> queues.StoredSettings:
        """Settings that cannot be read, such as a newer release's, leave a queue to others."""
        if state and state.settings == settings:
            return settings
        try:
            options = settings.options()
            if implied:
                check_together(f"queue {name!r}", name, options | implied)
        except InvalidOption as error:
            settings = settings._replace(paused=True)
            if not (state and state.settings == settings):
                log.error(f"This worker takes no jobs from {name!r}", error)
        return settings

    def _look_around(self) -> None:
        began = monotonic()
        self._find_next_due()
        found = self._database.run(
            polling.ready_queues, self._settings.queues and list(self.queues)
        )
        served = {queue for queue, task in found.items() if self.serves(queue, task)}
        if self._settings.queues is None and began >= self._search_at and found.keys() - served:
            # The first job of a queue may be a stranger's, with ours behind it.
            self._search_at = began + self._settings.lease
            for queue in found.keys() - served:
                tasks = self._database.run(polling.ready_tasks, queue)
                if any(self.serves(queue, task) for task in tasks):
                    served.add(queue)
        self._read_settings(served - self.queues.keys())
        now = monotonic()
        for queue in served:
            self.queues[queue].due.hint(now)
        self._rested_at = now + rest_after(now - began)
        self._poll.looked(now, again_at=now + self._settings.poll_interval)

    def _find_next_due(self) -> None:
        wait = self._database.run(polling.next_due)
        self._promote_at = math.inf if wait is None else monotonic() + wait

    def _promote(self) -> None:
        promoted = self._database.run(maintenance.promote)
        self._made_ready(promoted)
        if promoted.total() < maintenance.BATCH_SIZE:
            self._find_next_due()
            # Let jobs that fall due close together be promoted together. If none was promoted,
            # another worker has them locked.
            self._promote_at = max(self._promote_at, monotonic() + (0.005 if promoted else 0.02))

    def _made_ready(self, counts: dict[str, int]) -> None:
        for queue in counts:
            self.hint(Notification(queue), monotonic())
            self._announce(queue)
