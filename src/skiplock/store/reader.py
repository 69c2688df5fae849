"""One worker's claims from one queue, and where in the queue the next claim resumes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from skiplock.db.database import Database
from skiplock.model.limits import Limits
from skiplock.model.record import Record
from skiplock.store import claimed
from skiplock.store.claim import claim
from skiplock.store.limits.admission import Admitted, Request, admit
from skiplock.store.polling import rest_after
from skiplock.store.queues import StoredSettings

if TYPE_CHECKING:
    from skiplock.store.source import Source

MOST_POSITIONS = 16
# The least seconds between checks for a limiter's slot, which another worker frees unannounced.
LIMITER_POLL_SECONDS = 0.1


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
    # Whether any of the jobs is under a rate, and so should start at once.
    has_rate: bool = False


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
        self.declared_limiters: Mapping[str, str | None] = {}
        self.lacks_keys: Callable[[Record], bool] = lambda job: False
        # Whether the queue's jobs may have limiters, so that every claim goes through admission.
        self.expects_limiters = False
        # How many jobs the worker can start at once, as of the next claim.
        self.at_once: float = math.inf
        # What the last admission found. Other threads read the limits of the limiters that it met.
        self.needs_slot = self.awaits_limiter = self.is_contended = False
        self.limiters: Mapping[str, Limits] = {}
        # If the last admission claimed nothing: when a rate or a pause next lets a job start.
        self.opens_at = 0.0
        # In an external queue that may be another app's: the only tasks whose jobs are claimed.
        self.only_tasks: Sequence[str] | None = None
        # In an external queue: the task that runs a job which names none.
        self.default_task: str | None = None
        # See `Admitted.lookahead`.
        self._lookahead = 0
        self._positions: dict[int, int] = {}
        self._head_at = self._soonest_head_at = 0.0

    def claim(self, worker: Claimant, settings: StoredSettings, count: int, size: int) -> Claimed:
        """Claim up to `count` jobs, or about `size` bytes of them."""
        began, database = monotonic(), worker.database
        asked = (worker.id, self._queue, count, size, self._resume_from(began))
        if admits := self.admits(settings):
            declared = self.declared, self.declared_limiters, self.is_contended, self.lacks_keys
            admitted = database.run(
                admit, Request(*asked, self._lookahead, self.at_once, *declared)
            )
        else:
            admitted = Admitted(database.run(claim, *asked))
        found, again_in = admitted.records, self._note(admitted, monotonic() - began)
        records = database.run(claimed.load_new, self._source, found, size) if found else found
        now, characters = monotonic(), size_of(records)
        stopped_early = len(records) < len(found) or is_full(records, characters, count, size)
        if stopped_early and not admits:
            again_in = 0
        again_at = min(now + again_in, self._advance(records, began, now))
        return Claimed(records, characters, again_at, has_rate=admitted.has_rate)

    def admits(self, settings: StoredSettings) -> bool:
        return settings.limited or self.expects_limiters

    def _note(self, admitted: Admitted, took: float) -> float:
        """Remember what an admission found, and return the seconds until the next."""
        self._lookahead, self.is_contended = admitted.lookahead, admitted.is_contended
        self.needs_slot, self.awaits_limiter = admitted.needs_slot, admitted.awaits_limiter
        is_held = not admitted.records and admitted.again_in < math.inf
        self.opens_at = monotonic() + admitted.again_in if is_held else 0
        if admitted.limiters:
            self.limiters, self.expects_limiters = {**self.limiters, **admitted.limiters}, True
        if admitted.awaits_limiter:
            return min(admitted.again_in, max(LIMITER_POLL_SECONDS, rest_after(took)))
        return admitted.again_in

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
