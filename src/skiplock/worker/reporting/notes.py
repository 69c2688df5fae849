"""What an execution has reported and not yet stored, and one write of that for many."""

from collections.abc import Sequence
from operator import itemgetter
from time import time
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.errors import DataRejected
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.records import UPDATE, DurableRecord
from skiplock.model.encryption import stored_report, stored_result
from skiplock.model.outcome import storable
from skiplock.model.progress import LONGEST_MESSAGE, Checkpoint, Report
from skiplock.model.record import Record
from skiplock.model.serialization import ANY
from skiplock.store import progress
from skiplock.store.durable import updates
from skiplock.store.durable.updates import Buffered
from skiplock.store.history import Claims
from skiplock.store.source import Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.record_buffer import ordering

_second = itemgetter(1)


class Note(NamedTuple):
    """A job, with its progress report and its checkpoint if they have yet to be written."""

    job: Record
    report: Report | None
    checkpoint: Checkpoint | None


def unwritten(execution: Execution) -> list[Note]:
    """A handler only ever puts a new note in place of the last, so this takes no lock."""
    notes: list[Note] = []
    for record in execution.records:
        report, checkpoint = record.report, record.checkpoint
        report = report if report and report.written_at is None else None
        checkpoint = checkpoint if checkpoint and not checkpoint.written else None
        if report or checkpoint:
            notes.append(Note(record, report, checkpoint))
    return notes


def mark_written(notes: Sequence[Note]) -> None:
    for _, report, checkpoint in notes:
        if report:
            report.written_at = time()
        if checkpoint:
            checkpoint.written = True


def buffered(execution: Execution) -> list[Buffered]:
    """An execution's unwritten records, by job."""
    if not (execution.buffer and (pairs := execution.buffer.unwritten[:])):
        return []
    if len(execution.records) == 1:
        return [(execution.records[0], [*map(_second, pairs)])]
    by_job: dict[int, list[DurableRecord]] = {}
    for job, record in pairs:
        by_job.setdefault(job, []).append(record)
    return [(job, by_job[job.id]) for job in execution.records if job.id in by_job]


_Item = tuple[Execution, Buffered | Note]


class NoteWrite:
    """One write of all that some executions have reported."""

    def __init__(
        self, db: StoreConnection, source: Source, executions: Sequence[Execution]
    ) -> None:
        self._db, self._source = db, source
        with ordering:
            self.items: list[_Item] = [(e, each) for e in executions for each in buffered(e)]
            self.items += [(e, note) for e in executions for note in unwritten(e)]
        self.left: set[Execution] = set()
        # The ids of the jobs that have new updates.
        self.updated: set[int] = set()

    def attempt(self, items: Sequence[_Item], *, may_exist: bool = False) -> None:
        """Write these in one transaction, so that a watcher sees the updates in order."""
        records = [(e, item) for e, item in items if not isinstance(item, Note)]
        notes = [(e, item) for e, item in items if isinstance(item, Note)]
        if notes:
            stored, lost = finish_now(self._write_both(records, may_exist, notes))
        else:
            stored, lost = finish_now(self._write_records(records, may_exist))
        for execution, (job, written) in records:
            if (claim := (job.id, job.claim)) in stored or claim in lost:
                _drop(execution, written)
            if claim in stored and execution.updates and any(r.kind == UPDATE for r in written):
                self.updated.add(job.id)
        mark_written([note for execution, note in notes if execution not in self.left])
        self.updated.update(note.job.id for _, note in notes if note.report)
        for execution, (job, *_) in items if lost else ():
            execution.is_lost |= (job.id, job.claim) in lost

    async def _write_records(
        self, records: Sequence[tuple[Execution, Buffered]], may_exist: bool
    ) -> tuple[Claims, Claims]:
        if not records:
            return set(), set()
        each_job = [item for _, item in records]
        stored, lost = await updates.write(self._db, self._source, each_job, may_exist=may_exist)
        if len(stored) + len(lost) < len(records):
            decided = stored | lost
            self.left.update(e for e, (job, _) in records if (job.id, job.claim) not in decided)
        return stored, lost

    async def _write_both(
        self,
        records: Sequence[tuple[Execution, Buffered]],
        may_exist: bool,
        notes: Sequence[tuple[Execution, Note]],
    ) -> tuple[Claims, Claims]:
        async with self._db.transaction():
            stored, lost = await self._write_records(records, may_exist)
            if due := [_encoded(e, note) for e, note in notes if e not in self.left]:
                standing = await progress.write(self._db, self._source, due)
                lost |= {(job.id, job.claim) for job, _, _ in due}.difference(standing)
        return stored, lost

    def on_refused(self, refused: _Item, error: Exception) -> None:
        execution, item = refused
        if isinstance(item, Note):
            log.error(f"The progress or checkpoint of job {item.job.id} is lost", error)
            mark_written([item])
            return
        try:  # An earlier write may have gone through, with its reply lost.
            self.attempt([refused], may_exist=True)
        except DataRejected as refusal:
            assert execution.buffer
            log.error(f"The database has refused a record or an update of {execution}", refusal)
            execution.buffer.refusal = refusal
            _drop(execution, item[1])


def _drop(execution: Execution, records: Sequence[DurableRecord]) -> None:
    assert execution.buffer
    unwritten = execution.buffer.unwritten
    if len(execution.records) == 1:
        del unwritten[: len(records)]
    else:
        dropped = set(map(id, records))
        with ordering:
            unwritten[:] = [pair for pair in unwritten if id(pair[1]) not in dropped]


def _encoded(execution: Execution, note: Note) -> tuple[Record, Report | None, str | None]:
    (job, report, saved), codebook = note, execution.codebook
    if report and report.message:
        masked = execution.secrets().mask(report.message)
        report.message = storable(masked, LONGEST_MESSAGE).replace("\0", "")
    return (
        job,
        report and stored_report(job, codebook, report),
        stored_result(job, codebook, saved.text, ANY) if saved else None,
    )
