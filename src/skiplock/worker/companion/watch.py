"""The companion's program. It imports almost nothing until its worker is late or dead.

It is run by its path, without `site`. The worker writes lines of ASCII to its standard input:

    setup HEX                     a pickled `CompanionSetup`
    expect LATE_AT HUNG_AT        when to start beating for the worker, and when to give up

Times are by `monotonic()`, which all processes share. HUNG_AT is 0 if the worker holds no job.
"""

import os
import select
import signal
import sys
from time import monotonic, sleep

TYPE_CHECKING = False  # Importing `typing` would double the time that this program takes to start.
if TYPE_CHECKING:
    from skiplock.worker.companion.reporter import WorkerReporter


class WorkerWatch:
    def __init__(self, worker_pid: int, beat: float, path: list[str]) -> None:
        self._worker_pid, self._beat, self._path = worker_pid, beat, path
        # Not if the worker has died already, or if the interpreter was started by a script.
        self._is_child = os.getppid() == worker_pid
        self._unread = self._setup = b""
        self._late_at = self._hung_at = 0.0
        self._reporter: WorkerReporter | None = None

    def run(self) -> None:
        act_at = 0.0
        while self._read(until=max(self._late_at, act_at) if self._hung_at else None):
            if self._hung_at and (now := monotonic()) >= max(self._late_at, act_at):
                act_at = now + self._beat
                self._loaded().beat(self._late_at, self._hung_at)
            elif self._reporter and monotonic() > act_at + 2 * self._beat:
                self._reporter.close()
        # The pipe closes just before the process ends. An application may also have closed it.
        give_up = monotonic() + 2
        while self._worker_exists() and monotonic() < give_up:
            sleep(0.01)
        if self._hung_at and not self._worker_exists():
            self._loaded().report_death()

    def _read(self, *, until: float | None) -> bool:
        """Take in what the worker has written, and return whether more may come."""
        # A process that the worker forked may hold the pipe open, so the wait is bounded.
        timeout = self._beat if until is None else min(max(0, until - monotonic()), self._beat)
        while select.select([0], [], [], timeout)[0]:
            if not (data := os.read(0, 2**16)):
                return False
            *lines, self._unread = (self._unread + data).split(b"\n")
            for kind, *values in map(bytes.split, lines):
                if kind == b"setup":
                    self._setup = bytes.fromhex(values[0].decode())
                else:
                    self._late_at, self._hung_at = map(float, values)
            timeout = 0
        return not self._is_child or self._worker_exists()

    def _worker_exists(self) -> bool:
        if self._is_child:
            return os.getppid() == self._worker_pid
        return self._loaded().worker_exists()

    def _loaded(self) -> "WorkerReporter":
        if self._reporter is None:
            import site

            site.main()  # For the import hooks of editable installs.
            sys.path[:] = self._path
            from skiplock.worker.companion.reporter import WorkerReporter

            self._reporter = WorkerReporter(self._worker_pid)
        self._reporter.set_up(self._setup)
        return self._reporter


if __name__ == "__main__":
    # A service manager signals every process, but it is for the worker to end this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.set_blocking(1, False)
    WorkerWatch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]).run()
