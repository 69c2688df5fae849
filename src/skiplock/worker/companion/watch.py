"""The companion's program. It imports almost nothing until its worker is late or dead.

It is run by its path, without `site`. The worker sends it lines of ASCII:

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

if sys.platform == "win32":
    import socket

    class WorkerSocket:
        def __init__(self) -> None:
            self._socket = socket.socket(fileno=int(os.environ["SKIPLOCK_COMPANION_SOCKET"]))
            self._socket.setblocking(False)
            self.fileno, self.send = self._socket.fileno, self._socket.send

        def receive(self) -> bytes:
            try:
                return self._socket.recv(2**16)
            except ConnectionError:  # Windows resets the connections of a process that is killed.
                return b""

    WorkerEnd = WorkerSocket

else:

    class WorkerPipes:
        def __init__(self) -> None:
            os.set_blocking(1, False)

        def fileno(self) -> int:
            return 0

        def send(self, data: bytes) -> int:
            return os.write(1, data)

        def receive(self) -> bytes:
            return os.read(0, 2**16)

    WorkerEnd = WorkerPipes


class WorkerWatch:
    def __init__(self, worker_pid: int, beat: float, path: list[str]) -> None:
        self._worker_pid, self._beat, self._path = worker_pid, beat, path
        # Not if the worker has died already, or if the interpreter was started by a script.
        # On Windows, a process keeps its parent's id after the parent has died.
        self._is_child = sys.platform != "win32" and os.getppid() == worker_pid
        self._end = WorkerEnd()
        self._unread = self._unsent = self._setup = b""
        self._late_at = self._hung_at = 0.0
        self._reporter: WorkerReporter | None = None

    def run(self) -> None:
        act_at = 0.0
        while self._read(until=max(self._late_at, act_at) if self._hung_at else None):
            if self._hung_at and (now := monotonic()) >= max(self._late_at, act_at):
                act_at = now + self._beat
                self._send(self._loaded().beat(self._late_at, self._hung_at))
            elif self._reporter and monotonic() > act_at + 2 * self._beat:
                self._reporter.close()
        # The connection closes just before the process ends, or if the application closes it.
        give_up = monotonic() + 2
        while self._worker_exists() and monotonic() < give_up:
            sleep(0.01)
        if self._hung_at and not self._worker_exists():
            self._loaded().report_death()

    def _read(self, *, until: float | None) -> bool:
        """Take in what the worker has written, and return whether more may come."""
        # A process that the worker forked may hold the pipe open, so the wait is bounded.
        timeout = self._beat if until is None else min(max(0, until - monotonic()), self._beat)
        while select.select([self._end], [], [], timeout)[0]:
            if not (data := self._end.receive()):
                return False
            *lines, self._unread = (self._unread + data).split(b"\n")
            for kind, *values in map(bytes.split, lines):
                if kind == b"setup":
                    self._setup = bytes.fromhex(values[0].decode())
                else:
                    self._late_at, self._hung_at = map(float, values)
            timeout = 0
        return not self._is_child or self._worker_exists()

    def _send(self, beat: bytes) -> None:
        """A socket may take part of a beat. A beat for which there is no room is dropped."""
        data = self._unsent + beat
        try:
            self._unsent = data[self._end.send(data) :]
        except OSError:
            return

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
    WorkerWatch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]).run()
