"""Storing captured logs: with the job's ending if possible, and otherwise in rows of their own."""

import threading
from collections.abc import Sequence

from skiplock.db.database import Database
from skiplock.model.outcome import Ending
from skiplock.store import logs
from skiplock.store.settle import Claims
from skiplock.store.source import STORE, Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution

# The characters of logs that may wait to be written. Later ones are dropped.
MOST_HELD = 32 * 1024 * 1024


class LogWriter:
    """The settler and the progress writer share this. A batch's log goes with its first job."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # So that an older log cannot replace a newer one.
        self._lock = threading.Lock()
        self._rows: dict[str, logs.LogRow] = {}
        self._size = 0

    def add_to_endings(self, source: Source, executions: Sequence[Execution]) -> None:
        """Call this before the outcomes are written."""
        for execution in executions:
            ending = execution.outcomes[0]
            if type(ending) is not Ending or source is not STORE or execution.staged:
                self.hold(source, execution)
            elif ending.retention != 0:
                ending.log = _stored(execution)

    def hold_lost(self, source: Source, executions: Sequence[Execution], lost: Claims) -> None:
        """Keep the logs that were to go with endings which were not written."""
        for execution in executions:
            if (execution.records[0].id, execution.records[0].claim) in lost:
                self.hold(source, execution)

    def hold(self, source: Source, execution: Execution) -> None:
        """Keep the log for `write`, if it has new lines."""
        job_log, job = execution.job_log, execution.records[0]
        with self._lock:
            if job_log and job_log.added > job_log.written and self._size < MOST_HELD:
                job_log.written = job_log.added
                if stored := _stored(execution):
                    row = logs.row(source.place, job, stored, execution.policy.retention)
                    self._rows[row.job] = row
                    self._size += len(stored)

    def write(self) -> None:
        """Only the progress writer calls this, so that no outcome waits for it."""
        with self._lock:
            rows, self._rows, self._size = self._rows, {}, 0
        if rows:
            self._database.run(logs.write, [rows[key] for key in sorted(rows)])


def _stored(execution: Execution) -> str | None:
    job, job_log = execution.records[0], execution.job_log
    assert job_log
    try:
        return job_log.stored(job.times_claimed, job.failures + 1, execution.secrets().mask)
    except Exception as error:  # A log record can hold anything, and must not delay an outcome.
        log.error(f"The log of {execution} cannot be stored", error)
        return None
