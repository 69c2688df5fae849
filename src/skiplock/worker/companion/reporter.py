"""What the companion does when its worker is late or dead."""

import os
import pickle
from contextlib import suppress
from time import monotonic

import psutil

from skiplock.db.database import Database
from skiplock.db.dialects import DIALECTS
from skiplock.db.drivers.driver import Target
from skiplock.errors import DatabaseError
from skiplock.store import activity, workers
from skiplock.worker.companion.protocol import BEAT, CompanionSetup
from skiplock.worker.sqlite_liveness import SqliteLiveness

_NOT_RUNNING = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE


class WorkerReporter:
    def __init__(self, worker_pid: int) -> None:
        self._worker_pid = worker_pid
        self._pickled = b""

    def set_up(self, pickled: bytes) -> None:
        if pickled == self._pickled:
            return
        self._pickled = pickled
        setup: CompanionSetup = pickle.loads(pickled)
        dialect = DIALECTS[setup.address.kind](setup.schema, setup.prefix)
        target = Target(setup.address, dialect, setup.password)
        self._setup, self._liveness = setup, SqliteLiveness(setup.address)
        self._database = Database(target, size=1, deadline=max(1, setup.lease / 3))

    def beat(self, late_at: float, hung_at: float) -> bytes:
        """Write a heartbeat, unless the worker is stopped or all of its jobs count as hung.

        Return what to tell the worker, which is nothing if no heartbeat was written.
        """
        setup, sent = self._setup, monotonic()
        with suppress(DatabaseError, psutil.Error, OSError):
            worker = psutil.Process(self._worker_pid)
            if worker.status() in _NOT_RUNNING:
                return b""
            if sent > hung_at:
                if setup.is_supervised and sent > late_at + setup.lease:
                    worker.kill()
            # On SQLite, a file needs no write lock, which the worker itself may be holding.
            elif self._liveness.signal(setup.worker) or self._beat_in_database():
                return BEAT.pack(sent, monotonic())
        return b""

    def _beat_in_database(self) -> bool:
        return self._has_database() and self._database.run(workers.beat_for, self._setup.worker)

    def worker_exists(self) -> bool:
        """A process that has ended does not count, even if its parent has yet to wait for it."""
        try:
            return psutil.Process(self._worker_pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return not isinstance(error, psutil.NoSuchProcess)

    def report_death(self) -> None:
        if self._has_database():
            with suppress(DatabaseError):  # Then its jobs are rescued when its lease runs out.
                how = "Its process ended without stopping the worker."
                self._database.run(activity.note_death, self._setup.worker, how)
                self._database.run(workers.leave, self._setup.worker)
            self._liveness.forget(self._setup.worker)
            self.close()

    def _has_database(self) -> bool:
        """Connecting would create an SQLite file that has been deleted."""
        path = self._setup.address.params.get("path")
        return not path or os.path.exists(path)

    def close(self) -> None:
        self._database.close()
