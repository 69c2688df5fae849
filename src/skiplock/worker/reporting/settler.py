"""Writing outcomes. Each write takes whatever gathered since the last one began."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from operator import itemgetter
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from skiplock.db.database import Database
from skiplock.errors import DatabaseBusy, DatabaseError, DataRejected, SchemaError
from skiplock.model import outcome
from skiplock.model.outcome import Outcome
from skiplock.store import job_ids
from skiplock.store.isolation import write_isolating
from skiplock.store.records import completed_claims
from skiplock.store.settle import Claims
from skiplock.store.source import STORE, Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution, by_source
from skiplock.worker.reporting.progress import ProgressWriter
from skiplock.worker.threads import Repeater

LOCKED_PAUSE = 0.02
GATHER_PAUSE = 0.005
# With more executions than this waiting for a slot, outcomes are left to gather.
BACKLOG = 16
FULL_ENOUGH = 500
REFUSED_PAUSE = 1
MOST_REFUSED = 8


class Settler:
    """Writes the `outcomes` of the executions that it is given, and then passes them on.

    A worker has one settler for the outcomes of ended executions, and one for recorded starts.
    """

    def __init__(
        self,
        doing: str,
        database: Database,
        on_written: Callable[[Sequence[Execution], Claims, Claims], None],
        progress: ProgressWriter | None = None,
        waiting: Sized = (),
    ) -> None:
        """`on_written` also gets the claims that no longer held, and those of them that were lost.

        The others were ended by an earlier write, or by a handler's transaction. While `waiting`,
        the executions that have no slot yet, is long, outcomes are left to gather.
        """
        self._database, self._waiting = database, waiting
        self._on_written, self._progress = on_written, progress
        self._inbox: SimpleQueue[Execution | None] = SimpleQueue()
        self.add: Callable[[Execution], None] = self._inbox.put
        # Kept until they are written, however long the database is away.
        self._pending: list[Execution] = []
        # Claims of pending executions for which a write may have gone through.
        self._tried: dict[Source, Claims] = defaultdict(set)
        # When each (source, id, claim) whose outcome was refused is tried again.
        self._refused: dict[tuple[Source, int, int], float] = {}
        self.repeater = Repeater(doing, self._step)

    def stop(self) -> None:
        self.repeater.stopped.set()
        self._inbox.put(None)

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
        outcomes = [o for e in executions for o in (_unwritten(e) if e.committed else e.outcomes)]
        run = source.runner(self._database)
        missed: Claims = set()
        locked: Claims = set()
        completed: Claims = set()
        try:
            if self._progress and (noted := [each for each in executions if each.noted]):
                self._progress.write(source, noted)
            written = self._write(source, outcomes, executions) if outcomes else set()
            # A handler's own transaction may have failed to complete a job for the same cause.
            if source is STORE and (undone := _undone(executions, written)):
                self._renumber(undone)
            if len(written) < len(outcomes):
                missed = {(each.id, each.claim) for each in outcomes} - written
                ids = [job_id for job_id, _ in missed]
                locked = missed & run(source.standing, ids).keys()
                if any(execution.staged for execution in executions):
                    with suppress(SchemaError):  # An external queue that was dropped.
                        completed = run(source.viewed(completed_claims), ids)
        except Exception:
            self._tried[source] |= {(each.id, each.claim) for each in outcomes}
            self._pending += executions
            raise

        missed -= locked
        lost = missed - self._tried[source]
        for key in [key for key in self._refused if key[0] is source and key[1:] not in locked]:
            del self._refused[key]
        waiting = []
        if locked:
            waiting = [each for each in executions if claims_of(each) & locked]
            self._pending += waiting
            executions = [each for each in executions if not claims_of(each) & locked]
        for execution in executions if missed else ():
            if execution.staged:
                lost -= _credit_staged(execution, missed, completed)
        self._tried[source] = {claim for each in waiting for claim in claims_of(each)} - locked
        self._on_written(executions, missed, lost)

    def _gather(self) -> list[Execution]:
        inbox = self._inbox
        with suppress(Empty):
            first = inbox.get(timeout=LOCKED_PAUSE if self._pending else None)
            # While jobs are queued behind the slots, a moment's wait makes a much cheaper batch.
            if first and len(self._waiting) > BACKLOG and inbox.qsize() < FULL_ENOUGH:
                sleep(GATHER_PAUSE)
            self._pending += filter(None, [first, *[inbox.get() for _ in range(inbox.qsize())]])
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
            if isinstance(error, DataRejected):
                written.append(run(source.settle, [_simplify(refused, executions, error)]))
                return
            if type(error) is not DatabaseError:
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


def claims_of(execution: Execution) -> Claims:
    return {(record.id, record.claim) for record in execution.records}


def _undone(executions: Sequence[Execution], written: Claims) -> list[int]:
    """The jobs that a handler's transaction was to complete, and did not."""
    staged = [ending for each in executions if each.staged for ending in each.staged.values()]
    return [ending.id for ending in staged if (ending.id, ending.claim) in written]


def _unwritten(execution: Execution) -> list[Outcome]:
    return [each for each in execution.outcomes if each.id not in (execution.staged or ())]


def _credit_staged(execution: Execution, missed: Claims, completed: Claims) -> Claims:
    """Report as completed the jobs whose handler's transaction turned out to have committed."""
    done = {
        claim: ending
        for ending in (execution.staged or {}).values()
        # Without history there is no telling, and nothing rests on the answer but the log.
        if (claim := (ending.id, ending.claim))
        in (missed if getattr(ending, "retention", 0) == 0 else completed)
    }
    execution.revise([done.get((each.id, each.claim), each) for each in execution.outcomes])
    return set(done)


def _simplify(refused: Outcome, executions: Sequence[Execution], refusal: Exception) -> Outcome:
    execution = next(execution for execution in executions if refused in execution.outcomes)
    at = execution.outcomes.index(refused)
    plain = outcome.storable_instead(execution.records[at], execution.policy, refused, refusal)
    execution.revise([*execution.outcomes[:at], plain, *execution.outcomes[at + 1 :]])
    return plain
