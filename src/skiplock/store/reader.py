"""One worker's claims from one queue, and where in the queue the next claim resumes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from skiplock.db.database import Database
from skiplock.model.record import Record
from skiplock.store import claimed
from skiplock.store.claim import claim
from skiplock.store.limits.admission import admit
from skiplock.store.polling import rest_after
from skiplock.store.queues import StoredSettings

if TYPE_CHECKING:
    from skiplock.store.source import Source

MOST_POSITIONS = 16


@dataclass(frozen=True)
class Claimant:
    """What a reader knows of the worker that it claims for."""

    id: int
    database: Database
    lease: float
    poll_interval: float
    # Returns the jobs of a source that the worker has held for longer than the given seconds.
    held: Callable[["Source", float], list[Record]]
    is_listening: Callable[[], bool]
    log_warning: Callable[..., None]
    log_error: Callable[[str, BaseException], None]


class Claimed(NamedTuple):
    records: Sequence[Record]
    # In characters.
    size: int
    # By `monotonic()`: when another claim may find more, even with no notification.
    again_at: float
    # No claim should come before this, even with a notification.
    rest_until: float = 0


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


class QueueReader:
    """Reads Skiplock's own tables. Only the claimer's thread uses a reader."""

    def __init__(self, source: "Source", queue: str) -> None:
        self._source = source
        self._queue = queue
        # What the worker's own code declares for the queue.
        self.declared: str | None = None
        # In an external queue that may be another app's: the only tasks whose jobs are claimed.
        self.only_tasks: Sequence[str] | None = None
        # In an external queue: the task that runs a job which names none.
        self.default_task: str | None = None
        # How many ready jobs the next admission looks at. It grows while jobs are being parked.
        self._lookahead = 0
        self._positions: dict[int, int] = {}
        self._head_at = self._soonest_head_at = 0.0

    def claim(self, worker: Claimant, settings: StoredSettings, count: int, size: int) -> Claimed:
        """Claim up to `count` jobs, or about `size` bytes of them."""
        began, database = monotonic(), worker.database
        asked = (worker.id, self._queue, count, size, self._resume_from(began))
        if settings.limited:
            found, again_in, parked = database.run(admit, *asked, self._lookahead, self.declared)
            self._lookahead = 4 * parked
        else:
            found, again_in = database.run(claim, *asked), math.inf
        records = database.run(claimed.load_new, self._source, found, size) if found else found
        now, characters = monotonic(), size_of(records)
        stopped_early = len(records) < len(found) or is_full(records, characters, count, size)
        if stopped_early and not settings.limited:
            again_in = 0
        return Claimed(records, characters, min(now + again_in, self._advance(records, began, now)))

    def is_idle(self, worker: Claimant, settings: StoredSettings) -> bool:
        """False if the queue has work that no poll of Skiplock's own tables would find."""
        return True

    def restart_soon(self) -> None:
        """Start from the head again soon, because jobs have become ready before the positions."""
        self._head_at = min(self._head_at, self._soonest_head_at)

    def _resume_from(self, now: float) -> dict[int, int]:
        """The last id that was claimed at each priority.

        Late commits, retries and handed-back jobs appear before these positions. So claims start
        from the head of the queue as often as that is cheap, and at least once a second.
        """
        if now >= self._head_at:
            self._positions = {}
        return self._positions

    def _advance(self, records: Sequence[Record], began: float, now: float) -> float:
        """Move the positions past a claim. Return when to check the jobs that the claim skipped."""
        if from_head := not self._positions:
            self._head_at = now + rest_after(now - began)
            self._soonest_head_at = now + 2 * (now - began)
        latest = dict(map(attrgetter("priority", "id"), records))
        if len(merged := self._positions | latest) <= MOST_POSITIONS:
            self._positions = merged
        return math.inf if from_head else self._head_at
