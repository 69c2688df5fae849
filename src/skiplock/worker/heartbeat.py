"""Showing that the worker is alive, and learning which of its jobs should stop.

This has a thread and a connection to itself. While a handler keeps the GIL, the companion process
writes the heartbeats instead.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from skiplock.db.connection import StoreConnection
from skiplock.db.database import Database
from skiplock.errors import ConnectionLost, DatabaseBusy, DatabaseError, DatabaseUnavailable
from skiplock.store import workers
from skiplock.store.source import HIDDEN_LEASES, STORE, Source
from skiplock.store.workers import LONGEST_LEASE
from skiplock.worker import log
from skiplock.worker.companion.link import Companion
from skiplock.worker.execution.execution import Execution, Lease, by_source
from skiplock.worker.execution.slots import Slots
from skiplock.worker.maintenance.declarer import Declarer
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

# How many of a pooler's sessions a heartbeat names.
LISTED_BACKENDS = 32
# Behind a pooler, the lease is made this many times longer after it has failed a capped job, up to
# a limit, and for this many of the longer leases.
LENGTHEN_BY = 4
LENGTHENED_FOR = 10


@contextmanager
def _ignoring_trouble_of(source: Source) -> Iterator[None]:
    """Ignore a locked or dropped external queue, which does not mean that the database is down."""
    try:
        yield
    except DatabaseError as error:
        if source is STORE or isinstance(error, ConnectionLost | DatabaseUnavailable):
            raise


class Heartbeat:
    def __init__(
        self,
        shared: Shared,
        database: Database,
        declarer: Declarer,
        slots: Slots,
        companion: Companion,
        status: Callable[[], str],
        on_lost_connection: Callable[[], None],
    ) -> None:
        self._shared, self._settings, self._database = shared, shared.settings, database
        self._declarer, self._slots = declarer, slots
        self._status, self._on_lost_connection = status, on_lost_connection
        self._companion = companion
        # Any thread may change these four, under the lock.
        self._extending = threading.RLock()
        self.lease = Lease(0)
        # When the current unbroken series of beats began, and its latest.
        self._series = (0.0, -math.inf)
        self.has_had_gap = False
        self._lengthened = (self._settings.lease, 0.0)  # A longer lease's length, and until when.

        # Written by the heartbeat's thread alone.
        self._length = self._settings.lease
        self._refused = False
        self.beat_at = -math.inf
        # Behind a pooler: the sessions that recent heartbeats ran in, the latest last.
        self.backends: Sequence[int] = ()
        self.repeater = Repeater("the heartbeat", self._step, self._settings.beat)

    def steady_for(self) -> float:
        """For how many seconds heartbeats have been written with no gap, up to now."""
        now = monotonic()
        self.hear_companion()
        began, latest = self._series
        if now - latest >= self._settings.lease / 2:
            return 0
        return max(0, min(now, latest + self._settings.beat) - began)

    def is_held_up(self) -> bool:
        """Whether heartbeats are late only because the database is locked."""
        return not self._refused and monotonic() - self.beat_at > self._settings.lease * 0.3

    def extend(self, sent: float, length: float) -> float:
        """Extend the lease for a heartbeat that has been stored since `sent`. Return the time."""
        # The clock is read first, since a handler may take the GIL while the companion is heard.
        now = monotonic()
        with self._extending:
            self.hear_companion()
            self._extend(now, sent + length)
        return now

    def hear_companion(self) -> None:
        """Call this before judging the lease, which the companion may have kept."""
        with self._extending:
            for sent, answered in self._companion.beats():
                self._extend(answered, sent + self._settings.lease)
                self._add_to_series(answered)

    def _extend(self, answered: float, until: float) -> None:
        if answered > self.lease.until:  # What was claimed before may have been rescued.
            self.lease = Lease(until)
        else:
            self.lease.until = max(self.lease.until, until)

    def _add_to_series(self, answered: float) -> None:
        began, latest = self._series
        if answered - latest >= self._settings.lease / 2:
            began, self.has_had_gap = answered, self.beat_at > -math.inf
        self._series = began, max(latest, answered)

    def lengthen_lease(self) -> None:
        """Keep a full pooler from interrupting the same capped jobs again and again."""
        if self.backends:
            length = min(self._length * LENGTHEN_BY, LONGEST_LEASE)
            self._lengthened = length, monotonic() + LENGTHENED_FOR * length

    def beat(self) -> None:
        try:
            self._database.run(self._beat)
        finally:
            self._companion.heartbeat_ran()

    async def _beat(self, db: StoreConnection) -> None:
        if backend := await workers.pooled_backend(db):
            others = [each for each in self.backends if each != backend]
            self.backends = [*others, backend][-LISTED_BACKENDS:]
        sent, length = monotonic(), self._next_length()
        if length < self._length:
            with self._extending:  # Now, since the write may go through with its reply lost.
                self.lease.until = min(self.lease.until, sent + length)
        worker = self._shared.id, self._shared.worker.name, length
        digest = self._declarer.manifest.digest
        await workers.beat(db, *worker, self._status(), digest, self.backends)
        answered = self.extend(sent, length)
        with self._extending:
            self._add_to_series(answered)
        self._length, self.beat_at = length, sent

    def _next_length(self) -> float:
        length, until = self._lengthened
        # A capped job that began under the longer lease may need that lease until it ends.
        earlier = [each for each in list(self._slots.running) if 0 < each.began < until]
        if monotonic() < until or any(each.is_capped() for each in earlier):
            return length
        return self._settings.lease

    def _step(self) -> float:
        began = monotonic()
        expired = began > self.lease.until
        try:
            self.beat()
            self._refused = False
            if expired:
                self._shared.wakeups.put(None)
            self._renew_external()
            self._check_claims(began)
        except Exception as error:
            self._refused = not isinstance(error, DatabaseBusy)
            with self._extending:
                self._series = (0.0, -math.inf)
            if isinstance(error, ConnectionLost):
                self._on_lost_connection()
            raise
        return max(0, began + self._settings.beat - monotonic())

    def _renew_external(self) -> None:
        """An external source knows nothing of workers, so each job there has a lease of its own."""
        lease = self._settings.lease
        due = self._shared.in_flight.older_than((HIDDEN_LEASES - 1) * lease * 0.9)
        for source, executions in by_source(due).items():
            if source is not STORE:
                held = [record for each in executions for record in each.records]
                with _ignoring_trouble_of(source):
                    self._database.run_once(source.renew, held, lease)

    def _check_claims(self, now: float) -> None:
        """Interrupt the running jobs that were cancelled, or whose claims are lost."""
        # Most jobs end before it is worth asking about them.
        old = now - self._settings.beat / 4
        running = [each for each in list(self._slots.running) if each.claim.claimed_at < old]
        for source, executions in by_source(running).items():
            ids = [record.id for each in executions for record in each.records]
            with _ignoring_trouble_of(source):
                self._compare(executions, source.runner(self._database)(source.standing, ids))

    def _compare(self, executions: list[Execution], standing: dict[tuple[int, int], bool]) -> None:
        for each in executions:
            if each.interruption or each not in self._slots.running:
                continue
            if why := each.reason_to_stop(standing):
                if why == "lost":
                    log.warning("Lost the claim on %s, so its handler is told to stop.", str(each))
                self._slots.interrupt(each, why)
            else:  # The lease that it was claimed under may have expired.
                each.confirmed_lease = self.lease
