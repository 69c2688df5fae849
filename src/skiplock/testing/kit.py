"""`Kit`: an app on temporary tables, with a clock that a test can move."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from time import monotonic, sleep
from typing import Any, ParamSpec, Self, TypeVar, Unpack
from unittest.mock import patch

from skiplock import Handle, Job, Skiplock, State, UsageError, Worker, events
from skiplock.model import validation
from skiplock.model.record import ENDED, STATES
from skiplock.model.serialization import ANY
from skiplock.model.validation import Duration
from skiplock.store.durable import waits
from skiplock.testing.calls import AnyTask, Calls
from skiplock.testing.clock import Clock
from skiplock.testing.tables import blocking_test, shared_with_worker, temporary_tables
from skiplock.worker import WorkerOptions

P = ParamSpec("P")
T = TypeVar("T")

TIMEOUT = 30
# Seconds that the end of a test waits for its jobs.
LINGER = 10


class Kit:
    """A context manager that moves an app to empty tables, which are dropped on exit.

    Jobs are encoded, stored and run as in production. In a Django project, the kit uses the tables
    of the test database instead.

    Args:
        jobs: The app.
        url: The database in which to create the tables. Defaults to a new SQLite file. Give your
            test database if the application uses `connection=` or `Transaction(source)`.
        now: The time at which the store's clock starts, with a time zone. Defaults to the real
            time.
        replay: Whether to restart each durable function after every step, sleep, signal and join,
            to prove that it replays.

    Attributes:
        jobs: The app.

    Raises:
        InvalidOption: An argument is invalid.
        UsageError: On entry, the app is already in a kit or has a running worker.
    """

    def __init__(
        self,
        jobs: Skiplock,
        *,
        url: str | None = None,
        now: datetime | None = None,
        replay: bool = False,
    ) -> None:
        if not isinstance(jobs, Skiplock):
            raise validation.refuse("Kit: jobs", "a Skiplock", jobs)
        self.jobs = jobs
        self._client = jobs._database
        self._url = url
        self._start_at = validation.optional(validation.instant)("Kit: now", now)
        self._replay = validation.flag("Kit: replay", replay)
        self._undo: ExitStack | None = None

    def __enter__(self) -> Self:
        client = self._client
        if client.connector.is_temporary:
            raise UsageError("This app is in a Kit already.")
        if client.watchers:
            raise UsageError(
                "A worker of this app is running on its real database. Enter the Kit first: "
                "before the test client, or as a fixture that the client's fixture asks for."
            )
        self._workers: list[Worker] = []
        self._started: set[int] = set()
        self._failures: list[events.Failed | events.Retried] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._clock = Clock(client, self.jobs._registry)
        with ExitStack() as undo:
            undo.enter_context(temporary_tables(client, self._url))
            undo.enter_context(patch.object(client.connector, "replays_always", self._replay))
            undo.enter_context(patch.dict(self.jobs.overrides))
            undo.callback(self._clock.reset)
            undo.callback(self._close_loop)
            undo.callback(self.jobs.off, events.Event, self.jobs.on(events.Event, self._on_event))
            undo.callback(self._stop_workers)
            if self._start_at is not None:
                self._clock.start_at(self._start_at)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        undo, self._undo = self._entered(), None
        undo.close()

    def override(self, provider: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        """Replace a provider until the kit exits.

        Args:
            provider: The provider that is given to `Inject`.
            replacement: The provider to call instead, such as `lambda: fake`.

        Raises:
            InvalidOption: `replacement` is not callable.
            UsageError: The kit has not been entered.
        """
        self._entered()
        if not callable(replacement):
            raise validation.refuse("override", "a provider, such as `lambda: fake`", replacement)
        self.jobs.overrides[provider] = replacement

    def enqueued(self, of: AnyTask[..., Any] | str | None = None) -> list[Job[Any]]:
        """List the jobs that have been enqueued, in any state.

        Args:
            of: A task, a queue's name, or None for all jobs.

        Returns:
            The jobs, in order of id.

        Raises:
            InvalidOption: `of` is not a task or a queue's name.
            UsageError: The kit has not been entered.
        """
        self._entered()
        if isinstance(of, str):
            return list(self.jobs.where(queue=of))
        return list(self.jobs.where() if of is None else self.jobs.where(task=Calls(of).name))

    async def aenqueued(self, of: AnyTask[..., Any] | str | None = None) -> list[Job[Any]]:
        """List the jobs that have been enqueued, in any state.

        Args:
            of: A task, a queue's name, or None for all jobs.

        Returns:
            The jobs, in order of id.

        Raises:
            InvalidOption: `of` is not a task or a queue's name.
            UsageError: The kit has not been entered.
        """
        return await self._client.off_loop(self.enqueued, of)

    def assert_enqueued(
        self, task: AnyTask[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job[Any]:
        """Check that exactly one job of a task has these arguments. `mock.ANY` matches any value.

        Args:
            task: A task of Skiplock or of `django.tasks`.
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The matching job.

        Raises:
            AssertionError: No job matches, or several do.
            TypeError: The arguments do not fit the task's signature.
            UsageError: The kit has not been entered.
        """
        __tracebackhide__ = True
        calls = Calls(task)
        wanted = calls.arguments(args, kwargs)
        found = [(job, calls.arguments_of(job)) for job in self.enqueued(task)]
        if len(matches := [job for job, arguments in found if wanted == arguments]) != 1:
            seen = "".join(f"\n  {calls.show(arguments)}" for _, arguments in found[:20])
            raise AssertionError(
                f"Expected one {calls.show(wanted)}, and found {len(matches)}. "
                f"Enqueued:{seen or ' no job of this task.'}"
            )
        return matches[0]

    async def aassert_enqueued(
        self, task: AnyTask[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job[Any]:
        """Check that exactly one job of a task has these arguments. `mock.ANY` matches any value.

        Args:
            task: A task of Skiplock or of `django.tasks`.
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The matching job.

        Raises:
            AssertionError: No job matches, or several do.
            TypeError: The arguments do not fit the task's signature.
            UsageError: The kit has not been entered.
        """
        return await self._client.off_loop(lambda: self.assert_enqueued(task, *args, **kwargs))

    def drain(
        self,
        *,
        allow_failures: bool = False,
        timeout: Duration = TIMEOUT,
        **options: Unpack[WorkerOptions],
    ) -> Counter[str]:
        """Run a worker until no job is due.

        A job that a rate or a pause holds for more than a second is left waiting.
        `adrain` runs the worker on the current event loop. `drain` uses the loop of a running
        worker, or else a loop of its own.

        Args:
            allow_failures: If False, a failed attempt raises `AssertionError` with its traceback.
            timeout: The longest time to run, as seconds or a timedelta.
            **options: The worker's options, which `WorkerOptions` lists. `concurrency` defaults to
                1, so that jobs run in order.

        Returns:
            The number of outcomes of each kind, such as `{"completed": 3}`.

        Raises:
            AssertionError: An attempt failed, or jobs were still ready or running at the timeout.
            UsageError: The kit has not been entered, timers are frozen, or `drain` was called on an
                event loop.
        """
        __tracebackhide__ = True
        self._entered()
        with blocking_test(self._client), shared_with_worker(self._client) as limits:
            counts = self._on_loop(self._work(timeout, {**options, **limits}))
        return self._checked(counts, allow_failures)

    async def adrain(
        self,
        *,
        allow_failures: bool = False,
        timeout: Duration = TIMEOUT,
        **options: Unpack[WorkerOptions],
    ) -> Counter[str]:
        """Run a worker until no job is due.

        A job that a rate or a pause holds for more than a second is left waiting.
        `adrain` runs the worker on the current event loop. `drain` uses the loop of a running
        worker, or else a loop of its own.

        Args:
            allow_failures: If False, a failed attempt raises `AssertionError` with its traceback.
            timeout: The longest time to run, as seconds or a timedelta.
            **options: The worker's options, which `WorkerOptions` lists. `concurrency` defaults to
                1, so that jobs run in order.

        Returns:
            The number of outcomes of each kind, such as `{"completed": 3}`.

        Raises:
            AssertionError: An attempt failed, or jobs were still ready or running at the timeout.
            UsageError: The kit has not been entered, timers are frozen, or `drain` was called on an
                event loop.
        """
        __tracebackhide__ = True
        self._entered()
        with ExitStack() as stack:
            sharing = shared_with_worker(self._client)
            limits = await self._client.off_loop(stack.enter_context, sharing)
            counts = await self._work(timeout, {**options, **limits})
        return await self._client.off_loop(self._checked, counts, allow_failures)

    def wait_for(
        self, job: Handle[Any] | Job[Any] | int, state: State = "completed", timeout: Duration = 10
    ) -> Job[Any]:
        """Wait until a running worker brings a job to a state.

        Args:
            job: The job, its handle or its id.
            state: The state to wait for. "running" also matches a job that has started and moved
                on.
            timeout: The longest time to wait, as seconds or a timedelta.

        Returns:
            A snapshot of the job.

        Raises:
            AssertionError: The job ended in another state, or did not reach the state in time.
            JobNotFound: There is no such job.
            UsageError: The kit has not been entered.
        """
        __tracebackhide__ = True
        self._entered()
        validation.one_of(*sorted(STATES))("state", state)
        deadline = monotonic() + validation.duration("timeout", timeout)
        while True:
            now = Handle(self._client, job if isinstance(job, int) else job.id, ANY).get()
            if now.state in ENDED:
                self._client.event_bus.flush()
            if now.state == state or (state == "running" and now.id in self._started):
                return now
            if now.state in ENDED:
                trace = "".join(f"\n{error.traceback}" for error in now.errors[-1:])
                raise AssertionError(f"{now!r} has ended, and will never be {state}.{trace}")
            if monotonic() > deadline:
                idle = "" if self._client.watchers else " No worker is running: call drain()."
                raise AssertionError(f"{now!r} did not become {state} in time.{idle}")
            sleep(0.005)

    async def await_for(
        self, job: Handle[Any] | Job[Any] | int, state: State = "completed", timeout: Duration = 10
    ) -> Job[Any]:
        """Wait until a running worker brings a job to a state.

        Args:
            job: The job, its handle or its id.
            state: The state to wait for. "running" also matches a job that has started and moved
                on.
            timeout: The longest time to wait, as seconds or a timedelta.

        Returns:
            A snapshot of the job.

        Raises:
            AssertionError: The job ended in another state, or did not reach the state in time.
            JobNotFound: There is no such job.
            UsageError: The kit has not been entered.
        """
        return await self._client.off_loop(self.wait_for, job, state, timeout)

    @property
    def now(self) -> datetime:
        """The current time on the store's clock, in UTC."""
        self._entered()
        return datetime.fromtimestamp(self._clock.now(), UTC)

    def advance(self, time: Duration | datetime) -> None:
        """Move the store's clock forward in one jump, without running any job.

        Schedules treat the jump as an outage, so their `missed` option applies. Timeouts and
        `datetime.now()` are not affected.

        Args:
            time: A duration to move by, or a datetime with a time zone to move to.

        Raises:
            UsageError: The kit has not been entered, or `time` is in the past.
        """
        self._clock.jump_to(self._moment(time))

    async def aadvance(self, time: Duration | datetime) -> None:
        """Move the store's clock forward in one jump, without running any job.

        Schedules treat the jump as an outage, so their `missed` option applies. Timeouts and
        `datetime.now()` are not affected.

        Args:
            time: A duration to move by, or a datetime with a time zone to move to.

        Raises:
            UsageError: The kit has not been entered, or `time` is in the past.
        """
        await self._client.off_loop(self.advance, time)

    def run_for(self, time: Duration | datetime, *, allow_failures: bool = False) -> Counter[str]:
        """Move the store's clock forward, and drain whenever another job can start.

        Args:
            time: A duration to move by, or a datetime with a time zone to move to.
            allow_failures: If False, a failed attempt raises `AssertionError` with its traceback.

        Returns:
            The number of outcomes of each kind, such as `{"completed": 3}`.

        Raises:
            AssertionError: An attempt failed, or a drain timed out.
            UsageError: The kit has not been entered, `time` is in the past, timers are frozen, or
                `run_for` was called on an event loop.
        """
        __tracebackhide__ = True
        counts: Counter[str] = Counter()
        for _ in self._stops(time):
            counts += self.drain(allow_failures=allow_failures)
        return counts

    async def arun_for(
        self, time: Duration | datetime, *, allow_failures: bool = False
    ) -> Counter[str]:
        """Move the store's clock forward, and drain whenever another job can start.

        Args:
            time: A duration to move by, or a datetime with a time zone to move to.
            allow_failures: If False, a failed attempt raises `AssertionError` with its traceback.

        Returns:
            The number of outcomes of each kind, such as `{"completed": 3}`.

        Raises:
            AssertionError: An attempt failed, or a drain timed out.
            UsageError: The kit has not been entered, `time` is in the past, timers are frozen, or
                `run_for` was called on an event loop.
        """
        counts: Counter[str] = Counter()
        stops = self._stops(time)
        while await self._client.off_loop(lambda: next(stops, False)):
            counts += await self.adrain(allow_failures=allow_failures)
        return counts

    def _stops(self, time: Duration | datetime) -> Iterator[bool]:
        end = self._moment(time)
        yield True
        while (moment := self._clock.next_moment()) is not None and moment < end:
            self._clock.jump_to(moment)
            yield True
        self._clock.jump_to(end)
        yield True

    def _moment(self, time: Duration | datetime) -> float:
        now = self.now
        if not isinstance(time, datetime):
            return now.timestamp() + validation.duration("time", time)
        # The clock keeps running, so a moment just before its time means now.
        if (moment := validation.instant("time", time)) < now.timestamp() - TIMEOUT:
            raise UsageError(f"The clock is at {now}, and cannot go back. Start it with now=.")
        return moment

    async def _work(self, timeout: Duration, options: dict[str, Any]) -> Counter[str]:
        if monotonic.__module__ != "time":
            raise UsageError(
                "A worker cannot run while its timers are frozen. Give freeze_time "
                "ignore=['skiplock']."
            )
        # One at a time, so that jobs run in an order that a test can rely on.
        options = {"concurrency": 1, "grace": 0} | options
        worker = self.jobs.worker(**options)
        try:
            async with asyncio.timeout(validation.duration("timeout", timeout)):
                await worker.arun(until_idle=True)
        except TimeoutError:
            left = await self._client.off_loop(self.jobs.where(state=["ready", "running"]).find, 5)
            raise AssertionError(
                f"Jobs were still ready or running after {timeout} s: {left}"
            ) from None
        self._clock.note_limits(worker._runtime.limit_openings() if worker._runtime else [])
        return worker.counts

    def _checked(self, counts: Counter[str], allow_failures: bool) -> Counter[str]:
        __tracebackhide__ = True
        failures, self._failures = self._failures, []
        if counts["diverged"] and not allow_failures:
            raise AssertionError(self._describe_divergence())
        # Events also cover other workers, but one of the app's handlers may be delaying them.
        failed = max(len(failures), counts["failed"] + counts["retried"])
        if failed and not allow_failures:
            first = "".join(
                f" The first was of {e.job!r}:\n{e.error.traceback}" for e in failures[:1]
            )
            raise AssertionError(
                f"{failed} attempt(s) failed. If the test expects that, pass "
                f"allow_failures=True.{first}"
            )
        return counts

    def _describe_divergence(self) -> str:
        for job in self.jobs.where(state="blocked"):
            for wait in self._client.run(waits.read, job.id):
                if wait.kind == "divergence":
                    recorded, new = wait.arguments(self._client.codebook)
                    return (
                        f"{job!r} does not replay. It had recorded {wait.title} with {recorded}, "
                        f"and then called it with {new}. Use job.now() and job.uuid(), and get "
                        "other values that may change from steps."
                    )
        return "A durable function did not replay."

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Run on a running worker's loop, or else the kit's: pools and clients need one loop."""
        if asyncio._get_running_loop():
            work.close()
            raise UsageError("This would block the event loop. Await adrain() or arun_for().")
        running = (each for each in self._client.event_bus.loops if each.is_running())
        if (loop := next(running, self._loop)) is None:
            loop = self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=loop.run_forever, name="kit", daemon=True)
            self._thread.start()
        future = asyncio.run_coroutine_threadsafe(work, loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _close_loop(self) -> None:
        if loop := self._loop:
            loop.call_soon_threadsafe(loop.stop)
            self._thread.join(TIMEOUT)
            if not loop.is_running():
                loop.close()

    def _on_event(self, event: events.Event) -> None:
        if isinstance(event, events.WorkerStarted):
            self._workers.append(event.worker)
        elif isinstance(event, events.Started):
            self._started.add(event.job.id)
        elif isinstance(event, events.Failed | events.Retried):
            self._failures.append(event)

    def _stop_workers(self) -> None:
        """Stop the workers, or their handlers would go on to enqueue in the real database."""
        self._client.event_bus.flush()
        for worker in self._workers:
            worker.stop(hurry=True)
        deadline = monotonic() + LINGER
        while self._client.event_bus.loops:
            if monotonic() > deadline:
                raise UsageError("A job is still running as its test ends, and will not stop.")
            sleep(0.005)

    def _entered(self) -> ExitStack:
        if self._undo is None:
            raise UsageError("Enter the Kit first, as in `with Kit(jobs) as kit:`.")
        return self._undo
