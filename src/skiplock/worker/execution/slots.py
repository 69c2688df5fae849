"""Running handlers, no more at once than there are slots.

A slot passes straight from the run that ends to the next one waiting, on the event loop or on a
thread. So while there is work, a job costs no lock and no hop between threads.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from time import monotonic, sleep
from typing import TYPE_CHECKING

import msgspec

from skiplock.db.connection import finish_now
from skiplock.events import Started
from skiplock.model import outcome
from skiplock.worker.context import current_run
from skiplock.worker.execution.execution import Care, Interruption, Run
from skiplock.worker.execution.invoke import Caller
from skiplock.worker.reporting.events import Herald
from skiplock.worker.settings import Settings
from skiplock.worker.threads import HandlerThreads

if TYPE_CHECKING:
    from skiplock.worker.execution.process_pool import Processes

PAUSE_EVERY = 192


class Slots:
    def __init__(
        self,
        settings: Settings,
        settle: Callable[[Run], None],
        caller: Caller,
        herald: Herald,
        processes: "Processes | None",
    ) -> None:
        """Make this on the event loop, in the task that will outlive the handlers."""
        self.loop = asyncio.get_running_loop()
        self._has_factory = self.loop.get_task_factory() is not None
        # The same as create_task without a factory, but for two calls and a numbered name.
        self._make_task: Callable[..., asyncio.Task[None]] = (
            self.loop.create_task
            if self._has_factory
            else partial(asyncio.Task, loop=self.loop, name="skiplock job")
        )
        self._host = asyncio.current_task()
        self._context = contextvars.copy_context()
        self._count = self._free = settings.concurrency
        self._slack = settings.lease / 2
        self._settle = settle
        self._caller = caller
        self._herald = herald
        self._audience = herald.audience
        self._processes = processes
        self._threads = HandlerThreads(self._work)
        self._lock = threading.Lock()
        self.waiting: deque[Run] = deque()
        # The runs that hold a slot. Whoever takes one out is the one to settle it.
        self.running: dict[Run, bool] = {}
        self.alone: Run | None = None
        self._closed = False
        self.paused = False
        self._until_pause = cycle(range(PAUSE_EVERY))

    def soon_free(self) -> int:
        """The free slots. While quick jobs are queued for them, every one is free in a moment."""
        return self._count if self.waiting else self._free

    def crowded(self) -> bool:
        """Whether event handlers have fallen behind."""
        return self._audience.crowded()

    def feed(self, runs: Sequence[Run], *, first: bool) -> None:
        if first:
            self.waiting.extendleft(reversed(runs))
        else:
            self.waiting.extend(runs)
        self._fill()
        if self._closed or self.paused:
            self.hand_back_stale(everything=True)

    def _fill(self) -> None:
        taken = []
        with self._lock:
            while self._free and (run := self._take()):
                self._free -= 1
                taken.append(run)
        self._start(taken)

    def _take(self) -> Run | None:
        """The next run that may have a slot."""
        while self.alone is None:
            try:
                run = self.waiting.popleft()
            except IndexError:
                break
            if self._closed or self.paused or monotonic() > run.lot.start_by:
                self._hand_back(run)
            else:
                self.running[run] = True
                return run
        return None

    def _pass_on(self) -> Run | None:
        """Return the run that takes over the caller's slot, or free the slot."""
        with self._lock:
            # Under the lock, so that a feed cannot slip in between the look and the freeing.
            if run := self._take():
                return run
            self._free += 1
        if self.alone:
            self._start_alone()
        return None

    def _start(self, runs: Sequence[Run]) -> None:
        for_loop = []
        for run in runs:
            if run.care is Care.ALONE:
                self._wait_for_solitude(run)
            elif run.care is Care.RECORD_START:
                self._record_start(run)
            elif run.definition.on_loop:
                for_loop.append(run)
            else:
                try:
                    self._threads.submit(run)
                except RuntimeError:  # No more threads can be started.
                    self.hand_back_stale(everything=True)
                    self._give_up(run)
        if for_loop:
            try:
                self.loop.call_soon_threadsafe(self._spawn, *for_loop)
            except RuntimeError:  # The loop has closed.
                self._closed = True
                for run in for_loop:
                    self._give_up(run)

    def _record_start(self, run: Run) -> None:
        run.lot = msgspec.structs.replace(run.lot, start_by=monotonic())
        run.outcomes = [outcome.starting(record) for record in run.records]
        self._settle(run)

    def start_recorded(self, runs: Sequence[Run]) -> None:
        for run in runs:
            run.care, run.outcomes = Care.NONE, ()
        self._start(runs)

    def _wait_for_solitude(self, run: Run) -> None:
        with self._lock:
            if self.alone is None:
                self.alone = run
        if self.alone is run:
            self._start_alone()
        else:
            self._give_up(run)

    def look_after_unbegun(self, run: Run, patience: float) -> None:
        """Mend the two ways in which a run with a slot could wait for ever."""
        runner = run.runner
        if run is self.alone and run.care is Care.ALONE:
            # Long jobs must not stall the whole worker. Still, no other starts beside it.
            if run.interruption or monotonic() - run.lot.claimed_at > patience:
                self._start_alone(regardless=True)
        elif run.definition.on_loop and not run.care:
            # Its task was cancelled before its first step, or will never take one.
            lost = (isinstance(runner, asyncio.Task) and runner.done()) or self.loop.is_closed()
            if lost and not run.began:
                self._give_up(run)

    def _start_alone(self, *, regardless: bool = False) -> None:
        with self._lock:
            run = self.alone
            if not (run and run.care is Care.ALONE):
                return
            if self._free < self._count - 1 and not regardless:
                return
            run.care = Care.RECORD_START
        self._record_start(run)

    def _spawn(self, *runs: Run) -> None:
        for run in runs:
            # From a clean context, so that nothing leaks from the job that held the slot before.
            run.runner = self._make_task(self._await(run), context=self._context.copy())

    async def _await(self, run: Run) -> None:
        definition, result, error = run.definition, None, None
        try:
            if not self._begin(run):
                pass
            elif not run.direct:
                result = await self._caller.call(run)
            elif binding := definition.bind(run.records, run):
                result = await definition.function(*binding[0], **binding[1])
        except BaseException as raised:
            error = raised
            # asyncio.run cancels every task as it ends, which is no fault of the job's.
            if self._host and self._host.cancelling() and isinstance(error, asyncio.CancelledError):
                run.interruption, run.noticed = run.interruption or "stop", True
                self._closed = True
        following = self._end(run, result, error)
        del error
        if following is None:
            return
        if not next(self._until_pause):
            # A busy loop takes the GIL straight back after each poll, before a thread that waits
            # for it can wake. The database would sit idle until the loop ran out of jobs.
            sleep(1e-6)
        # Not directly under a task factory: an eager one would start the next job inside this one.
        if following.care or self._has_factory or not following.definition.on_loop:
            self._start([following])
        else:
            self._spawn(following)

    def _work(self, run: Run | None) -> None:
        while run and not run.care and not run.definition.on_loop:
            run = self._context.copy().run(self._call, run)
        if run:
            self._start([run])

    def _call(self, run: Run) -> Run | None:
        run.runner = threading.get_ident()
        definition, result = run.definition, None
        try:
            if not self._begin(run):
                pass
            elif self._processes and definition.in_process:
                run.runner = None
                self._processes.call(run)
            elif definition.is_async:  # In a test, in place of its process.
                result = asyncio.run(self._caller.call(run))
            elif not run.direct:
                result = finish_now(self._caller.call(run))
            elif binding := definition.bind(run.records, run):
                result = definition.function(*binding[0], **binding[1])
        except BaseException as error:
            return self._end(run, None, error)
        return self._end(run, result, None)

    def _begin(self, run: Run) -> bool:
        now, lot = monotonic(), run.lot
        # A run that is this late may have been rescued, or have passed its deadline.
        if now > lot.tenure.until or now > lot.start_by + self._slack:
            return False
        if self._closed or run.interruption:
            return False
        run.began = now
        current_run.set(run)
        if Started in self._audience.hears:
            self._herald.started(run)
        return True

    def _end(self, run: Run, result: object, error: BaseException | None) -> Run | None:
        if self.running.pop(run, None) is not None:
            self._conclude(run, result, error)
        if self.alone is run:
            self.alone = None
            self._fill()
        return self._take() or self._pass_on()

    def _conclude(self, run: Run, result: object, error: BaseException | None) -> None:
        if run.began:
            run.conclude(result, error)
            self._settle(run)
        else:
            self._hand_back(run)

    def _give_up(self, run: Run) -> None:
        """Hand back a run that has a slot but has not begun."""
        with self._lock:
            if not self.running.get(run):
                return
            self.running[run] = False  # Two threads may both find that it cannot begin.
        if following := self._end(run, None, None):
            self._start([following])

    def _hand_back(self, run: Run) -> None:
        run.runner, run.care = None, Care.NONE
        run.outcomes = [outcome.handed_back(record) for record in run.records]
        self._settle(run)

    def hand_back_stale(self, *, everything: bool = False) -> None:
        """Let other workers have what this one did not start as soon as it expected."""
        with suppress(IndexError):
            while everything or self._closed or monotonic() > self.waiting[0].lot.start_by:
                # If a slot took that one meanwhile, handing back the next does no harm.
                self._hand_back(self.waiting.popleft())

    def interrupt(self, run: Run, why: Interruption) -> None:
        """Tell a handler to stop, from any thread. The first reason stands."""
        run.interruption = run.interruption or why
        if run.sever:
            run.noticed = True
            run.sever()
        if run.definition.on_loop:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(_cancel, run)

    def close(self) -> None:
        """Start nothing more."""
        self._closed = True
        self.hand_back_stale()
        self._threads.close()
        with self._lock:
            run = self.alone
            if not (run and run.care is Care.ALONE):
                return
            run.care = Care.NONE
        self._give_up(run)

    def abandon(self) -> None:
        """Settle what is still running as cut short, because the process is exiting."""
        for run in list(self.running):
            if not run.care and self.running.pop(run, False):
                run.interruption, run.noticed = run.interruption or "stop", True
                self._conclude(run, None, None)


def _cancel(run: Run) -> None:
    # A task that is cancelled before its first step would never give up its slot.
    if run.began and isinstance(run.runner, asyncio.Task):
        run.noticed = True
        run.runner.cancel()
