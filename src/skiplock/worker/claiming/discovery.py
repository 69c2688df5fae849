"""Finding out which queues a worker serves, and which of them have work."""

import math
from collections.abc import Collection, Iterable, Sequence
from time import monotonic
from typing import NamedTuple

from skiplock.client.notifications import Notification
from skiplock.errors import InvalidOption
from skiplock.model.options import check_together
from skiplock.model.sentinels import FORWARDED, MissingHandler, step_queue
from skiplock.store import maintenance, polling, queues
from skiplock.store.limits import groups
from skiplock.store.polling import rest_after
from skiplock.store.queues import StoredSettings
from skiplock.store.reader import Claimant
from skiplock.store.source import STORE, Source
from skiplock.store.workflows.maintenance import maintain
from skiplock.tasks.definition import TaskDefinition
from skiplock.worker import log
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.claiming.prefetch import Due
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.claiming.step_relay import StepRelay
from skiplock.worker.durable.waker import Waker
from skiplock.worker.maintenance.declarer import Declarer
from skiplock.worker.shared import Shared


class ServedQueue(NamedTuple):
    name: str
    source: Source
    settings: StoredSettings
    # False for an external queue that may be another app's.
    is_own: bool


class Discovery:
    """Used by the claimer's thread alone. Other threads read only `served`."""

    def __init__(
        self, shared: Shared, claimant: Claimant, declarer: Declarer, waker: Waker
    ) -> None:
        self._waker = waker
        self._client, self._registry = shared.client, shared.registry
        self._settings, self._declarer = shared.settings, declarer
        self.claimant, self._run = claimant, claimant.database.run
        self._notifier, self._workflow_lock = Notifier(shared), shared.workflow_lock
        self._throttle_timeout = shared.client.connector.features.throttle_timeout
        self._not_followed: set[tuple[str, str | None]] = set()
        self._lacked_fields: set[tuple[TaskDefinition, str]] = set()
        # An external queue is in both, for jobs from a process that does not declare its source.
        self._queues: dict[str, QueueState] = {}
        self._external: dict[str, QueueState] = {}
        # A snapshot, which is replaced as a whole.
        self.served: Sequence[ServedQueue] = ()
        self._poll = Due()
        self._rested_at = self._refresh_at = self._search_at = 0.0
        self._promote_at = math.inf
        # The first check for idleness since which no job has run.
        self._quiet_since = 0.0

    def serves(self, queue: str, task: str | None) -> bool:
        """Unless its queues are named, a worker runs its tasks in any queue but another app's."""
        if queue in self._queues:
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

    def notify(self, notification: Notification, now: float) -> None:
        for external in self._external.values():
            if notification.queue in ("", external.name):
                external.due.wake(now, throttled=notification.throttled)
        if state := self._queues.get(notification.queue):
            state.due.wake(now, throttled=notification.throttled)
            if notification.behind:
                state.reader.restart_soon()
        elif not notification.queue:
            self._poll.wake(now, throttled=notification.throttled)
        elif self._settings.queues is None:
            self._poll.wake(now)

    def limiter_freed(self, now: float) -> None:
        for state in self._queues.values():
            if state.reader.awaits_limiter:
                state.due.wake(now)

    def expect(self, at: float) -> None:
        """Note that a scheduled job will be due at this time."""
        self._promote_at = min(self._promote_at, at)

    def look(self, now: float) -> float:
        """Do whatever is due, and return when something next will be."""
        if now >= self._refresh_at:
            self._refresh()
        if now >= max(self._poll.at, self._rested_at):
            self._poll_queues()
        if now >= self._promote_at:
            self._promote()
        return min(self._refresh_at, max(self._poll.at, self._rested_at), self._promote_at)

    def is_idle(self) -> bool:
        """Whether no job in these queues is running anywhere, ready or due."""
        self._refresh()
        # Running jobs come first, since one may be handed back at any moment.
        if self._any_running() or self._may_release_steps() or not self._waker.is_idle():
            self._quiet_since = monotonic()
            return False
        self._search_at = 0
        self._poll_queues()
        active = self._queues.keys() - self._throttled_queues()
        if active.intersection(self._run(groups.queues_with_work, or_later=True)):
            return False
        if not all(q.reader.is_idle(self.claimant, q.settings) for q in self._external.values()):
            return False
        due = [s for s in self.due_queues(monotonic()) if s.source is STORE and s.name in active]
        # Again, since another worker may have claimed a job between these reads.
        return self._promote_at > monotonic() and not due and not self._any_running()

    def _throttled_queues(self) -> set[str]:
        """The queues that a rate or a pause holds for longer than this worker waits."""
        now, throttled = monotonic(), set()
        if any(state.claimed_at >= self._quiet_since for state in self.all_queues()):
            self._quiet_since = now
        for name, state in self._queues.items():
            if state.reader.opens_at > now + self._throttle_timeout:
                # An earlier admission does not count, since a handler may have added jobs.
                if state.served_at > self._quiet_since:
                    throttled.add(name)
                else:
                    state.due.wake(now)
        return throttled

    def _any_running(self) -> bool:
        kinds = self._run(polling.running_kinds)
        return any(self.serves(queue, task) for worker, queue, task in kinds if worker != FORWARDED)

    def _may_release_steps(self) -> bool:
        if not self._workflow_lock.acquire(blocking=False):
            return True
        try:
            return self._run(maintain)[1]
        finally:
            self._workflow_lock.release()

    def all_queues(self) -> list[QueueState]:
        return [*self._queues.values(), *self._external.values()]

    def due_queues(self, now: float) -> list[QueueState]:
        states = [s for s in self.all_queues() if s.rests_until < now + self._throttle_timeout]
        return [state for state in states if state.due.at <= now and not state.settings.paused]

    def _refresh(self) -> None:
        named = self._settings.queues or [each.queue for each in self._registry.definitions]
        if self._client.sources.external:
            self._refresh_external(named)
        for name in self._declarer.off_limits.queues.difference(named):
            self._queues.pop(name, None)
        self._read_settings({*filter(self._settings.serves, named), *self._queues})
        self._refresh_at = monotonic() + self._settings.beat
        self._find_parked()
        for key, need in self._run(polling.blocked_on).items():
            if self._meets(need):
                self.made_ready(self._run(maintenance.release, key))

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

    def _refresh_external(self, named: Collection[str]) -> None:
        registry, sources = self._registry, dict(self._client.sources.external)
        tasks = list(registry.tasks)
        names = [n for n in sources if self._settings.serves(n) and (tasks or n in named)]
        for name, settings in self._stored_settings(names):
            if not (state := self._external.get(name)):
                state = self._external[name] = self._new_state(name, sources[name])
                self._queues[step_queue(name)] = StepRelay(state, registry, self._client.pipeline)
            self._apply(state, settings)
            followed = [task for task in tasks if self._may_follow(name, task)]
            state.reader.only_tasks = None if name in named else followed
            state.reader.default_task = getattr(registry.sole(name), "name", None)

    def _find_parked(self) -> None:
        """Jobs that wait for a limit are not ready, so no poll finds their queues."""
        for queue in self._run(groups.queues_with_work):
            if queue not in self._queues and self._settings.queues is None:
                tasks = self._run(groups.parked_tasks, queue)
                if any(self.serves(queue, task) for task in tasks):
                    self._read_settings([queue])
            if state := self._queues.get(queue):
                state.due.wake(monotonic())

    def _read_settings(self, names: Collection[str]) -> None:
        with_limiters = {each.queue for each in self._registry.definitions if each.limiters}
        for name, settings in self._stored_settings(names):
            if not (state := self._queues.get(name)):
                state = self._queues[name] = self._new_state(name, STORE)
            self._apply(state, settings)
            state.reader.declared = self._client.declared.get(name)
            state.reader.declared_limiters = self._registry.limiters
            state.reader.lacks_keys = self._registry.lacks_keys
            state.reader.expects_limiters |= name in with_limiters
            state.contested = self._contested_in(state.home)
        self.served = [
            ServedQueue(each.home, each.source, each.settings, each.reader.only_tasks is None)
            for each in self.all_queues()
        ]

    def _stored_settings(self, names: Collection[str]) -> Iterable[tuple[str, StoredSettings]]:
        return self._run(queues.read_restoring, names, self._client.declared).items()

    def _new_state(self, name: str, source: Source) -> QueueState:
        handler = self._registry.handlers.get(name)
        return QueueState(name, source, (handler and handler.batch_size) or 1)

    def _apply(self, state: QueueState, settings: StoredSettings) -> None:
        """Settings that cannot be read, such as a newer release's, leave a queue to others."""
        if state.settings == settings:
            return
        try:
            options = settings.options()
            if state.source is not STORE:
                check_together(f"queue {state.name!r}", state.name, options | {"source": True})
        except InvalidOption as error:
            if state.settings == (settings := settings._replace(paused=True)):
                return
            log.error(f"This worker takes no jobs from {state.name!r}", error)
        state.settings = settings
        state.due.wake(monotonic())

    def _poll_queues(self) -> None:
        began = monotonic()
        self._waker.poke()
        self._find_next_due()
        found = self._run(polling.ready_queues, self._settings.queues and list(self._queues))
        served = {queue for queue, first in found.items() if self.serves(queue, first.task)}
        if self._settings.queues is None and began >= self._search_at and found.keys() - served:
            # The first job of a queue may be another app's, with ours behind it.
            self._search_at = began + self._settings.lease
            for queue in found.keys() - served:
                tasks = self._run(polling.ready_tasks, queue)
                if any(self.serves(queue, task) for task in tasks):
                    served.add(queue)
        self._read_settings(served - self._queues.keys())
        now = monotonic()
        for queue in served:
            self._queues[queue].reader.expects_limiters |= found[queue].has_limiters
            self._queues[queue].due.wake(now)
        self._rested_at = now + rest_after(now - began)
        self._poll.looked(now, again_at=now + self._settings.poll_interval)

    def _find_next_due(self) -> None:
        wait = self._run(polling.next_due)
        self._promote_at = math.inf if wait is None else monotonic() + wait

    def _promote(self) -> None:
        promoted = self._run(maintenance.promote)
        self.made_ready(promoted)
        if promoted.total() < maintenance.BATCH_SIZE:
            self._find_next_due()
            # Let jobs that fall due close together be promoted together. If none was promoted,
            # another worker has them locked.
            self._promote_at = max(self._promote_at, monotonic() + (0.005 if promoted else 0.02))

    def made_ready(self, names: Iterable[str]) -> None:
        for name in names:
            self.notify(Notification(name), monotonic())
            self._notifier.announce(name)
