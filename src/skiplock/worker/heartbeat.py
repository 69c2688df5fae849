"""Showing that the worker is alive, and learning which of its jobs should stop.

This has a thread and a connection to itself, so that nothing a handler does can starve it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from skiplock.db.database import Database
from skiplock.errors import ConnectionLost, DatabaseBusy, DatabaseError, DatabaseUnavailable
from skiplock.store import workers
from skiplock.store.source import HIDDEN_LEASES, STORE, Source
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution, Lease, by_source
from skiplock.worker.execution.slots import Slots
from skiplock.worker.maintenance.declarer import Declarer
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater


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
        status: Callable[[], str],
        on_lost_connection: Callable[[], None],
    ) -> None:
        self._shared, self._settings, self._database = shared, shared.settings, database
        self._declarer, self._slots = declarer, slots
        self._status, self._on_lost_connection = status, on_lost_connection
        self.lease = Lease(0)
        self._refused = False
        # When the current unbroken series of beats began, and its latest.
        self._series = (0.0, -math.inf)
        self.repeater = Repeater("the heartbeat", self._step)

    def steady_for(self) -> float:
        """For how many seconds heartbeats have been written with no gap, up to now."""
        began, latest = self._series
        return latest - began if monotonic() - latest < self._settings.lease / 2 else 0

    def is_held_up(self) -> bool:
        """Whether heartbeats are late only because the database is locked."""
        return not self._refused and self.lease.until - monotonic() < self._settings.lease * 0.7

    def beat(self) -> None:
        sent = monotonic()
        worker = self._shared.id, self._shared.worker.name, self._settings.lease
        self._database.run(workers.beat, *worker, self._status(), self._declarer.manifest.digest)
        now = monotonic()
        if now > self.lease.until:  # What was claimed before may have been rescued.
            self.lease = Lease(sent + self._settings.lease)
        else:
            self.lease.until = sent + self._settings.lease
        began, latest = self._series
        self._series = (began if now - latest < self._settings.lease / 2 else now, now)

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
