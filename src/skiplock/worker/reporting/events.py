"""Turning what a worker does into events, of the kinds that somebody listens for."""

from collections.abc import Collection, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skiplock import events
from skiplock.client.event_bus import Audience
from skiplock.model.job import Job
from skiplock.model.outcome import Ending, Outcome, Sequel
from skiplock.model.record import Record
from skiplock.store.settle import Claims
from skiplock.worker.execution.execution import Run
from skiplock.worker.reporting.outcome_log import word_for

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


class Herald:
    def __init__(self, audience: Audience, worker: "Worker") -> None:
        self.audience = audience
        self._worker = worker
        self._progress_at = 0.0
        self._told = (0, 0)

    def started(self, run: Run) -> None:
        self.audience.tell(
            *[events.Started(self._worker, Job(each, run.codebook)) for each in run.records]
        )

    def settled(self, runs: Sequence[Run], lost: Claims) -> None:
        if not self.audience.hears.keys().isdisjoint(_KINDS.values()):
            self.audience.tell(*self._outcomes(runs, lost))

    def _outcomes(self, runs: Sequence[Run], lost: Claims) -> Iterator[events.Settled]:
        hears = self.audience.hears
        for run in runs:
            if run.took is None:  # It was handed back before it began.
                continue
            for record, outcome in zip(run.records, run.outcomes, strict=True):
                kind = _KINDS.get(word_for(outcome))
                if kind in hears and kind and (outcome.id, outcome.claim) not in lost:
                    job: Job[object] = Job(_after(record, outcome, run), run.codebook)
                    errors = (
                        [job.errors[-1]] if outcome.errors and outcome.state != "cancelled" else []
                    )
                    delay = getattr(outcome, "delay", None)
                    details = errors if delay is None else [*errors, delay]
                    yield kind(self._worker, job, run.took, *details)

    def progress(self, running: Collection[Run]) -> None:
        if events.WorkInProgress not in self.audience.hears or monotonic() < self._progress_at:
            return
        jobs: list[Job[object]] = [
            Job(record, run.codebook) for run in list(running) for record in run.records
        ]
        counts = self._worker.counts
        if jobs or self._told != (0, counts.total()):
            self._told = len(jobs), counts.total()
            self._progress_at = monotonic() + PROGRESS_EVERY
            self.audience.tell(events.WorkInProgress(self._worker, jobs, counts))


def _after(record: Record, outcome: Outcome, run: Run) -> Record:
    """The job's row as its outcome left it."""
    assert not isinstance(outcome, Sequel)  # No event tells of one.
    now = (
        (record.started_at or 0) + (run.began and run.began - run.lot.claimed_at) + (run.took or 0)
    )
    record = replace(record, state=outcome.state, errors=outcome.errors or record.errors)
    record.failures += outcome.errors is not None
    if isinstance(outcome, Ending):
        record.result, record.dead_letter = outcome.result, outcome.dead_letter
        record.finished_at = now
    elif outcome.delay is not None:
        record.run_at = now + outcome.delay
    return record
