"""Counting and logging what became of jobs. Their arguments are never logged."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from sys import modules
from time import monotonic

import msgspec

from skiplock import events
from skiplock.client.sentry import SDK
from skiplock.model.job import AttemptError
from skiplock.model.outcome import Change, Continuation, Ending, Outcome, Parking, storable
from skiplock.model.record import Record
from skiplock.model.sentinels import MissingHandler
from skiplock.store.settle import Claims
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.sentry_scope import report_settled

# Past this many lines in a period, jobs are summed up instead. Failures have a separate
# allowance, and every error is stored with its job in any case.
PERIOD = 5
LINES = 100

_LEVELS = {
    "failed": logging.ERROR,
    "diverged": logging.ERROR,
    "retried": logging.WARNING,
    "set aside": logging.WARNING,
}
_TRACEPARENT = re.compile(r'"traceparent": ?"00-([0-9a-f]{32})-([0-9a-f]{16})-')


def log_fields(execution: Execution, record: Record | None = None) -> dict[str, object]:
    """The fields that a log record gets for an execution, or for one job. A batch has no id."""
    job = record or execution.records[0]
    fields: dict[str, object] = {"skiplock_task": job.task, "skiplock_queue": job.queue}
    if record or not execution.definition.batch_size:
        fields |= {"skiplock_id": job.id, "skiplock_attempt": job.failures + 1}
    return fields


def outcome_name(outcome: Outcome) -> str:
    if not isinstance(outcome, Change):
        return outcome.state
    if isinstance(outcome, Parking):
        kinds = {wait.kind for wait in outcome.waits}
        return "diverged" if "divergence" in kinds else "retried" if "retry" in kinds else "parked"
    if outcome.errors:
        return "retried"
    if outcome.state == "blocked":
        return "set aside"
    return "handed back" if outcome.delay is None else "snoozed"


class OutcomeLog:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._period: Counter[str] = Counter()
        self._began = monotonic()

    def settled(self, executions: Sequence[Execution], lost: Claims) -> bool:
        """Return whether they all completed."""
        if SDK in modules:
            report_settled(executions, lost)
        outcomes = [each for execution in executions for each in execution.outcomes]
        if lost:
            ids = ", ".join(str(job_id) for job_id, _ in sorted(lost)[:10])
            log.warning("%d outcome(s) came after the claim was lost: job %s.", len(lost), ids)
            outcomes = [each for each in outcomes if (each.id, each.claim) not in lost]
        counts = Counter(
            ["completed" if o.state == "completed" else outcome_name(o) for o in outcomes]
        )
        self.counts.update(counts)
        for name in counts:
            level = _LEVELS.get(name, logging.DEBUG if name == "handed back" else logging.INFO)
            if (lines := LINES - self._period[name]) > 0 and log.logger.isEnabledFor(level):
                self._log(executions, lost, name, level, lines)
        self._period.update(counts)
        return not lost and counts.keys() == {"completed"}

    def _log(
        self, executions: Sequence[Execution], lost: Claims, name: str, level: int, lines: int
    ) -> None:
        for execution in executions:
            for record, outcome in zip(execution.records, execution.outcomes, strict=True):
                if outcome_name(outcome) == name and (outcome.id, outcome.claim) not in lost:
                    _log_outcome(execution, record, outcome, level)
                    if not (lines := lines - 1):
                        return

    def sum_up(self, *, last: bool = False) -> None:
        if (took := monotonic() - self._began) < PERIOD and not last:
            return
        period, self._period, self._began = self._period, Counter(), monotonic()
        if any(count > LINES for count in period.values()):
            level = max(_LEVELS.get(name, logging.INFO) for name in period)
            totals = ", ".join(f"{count:,} {name}" for name, count in period.items())
            log.logger.log(
                level,
                "In the last %.1f s: %s.",
                took,
                totals,
                extra={"skiplock_counts": dict(period)},
            )


def log_step_failure(step: Execution, outcome: Outcome) -> None:
    if not (error := _last_error(step, outcome)):
        return
    what = (
        f"failed, and retries in {outcome.delay or 0:.1f} s" if isinstance(outcome, Change) else ""
    )
    args = error.attempt, str(step), what or "failed for good", str(error)
    entry = _record(logging.WARNING, "Attempt %d of %s %s. %s", args, error)
    entry.skiplock_outcome = outcome_name(outcome)
    if log.logger.isEnabledFor(logging.WARNING):
        log.logger.handle(entry)
    if listeners := log.event_bus.get():
        listeners.emit(events.Warning(entry.getMessage()))


def _log_outcome(execution: Execution, record: Record, outcome: Outcome, level: int) -> None:
    name = outcome_name(outcome)
    error = _last_error(execution, outcome) if name in ("failed", "retried") else None
    text = _describe(execution, outcome, name, error)
    args = record.id, storable(record.task or record.queue, 200), text
    entry = _record(level, "Job %d (%s) %s", args, error)
    # Not as `extra`, which refuses the fields that a record factory has already set.
    vars(entry).update(log_fields(execution, record), skiplock_outcome=name)
    if trace := _TRACEPARENT.search(record.headers or ""):
        entry.skiplock_trace_id, entry.skiplock_span_id = trace.groups()
    log.logger.handle(entry)


def _record(
    level: int, message: str, args: tuple[object, ...], error: AttemptError | None
) -> logging.LogRecord:
    logger, exc_info = log.logger, None
    if error:
        exception = log.exception_of(error)
        exc_info = type(exception), exception, exception.__traceback__
    file, line, function, _ = logger.findCaller(stacklevel=2)
    entry = logger.makeRecord(logger.name, level, file, line, message, args, exc_info, function)
    # Formatters use this text if it is there, and it is the traceback that the job has stored.
    entry.exc_text = error.traceback.rstrip() if error else None
    return entry


def _last_error(execution: Execution, outcome: Outcome) -> AttemptError | None:
    if not outcome.errors:
        return None
    stored = msgspec.json.decode(outcome.errors, type=list[AttemptError])[-1]
    return log.loggable(stored, execution.codebook)


def _describe(execution: Execution, outcome: Outcome, name: str, error: AttemptError | None) -> str:
    if isinstance(outcome, Continuation):
        return f"continues as {len(outcome.graph.steps):,} more step(s)."
    if isinstance(outcome, Parking) and name == "diverged":
        return (
            f"is blocked: its call of {outcome.waits[0].title} differs from the one that it had "
            f"recorded. `skiplock jobs show {outcome.id}` gives the difference."
        )
    if isinstance(outcome, Parking):
        titles = sorted(
            {
                f"the next attempt of {w.title}" if w.kind == "retry" else w.title
                for w in outcome.waits
            }
        )
        return f"waits for {', '.join(titles[:3])}." if titles else "will be replayed."
    if error and isinstance(outcome, Ending):
        return f"failed for good on attempt {error.attempt}. {error}"
    if error and isinstance(outcome, Change):
        return f"failed attempt {error.attempt}, and retries in {outcome.delay:.1f} s. {error}"
    if name == "completed":
        return f"completed in {execution.took:.3f} s."
    if name == "set aside":
        missing = MissingHandler.load(outcome.waits_for or "")  # type: ignore[union-attr]
        if missing.refused_by:
            return f"has `{missing.field}`, and waits for a worker whose task takes that."
        if missing.codec:
            return "waits for a worker that has its code, its codec and its key."
        has_task = execution.records[0].task
        why = "is of an unknown task" if has_task else "has no task and no handler here"
        return f"{why}, and waits for a worker that has its code."
    return f"was {name}."
