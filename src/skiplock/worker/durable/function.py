"""One run of a durable function: each call is replayed from its record, or made and recorded."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from time import monotonic
from typing import Any
from uuid import UUID, uuid4

import msgspec

from skiplock.client.signal import Signal
from skiplock.errors import InvalidOption, UsageError
from skiplock.model import outcome, validation
from skiplock.model.call import Call, Placement
from skiplock.model.durable.context import current_function
from skiplock.model.durable.records import (
    COMPENSATION,
    FAILURE,
    RESULT,
    UNHANDLED,
    VALUE,
    CallFailure,
    DurableRecord,
    dump,
)
from skiplock.model.encryption import ENCRYPTED, is_concealed
from skiplock.model.job import decrypt_error
from skiplock.model.key_functions import identity_of, normalized
from skiplock.model.serialization import ANY
from skiplock.model.workflows.builder import Composition, wanted_of
from skiplock.outcome import Fail, Interrupted, SignalTimeout, Snooze, StepFailed
from skiplock.tasks.definition import Binding, TaskDefinition
from skiplock.worker.durable.abandoning import AbandonedCalls
from skiplock.worker.durable.barrier import ActionBarrier
from skiplock.worker.durable.branches import Branches, Suspended
from skiplock.worker.durable.job_calls import JobCalls
from skiplock.worker.durable.journal import DurableCall, Journal
from skiplock.worker.durable.matching import CallMatcher, Meaning
from skiplock.worker.durable.return_order import ReturnOrder
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.durable.step_execution import StepExecution
from skiplock.worker.durable.steps import Invoke, StepRunner
from skiplock.worker.durable.waiting_calls import WaitingCall
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.interrupting import interrupt
from skiplock.worker.execution.semaphore import FairSemaphore

# Seconds for a step to end after its timeout. Then its job is past its timeout too.
STEP_GRACE = 10
# How many plain `def` steps an async function runs at once.
MOST_THREADS = 32


class DurableFunction:
    """Other threads may only call `check_timeouts`, and read `running_steps`."""

    def __init__(self, execution: Execution, services: DurableServices, invoke: Invoke) -> None:
        if execution.records[0].is_message:
            raise Fail("A durable function cannot run on a pgmq queue. Enqueue it on another.")
        self.execution, self.services, self.invoke = execution, services, invoke
        self.is_async, self.has_ended = execution.definition.is_async, False
        self.branches = Branches(execution, services)
        self.journal = Journal(execution, services, self.branches)
        self._matcher = CallMatcher(self.journal, self.branches)
        self.abandoned = AbandonedCalls(self.journal, self.branches)
        parts = self.branches, self.journal, self._matcher, self.abandoned
        self.barrier = ActionBarrier(execution, services, *parts)
        self._order: ReturnOrder | None = None
        self.running_steps: dict[StepExecution, None] = {}
        self._threads: FairSemaphore | None = None
        # The failures that this run has raised, and how many calls had begun before each.
        self._raised: list[tuple[BaseException, DurableCall, int]] = []
        self._calls_begun = 0
        # For each signal and key: the calls of `receive` that have given the function no value.
        self._unreceived: dict[tuple[Signal[Any], str], list[DurableCall]] = {}
        # When `check_timeouts` last found a step or a wait in progress.
        self._waited_at = 0.0

    async def call(self, binding: Binding) -> object:
        """Return the function's result. If it is parked, its execution has its outcome."""
        execution, branches, result = self.execution, self.branches, None
        execution.function = self
        try:
            await self.journal.load()
            result = await self._call(binding)
        except BaseException as error:
            await self._close()
            if branches.waits is None:
                if _has_suspended(error):
                    raise Interrupted("It was told to stop, and will be replayed.") from None
                raise
        else:
            await self._close()
            if self._unreceived and branches.waits is None:
                await self._put_signals_back()
        if branches.waits is not None:
            execution.relay([outcome.parked(execution.records[0], branches.waits, branches.now())])
            raise Snooze(0)  # Middleware must not take this for a success.
        return result

    async def _call(self, binding: Binding) -> object:
        token = current_function.set(self)
        try:
            result = self.execution.call_handler(binding)
            return await result if self.is_async else result
        except Exception:
            await self._matcher.confirm_doubtful()  # They may be about to run.
            raise
        finally:
            current_function.reset(token)

    async def _close(self) -> None:
        try:
            await self.branches.close()
            if self.branches.waits is not None:
                self.abandoned.record()
            self.journal.add_order()
        finally:
            self.has_ended = True

    async def _put_signals_back(self) -> None:
        for (signal, key), calls in self._unreceived.items():
            if calls:
                waiting = WaitingCall(self.services, self.journal, self.branches, calls[-1])
                await waiting.put_back(signal, key, [call.id for call in calls])

    def concluded(self, error: BaseException | None) -> None:
        """If failures of calls have ended the job, let a `retry()` make those calls again."""
        if self._raised and self.execution.outcomes[0].state == "failed":
            journal, causes = self.journal, set(map(id, _chain(error)))
            for raised, call, calls_begun in self._raised:
                if id(raised) in causes or calls_begun == self._calls_begun:
                    suffix = f"/{journal.job.claim}"
                    journal.add(
                        journal.record(UNHANDLED, call, suffix, journal.replay.errors_digest)
                    )
        self._raised = []

    def check_timeouts(self, now: float) -> float:
        """Interrupt the steps that are past their timeouts. Return when the job is overdue."""
        steps = list(self.running_steps)
        if self.branches.is_waiting:
            self._waited_at = now
        for step in steps:
            if step.is_overdue(step.policy.timeout, now) and not step.interruption:
                interrupt(step, "timeout")
        if steps:
            return min(_overdue_at(step, now) for step in steps)
        since = max(self._waited_at, self.branches.active_at)
        return since + (self.execution.policy.timeout or math.inf)

    def on_step(self, step: StepExecution) -> None:
        self.execution.set_overdue_at(_overdue_at(step, monotonic()))

    def threads(self) -> FairSemaphore:
        self._threads = self._threads or FairSemaphore(MOST_THREADS)
        return self._threads

    def spawned(self, task: asyncio.Task[Any]) -> None:
        self.branches.spawned(task)
        if self.branches.has_spawned and not self._order:
            self._order = ReturnOrder(self.journal, self.branches)

    async def step(
        self,
        task: TaskDefinition,
        placement: Placement,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        journal, execution, arguments = self.journal, self.execution, task.arguments
        terms = self.services.terms(
            task, placement, execution.claim.queue.home, execution.definition.in_process
        )
        bound, codebook, shape = arguments.bind(args, kwargs), journal.codebook, arguments.shape
        stored = text = shape.encode(bound)
        if codebook.in_use or codebook.ciphers:
            stored = journal.conceal(codebook.encode(task.queue, task.name, text, shape))
        call, key = DurableCall(terms.titles, stored, terms.secret), placement.given.get("key")
        # The step's idempotency key comes from its identity, which a set's order must not change.
        identity = text if terms.has_fixed_order or key else _meaning(task, bound)
        is_known = self._find(call, identity, key, lambda each: _meaning(task, shape.decode(each)))
        run = StepRunner(self, task, terms, call).run
        end = await self._end(call, is_known, run, commits=bool(task.transaction))
        self._raise_if_failure(end, call, StepFailed)
        return None if end.value is None else journal.decode(task.result, end.value)

    async def sleep(self, seconds: float | None, at: float | None, key: str | None) -> None:
        call = DurableCall(("sleep",))
        # A changed length must not block every job that is asleep, nor start its sleep again.
        if not self._find(call, [self.branches.path(), seconds, at], key) and key is None:
            await self._matcher.confirm(call, may_adopt=True)
        await self._wait(call, True, lambda waiting: waiting.sleep(seconds, at))

    async def receive(self, signal: Signal[Any], key: str, timeout: float | None) -> Any:
        secret = dump(signal._secret) if signal._secret else None
        call = DurableCall(
            (f"signal {signal.name}",), self.journal.conceal(ANY.encode({"key": key})), secret
        )
        is_known = self._find(call, key, None)
        self._unreceived.setdefault((signal, key), []).append(call)
        end = await self._wait(
            call, is_known, lambda waiting: waiting.receive(signal, key, timeout, self.abandoned)
        )
        if not self.branches.is_closed:
            # This call has taken over any value of the cancelled calls just before it.
            done = {call.id, *self.abandoned.just_before(call)}
            self._unreceived[signal, key] = [
                c for c in self._unreceived[signal, key] if c.id not in done
            ]
        self._raise_if_failure(end, call, SignalTimeout)
        return self.journal.decode(signal._shape, end.value)

    async def join(self, calls: Any, key: str | None) -> Any:
        wanted = wanted_of(calls)
        composition = Composition(wanted)
        results = [wanted._of] if isinstance(wanted._of, Call) else wanted._of.calls
        if not composition.calls:
            return []
        self._refuse_deadlock(composition.calls)
        jobs = JobCalls("join", composition.calls, self.services, self.journal)
        call, places = jobs.call, [composition.places[each] for each in results]
        is_known = self._find(call, [jobs.identity(), places], key, jobs.identity)
        end = await self._wait(call, is_known, lambda waiting: waiting.join(composition))
        self._raise_if_failure(end, call, StepFailed)
        stored = msgspec.json.decode(end.value or "", type=list[msgspec.Raw])
        if len(stored) != len(results):
            raise UsageError(f"{call.titles[0]}: this key was recorded for {len(stored)} calls.")
        values = [
            self.journal.decode(ANY if text == "null" else each._result, text)
            for each, text in zip(results, (bytes(raw).decode() for raw in stored), strict=True)
        ]
        return values[0] if isinstance(wanted._of, Call) else values

    def on_failure(self, given: Call[Any], key: str | None) -> None:
        if not isinstance(given, Call):
            raise validation.refuse("on_failure: call", "a call from prepare(...)", given)
        if given._links:
            raise InvalidOption(f"on_failure: {given!r} cannot depend on other calls.")
        journal, jobs = self.journal, JobCalls("on_failure", [given], self.services, self.journal)
        if not self._matcher.find(call := jobs.call, jobs.identity(), key, jobs.identity):
            journal.check_limits()
            job = self.services.client.pipeline.graph(Composition(wanted_of(given))).steps[0].job
            job = msgspec.structs.replace(job, payload=journal.conceal(job.payload))
            self._matcher.add_if_confirmed(call, journal.record(COMPENSATION, call, "", dump(job)))

    def now(self, key: str | None) -> datetime:
        return datetime.fromtimestamp(float(self._value("now", key, self.branches.now)), UTC)

    def uuid(self, key: str | None) -> UUID:
        return UUID(self._value("uuid", key, uuid4))

    def is_new_update(self, value: object) -> str | None:
        self.branches.check()
        call = self._matcher.next_id("emit", normalized(value), None)
        return None if call in self.journal.replay.emitted else call

    def _value(self, name: str, key: str | None, make: Callable[[], object]) -> str:
        journal, call = self.journal, DurableCall((name,))
        self._matcher.find(call, self.branches.path(), key)
        if not (record := journal.replay.get(VALUE, call.id)):
            journal.check_limits()
            made = journal.conceal(dump(str(make())))
            journal.add(record := journal.record(VALUE, call, "", made), soon=True)
        return str(journal.decode(ANY, record.value))

    def _refuse_deadlock(self, calls: Sequence[Call[Any]]) -> None:
        job, queue = self.journal.job, self.execution.claim.queue
        places = {(each.queue, each._job.group_key) for each in calls}
        if (job.queue, job.group) in places and queue.limits().ordered:
            raise Fail(
                "A job in an ordered queue cannot join a job of its own group, which would wait "
                "for it. Use a step, or another group or queue."
            )

    def _find(
        self, call: DurableCall, identity: object, key: str | None, meaning: Meaning | None = None
    ) -> bool:
        self._calls_begun += 1
        if not self.is_async:
            self.services.client.connector.check_durable_call()
        return self._matcher.find(call, identity, key, meaning)

    async def _end(
        self,
        call: DurableCall,
        is_known: bool,
        make: Callable[[], Awaitable[DurableRecord]],
        commits: bool = False,
    ) -> DurableRecord:
        """The record that ends a call. Unless there is a result, `make` finds or makes that."""
        replay, abandoned = self.journal.replay, self.abandoned
        try:
            if not (is_known or self.journal.job.claim == 1):
                is_known = await self._matcher.confirm(call)
            is_abandoned = is_known and call.id in replay.abandoned
            end = replay.get(RESULT, call.id) if is_known else None
            if is_abandoned or not end:
                abandoned.raise_deferred_cancel()
            if is_abandoned:
                await abandoned.replay(call, self._order)
            end = end or await make()
            if order := self._order:
                must_return = commits or order.has_returned(call)
                await order.turn(call, abandoned.defer_cancel if must_return else bool)
        except asyncio.CancelledError:
            if not self.branches.is_unwinding:
                abandoned.add(call)
            raise
        return end

    async def _wait(
        self,
        call: DurableCall,
        is_known: bool,
        make: Callable[[WaitingCall], Awaitable[DurableRecord]],
    ) -> DurableRecord:
        async def wait() -> DurableRecord:
            waiting = WaitingCall(self.services, self.journal, self.branches, call)
            if not (end := waiting.recorded_failure()):
                if self.barrier.must_wait():
                    await self.barrier.wait()
                end = await make(waiting)
                if self.barrier.restarts_after_result():
                    await self.barrier.restart()
            return end

        return await self._end(call, is_known, wait)

    def _raise_if_failure(self, end: DurableRecord, call: DurableCall, kind: type[Fail]) -> None:
        if end.name[0] != FAILURE:
            return
        failure = msgspec.json.decode(end.value or "", type=CallFailure)
        cause = failure.error and decrypt_error(failure.error, self.journal.codebook)
        # An error that only the step's codec had encrypted must not be stored with the job.
        quoted = cause if is_concealed(self.journal.job) else failure.error
        error = kind(f"{failure.reason}: {quoted}" if quoted else failure.reason)
        if isinstance(error, StepFailed):
            error.error, error.job_id = cause, failure.job
        if quoted and quoted.message != ENCRYPTED:
            error.add_note(quoted.traceback.rstrip())
        self._raised.append((error, call, self._calls_begun))
        raise error


def _overdue_at(step: StepExecution, now: float) -> float:
    began = step.began if step.phase == "running" else now
    return began + (step.policy.timeout or math.inf) + STEP_GRACE


def _meaning(task: TaskDefinition, arguments: Any) -> object:
    return identity_of(task.function, msgspec.structs.asdict(arguments))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, its causes and the members of its groups. Its context has been handled."""
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            pending += [
                error.__cause__,
                *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
            ]


def _has_suspended(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_has_suspended, error.exceptions))
    return isinstance(error, Suspended)
