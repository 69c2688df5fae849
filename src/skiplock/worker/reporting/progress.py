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
from skiplock.store import progress
from skiplock.store.isolation import write_isolating
from skiplock.store.source import Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution, by_source
from skiplock.worker.reporting.log_writer import LogWriter
from skiplock.worker.threads import Repeater

EVERY = 0.5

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
    def __init__(self, database: Database, running: Collection[Execution], logs: LogWriter) -> None:
        self._logs = logs
        self._database = database
        self._running = running
        # So that an older note cannot be written after a newer one.
        self._lock = threading.Lock()
        self.repeater = Repeater("recording progress", self._step)

    def _step(self) -> None:
        self.repeater.finishing.wait(EVERY)
        noted = [each for each in list(self._running) if each.noted]
        for source, executions in by_source(noted).items():
            self.write(source, executions)
        logged = [each for each in list(self._running) if each.job_log]
        for source, executions in by_source(logged).items():
            for execution in executions:
                self._logs.hold(source, execution)
        self._logs.write()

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
