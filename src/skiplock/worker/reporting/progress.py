"""Writing jobs' progress, checkpoints and logs: twice a second, and before an outcome."""

import threading
from collections.abc import Collection, Sequence
from functools import partial
from time import time

from skiplock.codecs.codebook import Codebook
from skiplock.db.database import Database
from skiplock.model.encryption import stored_report, stored_result
from skiplock.model.outcome import storable
from skiplock.model.progress import LONGEST_MESSAGE, Checkpoint, Report
from skiplock.model.record import Record
from skiplock.model.serialization import ANY
from skiplock.store import logs, progress
from skiplock.store.isolation import write_isolating
from skiplock.store.source import Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution, by_source
from skiplock.worker.threads import Repeater

EVERY = 0.5
# The characters of logs that may wait to be written. Later ones are dropped.
MOST_HELD = 32 * 1024 * 1024

# A job, with its progress report and its checkpoint if they have yet to be written.
Note = tuple[Record, Report | None, Checkpoint | None]


def unwritten(execution: Execution) -> list[Note]:
    """A handler only ever puts a new note in place of the last, so this takes no lock."""
    notes: list[Note] = []
    for record in execution.records:
        report, checkpoint = record.report, record.checkpoint
        report = report if report and report.written_at is None else None
        checkpoint = checkpoint if checkpoint and not checkpoint.written else None
        if report or checkpoint:
            notes.append((record, report, checkpoint))
    return notes


def mark_written(notes: list[Note]) -> None:
    for _, report, checkpoint in notes:
        if report:
            report.written_at = time()
        if checkpoint:
            checkpoint.written = True


class ProgressWriter:
    def __init__(self, database: Database, running: Collection[Execution]) -> None:
        self._database = database
        self._running = running
        # So that an older note cannot be written after a newer one.
        self._lock = threading.Lock()
        # Only this thread writes logs, so that no outcome waits for one.
        self._logs: dict[str, logs.LogRow] = {}
        self._logs_size = 0
        self.repeater = Repeater("recording progress", self._step)

    def _step(self) -> None:
        self.repeater.finishing.wait(EVERY)
        noted = [each for each in list(self._running) if each.noted]
        for source, executions in by_source(noted).items():
            self.write(source, executions)
        with self._lock:
            rows, self._logs, self._logs_size = self._logs, {}, 0
        if rows:
            self._database.run(logs.write, [rows[key] for key in sorted(rows)])

    def write(self, source: Source, executions: Sequence[Execution]) -> None:
        with self._lock:
            notes = [(execution, note) for execution in executions for note in unwritten(execution)]
            for execution, (_, report, _) in notes:
                if report and report.message:
                    masked = execution.secrets().mask(report.message)
                    report.message = storable(masked, LONGEST_MESSAGE).replace("\0", "")
            if due := [note for _, note in notes]:
                # A note that can never be written must not hold back its job's outcome.
                write = partial(self._write, source, executions[0].codebook)
                write_isolating(write, due, _log_loss)
                mark_written(due)
            for execution in executions:
                self._take_log(source, execution)

    def _take_log(self, source: Source, execution: Execution) -> None:
        # A batch's log goes with its first job.
        job_log, job = execution.job_log, execution.records[0]
        if job_log and job_log.added > job_log.written and self._logs_size < MOST_HELD:
            job_log.written = job_log.added
            page = job_log.page(job.times_claimed, job.failures + 1, execution.secrets().mask)
            row = logs.row(source.place, job, page, execution.policy.retention)
            self._logs[row.job] = row
            self._logs_size += len(row.journal)

    def _write(self, source: Source, codebook: Codebook, notes: Sequence[Note]) -> None:
        encoded = [
            (
                job,
                report and stored_report(job, codebook, report),
                saved and stored_result(job, codebook, saved.text, ANY),
            )
            for job, report, saved in notes
        ]
        source.runner(self._database)(progress.write, source, encoded)


def _log_loss(note: Note, error: Exception) -> None:
    log.error(f"The progress or checkpoint of job {note[0].id} is lost", error)
