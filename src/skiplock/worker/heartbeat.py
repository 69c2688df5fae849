"""Showing that the worker is alive, and learning which of its jobs should stop.

This has a thread and a connection to itself, so that nothing a handler does can starve it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from msgspec.structs import replace

from skiplock.db.database import Database
from skiplock.errors import ConnectionLost, DatabaseBusy, DatabaseError, DatabaseUnavailable
from skiplock.store import workers
from skiplock.store.pgmq import read
from skiplock.store.pgmq.source import PgmqSource
from skiplock.store.source import Source
from skiplock.worker import log
from skiplock.worker.claiming.in_flight import InFlight
from skiplock.worker.execution.execution import Execution, Lease, by_source
from skiplock.worker.execution.slots import Slots
from skiplock.worker.settings import Settings
from skiplock.worker.threads import Repeater


@contextmanager
def _apart(source: Source) -> Iterator[None]:
    """A pgmq queue that is locked or dropped says nothing of the database, or of other queues."""
    try:
        yield
    except DatabaseError as error:
        if source.worth_waiting_for or isinstance(error, ConnectionLost | DatabaseUnavailable):
            raise


class Heartbeat:
    def __init__(
        self,
        database: Database,
        worker: tuple[int, str],
        status: Callable[[], str],
        manifest: Callable[[], str],
        settings: Settings,
        slots: Slots,
        in_flight: InFlight,
        on_beat: Callable[[], None],
        on_lost_connection: Callable[[], None],
    ) -> None:
        self._database = database
        self._id, self._name = worker
        self._status = status
        self._manifest = manifest
        self._settings = settings
        self._slots = slots
        self._in_flight = in_flight
        self._on_beat = on_beat
        self._on_lost_connection = on_lost_connection
        self.lease = Lease(0)
        self._refused = False
        # When the current unbroken series of beats began, and its latest.
        self._series = (0.0, -settings.lease)
        self.repeater = Repeater("the heartbeat", self._step)

    def steady_for(self) -> float:
        """How long the database has been seen to take writes, up to now."""
        began, latest = self._series
        return latest - began if monotonic() - latest < self._settings.lease / 2 else 0

    def is_held_up(self) -> bool:
        """Whether it is late, and not for a fault that should cost the worker its jobs."""
        return not self._refused and self.lease.until - monotonic() < self._settings.lease * 0.7

    def beat(self) -> None:
        sent = monotonic()
        about = self._status(), self._manifest()
        self._database.run(workers.beat, self._id, self._name, self._settings.lease, *about)
        now = monotonic()
        if now > self.lease.until:  # What was claimed before may have been rescued.
            self.lease = Lease(sent + self._settings.lease)
        else:
            self.lease.until = sent + self._settings.lease
        began, latest = self._series
        self._series = (began if now - latest < self._settings.lease / 2 else now, now)

    def _step(self) -> float:
        began = monotonic()
        lapsed = began > self.lease.until
        try:
            self.beat()
            self._refused = False
            if lapsed:
                self._on_beat()
            self._keep_hidden(began)
            self._check_claims(began)
        except Exception as error:
            self._refused = not isinstance(error, DatabaseBusy)
            self._series = (0.0, -self._settings.lease)
            if isinstance(error, ConnectionLost):
                self._on_lost_connection()
            raise
        return max(0, began + self._settings.beat - monotonic())

    def _keep_hidden(self, now: float) -> None:
        """pgmq knows nothing of workers, so each message has to stay hidden for another lease."""
        lease, hide_for = self._settings.lease, self._settings.hide_for
        old = now - (hide_for - lease) * 0.9
        executions = [
            execution
            for execution in self._in_flight.executions()
            if execution.claim.claimed_at < old
        ]
        for source, alike in by_source(executions).items():
            if isinstance(source, PgmqSource):
                held = [record for execution in alike for record in execution.records]
                with _apart(source):
                    self._database.run_once(read.renew, source.tables, held, lease, hide_for)

    def _check_claims(self, now: float) -> None:
        # Most jobs end before it is worth asking about them.
        old = now - self._settings.beat / 4
        executions = [
            execution for execution in list(self._slots.running) if execution.claim.claimed_at < old
        ]
        for source, alike in by_source(executions).items():
            ids = [record.id for execution in alike for record in execution.records]
            with _apart(source):
                self._compare(alike, source.runner(self._database)(source.standing, ids))

    def _compare(self, executions: list[Execution], standing: dict[tuple[int, int], bool]) -> None:
        for execution in executions:
            if execution.interruption or execution not in self._slots.running:
                continue
            if why := execution.verdict(standing):
                if why == "lost":
                    log.warning(
                        "Lost the claim on %s, so its handler is told to stop.", str(execution)
                    )
                self._slots.interrupt(execution, why)
            elif execution.claim.lease is not self.lease:  # It has outlived a lapse.
                execution.claim = replace(execution.claim, lease=self.lease)
