"""The worker's side of its companion: starting it, and telling it when to write heartbeats."""

import math
import os
import pickle
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from skiplock.worker import log
from skiplock.worker.companion.channels import Channel
from skiplock.worker.companion.protocol import BEAT, CompanionSetup
from skiplock.worker.execution.execution import Execution
from skiplock.worker.hosting import hosting
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

# Seconds between calls of a function that gives the password, since a token may expire.
PASSWORD_EVERY = 60
# The most seconds for which the GIL may be held at a time, whatever the jobs' timeouts.
LONGEST_HOLD = 3600
_PROGRAM = str(Path(__file__).with_name("watch.py"))


class Companion:
    """Any thread may call these methods.

    The process starts with the first job that is likely to keep the GIL: a plain `def`, a job that
    was rescued, or any job once the worker has stalled. So a worker of async jobs has none.
    """

    def __init__(self, shared: Shared) -> None:
        self._id, self._settings, self._in_flight = shared.id, shared.settings, shared.in_flight
        self._target, self._is_supervised = shared.database.target, hosting.get() == "supervised"
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        self._unread = b""
        self._may_start = shared.client.connector.features.child_processes
        self._is_wanted = False
        self._password: str | None = None
        self._late_at = self._hung_at = 0.0
        self._start_at = self._started_at = -math.inf
        # A function that gives the password may be slow, so it gets a thread of its own.
        reader = Repeater("reading the password", self._read_password)
        self.repeaters = [reader] if callable(self._target.password) and self._may_start else []

    def want(self) -> None:
        self._is_wanted = True

    def cover(self, samples: Sequence[Execution]) -> None:
        """Call this for a claim once its executions are in flight, and before any starts."""
        if not self._is_wanted:
            if not any(each.definition.on_thread or each.records[0].rescues for each in samples):
                return
            self._is_wanted = True
        now = monotonic()
        hung_at = self._all_hung_at((now, each.policy.timeout) for each in samples)
        with self._lock:
            # Not for every claim: a time that is up to a beat early is within the lease's margin.
            if hung_at > self._hung_at + self._settings.beat or (hung_at and not self._channel):
                self._tell(max(hung_at, self._hung_at))

    def heartbeat_ran(self) -> None:
        """The worker's own heartbeat is not held up, whether or not it could write."""
        settings = self._settings
        with self._lock:
            now = monotonic()
            self._late_at = now + settings.beat + settings.lease / 5
            if self._is_wanted:
                held = self._in_flight.older_than(0)
                timers = [
                    (e.began if e.phase == "running" else now, e.policy.timeout) for e in held
                ]
                self._tell(self._all_hung_at(timers))

    def _all_hung_at(self, timers: Iterable[tuple[float, float | None]]) -> float:
        """When the last of these jobs would count as hung, or 0 if there is none.

        Not the first, since there is no telling which job has the GIL, or which has ended since.
        """
        ends = [began + (timeout or math.inf) + self._settings.lease for began, timeout in timers]
        return min(max(ends, default=0), monotonic() + LONGEST_HOLD)

    def beats(self) -> list[tuple[float, float]]:
        """When each heartbeat that the companion has newly written was sent, and answered."""
        with self._lock:
            if not self._channel:
                return []
            data = self._unread + self._channel.receive(BEAT.size * 4096)
            whole = len(data) - len(data) % BEAT.size
            self._unread = data[whole:]
            return list(BEAT.iter_unpack(data[:whole]))

    def close(self) -> None:
        with self._lock:
            self._may_start = False
            self._end()

    def _tell(self, hung_at: float) -> None:
        self._hung_at = hung_at
        line = f"expect {self._late_at} {hung_at}"
        if not self._send(line) and hung_at and self._start():
            self._send(line)

    def _send(self, line: str) -> bool:
        if not (channel := self._channel):
            return False
        data = f"{line}\n".encode()
        with suppress(OSError):
            if channel.process.poll() is None and channel.send(data) == len(data):
                return True
        log.warning("The worker's companion process has ended or is stuck. Starting another.")
        self._end()
        return False

    def _start(self) -> bool:
        if not self._may_start or (now := monotonic()) < self._start_at:
            return False
        # A process that keeps dying is started at most twice in a lease.
        self._start_at, self._started_at = self._started_at + self._settings.lease, now
        try:
            setup = self._setup()
            arguments = str(os.getpid()), str(self._settings.beat), *map(os.path.abspath, sys.path)
            self._channel = Channel([_interpreter(), "-S", "-P", _PROGRAM, *arguments])
        except Exception as error:
            self._start_at = now + 30 * self._settings.lease
            log.error("The companion process cannot start, so no job may keep the GIL long", error)
            return False
        return self._send(setup)

    def _end(self) -> None:
        if channel := self._channel:
            self._channel, self._unread = None, b""
            channel.close()

    def _setup(self) -> str:
        target, dialect = self._target, self._target.dialect
        password = self._password if callable(target.password) else target.password
        place = target.address, dialect.schema, dialect.prefix
        setup = CompanionSetup(
            self._id, self._settings.lease, *place, password, self._is_supervised
        )
        return f"setup {pickle.dumps(setup).hex()}"

    def _read_password(self) -> float:
        self._password = self._target.params()["password"]
        with self._lock:
            self._send(self._setup())
        return PASSWORD_EVERY


def _interpreter() -> str:
    # Under uWSGI or in a frozen application, this program is not Python.
    if getattr(sys, "frozen", False) or not Path(sys.executable).name.lower().startswith("py"):
        raise OSError(f"sys.executable is {sys.executable!r}, which is not a Python interpreter.")
    return sys.executable
