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
from skiplock.worker.context import current_execution
from skiplock.worker.execution.execution import Execution, Interruption, StartMode
from skiplock.worker.execution.invoke import Invoker
from skiplock.worker.reporting.events import EventPublisher
from skiplock.worker.settings import Settings
from skiplock.worker.threads import HandlerThreads

if TYPE_CHECKING:
    from skiplock.worker.execution.process_pool import ProcessPool

PAUSE_EVERY = 192


class Slots:
    def __init__(
        self,
        settings: Settings,
        settle: Callable[[Execution], None],
        caller: Invoker,
        publisher: EventPublisher,
        processes: "ProcessPool | None",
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
        self._invoker = caller
        self._publisher = publisher
        self._event_bus = publisher.event_bus
        self._process_pool = processes
        self._threads = HandlerThreads(self._work)
        self._lock = threading.Lock()
        self.waiting: deque[Execution] = deque()
        # The runs that hold a slot. Whoever takes one out is the one to settle it.
        self.running: dict[Execution, bool] = {}
        self.alone: Execution | None = None
        self._closed = False
        self.paused = False
        self._until_pause = cycle(range(PAUSE_EVERY))

    def soon_free(self) -> int:
        """The free slots. While quick jobs are queued for them, every one is free in a moment."""
        return self._count if self.waiting else self._free

    def crowded(self) -> bool:
        """Whether event handlers have fallen behind."""
        return self._event_bus.crowded()

    def feed(self, executions: Sequence[Execution], *, first: bool) -> None:
        if first:
            self.waiting.extendleft(reversed(executions))
        else:
            self.waiting.extend(executions)
        self._fill()
        if self._closed or self.paused:
            self.hand_back_stale(everything=True)

    def _fill(self) -> None:
        taken = []
        with self._lock:
            while self._free and (execution := self._take()):
                self._free -= 1
                taken.append(execution)
        self._start(taken)

    def _take(self) -> Execution | None:
        """The next run that may have a slot."""
        while self.alone is None:
            try:
                execution = self.waiting.popleft()
            except IndexError:
                break
            if self._closed or self.paused or monotonic() > execution.claim.start_by:
                self._hand_back(execution)
            else:
                self.running[execution] = True
                return execution
        return None

    def _pass_on(self) -> Execution | None:
        """Return the run that takes over the caller's slot, or free the slot."""
        with self._lock:
            # Under the lock, so that a feed cannot slip in between the look and the freeing.
            if execution := self._take():
                return execution
            self._free += 1
        if self.alone:
            self._start_alone()
        return None

    def _start(self, executions: Sequence[Execution]) -> None:
        for_loop = []
        for execution in executions:
            if execution.start_mode is StartMode.ALONE:
                self._wait_for_solitude(execution)
            elif execution.start_mode is StartMode.RECORD_START:
                self._record_start(execution)
            elif execution.definition.on_loop:
                for_loop.append(execution)
            else:
                try:
                    self._threads.submit(execution)
                except RuntimeError:  # No more threads can be started.
                    self.hand_back_stale(everything=True)
                    self._give_up(execution)
        if for_loop:
            try:
                self.loop.call_soon_threadsafe(self._spawn, *for_loop)
            except RuntimeError:  # The loop has closed.
                self._closed = True
                for execution in for_loop:
                    self._give_up(execution)

    def _record_start(self, execution: Execution) -> None:
        execution.claim = msgspec.structs.replace(execution.claim, start_by=monotonic())
        execution.outcomes = [outcome.starting(record) for record in execution.records]
        self._settle(execution)

    def start_recorded(self, executions: Sequence[Execution]) -> None:
        for execution in executions:
            execution.start_mode, execution.outcomes = StartMode.NONE, ()
        self._start(executions)

    def _wait_for_solitude(self, execution: Execution) -> None:
        with self._lock:
            if self.alone is None:
                self.alone = execution
        if self.alone is execution:
            self._start_alone()
        else:
            self._give_up(execution)

    def look_after_unbegun(self, execution: Execution, timeout: float) -> None:
        """Mend the two ways in which a run with a slot could wait for ever."""
        runner = execution.runner
        if execution is self.alone and execution.start_mode is StartMode.ALONE:
            # Long jobs must not stall the whole worker. Still, no other starts beside it.
            if execution.interruption or monotonic() - execution.claim.claimed_at > timeout:
                self._start_alone(regardless=True)
        elif execution.definition.on_loop and not execution.start_mode:
            # Its task was cancelled before its first step, or will never take one.
            lost = (isinstance(runner, asyncio.Task) and runner.done()) or self.loop.is_closed()
            if lost and not execution.began:
                self._give_up(execution)

    def _start_alone(self, *, regardless: bool = False) -> None:
        with self._lock:
            execution = self.alone
            if not (execution and execution.start_mode is StartMode.ALONE):
                return
            if self._free < self._count - 1 and not regardless:
                return
            execution.start_mode = StartMode.RECORD_START
        self._record_start(execution)

    def _spawn(self, *executions: Execution) -> None:
        for execution in executions:
            # From a clean context, so that nothing leaks from the job that held the slot before.
            execution.runner = self._make_task(self._await(execution), context=self._context.copy())

    async def _await(self, execution: Execution) -> None:
        definition, result, error = execution.definition, None, None
        try:
            if not self._begin(execution):
                pass
            elif not execution.direct:
                result = await self._invoker.call(execution)
            elif binding := definition.bind(execution.records, execution):
                result = await definition.function(*binding[0], **binding[1])
        except BaseException as raised:
            error = raised
            # asyncio.run cancels every task as it ends, which is no fault of the job's.
            if self._host and self._host.cancelling() and isinstance(error, asyncio.CancelledError):
                execution.interruption, execution.noticed = execution.interruption or "stop", True
                self._closed = True
        following = self._end(execution, result, error)
        del error
        if following is None:
            return
        if not next(self._until_pause):
            # A busy loop takes the GIL straight back after each poll, before a thread that waits
            # for it can wake. The database would sit idle until the loop ran out of jobs.
            sleep(1e-6)
        # Not directly under a task factory: an eager one would start the next job inside this one.
        if following.start_mode or self._has_factory or not following.definition.on_loop:
            self._start([following])
        else:
            self._spawn(following)

    def _work(self, execution: Execution | None) -> None:
        while execution and not execution.start_mode and not execution.definition.on_loop:
            execution = self._context.copy().run(self._call, execution)
        if execution:
            self._start([execution])

    def _call(self, execution: Execution) -> Execution | None:
        execution.runner = threading.get_ident()
        definition, result = execution.definition, None
        try:
            if not self._begin(execution):
                pass
            elif self._process_pool and definition.in_process:
                execution.runner = None
                self._process_pool.call(execution)
            elif definition.is_async:  # In a test, in place of its process.
                result = asyncio.run(self._invoker.call(execution))
            elif not execution.direct:
                result = finish_now(self._invoker.call(execution))
            elif binding := definition.bind(execution.records, execution):
                result = definition.function(*binding[0], **binding[1])
        except BaseException as error:
            return self._end(execution, None, error)
        return self._end(execution, result, None)

    def _begin(self, execution: Execution) -> bool:
        now, claim = monotonic(), execution.claim
        # A run that is this late may have been rescued, or have passed its deadline.
        if now > claim.lease.until or now > claim.start_by + self._slack:
            return False
        if self._closed or execution.interruption:
            return False
        execution.began = now
        current_execution.set(execution)
        if Started in self._event_bus.hears:
            self._publisher.started(execution)
        return True

    def _end(
        self, execution: Execution, result: object, error: BaseException | None
    ) -> Execution | None:
        if self.running.pop(execution, None) is not None:
            self._conclude(execution, result, error)
        if self.alone is execution:
            self.alone = None
            self._fill()
        return self._take() or self._pass_on()

    def _conclude(self, execution: Execution, result: object, error: BaseException | None) -> None:
        if execution.began:
            execution.conclude(result, error)
            self._settle(execution)
        else:
            self._hand_back(execution)

    def _give_up(self, execution: Execution) -> None:
        """Hand back a run that has a slot but has not begun."""
        with self._lock:
            if not self.running.get(execution):
                return
            self.running[execution] = False  # Two threads may both find that it cannot begin.
        if following := self._end(execution, None, None):
            self._start([following])

    def _hand_back(self, execution: Execution) -> None:
        execution.runner, execution.start_mode = None, StartMode.NONE
        execution.outcomes = [outcome.handed_back(record) for record in execution.records]
        self._settle(execution)

    def hand_back_stale(self, *, everything: bool = False) -> None:
        """Let other workers have what this one did not start as soon as it expected."""
        with suppress(IndexError):
            while everything or self._closed or monotonic() > self.waiting[0].claim.start_by:
                # If a slot took that one meanwhile, handing back the next does no harm.
                self._hand_back(self.waiting.popleft())

    def interrupt(self, execution: Execution, why: Interruption) -> None:
        """Tell a handler to stop, from any thread. The first reason stands."""
        execution.interruption = execution.interruption or why
        if execution.sever:
            execution.noticed = True
            execution.sever()
        if execution.definition.on_loop:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(_cancel, execution)

    def close(self) -> None:
        """Start nothing more."""
        self._closed = True
        self.hand_back_stale()
        self._threads.close()
        with self._lock:
            execution = self.alone
            if not (execution and execution.start_mode is StartMode.ALONE):
                return
            execution.start_mode = StartMode.NONE
        self._give_up(execution)

    def abandon(self) -> None:
        """Settle what is still running as cut short, because the process is exiting."""
        for execution in list(self.running):
            if not execution.start_mode and self.running.pop(execution, False):
                execution.interruption, execution.noticed = execution.interruption or "stop", True
                self._conclude(execution, None, None)


def _cancel(execution: Execution) -> None:
    # A task that is cancelled before its first step would never give up its slot.
    if execution.began and isinstance(execution.runner, asyncio.Task):
        execution.noticed = True
        execution.runner.cancel()
