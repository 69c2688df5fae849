"""One queue, as one worker sees it."""

import math
from collections.abc import Container, Sequence
from operator import attrgetter
from time import monotonic

from skiplock.db.database import Database
from skiplock.model.record import Record
from skiplock.store import progress, unique_keys
from skiplock.store.claim import claim
from skiplock.store.limits.admission import admit
from skiplock.store.queues import StoredSettings
from skiplock.store.source import STORE, Source
from skiplock.store.workflows import step_inputs
from skiplock.worker.claiming.prefetch import Due, rest_after

MOST_POSITIONS = 16


def size_of(records: Sequence[Record]) -> int:
    return sum(map(len, map(attrgetter("payload"), records))) + sum(
        [
            len(r.errors or "") + len(r.headers or "") + (r.inputs.size if r.inputs else 0)
            for r in records
            if r.errors or r.headers or r.inputs
        ]
    )


def is_full(records: Sequence[Record], characters: int, count: int, size: int) -> bool:
    """Whether a claim stopped at its own limit."""
    # The database counts bytes, of which a character has up to four.
    return len(records) == count or 4 * characters >= size


class QueueState:
    def __init__(
        self, name: str, batch_size: int, settings: StoredSettings, source: Source = STORE
    ) -> None:
        self.source = source
        self.name = name
        # The queue whose code runs its jobs.
        self.home = name
        self.batch_size = batch_size
        self.settings = settings
        # What this worker's own code declares for the queue.
        self.declared: str | None = None
        # Names that another app has too. Their jobs here may be that app's.
        self.contested: Container[str | None] = ()
        self.due = Due()
        self.served_at = 0.0
        # Until then, middleware would let none of its jobs through.
        self.rests_until = 0.0
        # Its one task or handler, if it has no other.
        self.sole: object = None
        # The codecs that the worker has said it lacks.
        self.lacking: set[str] = set()
        # Runs that are claimed and not yet settled, and how long and large recent ones were.
        self.held = 0
        self.duration = math.inf
        self.job_size = 1
        # How many ready jobs the next admission looks at. It grows while they are being parked.
        self.look = 0
        self._positions: dict[int, int] = {}
        self._head_at = self._soonest_head_at = 0.0

    @property
    def options(self) -> StoredSettings:
        """The settings that its jobs' policies come from."""
        return self.settings

    @property
    def has_rate(self) -> bool:
        return self.settings.limited and self.settings.limits().has_rate

    def claim(
        self, database: Database, worker: int, count: int, size: int
    ) -> tuple[Sequence[Record], int]:
        """Return the jobs, and their size in characters."""
        began = monotonic()
        asked = (worker, self.name, count, size, self.positions(began))
        limited = self.settings.limited
        admission = database.run(admit, *asked, self.look, self.declared) if limited else None
        records = admission.records if admission else database.run(claim, *asked)
        if again := [record for record in records if record.claim > 1]:
            database.run(unique_keys.cancel_superseded, again)
            database.run(progress.attach, self.source, again, checkpoints=True)
        claimed = len(records)
        if any(map(attrgetter("origin"), records)) and any(map(step_inputs.has_inputs, records)):
            records = database.run(step_inputs.attach_within, records, size)
        now, characters = monotonic(), size_of(records)
        more = not admission and (
            len(records) < claimed or is_full(records, characters, count, size)
        )
        self.claimed(records, began, now, more=more)
        if admission:
            self.look = 4 * admission.parked
            self.due.hint(now + admission.again_in)
        return records, characters

    def positions(self, now: float) -> dict[int, int]:
        """Where the next claim resumes, by priority.

        Late commits, retries and hand-backs land behind these. So claims start from the head as
        often as that is cheap, and at least once a second.
        """
        if now >= self._head_at:
            self._positions = {}
        return self._positions

    def look_behind_soon(self) -> None:
        self._head_at = min(self._head_at, self._soonest_head_at)

    def claimed(self, records: Sequence[Record], began: float, now: float, *, more: bool) -> None:
        """Note a claim. `more` says that it stopped at its own limit."""
        from_head = not self._positions
        if from_head:
            self._head_at = now + rest_after(now - began)
            self._soonest_head_at = now + 2 * (now - began)
        latest = dict(map(attrgetter("priority", "id"), records))
        if len(merged := self._positions | latest) <= MOST_POSITIONS:
            self._positions = merged
        self.served_at = now
        if not more:
            self.due.looked(now, again_at=math.inf if from_head else self._head_at)

    def ran(self, mean_duration: float) -> None:
        # Believe bad news at once, and good news by halves.
        if math.isinf(self.duration):
            self.duration = mean_duration
        self.duration = max(mean_duration, (self.duration + mean_duration) / 2)
