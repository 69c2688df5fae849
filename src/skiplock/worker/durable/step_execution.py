"""One attempt of a step. It is an execution inside that of its durable job."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any
from uuid import UUID

import msgspec

from skiplock.db.adapters.adapter import Adapter
from skiplock.errors import ClaimLost, UsageError
from skiplock.model.durable.records import DurableRecord
from skiplock.model.encryption import ENCRYPTED, is_concealed
from skiplock.model.job import secrets_of
from skiplock.model.job_log import LogLine
from skiplock.model.outcome import Continuation, Ending, Success
from skiplock.model.progress import Checkpoint, Report
from skiplock.model.record import Record
from skiplock.model.redaction import Secrets
from skiplock.store.durable import records
from skiplock.worker.execution.execution import Execution


class StepAsJob(Record, gc=False):
    """A step as `current_job()` shows it: the durable job, with the step's task and arguments."""

    job: Any = None
    call: str = ""

    @property
    def idempotency_key(self) -> str:
        parts = f"{self.job.idempotency_key} {self.call}"
        return str(UUID(bytes=hashlib.sha256(parts.encode()).digest()[:16], version=4))

    @property
    def workflow(self) -> int:
        return 0  # Its ending is not that of a workflow's step.


class StepExecution(Execution, eq=False, gc=False, kw_only=True):
    parent: Execution
    # Makes the record of a result, for a step that stores it in a transaction of its own.
    record_of: Callable[[str | None], DurableRecord] | None = None
    # Whether it runs on its durable function's own thread or event loop.
    is_inline: bool = True

    def __str__(self) -> str:
        return f"a step ({self.definition.title}) of {self.parent}"

    def is_in_durable_function(self) -> bool:
        return True

    def in_doubt(self) -> bool:
        return self.parent.in_doubt()

    async def wait_while_in_doubt(self, *, is_async: bool) -> None:
        await self.parent.wait_while_in_doubt(is_async=is_async)

    def secrets(self) -> Secrets:
        if self._secrets is None:
            self._secrets = self._read_secrets()
        return self._secrets

    def _read_secrets(self) -> Secrets:
        marked = {*self.policy.secret, *self.parent.policy.secret}
        return secrets_of([*self.records, *self.parent.records], self.codebook, marked)

    def note(self, record: Record, note: Report | Checkpoint) -> None:
        if isinstance(note, Checkpoint):
            raise UsageError("A step can have no checkpoint. Split it into smaller steps instead.")
        note.message = note.message and self.secrets().mask(note.message)
        if note.message and is_concealed(record) and not is_concealed(self.parent.records[0]):
            note.message = ENCRYPTED  # A report is stored with the job's codec.
        self.parent.note(self.parent.records[0], note)

    def emit(self, record: Record, value: object, step: Record | None = None) -> None:
        self.parent.emit(self.parent.records[0], value, record)

    def add_log_line(self, line: LogLine) -> None:
        self.parent.add_log_line(msgspec.structs.replace(line, text=self.secrets().mask(line.text)))

    def _needs_result(self) -> bool:
        return True

    def _continuation(self, record: Record, result: object) -> Continuation:
        raise UsageError("A step cannot return an output. Use job.join() in its durable function.")

    async def _stage(self, db: Adapter, endings: Sequence[Success]) -> None:
        [ending] = endings
        assert isinstance(ending, Ending)
        if self.phase == "ended" or not self.record_of:
            raise ClaimLost(f"{self} cannot be completed: its function has returned.")
        self.note_staged(endings)
        # The record's name is unique, so a second transaction of this step cannot commit.
        await records.lock_job(db, self.records[0])
        await records.insert(db, [self.record_of(ending.result)])
