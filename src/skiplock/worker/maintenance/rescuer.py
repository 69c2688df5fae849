"""Deciding which workers are dead, and making their jobs ready again. Every worker does this.

A worker is dead once it has been silent for a lease during which it could have been heard. So
after an outage, every worker gets a whole lease to write its next heartbeat.
"""

import math
from time import monotonic
from typing import get_args

from skiplock.model.sentinels import FETCHED, is_worker
from skiplock.store import activity, leases, maintenance, polling, workers
from skiplock.store.workers import LastHeartbeat
from skiplock.worker import log
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.heartbeat import Heartbeat
from skiplock.worker.shared import Shared
from skiplock.worker.sqlite_liveness import SqliteLiveness
from skiplock.worker.threads import Repeater

# For how many leases a full connection pooler can excuse a worker's silence.
FULL_POOL_LEASES = 360
# Seconds that a pooler may take to reconnect after an outage. PgBouncer waits for 15 by default.
POOLER_RECONNECTS_IN = 15
# Seconds between looks while a new worker is adding up another's silence, since it may stop soon.
WATCHING_PAUSE = 0.2


class Rescuer:
    def __init__(self, shared: Shared, heartbeat: Heartbeat, liveness: SqliteLiveness) -> None:
        self._run, self._settings = shared.database.run, shared.settings
        self._registry, self._on_ready = shared.registry, Notifier(shared).made_ready
        self._id, self._heartbeat, self._liveness = shared.id, heartbeat, liveness
        self._worker = shared.worker
        # When each silent worker's pooler was last seen full, by the database's clock.
        self._full_at: dict[int, float] = {}
        self._is_watching = False
        self.repeater = Repeater("rescuing", self._step)

    def _step(self) -> float:
        began, self._is_watching = monotonic(), False
        self._rescue()
        took = monotonic() - began
        usual = (
            min(WATCHING_PAUSE, self._settings.beat) if self._is_watching else self._settings.beat
        )
        # Less often when unvacuumed rows make the read slow, but by a fifth of a lease at most.
        return max(0, max(usual, min(50 * took, self._settings.lease / 5)) - took)

    def _rescue(self) -> None:
        # In this order, because a worker's row is written before its first claim.
        holders = {worker for worker, _, _ in self._run(polling.running_kinds)}
        if FETCHED in holders:
            for queue, count in self._run(leases.reclaim, self._registry.policy).items():
                log.warning("The lease ran out on %d fetched job(s) of %r.", count, queue)
                self._on_ready(queue)
        holders = set(filter(is_worker, holders))
        now, seen = self._run(workers.last_heartbeats)
        lasts = dict.fromkeys(holders, LastHeartbeat(self._settings.lease, 0)) | seen
        # An operator's command comes with this read, so that an idle worker makes no other.
        if (own := lasts.pop(self._id, None)) and own.command:
            self._obey(own.command)
        self._full_at = {each: at for each, at in self._full_at.items() if each in lasts}
        steady = self._heartbeat.steady_for()
        for worker, last in lasts.items():
            if now - last.at < last.lease / 2 or not self._is_dead(worker, last, now, steady):
                continue
            if last.lease:
                self._run(activity.note_death, worker, "It stopped sending heartbeats.")
            while rescued := self._run(maintenance.rescue, worker, now):
                for queue, count in rescued.items():
                    log.warning("Rescued %d job(s) of %r from a dead worker.", count, queue)
                    self._on_ready(queue)
            if worker not in holders:
                self._run(workers.forget, worker, now - last.lease)
                self._liveness.forget(worker)

    def _obey(self, command: str) -> None:
        if command in get_args(workers.WorkerCommand):
            log.info("An operator has asked this worker to %s.", command)
            getattr(self._worker, command)()
        self._run(workers.clear_command, self._id, command)

    def _is_dead(self, worker: int, last: LastHeartbeat, now: float, steady: float) -> bool:
        if not last.lease:  # Its process has ended.
            return True
        if self._liveness.is_alive(worker, last.lease):
            return False
        grace, silent_for = 0.0, last.silent_for
        # A sum always allows for a pooler to reconnect, since it may be read after an outage.
        if last.backends and last.watched_until < last.at:
            silent_for = -POOLER_RECONNECTS_IN
        # If the two workers share a pooler, this worker's own heartbeats show that it works.
        if last.backends and last.backends.isdisjoint(self._heartbeat.backends):
            are_busy = self._run(workers.are_all_busy, last.backends)
            if are_busy and now - last.at < FULL_POOL_LEASES * last.lease:
                self._full_at[worker] = now
            if now - self._full_at.get(worker, -math.inf) < last.lease / 2:
                return False
            started_at = self._run(workers.server_started_at)
            steady = min(steady, now - started_at)
            has_had_gap = self._heartbeat.has_had_gap
            if (started_at > last.at or are_busy is None or has_had_gap) and now - steady > last.at:
                grace = POOLER_RECONNECTS_IN
            if last.watched_until < max(started_at, now - steady if has_had_gap else 0):
                silent_for = -POOLER_RECONNECTS_IN  # The sum starts again after an outage.
        # Workers that each live for less than a lease add up what they have seen.
        silent_for += max(0, now - max(last.at, last.watched_until, now - steady))
        if now - last.at >= last.lease and max(steady - grace, silent_for) >= last.lease:
            return True
        if 0 < steady < last.lease + grace and not self._heartbeat.has_had_gap:
            self._run(workers.note_silence, worker, silent_for, now)
            self._is_watching = True
        return False
