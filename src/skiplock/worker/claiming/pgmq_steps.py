"""The steps of workflows that are for a pgmq queue. As each becomes ready, it is sent on."""

from collections.abc import Sequence

from skiplock.client.enqueue import EnqueuePipeline
from skiplock.codecs.codebook import conceals, names_in
from skiplock.db.connection import decoded
from skiplock.db.database import Database
from skiplock.errors import ConnectionLost, DatabaseError, InvalidOption, InvalidPayload
from skiplock.model.encryption import is_concealed
from skiplock.model.record import NewJob, Origin, Record
from skiplock.model.sentinels import step_queue
from skiplock.model.serialization import ANY
from skiplock.model.serialization.shape import unescaped
from skiplock.model.workflows.inputs import data_of
from skiplock.store.pgmq import chains
from skiplock.store.queues import StoredSettings
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.claiming.pgmq_state import PgmqState
from skiplock.worker.claiming.queue_state import QueueState, size_of


class PgmqSteps(QueueState):
    def __init__(self, twin: PgmqState, registry: Registry, pipeline: EnqueuePipeline) -> None:
        super().__init__(step_queue(twin.name), 1, StoredSettings())
        self.home = twin.name
        self._twin = twin
        self._registry = registry
        self._pipeline = pipeline

    @property
    def options(self) -> StoredSettings:
        return self._twin.settings

    def claim(
        self, database: Database, worker: int, count: int, size: int
    ) -> tuple[Sequence[Record], int]:
        records, characters = super().claim(database, worker, count, size)
        for record in records:
            record.queue = self.home
        steps = [(each, job) for each in records if each.workflow and (job := self._message(each))]
        if not steps:
            return records, characters
        try:
            database.run_once(chains.forward, self._twin.source.tables, steps)
        except ConnectionLost:
            raise
        except DatabaseError as error:
            log.warning(
                "Steps of %r run from the store, as pgmq refused: %s", self.home, str(error)
            )
            return records, characters
        self._twin.due.hint(0)
        sent = {record.id for record, _ in steps}
        records = [record for record in records if record.id not in sent]
        return records, size_of(records)

    def _message(self, record: Record) -> NewJob | None:
        """None for a step that is to end, or that no message can hold. It is run like any job."""
        inputs = record.inputs
        if record.cancelling or record.overdue or (inputs and (inputs.continued or inputs.problem)):
            return None
        origin = Origin.load(record.origin)
        origin.step, origin.has_inputs = (record.id, record.claim), False
        origin.key = None if record.has_old_key else record.idempotency_key
        definition = self._registry.find(record.queue, record.task)
        try:
            data = data_of(record.payload, inputs, self._pipeline.codebook)
            job = NewJob(record.queue, record.task, unescaped(decoded(data)), 0, record.options)
            job.headers, job.group_key, job.origin = record.headers, record.group, origin.dump()
            job.deadline = record.deadline
            job = self._pipeline.sealed(job, definition.data if definition else ANY)
        except (InvalidPayload, InvalidOption):
            return None
        # What was encrypted must not be sent in the clear.
        return None if is_concealed(record) and not conceals(names_in(job.payload)) else job
