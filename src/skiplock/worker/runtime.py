"""The parts of a running worker, wired together, and the order in which they start and stop."""

import asyncio
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from skiplock.client.client import Client
from skiplock.errors import DatabaseBusy, DatabaseError
from skiplock.store import job_ids, workers
from skiplock.store.settle import Claims
from skiplock.tasks.inject import Injection
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.claiming.claimer import Claimer
from skiplock.worker.claiming.discovery import Discovery
from skiplock.worker.claiming.in_flight import InFlight
from skiplock.worker.claiming.listener import Listener
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.claiming.pgmq_state import Surroundings
from skiplock.worker.execution.dependencies import Dependencies
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.invoke import Invoker, refuse_in_child
from skiplock.worker.execution.slots import Slots
from skiplock.worker.execution.transactions import Transactions
from skiplock.worker.exits import at_work
from skiplock.worker.heartbeat import Heartbeat
from skiplock.worker.maintenance.declarer import Declarer
from skiplock.worker.maintenance.maintenance import Maintenance
from skiplock.worker.maintenance.scheduler import KEY_TIMEOUT, Scheduler
from skiplock.worker.reporting.events import EventPublisher
from skiplock.worker.reporting.metrics import MetricsRecorder
from skiplock.worker.reporting.outcome_log import OutcomeLog
from skiplock.worker.reporting.progress import ProgressWriter
from skiplock.worker.reporting.settler import Settler
from skiplock.worker.settings import TICK, Settings
from skiplock.worker.sqlite_liveness import SqliteLiveness
from skiplock.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from skiplock.worker.worker import Worker

IDLE_TICK = 0.25
# Seconds for interrupted handlers to unwind, and again for their outcomes to be written.
UNWIND_TIMEOUT = 1.5
# Leases after which a claim that has not returned, from a sound database, never will.
STUCK = 10
# How many of its jobs a heartbeat names.
LISTED = 10
# Runs that wait for a slot, beyond which outcomes are left to gather.
BACKLOG = 16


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
        """Make this on the event loop. Nothing starts until `start`."""
        self._worker = worker
        self._client = client
        self._registry = registry
        self._settings = settings
        self.outcome_log = OutcomeLog()
        self._id = workers.new_id()
        self._pid = os.getpid()
        short = max(1, settings.lease / 3)
        self._work = client.database(size=3, deadline=3 * settings.lease)
        self._work.on_connect = job_ids.keep_ahead_if_allowed
        self._pulse = client.database(size=1, deadline=short)
        self._ear = client.database(size=1, deadline=short)
        self._brief = client.database(size=1, deadline=KEY_TIMEOUT)

        self._notifier = Notifier(client, self._work, lambda message: self._claimer.post(message))
        self._in_flight = InFlight()
        self._settler = Settler(
            self._work,
            lambda *asked: self._progress.write(*asked),
            self._start_recorded,
            self._settled,
            lambda: len(self._slots.waiting) > BACKLOG,
        )
        self._transactions = Transactions(client, 3 * settings.lease)
        self._process_pool = None
        wanted = registry.discover or any(each.in_process for each in registry.definitions)
        # A test's child would import the app afresh, with its real database and services.
        if wanted and not client.under_test():
            from skiplock.worker.execution.process_pool import (
                ProcessPool,  # Slow to import, and seldom needed.
            )

            self._process_pool = ProcessPool(registry)
        self._services = Dependencies(registry, asyncio.get_running_loop())
        self._publisher = EventPublisher(client.event_bus, worker)
        caller = Invoker(registry, self._services, self._transactions)
        self._slots = Slots(
            settings, self._settler.add, caller, self._publisher, self._process_pool
        )
        self._progress = ProgressWriter(self._work, self._slots.running)
        self.metrics = MetricsRecorder(self._work, writes=not client.under_test())
        self._watchdog = Watchdog(self._slots, settings.lease)
        self._declarer = Declarer(self._work, client, registry, settings.lease / 2)
        self._heartbeat = Heartbeat(
            self._pulse,
            (self._id, worker.name),
            self._status,
            lambda: self._declarer.manifest.digest,
            settings,
            self._slots,
            self._in_flight,
            self._nudge,
            self._reconnect,
        )
        self._liveness = SqliteLiveness(client.target.address)
        surroundings = Surroundings(
            self._id,
            settings,
            lambda queue: self._in_flight.ids(queue, monotonic() - settings.lease / 2),
            may_rescue=lambda: self._heartbeat.steady_for() >= settings.lease,
            is_listening=lambda: self._listener.is_listening,
        )
        self._discovery = Discovery(
            self._work, registry, client, self._declarer, surroundings, self._notifier.announce
        )
        self._claimer = Claimer(
            self._work,
            (self._id, worker),
            registry,
            client,
            self._discovery,
            settings,
            self._in_flight,
            self._slots,
            self._heartbeat,
            self._settler.add,
            self._notifier.announce,
            refused=self._settler.count_refused,
            caught_up=lambda: self._scheduler.caught_up,
            stop_if_idle=stop_if_idle,
        )
        self._maintenance = Maintenance(
            self._work,
            settings,
            registry,
            client.sources,
            self._declarer,
            self._heartbeat,
            self._liveness,
            self._discovery.pgmq_queues,
            self._notifier.made_ready,
        )
        self._scheduler = Scheduler(
            self._work,
            self._brief,
            self._id,
            registry.schedules,
            client,
            settings,
            self._notifier.made_ready,
        )
        self._listener = Listener(
            self._ear,
            self._claimer.post,
            self._channels,
            listen=client.notifies,
            probe=settings.lease / 2,
        )
        parts = (
            self._heartbeat,
            self._settler,
            self._claimer,
            self._maintenance,
            self._scheduler,
            self._listener,
            self._progress,
            self.metrics,
        )
        self._repeaters = [part.repeater for part in parts]

    def prepare(self) -> None:
        try:
            self._client.prepare()
            self._client.pipeline.plans(self._registry.schedules)  # Raises for a mistake.
            self._check_and_start_services()
            self._declarer.look()
            # A lock is no sign of a wrong setting, so the first writes are left to be retried.
            with suppress(DatabaseBusy):
                self._heartbeat.beat()
                self._declarer.step()
        except BaseException:
            self._work.close()
            self._pulse.close()
            self._services.close()
            raise

    def start(self) -> None:
        at_work.add(self)
        self._watchdog.look()  # Or a long migration would count as its silence.
        self.follow_pause()
        self._client.watchers += (self._claimer.post,)
        for repeater in self._repeaters:
            repeater.thread.start()

    def _check_and_start_services(self) -> None:
        needs = [Injection(each, "job") for each in self._registry.middleware]
        for definition in self._registry.definitions:
            if self._settings.serves(definition.queue):
                self._client.sources.check(definition.title, definition.queue, definition.options)
                chain = self._registry.middleware_for(definition.queue, definition)
                if definition.in_process:
                    refuse_in_child(definition, chain)
                else:
                    needs += [Injection(each, "job") for each in chain]
                    needs += definition.injections.values()
        self._services.start(needs)

    def _channels(self) -> dict[str, str]:
        sources = dict(self._client.sources.pgmq)
        return {each.channel: name for name, each in sources.items() if each.options.notify}

    def follow_pause(self) -> None:
        # Again if it changed meanwhile, since any thread or a signal handler may call this.
        while self._slots.paused != self._worker.paused:
            self._slots.paused = self._worker.paused
        self._slots.hand_back_stale(everything=self._slots.paused)
        self._nudge()

    def _status(self) -> str:
        named = self._settings.queues or [each.queue for each in self._registry.definitions]
        status = {
            "queues": sorted(
                {
                    *filter(self._settings.serves, named),
                    *(queue.home for queue in self._discovery.all_queues()),
                }
            ),
            "concurrency": self._settings.concurrency,
            "running": len(self._slots.running),
            "paused": self._slots.paused,
            "stopping": self._claimer.repeater.stopped.is_set(),
            "counts": self._worker.counts,
            "listening": self._listener.is_listening if self._client.notifies else None,
            "jobs": [
                {
                    "id": job.id,
                    "queue": execution.claim.queue.home,
                    "task": job.task,
                    "seconds": seconds,
                }
                for execution in list(self._slots.running)[:LISTED]
                for job, seconds in [
                    (execution.records[0], execution.began and monotonic() - execution.began)
                ]
            ],
        }
        return json.dumps(status)

    def tick(self) -> float:
        """Return the seconds until the next tick is needed."""
        self._watchdog.look()
        if self._in_flight and self._heartbeat.is_held_up():
            self._liveness.signal(self._id)
        self.outcome_log.sum_up()
        self._publisher.progress(self._slots.running)
        if self._process_pool:
            self._process_pool.end_idle()
        return TICK if self._in_flight else IDLE_TICK

    def stalled(self) -> bool:
        lease, claimer = self._settings.lease, self._claimer.repeater
        claiming_for = 0 if claimer.stopped.is_set() else monotonic() - claimer.stepped_at
        return (
            self._watchdog.silent_for() > lease
            or min(claiming_for, self._heartbeat.steady_for()) > STUCK * lease
            or not all(each.thread.is_alive() or each.stopped.is_set() for each in self._repeaters)
        )

    def has_pulse(self) -> bool:
        return monotonic() < self._heartbeat.lease.until

    def slots_used(self) -> int:
        return len(self._slots.running)

    def retire(self) -> None:
        """Take no more jobs."""
        self._claimer.stop()
        self._transactions.stopping = True
        self._slots.close()

    def holds_only_stuck_jobs(self) -> bool:
        return len(self._in_flight) <= sum(
            bool(execution.interruption) for execution in list(self._slots.running)
        )

    def owes_rescue(self) -> bool:
        return self._maintenance.owes_rescue

    def drain(self, hurried: Callable[[], bool]) -> bool:
        """Stop claiming and let jobs end. Return whether every one of them did."""
        began = monotonic()
        self.retire()
        self._listener.stop()
        self._maintenance.repeater.stopped.set()
        self._scheduler.repeater.stopped.set()
        self._client.watchers = tuple(w for w in self._client.watchers if w != self._claimer.post)
        if running := len(self._slots.running):
            log.info("Stopping: %d job(s) have %g s to end.", running, self._settings.grace)
        # What a claim in flight brings is handed back.
        self._claimer.repeater.thread.join(min(UNWIND_TIMEOUT, self._settings.grace))
        self._wait(lambda: hurried() or not self._in_flight, began + self._settings.grace)
        for execution in list(self._slots.running):
            log.warning("Interrupting %s, because the worker is stopping.", str(execution))
            self._slots.interrupt(execution, "stop")
        self._wait(lambda: not self._in_flight, monotonic() + UNWIND_TIMEOUT)
        return not self._in_flight

    def linger(self) -> None:
        """Keep the claims of handlers that would not stop, so that nobody runs them as well."""
        self._wait(lambda: not self._in_flight, float("inf"))

    def abandon(self) -> None:
        """The process is exiting, so what is still running can safely go to other workers."""
        if os.getpid() == self._pid:
            self.retire()
            self._slots.abandon()
            self._wait(lambda: not self._in_flight, monotonic() + UNWIND_TIMEOUT)

    def close(self) -> None:
        at_work.discard(self)
        self._heartbeat.repeater.stopped.set()
        self._progress.repeater.finishing.set()
        self._settler.stop()
        self.metrics.repeater.finishing.set()
        give_up = monotonic() + UNWIND_TIMEOUT
        for repeater in self._repeaters:
            repeater.thread.join(max(0, give_up - monotonic()))
        self.outcome_log.sum_up(last=True)
        if not self._heartbeat.repeater.thread.is_alive():
            with suppress(DatabaseError):  # Other workers will remove the row in time.
                self._pulse.run(workers.forget, self._id)
        self._liveness.forget(self._id)
        for connections in (self._work, self._pulse, self._ear, self._brief, self._transactions):
            connections.close()
        if self._process_pool:
            self._process_pool.close()
        self._services.close()

    def _wait(self, condition: Callable[[], bool], until: float) -> None:
        pause = 0.001
        while not condition() and monotonic() < until:
            time.sleep(pause)
            pause = min(pause * 2, TICK)
            self.tick()

    def _reconnect(self) -> None:
        # The heartbeat has the shortest deadline, so it learns first that sockets have gone silent.
        self._work.sever()
        self._transactions.close()

    def _nudge(self) -> None:
        self._claimer.post(None)

    def _start_recorded(self, executions: Sequence[Execution]) -> None:
        self._slots.start_recorded(executions)

    def _settled(self, executions: Sequence[Execution], lost: Claims) -> None:
        try:
            self.metrics.settled(
                executions, lost, all_completed=self.outcome_log.settled(executions, lost)
            )
            self._notifier.settled(executions, stopping=self._claimer.repeater.stopped.is_set())
            self._publisher.settled(executions, lost)
        finally:
            self._in_flight.remove(executions)
            self._nudge()
