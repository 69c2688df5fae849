"""Forwarding workflow steps to an external queue, as each becomes ready."""

from skiplock.client.enqueue import EnqueuePipeline
from skiplock.codecs.codebook import conceals, names_in
from skiplock.db.connection import decoded
from skiplock.errors import ConnectionLost, DatabaseError, InvalidOption, InvalidPayload
from skiplock.model.encryption import is_concealed
from skiplock.model.record import NewJob, Origin, Record
from skiplock.model.sentinels import step_queue
from skiplock.model.serialization import ANY
from skiplock.model.serialization.shape import escape_codec_prefix
from skiplock.model.workflows.inputs import data_of
from skiplock.store.queues import StoredSettings
from skiplock.store.reader import Claimant, Claimed, size_of
from skiplock.store.source import STORE
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.claiming.queue_state import QueueState


class StepRelay(QueueState):
    def __init__(self, target: QueueState, registry: Registry, pipeline: EnqueuePipeline) -> None:
        super().__init__(step_queue(target.name), STORE)
        self._target = target
        self._registry = registry
        self._pipeline = pipeline

    @property
    def options(self) -> StoredSettings:
        return self._target.settings

    def claim(self, worker: Claimant, count: int, size: int) -> Claimed:
        claimed = super().claim(worker, count, size)
        for record in (records := claimed.records):
            record.queue = self.home
        steps = [(each, job) for each in records if each.workflow and (job := self._message(each))]
        if not steps:
            return claimed
        try:
            worker.database.run_once(self._target.source.forward, steps)
        except ConnectionLost:
            raise
        except DatabaseError as error:
            log.warning("%r refused steps, which run from the store: %s", self.home, str(error))
            return claimed
        self._target.due.wake(0)
        sent = {record.id for record, _ in steps}
        records = [record for record in records if record.id not in sent]
        return claimed._replace(records=records, size=size_of(records))

    def _message(self, record: Record) -> NewJob | None:
        """None for a step that is to end, or that no message can hold. It is run like any job."""
        inputs = record.inputs
        if record.cancelling or record.overdue or (inputs and (inputs.continued or inputs.problem)):
            return None
        if record.limiters:  # Its group is yet to be derived.
            return None
        origin = Origin.load(record.origin)
        origin.step, origin.has_inputs = (record.id, record.claim), False
        origin.key = None if record.has_old_key else record.idempotency_key
        definition = self._registry.find(record.queue, record.task)
        try:
            data = data_of(record.payload, inputs, self._pipeline.codebook)
            data = escape_codec_prefix(decoded(data))
            job = NewJob(record.queue, record.task, data, 0, record.options)
            job.headers, job.group_key, job.origin = record.headers, record.group, origin.dump()
            job.deadline = record.deadline
            job = self._pipeline.encoded(job, definition.data if definition else ANY)
        except (InvalidPayload, InvalidOption):
            return None
        # What was encrypted must not be sent in the clear.
        return None if is_concealed(record) and not conceals(names_in(job.payload)) else job
