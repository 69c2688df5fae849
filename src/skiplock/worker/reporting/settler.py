"""Writing outcomes. Each write takes whatever gathered since the last one began."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import TypeVar

from skiplock.db.drivers.driver import AccessDenied
from skiplock.errors import DatabaseBusy, DatabaseError, DataRejected, SchemaError
from skiplock.model import outcome
from skiplock.model.outcome import Ending, Outcome
from skiplock.store import job_ids, records
from skiplock.store.isolation import write_isolating
from skiplock.store.settle import Claims
from skiplock.store.source import STORE, Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution, by_source
from skiplock.worker.reporting.log_writer import LogWriter
from skiplock.worker.reporting.progress import ProgressWriter
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

T = TypeVar("T")

LOCKED_PAUSE = 0.02
GATHER_PAUSE = 0.005
# With more executions than this waiting for a slot, outcomes are left to gather.
BACKLOG = 16
FULL_ENOUGH = 500
REFUSED_PAUSE = 1
MOST_REFUSED = 8


class Settler:
    """Writes the outcomes of ended executions, and the starts that must be stored first.

    One thread writes both, so that earlier outcomes are stored before a job that may crash the
    worker starts. Only an outcome whose row is locked or refused is left for a later write.
    """

    on_started: Callable[[Sequence[Execution]], None]

    def __init__(
        self,
        shared: Shared,
        progress: ProgressWriter,
        logs: LogWriter,
        on_settled: Callable[[Sequence[Execution], Claims], None],
    ) -> None:
        """`on_settled` also gets the claims that turned out to be lost."""
        self._database, self._waiting = shared.database, shared.in_flight.waiting
        self._progress, self._logs, self._on_settled = progress, logs, on_settled
        # None only wakes the thread.
        self._ended: SimpleQueue[Execution | None] = SimpleQueue()
        self.settle: Callable[[Execution], None] = self._ended.put
        self._starts: SimpleQueue[Execution] = SimpleQueue()
        # Kept until they are written, however long the database is away.
        self._pending: list[Execution] = []
        # Claims of pending executions for which a write may have gone through.
        self._tried: dict[Source, Claims] = defaultdict(set)
        # When each (source, id, claim) whose outcome was refused is tried again.
        self._refused: dict[tuple[Source, int, int], float] = {}
        self.repeater = Repeater("recording outcomes", self._step)

    def record_start(self, execution: Execution) -> None:
        """Write its start, and then pass it to `on_started`."""
        self._starts.put(execution)
        self._ended.put(None)

    def stop(self) -> None:
        self.repeater.stopped.set()
        self._ended.put(None)

    def count_refused(self) -> int:
        return len(self._refused)

    def _step(self) -> None:
        groups, self._pending = by_source(self._gather()), []
        failure = None
        for source, executions in groups.items():
            try:
                self._settle(source, executions)
            except Exception as error:  # One source's trouble must not hold up the others.
                if source is STORE or not isinstance(error, DatabaseBusy):
                    failure = error
        if failure:
            try:
                raise failure
            finally:
                del failure

    def _settle(self, source: Source, executions: list[Execution]) -> None:
        if noted := [each for each in executions if each.noted]:
            executions = self._write_notes(source, executions, noted)
        outcomes = [o for e in executions for o in (_unwritten(e) if e.committed else e.outcomes)]
        run = source.runner(self._database)
        missed: Claims = set()
        locked: Claims = set()
        completed: Claims = set()
        stored: Claims = set()
        try:
            self._logs.add_to_endings(source, [each for each in executions if each.job_log])
            written = self._write(source, outcomes, executions) if outcomes else set()
            # A handler's own transaction may have failed to complete a job for the same cause.
            if source is STORE and (undone := _undone(executions, written)):
                self._renumber(undone)
            if len(written) < len(outcomes):
                missed = {(each.id, each.claim) for each in outcomes} - written
                ids = [job_id for job_id, _ in missed]
                locked = missed & run(source.standing, ids).keys()
                if tried := (missed - locked) & self._tried[source]:
                    stored = self._stored_earlier(source, executions, tried)
                if any(execution.staged for execution in executions):
                    with suppress(SchemaError):  # An external queue that was dropped.
                        completed = run(source.viewed(records.completed_claims), ids)
        except Exception:
            self._tried[source] |= {(each.id, each.claim) for each in outcomes}
            self._pending += executions
            raise

        missed -= locked
        lost = missed - stored
        for key in [key for key in self._refused if key[0] is source and key[1:] not in locked]:
            del self._refused[key]
        waiting = []
        if locked:
            waiting = [each for each in executions if _claims(each) & locked]
            self._pending += waiting
            executions = [each for each in executions if not _claims(each) & locked]
        for execution in executions if missed else ():
            if execution.staged:
                lost -= _credit_staged(execution, missed, completed)
            elif execution.phase == "recording" and _claims(execution) & missed:
                execution.interrupt("lost")  # Its start was not recorded, so it must not start.
        self._tried[source] = {claim for each in waiting for claim in _claims(each)} - locked
        if started := [each for each in executions if each.phase == "recording"]:
            executions = [each for each in executions if each.phase == "ended"]
            self.on_started(started)
        if lost:
            self._logs.hold_lost(source, executions, lost)
        self._on_settled(executions, lost)
        if noted:
            self._progress.announce(executions)

    def _write_notes(
        self, source: Source, executions: list[Execution], noted: list[Execution]
    ) -> list[Execution]:
        """Return the executions that have nothing left to write but their outcomes."""
        try:
            left = self._progress.write(source, noted)
        except Exception:
            self._pending += executions
            raise
        self._pending += left
        return [each for each in executions if each not in left]

    def _stored_earlier(self, source: Source, executions: list[Execution], tried: Claims) -> Claims:
        """Which of these outcomes match no row because an earlier write of them went through."""
        # While the lease holds, nothing else can take a claim away.
        stored = {claim for each in executions if not each.in_doubt() for claim in _claims(each)}
        if doubted := tried - stored:
            read, rows = source.viewed(records.get_many), []
            with suppress(SchemaError):  # An external queue that was dropped.
                rows = source.runner(self._database)(read, [job_id for job_id, _ in doubted], 1)
            now = {row.id: row for row in rows}
            stored |= {
                (written.id, written.claim)
                for each in executions
                for claimed, written in zip(each.records, each.outcomes, strict=True)
                if outcome.is_stored(written, claimed, now.get(written.id))
            }
        return stored & tried

    def _gather(self) -> list[Execution]:
        ended, first = self._ended, None
        with suppress(Empty):
            first = ended.get(timeout=LOCKED_PAUSE if self._pending else None)
        # While jobs are queued behind the slots, a moment's wait makes a much cheaper batch.
        is_busy = first and len(self._waiting) > BACKLOG and self._starts.empty()
        if is_busy and ended.qsize() < FULL_ENOUGH:
            sleep(GATHER_PAUSE)
        # The starts are taken first, so that every outcome that came before them is taken too.
        starts = _take_all(self._starts)
        self._pending += [*filter(None, [first, *_take_all(ended)]), *starts]
        if not self._starts.empty():
            ended.put(None)  # Its wake-up may just have been taken.
        return self._pending

    def _write(
        self, source: Source, outcomes: Sequence[Outcome], executions: Sequence[Execution]
    ) -> Claims:
        """An outcome that the database refuses is tried again alone, and holds up no other."""
        parts, now = [outcomes], monotonic()
        if self._refused:
            due = [(self._refused.get((source, each.id, each.claim), 0), each) for each in outcomes]
            due.sort(key=itemgetter(0))  # The longest due first, or the last would get no turn.
            parts = [[each for at, each in due if not at]]
            parts += [[each] for at, each in due if 0 < at <= now]
        run = source.runner(self._database)
        written: list[Claims] = []
        errors: list[Exception] = []

        def write(part: Sequence[Outcome]) -> None:
            while len(errors) < MOST_REFUSED:  # After a few refusals, the rest wait for later.
                try:
                    written.append(run(source.settle, part))
                    return
                except DatabaseError as error:
                    self._tried[source] |= {(each.id, each.claim) for each in part}
                    collides = type(error) in (DatabaseError, DataRejected) and source is STORE
                    if not (collides and self._renumber([each.id for each in part])):
                        raise

        def on_refused(refused: Outcome, error: Exception) -> None:
            if isinstance(error, DataRejected) and isinstance(refused, Ending) and refused.log:
                refused.log = None  # A log must not fail its job.
                parts.append([refused])
                return
            if isinstance(error, DataRejected):
                written.append(run(source.settle, [_simplify(refused, executions, error)]))
                return
            if type(error) not in (DatabaseError, AccessDenied):
                raise error
            if (key := (source, refused.id, refused.claim)) not in self._refused and not errors:
                log.error(f"The outcome of job {refused.id} is refused, and will be retried", error)
            self._refused[key] = monotonic() + REFUSED_PAUSE
            errors.append(error)

        for part in filter(None, parts):
            write_isolating(write, part, on_refused)
        if len(errors) >= MOST_REFUSED and not any(written):
            raise errors[-1]  # The fault is the database's, as with a full disk.
        return written[0] if len(written) == 1 else set().union(*written)

    def _renumber(self, ids: Sequence[int]) -> bool:
        if cause := self._database.run(job_ids.renumber_duplicates, ids):
            log.warning("%s", cause)
        return bool(cause)


def _take_all(queue: SimpleQueue[T]) -> list[T]:
    return [queue.get() for _ in range(queue.qsize())]


def _claims(execution: Execution) -> Claims:
    return {(record.id, record.claim) for record in execution.records}


def _undone(executions: Sequence[Execution], written: Claims) -> list[int]:
    """The jobs that a handler's transaction was to complete, and did not."""
    staged = [ending for each in executions if each.staged for ending in each.staged.values()]
    return [ending.id for ending in staged if (ending.id, ending.claim) in written]


def _unwritten(execution: Execution) -> list[Outcome]:
    return [each for each in execution.outcomes if each.id not in (execution.staged or ())]


def _credit_staged(execution: Execution, missed: Claims, completed: Claims) -> Claims:
    """Report as completed the jobs whose handler's transaction turned out to have committed."""
    # Without history, only a lease that has held shows that no other worker ended the job.
    gone = set() if execution.in_doubt() else missed
    done = {
        claim: ending
        for ending in (execution.staged or {}).values()
        if (claim := (ending.id, ending.claim))
        in (gone if getattr(ending, "retention", 0) == 0 else completed)
    }
    execution.revise([done.get((each.id, each.claim), each) for each in execution.outcomes])
    return set(done)


def _simplify(refused: Outcome, executions: Sequence[Execution], refusal: Exception) -> Outcome:
    execution = next(execution for execution in executions if refused in execution.outcomes)
    at = execution.outcomes.index(refused)
    plain = outcome.storable_instead(execution.records[at], execution.policy, refused, refusal)
    execution.revise([*execution.outcomes[:at], plain, *execution.outcomes[at + 1 :]])
    return plain
