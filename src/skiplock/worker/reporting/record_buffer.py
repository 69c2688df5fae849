"""The records of an execution that have yet to be written."""

import threading

from skiplock.model.durable.records import LARGEST_RECORDS, MOST_RECORDS, DurableRecord, tag_of
from skiplock.model.options import Policy
from skiplock.model.record import Record
from skiplock.outcome import Fail
from skiplock.store.logs import first_check

# Held while an update gets its offset and is added, and while a writer takes what to write. So no
# update is written before one with a lower offset.
ordering = threading.Lock()


class RecordBuffer:
    """The handler's side adds records at the end, and the writer removes them from the front."""

    __slots__ = ("_has_first", "_tags", "count", "refusal", "size", "unwritten")

    def __init__(self) -> None:
        # Each with the id of its job in the execution.
        self.unwritten: list[tuple[int, DurableRecord]] = []
        # Why the database has refused records, which are then dropped.
        self.refusal: Exception | None = None
        # These count all of the records that the job is known to have.
        self.count = self.size = 0
        self._has_first: set[int] = set()
        self._tags: dict[int, str] = {}

    def tag(self, job: Record) -> str:
        return self._tags.get(job.id) or self._tags.setdefault(job.id, tag_of(job))

    def prepare(self, job: Record, record: DurableRecord, policy: Policy, place: str) -> None:
        """Until a job has a record, each new one must tell pruning about the job."""
        if job.id not in self._has_first:
            record.check_in = first_check(policy.retention)
            record.place = place if record.id == job.id and place else None

    def add(self, job: Record, record: DurableRecord) -> None:
        self.unwritten.append((job.id, record))
        self.note_stored(job, record)

    def note_stored(self, job: Record, record: DurableRecord) -> None:
        self.count += 1
        self.size += record.size
        self._has_first.add(job.id)

    def check_limits(self) -> None:
        if self.count >= MOST_RECORDS or self.size >= LARGEST_RECORDS:
            raise Fail(
                f"The job has {self.count:,} records and updates of {self.size:,} characters, and "
                f"the limits are {MOST_RECORDS:,} and {LARGEST_RECORDS:,}. Store large data "
                "elsewhere. To go on with a long loop, return the .output of a new call."
            )
