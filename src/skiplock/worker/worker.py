"""The ways to run a worker: blocking, on the caller's event loop, or in the background."""

import asyncio
import contextvars
import logging
import math
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from skiplock import events
from skiplock.client.client import Client
from skiplock.errors import UsageError
from skiplock.model import validation
from skiplock.model.histogram import MetricsByTask
from skiplock.tasks.registry import Registry
from skiplock.worker import exits, log  # noqa: F401 - for its exit handler
from skiplock.worker.execution import subtasks
from skiplock.worker.memory import peak_megabytes
from skiplock.worker.reporting.health import Health
from skiplock.worker.settings import TICK, Settings
from skiplock.worker.threads import refuse_late_patches, thread_for

if TYPE_CHECKING:
    from skiplock.worker.runtime import Runtime


class Worker:
    """Runs an app's jobs until it is stopped. Get one from `Skiplock.worker`.

    Start it with `run` or `arun`, or for the length of a `with` or `async with` block. A worker
    runs only once, and installs no signal handler.

    Attributes:
        name: The name that it has in logs, on the board and in `current_job().worker`.
    """

    def __init__(self, client: Client, registry: Registry, options: Mapping[str, Any]) -> None:
        self._client = client
        self._registry = registry
        self._settings = Settings.checked(options)
        self.name = self._settings.name or f"{socket.gethostname()}:{os.getpid()}"
        self._runtime: Runtime | None = None
        self._may_claim = False
        # A SimpleQueue, because it alone may be used from a signal handler.
        self._stop_requests: SimpleQueue[None] = SimpleQueue()
        self._stopping = self._hurried = self._asked_to_retire = self._paused = False
        # Whether it stopped, or is stopping, for max_jobs, max_memory_mb, a hung job or retire().
        self.retired = False
        # Whether it retired for a hung job, which only `skiplock worker` does.
        self.needs_new_process = False
        self._started: Future[None] = Future()
        self._returned: Future[None] = Future()
        for future in (self._started, self._returned):
            future.set_running_or_notify_cancel()  # So that no waiter can cancel it for the rest.

    @property
    def counts(self) -> Counter[str]:
        """How many outcomes of each kind it has recorded: "completed", "retried", "failed"..."""
        return Counter(dict(self._runtime.outcome_log.counts) if self._runtime else {})

    def metrics(self) -> MetricsByTask:
        """Its outcomes, waits and run times so far, by queue and task."""
        return self._runtime.metrics.totals() if self._runtime else {}

    @property
    def live(self) -> bool:
        """False once it has stopped, or while its threads or its event loop make no progress.

        It is also False while a handler is hung, which is a lease past its timeout, since only a
        restart ends a thread. A database outage does not count, since a restart would not help.
        """
        return not (self._returned.done() or self._stalled())

    @property
    def ready(self) -> bool:
        """Whether it has started, has had a heartbeat within its lease, and is not stopping.

        It is also False while row-level security hides the worker's jobs from it.
        """
        runtime = self._active_runtime()
        if runtime is None or self.retired:
            return False
        return runtime.has_lease() and not runtime.table_access.is_blocked

    def health(self) -> Health:
        """What the probes and the metrics show."""
        slots = 0 if self._returned.done() else self._settings.concurrency
        runtime, metrics = self._runtime, list(self.metrics().items())
        used, hung = (runtime.slots_used(), runtime.count_hung()) if runtime else (0, 0)
        return Health(self._stalled(), self.ready, slots, used, hung, metrics)

    def _stalled(self) -> bool:
        runtime = self._active_runtime()
        return runtime is not None and runtime.stalled()

    def _active_runtime(self) -> "Runtime | None":
        """None while the worker starts or stops, since those have deadlines of their own."""
        ending = self._stopping or self._returned.done()
        return self._runtime if self._started.done() and not ending else None

    def run(self, *, until_idle: bool = False) -> None:
        """Run jobs on an event loop of its own, until `stop` is called.

        Ctrl-C stops the worker gracefully, and then raises `KeyboardInterrupt`.

        Args:
            until_idle: Stop once no job in its queues is running, ready or due.

        Raises:
            UsageError: If the worker has run before, or the app has no task, handler or schedule.
                Also if an event loop is running on this thread: use `arun` there.
            InvalidOption: If a declaration cannot be used.
            DatabaseError: If it cannot connect or prepare the tables at its start. Later outages
                are retried.
        """
        if asyncio._get_running_loop():
            raise UsageError("run() would block this event loop. Use `await worker.arun()`.")
        asyncio.run(self.arun(until_idle=until_idle))

    async def arun(self, *, until_idle: bool | Callable[[], bool] = False) -> None:
        """Run jobs on the running event loop, until `stop` is called.

        Cancelling this stops the worker gracefully. A second cancel stops it at once.

        Args:
            until_idle: Stop once no job in its queues is running, ready or due. A function is
                called each time that the worker is idle, and returns whether to stop.

        Raises:
            UsageError: If the worker has run before, or the app has no task, handler or schedule.
            InvalidOption: If a declaration cannot be used.
            DatabaseError: If it cannot connect or prepare the tables at its start. Later outages
                are retried.
        """
        self._refuse_second_run()
        try:
            contextvars.copy_context().run(self._assemble, until_idle).start()
        except Exception as error:
            self._could_not_start(error)
            raise
        with subtasks.containing_exits(asyncio.get_running_loop()):
            await self._wait_for_stop()

    async def _wait_for_stop(self) -> None:
        returned = asyncio.wrap_future(self._returned)
        cancelled = None
        while not returned.done():
            try:
                await asyncio.wait([returned], timeout=None if self._started.done() else TICK)
            except asyncio.CancelledError as error:
                if cancelled:
                    self.stop(hurry=True)
                    raise
                cancelled = error
                self.stop()
            # It holds no job yet, so there is no need to wait for a slow connect or migration.
            if self._hurried and not self._may_claim:
                return
        returned.result()
        if cancelled:
            raise cancelled

    def stop(self, *, hurry: bool = False) -> None:
        """Begin to stop, and return at once. Any thread, handler or signal handler may call this.

        Running jobs get the `grace` period to end, and are then interrupted.

        Args:
            hurry: Interrupt running jobs now, with no grace period.
        """
        self._stopping, self._hurried = True, self._hurried or hurry
        self._stop_requests.put(None)

    @property
    def paused(self) -> bool:
        """Whether `pause` has been called, with no `resume` since."""
        return self._paused

    def pause(self) -> None:
        """Start no more jobs on this worker until `resume` is called. Running jobs go on."""
        self._paused = True
        if self._runtime:
            self._runtime.follow_pause()

    def resume(self) -> None:
        """Start jobs again after `pause`."""
        self._paused = False
        if self._runtime:
            self._runtime.follow_pause()

    def retire(self) -> None:
        """Claim no more jobs, and stop once the running jobs have ended, with no time limit."""
        self._asked_to_retire = True

    def wait_until_started(self) -> bool:
        """Wait for `run` on another thread to connect, and return whether it could."""
        return self._started.exception() is None

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the worker has stopped, and return whether it has."""
        with suppress(TimeoutError):
            self._returned.exception(timeout)
        return self._returned.done()

    def abandon(self) -> None:
        """Hand back jobs that are still running. Call it only just before `os._exit`.

        An ordinary exit does this by itself.
        """
        if self._runtime:
            self._runtime.abandon()

    def __enter__(self) -> Self:
        """Work on a background thread until the block ends."""
        self._refuse_second_run()

        def run_quietly() -> None:
            with suppress(Exception):  # __enter__ or __exit__ raises it.
                self.run()

        self._thread = threading.Thread(target=run_quietly, name="skiplock loop", daemon=True)
        self._thread.start()
        self._started.result()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._returned.result()
        self._thread.join(1)

    async def __aenter__(self) -> Self:
        """Work on the running event loop until the block ends."""
        self._refuse_second_run()
        self._task = asyncio.create_task(self.arun())
        try:
            await asyncio.wrap_future(self._started)
        except BaseException:
            self.stop()
            await asyncio.gather(self._task, return_exceptions=True)
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.stop()
        await self._task

    def _refuse_second_run(self) -> None:
        if self._runtime or self._started.done():
            raise UsageError("A worker runs only once. Make another with jobs.worker().")

    def _assemble(self, until_idle: bool | Callable[[], bool]) -> threading.Thread:
        """Run this in the context that the worker's threads and jobs will start from."""
        # A process that only enqueues does not import these.
        from skiplock.worker.reporting import log_capture
        from skiplock.worker.runtime import Runtime

        refuse_late_patches()
        log.event_bus.set(self._client.event_bus)
        if level := self._settings.capture_logs:
            log_capture.least_level.set(logging.getLevelNamesMapping()[level.upper()])
        registry = self._registry
        if not (registry.definitions or registry.schedules or registry.discover):
            raise UsageError(
                "This app has no tasks and no handlers. Import the modules that declare them, "
                "or include their routers."
            )
        for definition in self._registry.definitions:
            definition.check()
        ask = until_idle if callable(until_idle) else (lambda: True) if until_idle else None
        self._runtime = Runtime(self, self._client, registry, self._settings, stop_if_idle=ask)
        return thread_for("skiplock", self._supervise, self._runtime, asyncio.get_running_loop())

    def _supervise(self, runtime: "Runtime", loop: asyncio.AbstractEventLoop) -> None:
        """Start, watch and stop the worker, on a thread that a blocked loop cannot hold up."""
        event_bus = self._client.event_bus
        with event_bus.offering(loop):
            try:
                self._start(runtime)
            except BaseException as error:
                event_bus.flush()
                self._could_not_start(error)
                return
            try:
                self._work(runtime)
            except BaseException as error:  # Or whoever waits for the worker would wait for ever.
                if self._returned.done():
                    raise
                self._returned.set_exception(error)
            if not self._returned.done():
                self._returned.set_result(None)

    def _start(self, runtime: "Runtime") -> None:
        runtime.prepare()
        self._log_start()
        self._client.event_bus.emit(events.WorkerStarted(self))
        # In this order: either `arun` waits for the worker's jobs, or the worker claims none.
        self._may_claim = True
        if self._hurried:
            runtime.retire()
        try:
            runtime.start()
        except RuntimeError as error:
            self._client.event_bus.emit(events.WorkerStopped(self))
            error.add_note("The worker cannot start its threads. Raise the limit on processes.")
            raise
        self._started.set_result(None)

    def _work(self, runtime: "Runtime") -> None:
        event_bus = self._client.event_bus
        try:
            while not self._asked_to_stop(within=runtime.tick()):
                self.retired = self.retired or self._retire_if_due(runtime)
                # Nobody is waiting for this stop, so no healthy job is cut short by the grace.
                if self.retired and runtime.holds_only_stuck_jobs():
                    break
        finally:
            self._stopping = True
            event_bus.emit(events.WorkerStopping(self))
            grace_ends = monotonic() + self._settings.grace
            if not runtime.drain(lambda: self._hurried):
                log.warning("Some jobs would not stop. They stay claimed while this process lives.")
                event_bus.flush()
                self._returned.set_result(None)
                runtime.linger()
            runtime.close()
            log.info("Worker %s stopped.", self.name)
            event_bus.emit(events.WorkerStopped(self))
            event_bus.flush(lambda: not self._hurried and monotonic() < grace_ends)

    def _could_not_start(self, error: BaseException) -> None:
        self._started.set_exception(error)
        self._returned.set_exception(error)

    def _retire_if_due(self, runtime: "Runtime") -> bool:
        if self._asked_to_retire:
            runtime.retire()
            return True
        if runtime.is_ready_to_be_replaced():
            self.needs_new_process = True
            runtime.retire()
            log.warning("Worker %s retires, since only a new process ends a hung job.", self.name)
            return True
        most_jobs, most_memory = self._settings.max_jobs, self._settings.max_memory_mb
        if not (most_jobs or most_memory):
            return False
        counts = self.counts
        # Only after some work, or a process that starts too large would restart without end.
        ran = counts.total() - counts["handed back"] - counts["set aside"]
        megabytes = peak_megabytes()
        if not ran or (
            ran - counts["snoozed"] < (most_jobs or math.inf)
            and megabytes < (most_memory or math.inf)
        ):
            return False
        runtime.retire()
        log.info("Worker %s retires, after %d jobs and with %d MB.", self.name, ran, megabytes)
        return True

    def _asked_to_stop(self, *, within: float) -> bool:
        try:
            self._stop_requests.get(timeout=within)
        except Empty:
            return False
        return True

    def _log_start(self) -> None:
        known = {each.queue for each in self._registry.definitions}
        named = self._settings.queues or list(filter(self._settings.serves, known))
        for name in {*named, *self._settings.except_queues} - known:
            hint = validation.did_you_mean(name, known)
            log.warning("No task or handler names the queue %r.%s", name, hint)
        log.info(
            "Worker %s runs up to %d jobs at a time from %s, on %s.",
            self.name,
            self._settings.concurrency,
            ", ".join(sorted(named)) or "no queue yet",
            self._client.connector.target.address.display,
        )
