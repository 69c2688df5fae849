"""Writing what running jobs report: their records, progress, checkpoints and logs.

Records are written at once, and the jobs of a worker share the commits. The rest is written twice
a second. Everything is written before the job's outcome.
"""

import threading
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress
from time import monotonic

from skiplock.client.client import Client
from skiplock.client.group_commit import GroupCommit
from skiplock.client.notifications import SeparateThrottle
from skiplock.db.connection import StoreConnection
from skiplock.db.database import Database
from skiplock.errors import DatabaseError
from skiplock.model.coroutines import pause
from skiplock.store.durable import updates
from skiplock.store.durable.updates import Buffered
from skiplock.store.isolation import write_isolating
from skiplock.store.source import Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution, by_source
from skiplock.worker.reporting.log_writer import LogWriter
from skiplock.worker.reporting.notes import NoteWrite, buffered, unwritten
from skiplock.worker.threads import Repeater

EVERY = 0.5


class ProgressWriter:
    def __init__(
        self,
        client: Client,
        database: Database,
        for_records: Database,
        running: Collection[Execution],
        logs: LogWriter,
    ) -> None:
        """Jobs wait for `for_records`, so claims and outcomes must not keep it busy."""
        self._client, self._logs, self._running = client, logs, running
        self._database, self._for_records = database, for_records
        self._is_lent = client.connector.is_lent_to_jobs
        # So that an older note cannot be written after a newer one.
        self._lock = threading.Lock()
        self._commits = GroupCommit(self._write_for_handlers, "records", start_within=0.0004)
        self._throttle = SeparateThrottle()
        self._warn_at = 0.0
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

    def write_soon(self, execution: Execution) -> None:
        if not self._is_lent:
            self._commits.add_unawaited(execution)

    def buffered(self, execution: Execution) -> list[Buffered]:
        return buffered(execution)

    async def flush(self, execution: Execution, *, is_async: bool) -> bool:
        """Write what an execution has reported so far. Return False if it must stop instead."""
        seconds = 0.002
        while True:
            try:
                if await self._add(execution) if is_async else self._commits.add(execution):
                    return not execution.is_lost
            except DatabaseError as error:
                if monotonic() >= self._warn_at:
                    self._warn_at = monotonic() + 10
                    log.error(f"The records of {execution} cannot be written yet", error)
            if execution.interruption:
                return False
            await pause(seconds := min(2 * seconds, EVERY), is_async=is_async)

    def _add(self, execution: Execution) -> Awaitable[bool]:
        if self._is_lent:
            return self._client.off_loop(self._commits.add, execution)
        return self._commits.add_soon(execution)

    def _write_for_handlers(self, executions: Sequence[Execution]) -> list[bool]:
        run = self._client.connector.run if self._is_lent else self._for_records.run_once
        left: set[Execution] = set()
        for source, alike in by_source(list(dict.fromkeys(executions))).items():
            left.update(run(self._write, source, alike))
        return [each not in left for each in executions]

    def write(self, source: Source, executions: Sequence[Execution]) -> Collection[Execution]:
        """Return those that still have something to write, because their jobs are locked."""
        due = [e for e in executions if (e.buffer and e.buffer.unwritten) or unwritten(e)]
        return source.runner(self._database)(self._write, source, due) if due else ()

    async def _write(
        self, db: StoreConnection, source: Source, executions: Sequence[Execution]
    ) -> set[Execution]:
        # The lock comes after the connection, which in a test may be a running job's.
        with self._lock:
            write = NoteWrite(db, source, executions)
            # A value that can never be written must not hold back its job's outcome.
            if write.items:
                write_isolating(write.attempt, write.items, write.on_refused)
        if write.updated:
            await self._notify(db, write.updated)
        return write.left

    def announce(self, ended: Sequence[Execution]) -> None:
        """Tell the watchers of jobs with updates that those jobs' outcomes are stored."""
        ids = [job.id for each in ended if each.updates for job in each.records]
        if ids and self._client.notifies:
            with suppress(DatabaseError):
                self._database.run_once(self._notify, ids)

    async def _notify(self, db: StoreConnection, ids: Collection[int]) -> None:
        if self._client.notifies and not db.is_callers and self._throttle.allow():
            await updates.notify(db, ids)
