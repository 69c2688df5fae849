"""Running handlers, no more at once than there are slots.

A slot passes straight from the execution that ends to the next one waiting, on the event loop or on
a thread. So while there is work, a job costs no lock and no switch between threads.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from sys import modules
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from skiplock.client.sentry import SDK
from skiplock.events import Started
from skiplock.model import outcome
from skiplock.model.coroutines import finish_now
from skiplock.worker import log
from skiplock.worker.context import current_execution
from skiplock.worker.execution import cancelling, thread_child
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.interrupting import interrupt
from skiplock.worker.execution.invoke import Invoker
from skiplock.worker.execution.lifecycle import Interruption, StartMode
from skiplock.worker.execution.subtasks import has_task_factory
from skiplock.worker.reporting.events import EventPublisher
from skiplock.worker.reporting.sentry_scope import enter_scope
from skiplock.worker.reporting.settler import Settler
from skiplock.worker.shared import Shared
from skiplock.worker.threads import HandlerThreads

if TYPE_CHECKING:
    from skiplock.worker.execution.process_pool import ProcessPool

# After this many async jobs, the event loop releases the GIL for a moment.
PAUSE_EVERY = 192
# Past this many, hung handlers keep their slots, so that the number of threads has a limit.
MOST_HUNG = 1_000
# Seconds for which a queue is left to other workers when no thread can be started for its job.
NO_THREAD_REST = 1
_ISOLATED = StartMode.ISOLATED


class Slots:
    """Any thread may call these methods. Whoever takes an execution out of `waiting` owns it."""

    def __init__(
        self,
        shared: Shared,
        settler: Settler,
        invoker: Invoker,
        publisher: EventPublisher,
        process_pool: "ProcessPool | None",
    ) -> None:
        """Make this on the event loop, in the task that will outlive the handlers."""
        self.loop = asyncio.get_running_loop()
        self._has_factory = has_task_factory(self.loop)
        # Without a task factory, this saves the two calls and the numbered name of create_task.
        self._make_task: Callable[..., asyncio.Task[None]] = (
            self.loop.create_task
            if self._has_factory
            else partial(asyncio.Task, loop=self.loop, name="skiplock job")
        )
        self._host = asyncio.current_task()
        self._context = _context_without(shared.registry.propagated_variables)
        self._concurrency, self._wake_claimer = shared.settings.concurrency, shared.wakeups.put
        # Both change under the lock. `_free` is negative while more slots are in use than exist.
        self.count = self._free = self._concurrency
        self._slack = shared.settings.lease / 2
        self._settle, self._invoker, self._process_pool = settler.settle, invoker, process_pool
        self._publisher, self._event_bus = publisher, shared.client.event_bus
        self._threads = HandlerThreads(self._work)
        self._lock = threading.Lock()
        settler.on_started = self._start_recorded
        self._settler = settler
        self.waiting, self.running = shared.in_flight.waiting, shared.in_flight.running
        # Executions that may crash the worker, each with the most slots that it leaves the worker.
        self._suspects: dict[Execution, int] = {}
        # Set by the claimer once it has failed a job for crashing workers.
        self.has_found_culprit = False
        # Executions that are far past their timeout. The worker gets one more slot for each.
        self.hung: Collection[Execution] = ()
        # A suspect that waits for other slots to empty. Whoever clears this field takes it over.
        self._isolating: Execution | None = None
        self._closed = False
        self.paused = False
        self._until_pause = cycle(range(PAUSE_EVERY))

    def soon_free(self) -> int:
        """The free slots. While quick jobs are queued for them, every one is free in a moment."""
        return self.count if self.waiting else self._free

    def used(self) -> int:
        """The slots that running jobs take, without those that were added for hung handlers."""
        return max(0, len(self.running) - self._added_for_hung())

    def is_full(self) -> bool:
        return self._free <= 0

    def _added_for_hung(self) -> int:
        return min(len(self.hung), MOST_HUNG)

    def is_overfull(self) -> bool:
        return self._free < 0

    def set_hung(self, executions: Collection[Execution]) -> None:
        with self._lock:
            self.hung = executions
        self._recount()

    def _recount(self, ended: Execution | None = None) -> None:
        with self._lock:
            if ended:
                self._suspects.pop(ended, None)
                self.hung = [each for each in self.hung if each is not ended]
            self._resize()
        self._end_isolating()
        self._fill()
        self._wake_claimer(None)

    def _resize(self) -> None:
        usual = min(self._suspects.values(), default=self._concurrency)
        count = usual + self._added_for_hung()
        self.count, self._free = count, self._free + count - self.count

    def submit(self, executions: Sequence[Execution], *, first: int) -> None:
        """The `first` few go ahead of those that already wait."""
        self.waiting.extendleft(reversed(executions[:first]))
        self.waiting.extend(executions[first:])
        self._fill()
        if self._closed or self.paused:
            self.hand_back_stale(everything=True)

    def _fill(self) -> None:
        may_be_more = True
        while may_be_more:
            taken, may_be_more = [], False
            with self._lock:
                while not may_be_more and self._free > 0 and (execution := self._take()):
                    self._free -= 1
                    taken.append(execution)
                    # A suspect may leave fewer slots, so it is started before more are taken.
                    may_be_more = execution.start_mode is _ISOLATED
            self._start(taken)

    def _take(self) -> Execution | None:
        """The next execution that may have a slot."""
        while self._free >= 0:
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
        """Return the execution that takes over the caller's slot, or free the slot."""
        with self._lock:
            # Under the lock, so that `submit` cannot come between the check and the freeing.
            if execution := self._take():
                return execution
            self._free += 1
        if self._isolating:
            self._end_isolating()
        return None

    def _start(self, executions: Sequence[Execution]) -> None:
        for_loop = []
        for execution in executions:
            if execution.start_mode and execution.phase == "claimed":
                self._record_or_isolate(execution)
            elif execution.definition.on_loop:
                for_loop.append(execution)
            else:
                try:
                    self._threads.submit(execution)
                except RuntimeError as error:  # No more threads can be started.
                    if (queue := execution.claim.queue).rests_until < monotonic():
                        queue.rests_until = monotonic() + NO_THREAD_REST
                        log.error(f"No thread can be started for {execution}", error)
                    self.hand_back_stale(everything=True)
                    self._give_up(execution)
        if for_loop:
            try:
                self.loop.call_soon_threadsafe(self._spawn, *for_loop)
            except RuntimeError:  # The loop has closed.
                self._closed = True
                for execution in for_loop:
                    self._give_up(execution)

    def _record_or_isolate(self, execution: Execution) -> None:
        if execution.start_mode is StartMode.RECORDED:
            self._record_start(execution)
            return
        with self._lock:
            if has_room := self._free >= 0 and not self._isolating:
                execution.isolate()
                record, cleared = execution.records[0], self.has_found_culprit
                allowed = outcome.slots_while_running(record, self._concurrency, cleared)
                self._suspects[execution], self._isolating = allowed, execution
                self._resize()
        if has_room:
            self._end_isolating()
        else:
            self._give_up(execution)

    def _end_isolating(self, *, regardless: bool = False) -> None:
        with self._lock:
            if self._free < 0 and not regardless:
                return
            execution, self._isolating = self._isolating, None
        if execution:
            self._record_start(execution)

    def _record_start(self, execution: Execution) -> None:
        execution.record_start(list(map(outcome.starting, execution.records)), monotonic())
        self._settler.record_start(execution)

    def _start_recorded(self, executions: Sequence[Execution]) -> None:
        for execution in executions:
            execution.start_recorded()
        self._start(executions)

    def check_not_begun(self, execution: Execution, timeout: float) -> None:
        """Start or hand back an execution that has a slot, and would otherwise wait for ever."""
        runner = execution.runner
        if execution is self._isolating:
            # Long jobs must not stall the whole worker. Still, no more jobs start beside it.
            if execution.interruption or monotonic() - execution.claim.claimed_at > timeout:
                self._end_isolating(regardless=True)
        elif execution.definition.on_loop and not execution.must_record:
            # Its task was cancelled before its first step, or will never take one.
            lost = (isinstance(runner, asyncio.Task) and runner.done()) or self.loop.is_closed()
            if lost and not execution.began:
                self._give_up(execution)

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
                execution.interrupt("stop", force=True)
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
            following.runner = self._make_task(self._await(following), context=self._context.copy())

    def _work(self, execution: Execution | None) -> None:
        while execution:
            execution = self._context.copy().run(self._call, execution)
            if execution and (execution.start_mode or execution.definition.on_loop):
                self._start([execution])
                break

    def _call(self, execution: Execution) -> Execution | None:
        execution.runner = threading.get_ident()
        definition, result = execution.definition, None
        try:
            if not self._begin(execution):
                pass
            elif definition.in_process:
                execution.runner = None
                if self._process_pool:
                    self._process_pool.call(execution)
                else:
                    result = thread_child.call(execution, self._invoker)
            elif not execution.direct:
                result = finish_now(self._invoker.call(execution))
            elif binding := definition.bind(execution.records, execution):
                result = cancelling.call(execution, definition.function, *binding[0], **binding[1])
        except BaseException as error:
            return self._end(execution, None, error)
        return self._end(execution, result, None)

    def _begin(self, execution: Execution) -> bool:
        now, claim = monotonic(), execution.claim
        # An execution that is this late may have been rescued, or have passed its deadline.
        if (
            now > (execution.confirmed_lease or claim.lease).until
            or now > (execution.recording_at or claim.start_by) + self._slack
            or self._closed
            or not execution.begin(now)
        ):
            return False
        current_execution.set(execution)
        if SDK in modules:
            enter_scope(execution)
        if Started in self._event_bus.subscribers:
            self._publisher.started(execution)
        return True

    def _end(
        self, execution: Execution, result: object, error: BaseException | None
    ) -> Execution | None:
        if self.running.pop(execution, None) is None:
            pass  # `abandon` has settled it.
        elif execution.began:
            execution.conclude(result, error)
            self._settle(execution)
        else:
            self._hand_back(execution)
        if execution.start_mode or self.hung:
            self._forget(execution)
        return self._take() or self._pass_on()

    def _forget(self, execution: Execution) -> None:
        if execution in self._suspects or execution in self.hung:
            self._recount(execution)

    def _give_up(self, execution: Execution) -> None:
        """Hand back an execution that has a slot but has not begun."""
        with self._lock:
            if not self.running.get(execution):
                return
            self.running[execution] = False  # Two threads may both find that it cannot begin.
        if following := self._end(execution, None, None):
            self._start([following])

    def _hand_back(self, execution: Execution) -> None:
        execution.hand_back(list(map(outcome.handed_back, execution.records)))
        self._settle(execution)

    def hand_back_stale(self, *, everything: bool = False) -> None:
        """Hand back the executions that have waited too long for a slot."""
        with suppress(IndexError):
            while everything or self._closed or monotonic() > self.waiting[0].claim.start_by:
                # If a slot took the first one meanwhile, handing back the next does no harm.
                self._hand_back(self.waiting.popleft())

    def interrupt(self, execution: Execution, why: Interruption, stack: str = "") -> None:
        """Tell a handler to stop, and cancel its task or close its connection if it has one."""
        interrupt(execution, why, stack)

    def close(self) -> None:
        """Start nothing more."""
        self._closed = True
        self.hand_back_stale()
        self._threads.close()
        with self._lock:
            execution, self._isolating = self._isolating, None
        if execution:
            self._give_up(execution)

    def abandon(self) -> None:
        """Settle what is still running as cut short, because the process is exiting."""
        for execution in list(self.running):
            # Taking it out of `running` takes it over from its handler's thread.
            if not execution.must_record and self.running.pop(execution, False):
                execution.interrupt("stop", force=True)
                if execution.began:
                    execution.conclude(None, None)
                    self._settle(execution)
                else:
                    self._hand_back(execution)


def _context_without(variables: Collection[contextvars.ContextVar[Any]]) -> contextvars.Context:
    context = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if variable not in variables:
            context.run(variable.set, value)
    return context
