"""One call of a handler, for one job or a batch: what the handler reports, and the outcomes."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby, repeat
from operator import attrgetter
from time import monotonic, time
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from skiplock.client.client import Client
from skiplock.codecs.codebook import UNSTORED, Codebook
from skiplock.db.adapters.adapter import Adapter
from skiplock.errors import ClaimLost, InvalidPayload, MisplacedOutput, UsageError
from skiplock.model import outcome
from skiplock.model.call import Batch, Call
from skiplock.model.coroutines import pause
from skiplock.model.durable.context import current_function
from skiplock.model.durable.records import UPDATE, DurableRecord, first_offset, offset_id, owner_of
from skiplock.model.encryption import concealed_like, frames_only, is_concealed, stored_result
from skiplock.model.job import WorkerContext, guard_errors, secrets_of
from skiplock.model.job_log import JobLog, LogLine
from skiplock.model.options import Policy
from skiplock.model.outcome import (
    SUCCEEDED,
    Change,
    Continuation,
    Ending,
    Outcome,
    Success,
    summarise,
)
from skiplock.model.progress import Checkpoint, Report
from skiplock.model.record import Record
from skiplock.model.redaction import Secrets
from skiplock.model.serialization import ANY, IGNORED, Placeholder, shape_for_value
from skiplock.model.undone_work import undone_work
from skiplock.model.workflows.builder import Composition, outputs_in
from skiplock.outcome import JobTimeout, RolledBack
from skiplock.store.durable import updates
from skiplock.store.durable.updates import Buffered
from skiplock.store.source import Source
from skiplock.tasks.definition import Binding, Definition
from skiplock.tasks.inject import Provider
from skiplock.worker import log
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.execution import cancelling
from skiplock.worker.execution.lifecycle import Interruption, Lifecycle
from skiplock.worker.reporting.record_buffer import RecordBuffer, ordering

if TYPE_CHECKING:
    from skiplock.worker.durable.function import DurableFunction
    from skiplock.worker.reporting.sentry_scope import SentryScope

_WHY = {
    "timeout": "it is past its timeout",
    "cancel": "it was cancelled",
    "stop": "its worker is stopping",
    "lease": "its worker cannot confirm its lease",
    "lost": "it has ended, or another worker has taken it over",
}
_NO_SECRETS = Secrets()


class Lease(msgspec.Struct, eq=False, gc=False):
    """The worker's lease. Heartbeats extend it. Once it has expired, it stays expired."""

    until: float


class NoteWriter(Protocol):
    """Stores what running jobs report: the worker's `ProgressWriter`, or a child's link to it."""

    def write_soon(self, execution: "Execution") -> None: ...

    async def flush(self, execution: "Execution", *, is_async: bool) -> bool: ...

    def buffered(self, execution: "Execution") -> list[Buffered]: ...


class ClaimBatch(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What the executions of one claim share."""

    worker: WorkerContext
    client: Client
    queue: QueueState
    claimed_at: float
    # An execution that has no slot by then is handed back.
    start_by: float
    lease: Lease
    writer: NoteWriter


class Execution(Lifecycle, eq=False, gc=False):
    claim: ClaimBatch
    records: Sequence[Record]
    definition: Definition
    policy: Policy
    # Outermost first.
    middleware: Sequence[Provider] = ()
    # Whether its handler is called with no middleware, dependency or transaction around it.
    direct: bool = False
    # Whether its payloads are plain JSON, and all of the jobs' data.
    bare: bool = False

    # Written by the handler's side, through the methods below, until the execution has ended.
    # The outcomes that single jobs were given, by id, and the types of their errors.
    marked: dict[int, Outcome] | None = None
    marked_errors: frozenset[type[BaseException]] = frozenset()
    # Endings written in the handler's transaction, and whether that is known to have committed.
    staged: dict[int, Success] | None = None
    committed: bool = False
    # Outcomes that were worked out elsewhere: by a child process, or by middleware.
    relayed: Sequence[Outcome] = ()
    # True before the handler is called, and while its transaction commits. See `Retry(on=...)`.
    is_outside_handler: bool = False
    # Whether it has reported progress, saved a checkpoint or made a record.
    noted: bool = False
    buffer: RecordBuffer | None = None
    # How many offsets its progress reports and emitted values have taken.
    updates: int = 0
    function: "DurableFunction | None" = None
    job_log: JobLog | None = None
    sentry: "SentryScope | None" = None

    # Written by the `NoteWriter`: whether a write has found that the claim is gone.
    is_lost: bool = False

    # Written by the heartbeat: a later lease than the claim's, under which the claim still held.
    confirmed_lease: Lease | None = None
    # A cache, which any thread may fill with the same value.
    _secrets: Secrets | None = None

    def __str__(self) -> str:
        more = f" and {len(self.records) - 1} more" if len(self.records) > 1 else ""
        return f"job {self.records[0].id}{more} ({self.definition.title})"

    @property
    def worker(self) -> WorkerContext:
        return self.claim.worker

    @property
    def codebook(self) -> Codebook:
        return self.claim.client.codebook

    @property
    def lease(self) -> Lease:
        return self.confirmed_lease or self.claim.lease

    def is_capped(self) -> bool:
        """Whether a rescue could start a job that must not run beside, or before, this one."""
        return any(map(self.claim.queue.caps, self.records))

    def call_handler(self, binding: Binding) -> Any:
        function, (args, kwargs) = self.definition.function, binding
        self.is_outside_handler = False
        if self.definition.on_thread:
            return cancelling.call(self, function, *args, **kwargs)
        return function(*args, **kwargs)

    def mark(self, record: Record, *, result: object, error: BaseException | None) -> None:
        if self.phase == "preparing" and self.cut_short:
            return  # It never started, whatever middleware makes of that.
        self._decide(record, self._from_handler(record, result, error, returned=False))
        if error is not None:
            self.marked_errors |= {type(outcome.deciding(error))}

    def reject(self, record: Record, error: InvalidPayload) -> None:
        self._secrets = self._secrets or self._read_secrets()  # The payload may have any names.
        record, fingerprint = self._guarded(record, error), self.definition.fingerprint
        self._decide(record, outcome.undecodable(record, self.policy, error, fingerprint))

    def is_in_durable_function(self) -> bool:
        return self.definition.is_durable

    def secrets(self) -> Secrets:
        """Those of all its jobs, since an error or a log line may quote any of them."""
        if self._secrets is None:
            job, policy = self.records[0], self.policy
            has_only_arguments = self.bare and not (job.headers or job.origin or policy.secret)
            if has_only_arguments and not self.definition.may_take_secrets:
                return _NO_SECRETS
            self._secrets = self._read_secrets()
        return self._secrets

    def _read_secrets(self) -> Secrets:
        return secrets_of(self.records, self.codebook, self.policy.secret)

    def _guarded(self, record: Record, error: BaseException | None = None) -> Record:
        if self.sentry and error is not None:
            self.sentry.raised[record.id] = error
        return guard_errors(record, self.codebook, self.secrets())

    def mask_for_log(self, text: str) -> str:
        concealed = any(map(is_concealed, self.records))
        return frames_only(text) if concealed else self.secrets().mask(text)

    def note(self, record: Record, note: Report | Checkpoint) -> None:
        if isinstance(note, Report):
            with ordering:
                self.updates += 1
                note.offset = note.offset or first_offset(record) + self.updates
                record.report = note
        elif self.definition.transaction:
            raise UsageError(
                "A handler with a Transaction can have no checkpoint: the next attempt would go on "
                "from work that was rolled back."
            )
        else:
            record.checkpoint = note
        self.noted = True

    def record_buffer(self) -> RecordBuffer:
        """Call this under `ordering`, unless no other thread can have the execution yet."""
        if self.buffer is None:
            self.buffer, self.noted = RecordBuffer(), True
        return self.buffer

    def emit(self, record: Record, value: object, step: Record | None = None) -> None:
        if self.phase == "ended":
            raise UsageError(f"job {record.id}: its handler has returned, so it is too late.")
        stored = stored_result(record, self.codebook, shape_for_value(value).encode(value), ANY)
        stored, call = concealed_like(step, self.codebook, stored) if step else stored, None
        if (function := current_function.get()) and not (call := function.is_new_update(value)):
            return
        with ordering:
            (buffer := self.record_buffer()).check_limits()
            self.updates += 1
            name = UPDATE + buffer.tag(record) + offset_id(first_offset(record) + self.updates)
            update = DurableRecord(owner_of(record), record.claim, name, time(), call, None, stored)
            buffer.prepare(record, update, self.policy, self.claim.queue.source.place)
            buffer.add(record, update)
        self.claim.writer.write_soon(self)

    async def store_notes(self, *, is_async: bool) -> None:
        if not await self.claim.writer.flush(self, is_async=is_async):
            self.notice_interruption()
            raise ClaimLost(f"{self} cannot store it: {_WHY[self.interruption or 'lost']}.")

    def _decide(self, record: Record, decided: Outcome) -> None:
        if self.phase == "ended":
            raise UsageError(f"job {record.id}: its handler has returned, so it is too late.")
        if self.marked is None:
            self.marked = {}
        self.marked[record.id] = decided

    def complete(self, record: Record, connection: object, result: object) -> None:
        db = self.claim.client.caller_connections.checked(connection)
        db.run(self._complete_one, record, result)

    async def acomplete(self, record: Record, connection: object, result: object) -> None:
        db = await self.claim.client.caller_connections.achecked(connection)
        await db.arun(self._complete_one, record, result)

    async def _complete_one(self, db: Adapter, record: Record, result: object) -> None:
        if self.definition.transaction:
            raise UsageError("A handler with a Transaction completes its job by returning.")
        if not await db.in_transaction():
            raise UsageError(
                "complete() needs an open transaction, and this connection is in autocommit."
            )
        db.known_in_transaction = True
        if self._must_roll_back():
            raise ClaimLost(f"{self} cannot be completed: {_WHY[self.interruption or 'stop']}.")
        encoded = self._encode(record, result, returned=False)
        await self._stage(db, [outcome.completed(record, self.policy, encoded)])

    async def complete_all(self, db: Adapter, result: object) -> bool:
        """End a `Transaction` handler's jobs, and return whether there is anything to commit."""
        if self._must_roll_back():
            return False
        marked = self.marked or {}
        endings: list[Success] = []
        for record in self.records:
            decided = marked.get(record.id) or self._from_handler(record, result, None)
            self._decide(record, decided)
            if not isinstance(decided, Change) and decided.state in SUCCEEDED:
                endings.append(decided)
        if endings:
            await db.limit_idling()
            await self._stage(db, endings)
        return bool(endings)

    def _must_roll_back(self) -> bool:
        # A shutdown or a timeout is no reason to throw away work that was done in full.
        if self.interruption in ("cancel", "lost"):
            self.notice_interruption()
        return self.cut_short

    async def _stage(self, db: Adapter, endings: Sequence[Success]) -> None:
        if self.phase == "ended":
            raise ClaimLost(f"{self} cannot be completed: its handler has returned.")
        if self.buffer:
            await self._store_updates(db)
        # Noted first, so that the heartbeat does not take the missing row for a lost claim.
        earlier = self.staged
        self.note_staged(endings)
        if len(await self.claim.queue.source.finish(db, endings)) < len(endings):
            if not earlier:
                self.staged = None
                self.interrupt("lost", force=True)
            raise ClaimLost(f"{self} cannot be completed: {_WHY['lost']}.")

    async def _store_updates(self, db: Adapter) -> None:
        """Nothing can be written for a job once it has ended."""
        if db.kind != "sqlite":
            await self.claim.writer.flush(self, is_async=self.definition.is_async and db.is_async)
        elif unwritten := self.claim.writer.buffered(self):  # The writer waits for this lock.
            await updates.write(db, self.claim.queue.source, unwritten, may_exist=True)

    def note_staged(self, endings: Iterable[Success]) -> None:
        self.staged = (self.staged or {}) | {ending.id: ending for ending in endings}

    def note_committed(self) -> None:
        self.committed = True

    def relay(self, outcomes: Sequence[Outcome]) -> None:
        self.relayed = outcomes

    def relay_from_child(
        self, outcomes: Sequence[Outcome], staged: dict[int, Success] | None, committed: bool
    ) -> None:
        self.relayed, self.staged, self.committed = outcomes, staged, committed

    def add_log_line(self, line: LogLine) -> None:
        if self.job_log is None:
            self.job_log = JobLog([line])
        else:
            self.job_log.add(line)

    def undecided(self) -> Sequence[Record]:
        marked = self.marked
        return [each for each in self.records if each.id not in marked] if marked else self.records

    def in_doubt(self) -> bool:
        """Whether the worker has been silent for so long that the jobs may have been rescued."""
        return monotonic() > self.lease.until

    async def wait_while_in_doubt(self, *, is_async: bool) -> None:
        """Wait until a heartbeat has said whether its claims still hold, or it is interrupted."""
        while self.in_doubt() and not self.interruption:
            await pause(0.02, is_async=is_async)

    def reason_to_stop(self, standing: dict[tuple[int, int], bool]) -> Interruption | None:
        """Return "lost" if a claim is gone, "cancel" if every job was cancelled, else None."""
        open_records = [record for record in self.records if record.id not in (self.staged or ())]
        answers = [standing.get((record.id, record.claim)) for record in open_records]
        if None in answers:
            return "lost"
        # One cancel does not cut a batch short for the other jobs in it.
        return "cancel" if answers and all(answers) else None

    def conclude(self, result: object, error: BaseException | None) -> None:
        """Work out the outcomes, now that the handler has returned `result` or raised `error`."""
        started, record = self.finish(monotonic()), self.records[0]
        is_plain = not (self.interruption or self.marked or self.staged or self.relayed)
        is_empty = is_plain and result is None and error is None and self.definition.may_return_none
        try:
            # The first two branches are how most executions end. A comprehension anywhere in this
            # method would slow them down.
            if is_empty and len(self.records) == 1 and not record.origin:
                self.outcomes = (Ending(record.id, record.claim, self.policy.retention),)
            elif is_plain and len(self.records) == 1:
                self.outcomes = (self._from_handler(record, result, error),)
            elif is_empty:
                policy = repeat(self.policy)
                self.outcomes = list(map(outcome.completed, self.records, policy, repeat(None)))
            else:
                decide = partial(self._outcome, result=result, error=error, started=started)
                self.outcomes = self.relayed or list(map(decide, self.records))
        except BaseException as surprise:  # Such as an exception with attributes missing.
            plain = RuntimeError(f"Its outcome could not be worked out: {type(surprise)}")
            raised = partial(outcome.raised, policy=self.policy, error=plain, elapsed=0)
            self.outcomes = list(map(raised, self.records))
        if self.function:
            self.function.concluded(error)
            self.function = None  # The two refer to each other, and this one is not collected.
        if self.sentry:
            self.sentry.concluded(self)

    def _outcome(
        self, record: Record, result: object, error: BaseException | None, started: bool
    ) -> Outcome:
        marked = self.marked and self.marked.get(record.id)
        if self.staged and record.id in self.staged:
            if self.committed:
                return self.staged[record.id]
            if error and not self.definition.transaction:
                text = summarise(error, self.mask_for_log)
                log.warning("%s raised after complete(): %s", str(self), text)
            # Whether it committed is for the database to say: if it did, this matches no row.
            error = error or RolledBack("The transaction that completed it did not commit.")
        # With a Transaction, a success only counts by being committed.
        elif marked and not (self.definition.transaction and marked.state in SUCCEEDED):
            return marked
        timed_out = self.interruption == "timeout" and error is not None
        if self.interruption is None or not (self.cut_short or timed_out):
            return self._from_handler(record, result, error)
        return self._interrupted(record, error, started)

    def _from_handler(
        self, record: Record, result: object, error: BaseException | None, *, returned: bool = True
    ) -> Outcome:
        if error is not None:
            record, ours = self._guarded(record, error), self.is_outside_handler
            return outcome.raised(record, self.policy, error, self._elapsed(), ignores_on=ours)
        try:
            try:
                stored = self._encode(record, result, returned=returned)
            except MisplacedOutput:
                if not returned or self.definition.batch_size:
                    raise
                return self._continuation(record, result)
            return outcome.completed(record, self.policy, stored)
        except Exception as refusal:
            # Its work is done, so another attempt would only do it twice.
            return outcome.failed(
                self._guarded(record, refusal), self.policy, refusal, self._elapsed()
            )

    def _continuation(self, record: Record, result: object) -> Continuation:
        if record.is_message:
            raise UsageError("A job on a pgmq queue cannot continue as a workflow. Enqueue one.")
        kept = {name: getattr(self.policy, name) for name in ("retention", "failed_retention")}
        steps = Composition(outputs_in(result))
        graph = self.claim.client.pipeline.graph(steps, parent=record, name=record.task, **kept)
        return Continuation(record.id, record.claim, graph, record.origin, record.workflow)

    def _encode(self, record: Record, result: object, *, returned: bool) -> str | None:
        if isinstance(result, CoroutineType):
            result.close()
            raise UsageError(
                f"{self.definition.title} returned a coroutine, which nothing ran. "
                "Declare it, and any decorator's wrapper, with async def."
            )
        if isinstance(result, (Call, Batch)):
            raise UsageError(f"To continue as {result!r}, return its .output.")
        if result is None and self.definition.may_return_none:
            return None
        if self.definition.result is IGNORED:
            self._refuse_undone_work(result)
            return None
        # Where the annotation is None, it says nothing of a result given to succeed or complete.
        by_value = not returned and self.definition.result.annotation is type(None)
        shape = shape_for_value(result) if by_value else self.definition.result
        try:
            text, codebook = shape.encode(result), self.claim.client.codebook
        except InvalidPayload as refusal:
            if isinstance(refusal, MisplacedOutput) or not returned or self._needs_result():
                raise
            self._refuse_undone_work(result)
            return UNSTORED
        if self.bare and not codebook.in_use:
            return text
        return stored_result(record, codebook, text, shape)

    def _refuse_undone_work(self, result: object) -> None:
        """A result that is dropped must not stand for work that the handler expects to be done."""
        if isinstance(found := undone_work(result), Placeholder):
            raise MisplacedOutput("Only a task's return value can continue it.")
        if found is not None:
            raise UsageError(
                f"{self.definition.title} returned a {type(found).__name__}, which nothing ran. "
                "To continue as other jobs, return a list of their calls' .output."
            )

    def _needs_result(self) -> bool:
        """A function with no return annotation often returns a value that nobody reads."""
        return self.definition.result.annotation is not Any

    def _interrupted(self, record: Record, error: BaseException | None, started: bool) -> Outcome:
        if self.interruption == "cancel":
            return outcome.cancelled(record, self.policy)
        if not started:
            return outcome.handed_back(record)
        if self.interruption != "timeout":
            why = "stopped" if self.interruption == "stop" else "lost its lease"
            return outcome.stopped(record, self.policy, why, self._elapsed())
        which = "a step's timeout, or its own" if self.definition.is_durable else "its timeout"
        limit = f" of {self.policy.timeout:g} s" if self.policy.timeout else ""
        timeout = JobTimeout(f"It ran past {which}{limit}.")
        timeout.__cause__ = error
        if self.stack:
            timeout.add_note(f"At that moment it was here:\n{self.stack}")
        return outcome.raised(self._guarded(record, timeout), self.policy, timeout, self._elapsed())

    def _elapsed(self) -> float:
        return monotonic() - self.claim.claimed_at


def by_source(executions: Sequence[Execution]) -> dict[Source, list[Execution]]:
    """Ids mean something only within one source."""
    found: dict[Source, list[Execution]] = {}
    for claim, alike in groupby(executions, attrgetter("claim")):
        found.setdefault(claim.queue.source, []).extend(alike)
    return found
