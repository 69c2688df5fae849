"""The parts of a running worker, wired together, and the order in which they start and stop."""

import asyncio
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from skiplock.client.client import Client
from skiplock.errors import DatabaseBusy, DatabaseError
from skiplock.store import job_ids, workers
from skiplock.store.reader import Claimant
from skiplock.store.settle import Claims
from skiplock.tasks.inject import Injection
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.claiming.claimer import Claimer
from skiplock.worker.claiming.discovery import Discovery
from skiplock.worker.claiming.in_flight import InFlight
from skiplock.worker.claiming.listener import Listener
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.companion.link import Companion
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.durable.waker import Waker
from skiplock.worker.execution.dependencies import Dependencies
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.invoke import Invoker, refuse_in_child
from skiplock.worker.execution.slots import Slots
from skiplock.worker.execution.transactions import Transactions
from skiplock.worker.exits import at_work
from skiplock.worker.fencing import Fencing
from skiplock.worker.heartbeat import Heartbeat
from skiplock.worker.hosting import hosting
from skiplock.worker.maintenance.declarer import Declarer
from skiplock.worker.maintenance.maintenance import Maintenance
from skiplock.worker.maintenance.rescuer import Rescuer
from skiplock.worker.maintenance.scheduler import KEY_TIMEOUT, Scheduler
from skiplock.worker.replacement import Replacement
from skiplock.worker.reporting import log_capture
from skiplock.worker.reporting.events import EventPublisher
from skiplock.worker.reporting.log_writer import LogWriter
from skiplock.worker.reporting.metrics import MetricsRecorder
from skiplock.worker.reporting.outcome_log import OutcomeLog
from skiplock.worker.reporting.progress import ProgressWriter
from skiplock.worker.reporting.running_jobs import describe_jobs
from skiplock.worker.reporting.settler import Settler
from skiplock.worker.settings import TICK, Settings
from skiplock.worker.shared import Shared
from skiplock.worker.sqlite_liveness import SqliteLiveness
from skiplock.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from skiplock.worker.worker import Worker

IDLE_TICK = 0.25
# Seconds for interrupted handlers to unwind, and again for their outcomes to be written.
UNWIND_TIMEOUT = 1.5
# A claim that takes this many leases, while heartbeats succeed, will never return.
STUCK_LEASES = 10
# Liveness fails when a process with a hung handler has not been replaced for this many leases.
HUNG_LEASES = 30


class Runtime:
    def __init__(
        self,
        worker: "Worker",
        client: Client,
        registry: Registry,
        settings: Settings,
        *,
        stop_if_idle: Callable[[], bool] | None,
    ) -> None:
        """Make this on the event loop. Nothing starts until `start`.

        Each part is given only earlier parts, or a method of this class to call back.
        """
        self._worker, self._client = worker, client
        self._registry, self._settings = registry, settings
        self._stop_if_idle = stop_if_idle
        self._id, self._pid = workers.new_id(), os.getpid()
        lease, features = settings.lease, client.connector.features
        self._undo = ExitStack()
        self._is_embedded = hosting.get() == "embedded"

        # Others lock an external source's tables, which must not hold up the worker's other queues.
        lock_wait = 0.1 if client.sources.external else None
        pool = partial(client.connector.database, size=1, lock_wait=lock_wait)
        self._database = database = pool(size=3, deadline=3 * lease)
        database.on_connect = job_ids.keep_ahead_if_allowed
        self._beating, listening = (pool(deadline=max(1, lease / 3)) for _ in range(2))
        impatient, self._counting = pool(deadline=KEY_TIMEOUT), pool(deadline=3 * lease)
        self._recording = pool(deadline=3 * lease)
        self._pools = database, self._beating, listening, impatient, self._counting, self._recording

        state = InFlight(), SimpleQueue[Any](), threading.Lock()
        shared = Shared(self._id, worker, client, registry, settings, database, *state)
        self.in_flight, self._wakeups = shared.in_flight, shared.wakeups
        self._notifier = Notifier(shared)
        self._declarer = declarer = Declarer(shared)
        self._liveness = SqliteLiveness(client.connector.target.address)

        self.outcome_log = OutcomeLog()
        self.metrics = MetricsRecorder(database, self._counting)
        self._publisher = EventPublisher(client.event_bus, worker)
        logs = LogWriter(database)
        self._progress = ProgressWriter(
            client, database, self._recording, shared.in_flight.running, logs
        )
        self._settler = settler = Settler(shared, self._progress, logs, self._settled)

        self._process_pool = None
        wanted = registry.discover or any(each.in_process for each in registry.definitions)
        if wanted and features.child_processes:
            from skiplock.worker.execution.process_pool import ProcessPool  # Slow to import.

            self._process_pool = ProcessPool(registry, self._is_stopping)
        self._transactions = Transactions(client, 3 * lease)
        self._dependencies = Dependencies(registry, asyncio.get_running_loop())
        self._durable = DurableServices(client, registry, 3 * lease, self._dependencies.on_loop)
        invoker = Invoker(self._dependencies, self._transactions, self._durable)
        self._slots = slots = Slots(shared, settler, invoker, self._publisher, self._process_pool)
        self._durable.is_full, self._durable.is_stopping = slots.is_full, self._is_stopping
        self._watchdog = Watchdog(slots, lease)
        self._companion = companion = Companion(shared)
        self._heartbeat = heartbeat = Heartbeat(
            shared, self._beating, declarer, slots, companion, self._status, self._reconnect
        )
        self._fencing = Fencing(slots, heartbeat, lease)

        self._listener = listener = Listener(shared, listening)
        claimant = Claimant(
            self._id,
            database,
            lease,
            settings.poll_interval,
            shared.in_flight.records,
            is_listening=lambda: listener.is_listening,
            log_warning=log.warning,
            log_error=log.error,
        )
        self._waker = Waker(shared)
        self._discovery = discovery = Discovery(shared, claimant, declarer, self._waker)
        should_stop = self._should_stop if stop_if_idle else None
        self._claimer = Claimer(
            shared, discovery, slots, settler, heartbeat, companion, self._progress, should_stop
        )

        self._replacement = Replacement(slots, self._claimer, shared.in_flight, lease)

        self._scheduler = Scheduler(shared, impatient)
        self._rescuer = Rescuer(shared, heartbeat, self._liveness)
        maintenance = Maintenance(shared, declarer, discovery)
        self.table_access = maintenance.table_access
        periodic = self._rescuer, maintenance, self._scheduler, self._waker
        self._periodic = [part.repeater for part in periodic]
        self._repeaters = [part.repeater for part in (heartbeat, settler, listener, self._progress)]
        self._repeaters += [self.metrics.repeater] * features.statistics + companion.repeaters
        # The claimer is last, so that a worker that cannot start a thread has claimed nothing.
        self._repeaters += [*self._periodic, self._claimer.repeater]

    def prepare(self) -> None:
        try:
            was_connected = self._client.connector.prepared
            self._client.prepare()
            if not was_connected:  # The app may never need the connection that this opened.
                self._client.connector.pool.close()
            self._client.pipeline.plans(self._registry.schedules)  # Raises for a mistake.
            self._check_and_start_dependencies()
            self.table_access.check(is_starting=True)
            self._declarer.look()
            # A lock is no sign of a wrong setting, so the first writes are left to be retried.
            with suppress(DatabaseBusy):
                self._heartbeat.beat()
                self._declarer.step()
        except BaseException:
            self._database.close()
            self._beating.close()
            self._dependencies.close()
            raise

    def start(self) -> None:
        at_work.add(self)
        if self._settings.capture_logs:
            self._undo.enter_context(log_capture.capturing())
        self._watchdog.look()  # Or a long migration would count as a stall.
        self.follow_pause()
        self._client.watchers += (self._wakeups.put,)
        try:
            for repeater in self._repeaters:
                repeater.thread.start()
        except RuntimeError:
            self._stop_taking_work()
            self.close()
            raise

    def _check_and_start_dependencies(self) -> None:
        needs = [Injection(each, "job") for each in self._registry.middleware]
        for definition in self._registry.definitions:
            if self._settings.serves(definition.queue):
                self._client.sources.check(definition.title, definition.queue, definition.options)
                chain = self._registry.middleware_for(definition.queue, definition)
                if definition.in_process:
                    refuse_in_child(definition, chain)
                    if self._process_pool:
                        self._process_pool.check(definition)
                else:
                    needs += [Injection(each, "job") for each in chain]
                    needs += definition.injections.values()
        self._dependencies.start(needs)

    def follow_pause(self) -> None:
        # Again if it changed meanwhile, since any thread or a signal handler may call this.
        while self._slots.paused != self._worker.paused:
            self._slots.paused = self._worker.paused
        self._slots.hand_back_stale(everything=self._slots.paused)
        self._wakeups.put(None)

    def _status(self) -> str:
        named = self._settings.queues or [each.queue for each in self._registry.definitions]
        served = [each.name for each in self._discovery.served]
        status = {
            "queues": sorted({*filter(self._settings.serves, named), *served}),
            "concurrency": self._settings.concurrency,
            "running": self.slots_used(),
            "paused": self._slots.paused,
            "stopping": self._claimer.repeater.stopped.is_set(),
            "counts": self._worker.counts,
            "listening": self._listener.is_listening if self._client.notifies else None,
        }
        return json.dumps(status | describe_jobs(list(self._slots.running), monotonic()))

    def tick(self) -> float:
        """Return the seconds until the next tick is needed."""
        if self._watchdog.look() > IDLE_TICK + self._settings.lease / 10:
            self._companion.want()  # Something has kept the GIL, and may keep it for longer.
        now = monotonic()
        if self.in_flight and self._heartbeat.is_held_up() and self._liveness.signal(self._id):
            self._heartbeat.extend(now, self._settings.lease)
        self._fencing.look()
        self.outcome_log.sum_up()
        self._publisher.progress(self._slots.running)
        if self._process_pool:
            self._process_pool.end_idle()
        return TICK if self.in_flight else IDLE_TICK

    def stalled(self) -> bool:
        lease, claimer = self._settings.lease, self._claimer.repeater
        claiming_for = 0 if claimer.stopped.is_set() else monotonic() - claimer.stepped_at
        hung_for = monotonic() - self._watchdog.hung_since
        return (
            self._watchdog.silent_for() > lease
            or hung_for >= (0 if self._is_embedded else HUNG_LEASES * lease)
            or min(claiming_for, self._heartbeat.steady_for()) > STUCK_LEASES * lease
            or not all(each.thread.is_alive() or each.stopped.is_set() for each in self._repeaters)
        )

    def has_lease(self) -> bool:
        return monotonic() < self._heartbeat.beat_at + self._settings.lease

    def count_hung(self) -> int:
        return len(self._slots.hung)

    def slots_used(self) -> int:
        return self._slots.used()

    def is_ready_to_be_replaced(self) -> bool:
        is_due = not self._is_embedded and self._replacement.is_due()
        # Not during an outage, since a worker that cannot connect at its start exits.
        return is_due and self._heartbeat.steady_for() > 0

    def retire(self) -> None:
        """Take no more jobs."""
        self._claimer.stop()
        self._transactions.stopping = True
        self._slots.close()

    def holds_only_stuck_jobs(self) -> bool:
        interrupted = [each for each in list(self._slots.running) if each.interruption]
        return len(self.in_flight) <= len(interrupted) or self._replacement.only_hung_jobs_remain()

    def drain(self, hurried: Callable[[], bool]) -> bool:
        """Stop claiming and let jobs end. Return whether every one of them did."""
        grace_ends = monotonic() + self._settings.grace
        self._stop_taking_work()
        if running := self.slots_used():
            log.info("Stopping: %d job(s) have %g s to end.", running, self._settings.grace)
        # The jobs of a claim that is still in progress are handed back.
        self._claimer.repeater.thread.join(min(UNWIND_TIMEOUT, self._settings.grace))
        is_stuck = self._replacement.only_hung_jobs_remain
        self._wait(lambda: hurried() or not self.in_flight or is_stuck(), grace_ends)
        for execution in list(self._slots.running):
            log.warning("Interrupting %s, because the worker is stopping.", str(execution))
            self._slots.interrupt(execution, "stop")
        self._wait(lambda: not self.in_flight, monotonic() + UNWIND_TIMEOUT)
        return not self.in_flight

    def _stop_taking_work(self) -> None:
        self.retire()
        self._listener.stop()
        self._waker.stop()
        for repeater in self._periodic:
            repeater.stopped.set()
        self._client.watchers = tuple(w for w in self._client.watchers if w != self._wakeups.put)

    def linger(self) -> None:
        """Keep the claims of handlers that would not stop, so that nobody runs them as well."""
        self._wait(lambda: not self.in_flight, float("inf"))

    def abandon(self) -> None:
        """The process is exiting, so what is still running can safely go to other workers."""
        if os.getpid() == self._pid:
            self.retire()
            self._slots.abandon()
            self._wait(lambda: not self.in_flight, monotonic() + UNWIND_TIMEOUT)
            if not self.in_flight:  # Otherwise the companion reports the exit.
                self._companion.close()

    def close(self) -> None:
        at_work.discard(self)
        self._companion.close()
        for repeater in (self._heartbeat.repeater, *self._companion.repeaters):
            repeater.stopped.set()
        self._progress.repeater.finishing.set()
        self._settler.stop()
        self.metrics.repeater.finishing.set()
        give_up = monotonic() + UNWIND_TIMEOUT
        for repeater in self._repeaters:
            if repeater.thread.is_alive():
                repeater.thread.join(max(0, give_up - monotonic()))
        self.outcome_log.sum_up(last=True)
        if not self._heartbeat.repeater.thread.is_alive():
            with suppress(DatabaseError):  # Other workers will remove the row in time.
                self._beating.run(workers.leave, self._id)
        self._liveness.forget(self._id)
        for connections in (*self._pools, self._transactions, self._durable):
            connections.close()
        if self._process_pool:
            self._process_pool.close()
        self._dependencies.close()
        self._undo.close()

    def _wait(self, condition: Callable[[], bool], until: float) -> None:
        pause = 0.001
        while not condition() and monotonic() < until:
            time.sleep(pause)
            pause = min(pause * 2, TICK)
            self.tick()

    def _reconnect(self) -> None:
        # The heartbeat has the shortest deadline, so it learns first that the connections are dead.
        self._database.sever()
        self._counting.sever()
        self._recording.sever()
        self._durable.sever()
        self._transactions.close()

    def _is_stopping(self) -> bool:
        return self._transactions.stopping

    def limit_openings(self) -> list[float]:
        """When rates and pauses next let jobs start, by `monotonic()`. Ask once it has stopped."""
        return [at for state in self._discovery.all_queues() if (at := state.reader.opens_at)]

    def _should_stop(self) -> bool:
        idle = self._scheduler.caught_up and self._discovery.is_idle()
        return idle and bool(self._stop_if_idle and self._stop_if_idle())

    def _settled(self, executions: Sequence[Execution], lost: Claims) -> None:
        try:
            all_completed = self.outcome_log.settled(executions, lost)
            self.metrics.settled(executions, lost, all_completed)
            if self._notifier.settled(executions, stopping=self._claimer.repeater.stopped.is_set()):
                self._waker.poke()
            self._publisher.settled(executions, lost)
        finally:
            self.in_flight.remove(executions)
            self._wakeups.put(None)
