"""Turning what a worker does into events, of the kinds that have a handler."""

from collections.abc import Collection, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skiplock import events
from skiplock.client.event_bus import EventBus
from skiplock.model.job import Job
from skiplock.model.outcome import Continuation, Ending, Outcome, Parking
from skiplock.model.record import Record
from skiplock.store.settle import Claims
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.outcome_log import outcome_name

if TYPE_CHECKING:
    from skiplock.worker import Worker

PROGRESS_EVERY = 2

_KINDS: dict[str, type[events.Settled]] = {
    "completed": events.Completed,
    "cancelled": events.Cancelled,
    "failed": events.Failed,
    "retried": events.Retried,
    "snoozed": events.Snoozed,
    "handed back": events.HandedBack,
}


class EventPublisher:
    def __init__(self, event_bus: EventBus, worker: "Worker") -> None:
        self._bus = event_bus
        self._worker = worker
        self._progress_at = 0.0
        self._last_progress = (0, 0)

    def started(self, execution: Execution) -> None:
        jobs: list[Job[object]] = [Job(each, execution.codebook) for each in execution.records]
        self._bus.emit(*[events.Started(self._worker, job) for job in jobs])

    def settled(self, executions: Sequence[Execution], lost: Claims) -> None:
        if not self._bus.subscribers.keys().isdisjoint(_KINDS.values()):
            self._bus.emit(*self._outcomes(executions, lost))

    def _outcomes(self, executions: Sequence[Execution], lost: Claims) -> Iterator[events.Settled]:
        subscribers = self._bus.subscribers
        for execution in executions:
            if execution.took is None:  # It was handed back before it began.
                continue
            for record, outcome in zip(execution.records, execution.outcomes, strict=True):
                kind = None if type(outcome) is Parking else _KINDS.get(outcome_name(outcome))
                if kind in subscribers and kind and (outcome.id, outcome.claim) not in lost:
                    job: Job[object] = Job(_after(record, outcome, execution), execution.codebook)
                    failed = outcome.errors and outcome.state != "cancelled"
                    errors = job.errors[-1:] if failed else []
                    delay = getattr(outcome, "delay", None)
                    details = errors if delay is None else [*errors, delay]
                    yield kind(self._worker, job, execution.took, *details)

    def progress(self, running: Collection[Execution]) -> None:
        if events.WorkInProgress not in self._bus.subscribers or monotonic() < self._progress_at:
            return
        jobs: list[Job[object]] = [Job(r, e.codebook) for e in list(running) for r in e.records]
        counts = self._worker.counts
        if jobs or self._last_progress != (0, counts.total()):
            self._last_progress = len(jobs), counts.total()
            self._progress_at = monotonic() + PROGRESS_EVERY
            self._bus.emit(events.WorkInProgress(self._worker, jobs, counts))


def _after(record: Record, outcome: Outcome, execution: Execution) -> Record:
    """The job's row as its outcome left it."""
    assert not isinstance(outcome, Continuation)  # A continuation has no event.
    waited = execution.began and execution.began - execution.claim.claimed_at
    now = (record.started_at or 0) + waited + (execution.took or 0)
    record = replace(record, state=outcome.state, errors=outcome.errors or record.errors)
    record.failures += outcome.errors is not None
    if isinstance(outcome, Ending):
        record.result, record.dead_letter = outcome.result, outcome.dead_letter
        record.finished_at = now
    elif outcome.delay is not None:
        record.run_at = now + outcome.delay
    return record
