"""One worker's claims from one pgmq queue."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from skiplock.db.connection import StoreConnection
from skiplock.errors import ConnectionLost, DatabaseError, DatabaseUnavailable, SchemaError
from skiplock.model.record import Record, origin_of
from skiplock.store import claimed
from skiplock.store.pgmq import install, read
from skiplock.store.pgmq.read import ClaimFilter
from skiplock.store.queues import StoredSettings
from skiplock.store.reader import Claimant, Claimed, QueueReader, is_full, size_of
from skiplock.store.source import HIDDEN_LEASES

if TYPE_CHECKING:
    from skiplock.store.pgmq.source import PgmqSource

# How many of an ordered queue's first messages a claim reads, unless it is time to read all.
DEPTH = 2_000


class PgmqReader(QueueReader):
    def __init__(self, source: "PgmqSource", queue: str) -> None:
        super().__init__(source, queue)
        self._tables, self._options = source.tables, source.options
        self._backlog = False
        self._full_scan_at = self._inspect_at = 0.0
        self._notifies: bool | None = None
        self._last_error: str | None = None

    def claim(self, worker: Claimant, settings: StoredSettings, count: int, size: int) -> Claimed:
        try:
            found = self._claim(worker, settings.limits().ordered, count, size)
        except (ConnectionLost, DatabaseUnavailable):
            raise
        except DatabaseError as error:
            # The queue has its own tables and privileges, so this error must not block other
            # queues.
            error = self._tables.explain(error) if isinstance(error, SchemaError) else error
            if self._last_error != str(error):
                what = f"This worker cannot read the pgmq queue {self._queue!r}"
                worker.log_error(what, error)
            self._last_error = str(error)
            return Claimed([], 0, monotonic() + 1)
        self._last_error = None
        if self.default_task:
            for record in found.records:
                if not (record.task or (record.origin and origin_of(record.origin).queues)):
                    record.task = self.default_task
        return found

    def _claim(self, worker: Claimant, ordered: bool, count: int, size: int) -> Claimed:
        began, terms, database = monotonic(), self._terms(worker), worker.database
        limits = count, size, worker.lease * HIDDEN_LEASES
        among: Sequence[int] | int
        wait = None
        if self._backlog and not ordered and (resume := self._resume_from(began)):
            among = resume[0]
        else:
            self._positions = {}
            among, wait = database.run_once(read.look, self._tables, terms)
            # If more messages are visible than were read, only the primary key finds the oldest.
            self._backlog = len(among) == read.LOOK and terms.tasks is None
            among = 0 if self._backlog else among
        found: list[Record] | None = []
        if among != [] and ordered:
            found = database.run_once(self._claim_heads, terms, *limits)
        elif among != []:
            found = database.run_once(read.claim, self._tables, terms, among, *limits)
        records = database.run(claimed.load, self._source, found, size) if found else []
        now, characters = monotonic(), size_of(records)
        # jsonb has up to twice as many bytes for a character as text has.
        full = is_full(records, 2 * characters, count, size)
        # A message that this claim resumed past may have become visible since.
        more, self._backlog = full or bool(self._positions), self._backlog and full
        self._advance(records, began, now)
        if more:
            return Claimed(records, characters, now)
        soonest = 0.005 if found is None else math.inf if wait is None else max(wait, 0.005)
        # A claim for only some tasks has read past all of the other tasks' messages, so it rests.
        rest_until = now + 20 * (now - began) if terms.tasks is not None and not records else 0
        again_at = now + min(soonest, self._poll_interval(worker))
        return Claimed(records, characters, again_at, rest_until)

    async def _claim_heads(
        self, db: StoreConnection, terms: ClaimFilter, count: int, size: int, hide_for: float
    ) -> list[Record] | None:
        """Claim the first message of each group. Return None if another worker has the lock."""
        tables = self._tables
        async with db.transaction():
            if not await read.take_turn(db, tables):
                return None
            ids = await read.heads(db, tables, terms, DEPTH)
            if len(ids) < count and (began := monotonic()) >= self._full_scan_at:
                near, ids = ids, await read.heads(db, tables, terms, None)
                self._full_scan_at = began + (10 if near else 2) * (monotonic() - began)
            return await read.claim(db, tables, terms, ids, count, size, hide_for) if ids else []

    def _terms(self, worker: Claimant) -> ClaimFilter:
        held = [each.id for each in worker.held(self._source, worker.lease / 2)]
        return ClaimFilter(worker.id, held, self.only_tasks)

    def _poll_interval(self, worker: Claimant) -> float:
        options, usual = self._options, worker.poll_interval
        if options.notify and monotonic() >= self._inspect_at:
            self._inspect(worker)
        if self.only_tasks is not None or (self._notifies and worker.is_listening()):
            return max(usual, options.poll_interval)
        return options.poll_interval

    def _inspect(self, worker: Claimant) -> None:
        self._inspect_at = monotonic() + worker.lease
        try:
            notifies = worker.database.run_once(install.notifies, self._tables)
        except DatabaseError:  # This error must not lose the claim that was just made.
            notifies = False
        if not notifies and self._notifies is not False:
            worker.log_warning(
                "The pgmq queue %r has no working insert trigger, so it is polled. migrate() sets "
                "one up, unless the queue was made with capitals in its name.",
                self._queue,
            )
        self._notifies = notifies

    def is_idle(self, worker: Claimant, settings: StoredSettings) -> bool:
        """Whether no message is running anywhere, and no message could be claimed."""
        terms = self._terms(worker)
        return self._last_error is None and worker.database.run_once(self._is_idle, terms, settings)

    async def _is_idle(
        self, db: StoreConnection, terms: ClaimFilter, settings: StoredSettings
    ) -> bool:
        tables = self._tables
        if await read.any_running(db, tables, terms, or_abandoned=not settings.paused):
            return False
        if settings.paused:
            return True
        if settings.limits().ordered:
            return not await read.heads(db, tables, terms, None)
        return not (await read.look(db, tables, terms))[0]
