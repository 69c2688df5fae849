"""A pgmq queue, as one worker sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from skiplock.db.connection import StoreConnection
from skiplock.db.database import Database
from skiplock.errors import ConnectionLost, DatabaseError, DatabaseUnavailable, SchemaError
from skiplock.model.record import Record, origin_of
from skiplock.store import progress
from skiplock.store.pgmq import install, read
from skiplock.store.pgmq.read import Terms
from skiplock.store.pgmq.source import PgmqSource
from skiplock.store.queues import StoredSettings
from skiplock.worker import log
from skiplock.worker.claiming.queue_state import QueueState, is_full, size_of
from skiplock.worker.settings import Settings

# How many of an ordered queue's first messages a claim reads, unless it is time to read all.
DEPTH = 2_000


@dataclass(frozen=True)
class Surroundings:
    id: int
    settings: Settings
    # The ids that it has held on a line for long.
    held: Callable[[QueueState], list[int]]
    # Whether the worker has been in touch for long enough to take a silent reader for dead.
    may_rescue: Callable[[], bool]
    is_listening: Callable[[], bool]


class PgmqState(QueueState):
    source: PgmqSource

    def __init__(
        self, source: PgmqSource, batch_size: int, settings: StoredSettings, worker: Surroundings
    ) -> None:
        super().__init__(source.tables.queue, batch_size, settings, source)
        self._worker = worker
        # Where the queue may be someone else's: the only tasks whose messages are read.
        self.guest_tasks: Sequence[str] | None = None
        # What runs a message that names no task.
        self.usual_task: str | None = None
        self._backlog = False
        self._whole_at = self._inspect_at = 0.0
        self._notifies: bool | None = None
        self._complaint: str | None = None

    def claim(
        self, database: Database, worker: int, count: int, size: int
    ) -> tuple[list[Record], int]:
        try:
            records, characters = self._claim(database, count, size)
        except (ConnectionLost, DatabaseUnavailable):
            raise
        except DatabaseError as error:
            # It has tables and rights of its own, so its trouble must not hold up other queues.
            error = self.source.tables.missing() if isinstance(error, SchemaError) else error
            if self._complaint != str(error):
                log.error(f"This worker cannot read the pgmq queue {self.name!r}", error)
            self._complaint, self.due.at = str(error), monotonic() + 1
            return [], 0
        self._complaint = None
        if self.usual_task:
            for record in records:
                if not (record.task or (record.origin and origin_of(record.origin).queues)):
                    record.task = self.usual_task
        return records, characters

    def _claim(self, database: Database, count: int, size: int) -> tuple[list[Record], int]:
        began, tables, terms = monotonic(), self.source.tables, self._terms()
        ordered = self.settings.limits().ordered
        among: Sequence[int] | int
        wait = None
        if self._backlog and not ordered and (resume := self.positions(began)):
            among = resume[0]
        else:
            self._positions = {}
            among, wait = database.run_once(read.look, tables, terms)
            # With more than it saw, only the primary key leads to the oldest.
            self._backlog = len(among) == read.LOOK and terms.tasks is None
            among = 0 if self._backlog else among
        asked = count, size, self._worker.settings.hide_for
        records: list[Record] | None = []
        if among != [] and ordered:
            records = database.run_once(self._claim_heads, terms, *asked)
        elif among != []:
            records = database.run_once(read.claim, tables, terms, among, *asked)
        if again := [
            record for record in records or () if record.times_claimed > 1 or record.origin
        ]:
            database.run(progress.attach, self.source, again, checkpoints=True)
        now, characters = monotonic(), size_of(records or ())
        # jsonb has up to twice as many bytes for a character as text has.
        full = is_full(records or (), 2 * characters, count, size)
        # What was resumed past may have become visible since.
        more, self._backlog = full or bool(self._positions), self._backlog and full
        self.claimed(records or (), began, now, more=more)
        if not more:
            soonest = 0.005 if records is None else math.inf if wait is None else max(wait, 0.005)
            self.due.hint(now + min(soonest, self._poll_interval(database)))
            if terms.tasks is not None and not records:
                self.rests_until = now + 20 * (now - began)  # It has read past all of the others'.
        return records or [], characters

    async def _claim_heads(
        self, db: StoreConnection, terms: Terms, count: int, size: int, hide_for: float
    ) -> list[Record] | None:
        """None if it is another worker's turn."""
        tables = self.source.tables
        async with db.transaction():
            if not await read.take_turn(db, tables):
                return None
            ids = await read.heads(db, tables, terms, DEPTH)
            if len(ids) < count and (began := monotonic()) >= self._whole_at:
                near, ids = ids, await read.heads(db, tables, terms, None)
                self._whole_at = began + (10 if near else 2) * (monotonic() - began)
            return await read.claim(db, tables, terms, ids, count, size, hide_for) if ids else []

    def _terms(self) -> Terms:
        worker = self._worker
        return Terms(worker.id, worker.held(self), worker.may_rescue(), self.guest_tasks)

    def _poll_interval(self, database: Database) -> float:
        options, usual = self.source.options, self._worker.settings.poll_interval
        if options.notify and monotonic() >= self._inspect_at:
            self._inspect(database)
        if self.guest_tasks is not None or (self._notifies and self._worker.is_listening()):
            return max(usual, options.poll_interval)
        return options.poll_interval

    def _inspect(self, database: Database) -> None:
        self._inspect_at = monotonic() + self._worker.settings.lease
        try:
            notifies = database.run_once(install.notifies, self.source.tables)
        except DatabaseError:  # The claim that was just made must not be lost over this.
            notifies = False
        if not notifies and self._notifies is not False:
            log.warning(
                "The pgmq queue %r has no working insert trigger, so it is polled. migrate() sets "
                "one up, unless the queue was made with capitals in its name.",
                self.name,
            )
        self._notifies = notifies

    def is_quiet(self, database: Database) -> bool:
        """Whether no message is running anywhere, or could be claimed."""
        return self._complaint is None and database.run_once(self._is_quiet)

    async def _is_quiet(self, db: StoreConnection) -> bool:
        tables, terms = self.source.tables, self._terms()._replace(rescuing=True)
        if await read.any_running(db, tables, terms, or_abandoned=not self.settings.paused):
            return False
        if self.settings.paused:
            return True
        if self.settings.limits().ordered:
            return not await read.heads(db, tables, terms, None)
        return not (await read.look(db, tables, terms))[0]
