"""Running one step: its attempts, the waits between them, and its record."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from sys import modules
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from skiplock.client.sentry import SDK
from skiplock.model import outcome
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.context import current_function
from skiplock.model.durable.records import (
    ATTEMPT,
    FAILURE,
    RESULT,
    Attempt,
    CallFailure,
    DurableRecord,
    dump,
)
from skiplock.model.durable.waits import Wait
from skiplock.model.job import AttemptError
from skiplock.model.outcome import Change, Ending, Outcome
from skiplock.outcome import Interrupted
from skiplock.tasks.definition import TaskDefinition
from skiplock.worker.context import current_execution
from skiplock.worker.durable.branches import Suspended
from skiplock.worker.durable.journal import DurableCall
from skiplock.worker.durable.services import StepTerms
from skiplock.worker.durable.step_execution import StepAsJob, StepExecution
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.outcome_log import log_step_failure
from skiplock.worker.reporting.sentry_scope import enter_scope

if TYPE_CHECKING:
    from skiplock.worker.durable.function import DurableFunction

Invoke = Callable[[Execution], Awaitable[object]]


class StepRunner:
    """Lasts for one call of a step that has no recorded result."""

    __slots__ = ("_attempts", "_call", "_failures", "_function", "_generation", "_task", "_terms")

    def __init__(
        self, function: "DurableFunction", task: TaskDefinition, terms: StepTerms, call: DurableCall
    ) -> None:
        self._function, self._task, self._terms, self._call = function, task, terms, call
        self._generation, self._attempts, self._failures = "/0", 0, 0

    async def run(self) -> DurableRecord:
        """Return the step's result or its failure, once that is stored."""
        function, journal, last = self._function, self._function.journal, None
        if journal.job.claim > 1:
            self._generation = f"/{journal.replay.generation(self._call.id)}"
            if failure := journal.replay.get(FAILURE, self._call.id + self._generation):
                return failure
            if (last := self._recorded_attempt()) and last.due_at is None:
                await journal.store(failure := self._interrupted())
                return failure
        threads = function.threads() if function.is_async and not self._task.is_async else None
        while True:
            while last and last.due_at and last.due_at > function.branches.now():
                wait = Wait("retry" if last.error else "sleep", self._call.titles[0], last.due_at)
                await function.branches.wait(wait)
            if threads:  # First, since a step that may start only once is then sure to start.
                with function.branches.staying():
                    await threads.acquire(is_async=True)
            try:
                if function.barrier.must_wait():
                    await function.barrier.wait()
                ended = await self._attempt()
            finally:
                if threads:
                    threads.release()
            if isinstance(ended, DurableRecord):
                if function.barrier.restarts_after_result():
                    await function.barrier.restart()
                return ended
            if (last := ended) is None:
                await function.barrier.restart()

    def _recorded_attempt(self) -> Attempt | None:
        last, found = None, self._function.journal.replay
        while record := found.get(ATTEMPT, f"{self._call.id}{self._generation}/{self._attempts}"):
            last = msgspec.json.decode(record.value or "", type=Attempt)
            self._attempts += 1
            self._failures += bool(last.error)
        return last

    def _interrupted(self) -> DurableRecord:
        error = Interrupted("It was cut short after it had started, and it has only one attempt.")
        step = self._new_execution()
        return self._failure(outcome.failed(step._guarded(step.records[0]), step.policy, error))

    def _new_execution(self) -> StepExecution:
        parent, task, call, terms = self._function.execution, self._task, self._call, self._terms
        job = parent.records[0]
        record = StepAsJob(
            job.id,
            task.name,
            call.arguments or "",
            job.priority,
            None,
            job.headers,
            None,
            self._failures,
            job.created_at,
            job.run_at,
            job.started_at,
            task.queue,
            job.claim,
            job.group,
            job.origin,
        )
        record.job, record.call = job, call.id
        claim, chain = parent.claim, terms.middleware
        direct, bare = task.plain and not chain, not claim.client.codebook.in_use
        step = StepExecution(
            claim, (record,), task, terms.policy, chain, direct, bare, parent=parent
        )
        step.record_of = self._result
        return step

    def _result(self, stored: str | None) -> DurableRecord:
        return self._function.journal.record(RESULT, self._call, "", stored)

    def _failure(self, ending: Ending) -> DurableRecord:
        error = _last_error(ending.errors)
        reason = f"{self._call.titles[0]} {'failed' if error else 'raised Cancel'}"
        return self._function.journal.failure(
            self._call, self._generation, CallFailure(reason, error)
        )

    async def _store_attempt(self, attempt: Attempt) -> Attempt:
        suffix = f"{self._generation}/{self._attempts}"
        self._attempts += 1
        self._failures += bool(attempt.error)
        journal = self._function.journal
        await journal.store(journal.record(ATTEMPT, self._call, suffix, dump(attempt)))
        return attempt

    async def _attempt(self) -> DurableRecord | Attempt | None:
        """Run the step once, and store what came of it. None if it did not start."""
        function = self._function
        cancelled: BaseException | None = None
        function.branches.busy += 1
        try:
            if self._terms.policy.retry.attempts == 1 and not self._task.transaction:
                await self._store_attempt(Attempt())
            function.running_steps[step := self._new_execution()] = None
            try:
                function.on_step(step)
                if self._task.is_async == function.is_async:
                    await _call(step, function.invoke)
                else:
                    step.is_inline = False
                    cancelled = await self._call_elsewhere(step)
            except asyncio.CancelledError as error:
                cancelled = error
            finally:
                del function.running_steps[step]
                step.record_of = None
            if step.staged and (committed := await self._committed(step)):
                if cancelled and not function.abandoned.defer_cancel():
                    raise cancelled
                return committed
            ended: DurableRecord | Attempt | None = None
            last = step.outcomes[0] if step.outcomes else None
            if cancelled and step.is_inline:
                pass
            elif type(last) is Ending and last.state == "completed":
                await function.journal.store(ended := self._result(last.result))
            else:
                ended = await self._store_failure(step, last)
        finally:
            function.branches.busy -= 1
        if cancelled:
            raise cancelled
        return ended

    async def _call_elsewhere(self, step: StepExecution) -> BaseException | None:
        """Run an async step of a plain `def` on the loop, or the reverse on a thread of its own."""
        function = self._function
        if step.definition.is_async:
            # The loop's task must not count as a branch of the function.
            context = contextvars.copy_context()
            context.run(current_function.set, None)
            context.run(function.services.on_loop, _call(step, function.invoke))
            return None
        return await _on_thread(step, partial(_call, step, function.invoke))

    async def _committed(self, step: StepExecution) -> DurableRecord | None:
        """The result that the step's own transaction has stored, if it has."""
        journal = self._function.journal
        if step.committed and step.staged:
            [ending] = step.staged.values()
            journal.note_stored(record := self._result(getattr(ending, "result", None)))
            return record
        # A commit that was cancelled, or whose reply was lost, may have gone through.
        return await journal.once([journal.name(RESULT, self._call.id)])

    async def _store_failure(
        self, step: StepExecution, ended: Outcome | None
    ) -> DurableRecord | Attempt | None:
        function, journal = self._function, self._function.journal
        if step.interruption and step.parent.notice_interruption():
            raise Suspended  # It was stopped for its job's sake, which is no failure of the step.
        if step.interruption not in (None, "timeout") or ended is None:
            return None
        if isinstance(ended, Ending):
            log_step_failure(step, ended)
            await journal.store(record := self._failure(ended))
            return record
        assert isinstance(ended, Change)
        log_step_failure(step, ended)
        due_at = function.branches.now() + (ended.delay or 0)
        return await self._store_attempt(Attempt(due_at, _last_error(ended.errors)))


def _last_error(errors: str | None) -> AttemptError | None:
    return msgspec.json.decode(errors, type=list[AttemptError])[-1] if errors else None


async def _call(step: StepExecution, invoke: Invoke) -> None:
    """Call the step's task and work out its outcome. This raises only for a cancel."""
    definition, result, error = step.definition, None, None
    task = asyncio.current_task() if definition.is_async else None
    cancels = task.cancelling() if task else 0
    step.runner = task or threading.get_ident()
    if why := step.parent.interruption:  # It came before the step was among the running ones.
        step.interrupt(why)
    if not step.begin(monotonic()):
        return
    tokens = current_execution.set(step), current_function.set(None)
    if SDK in modules:
        enter_scope(step, is_step=True)
    try:
        if not step.direct:
            result = await invoke(step)
        elif binding := definition.bind(step.records, step):
            result = definition.function(*binding[0], **binding[1])
            if task:
                result = await result
    except BaseException as raised:
        error = raised
    current_execution.reset(tokens[0])
    current_function.reset(tokens[1])
    if task and step.interruption == "timeout" and task.cancelling() > cancels:
        task.uncancel()
    step.conclude(result, error)
    is_cancelled = bool(task and task.cancelling() > cancels and step.is_inline)
    if isinstance(error, asyncio.CancelledError) and (
        step.parent.notice_interruption() or is_cancelled
    ):
        raise error


async def _on_thread(
    step: StepExecution, call: Callable[[], Awaitable[None]]
) -> BaseException | None:
    """A thread cannot be cancelled, so wait for it, and return any cancel that came."""
    ended: Future[None] = Future()

    def work() -> None:
        try:
            finish_now(call())  # type: ignore[arg-type]
        finally:
            ended.set_result(None)

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[work], name="skiplock step", daemon=True).start()
    done, cancelled = asyncio.wrap_future(ended), None
    while not done.done():
        try:
            await asyncio.shield(done)
        except asyncio.CancelledError as error:
            step.interrupt(step.parent.interruption or "cancel")
            cancelled = error
    return cancelled
