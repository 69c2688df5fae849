"""Worker processes, each started again when it ends."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from time import monotonic

import skiplock
from tests.support import on_pgmq

ROOT = Path(__file__).parents[2]
SOURCE = Path(skiplock.__file__).parents[1]
# The default grace, and time to unwind.
LONGEST_STOP = 40
# Remembers the last pid it was told. Its input ends only if the soak was killed.
WATCHDOG = 'while read -r line; do pid=$line; done; [ -n "$pid" ] && kill -9 "$pid"'


class Post:
    """One place in the fleet, and whichever process holds it now."""

    def __init__(
        self, number, url, options, record, pgmq_queues, *, app="tests.soak.app", within=nullcontext
    ):
        """Each process is started inside `within()`."""
        self.number = number
        self.process = None
        self.pids = set()
        self._command = [sys.executable, "-m", "skiplock", "worker", app, *options]
        self._within = within
        self._url = url
        self._record = record
        self._pgmq_queues = pgmq_queues
        self._starts = 0
        self._start_at = 0
        # Held by a fault, so that no worker is told to stop while it is frozen.
        self.lock = threading.Lock()
        self._watchdog = subprocess.Popen(
            ["sh", "-c", WATCHDOG], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def keep_filled(self):
        if self.process and self.process.poll() is not None:
            status = self.process.returncode
            how = f"status {status}" if "runs up to" in self._log.read_text() else "never connected"
            self._record.note("exit", self.process.pid, how)
            self._watchdog.stdin.write(b"\n")
            self.process = None
        # A worker that cannot connect exits at once, so do not spin.
        if not self.process and monotonic() > self._start_at:
            self._start_at = monotonic() + 3
            self._start()

    def _start(self):
        self._starts += 1
        path = self._record.path
        environment = {"SKIPLOCK_URL": self._url, "RECORD": str(path), "PYTHONPATH": str(SOURCE)}
        environment[on_pgmq.VARIABLE] = " ".join(self._pgmq_queues)
        self._log = path.with_name(f"worker{self.number}-{self._starts:03}.log")
        with self._log.open("w") as log, self._within():
            self.process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._watchdog.stdin.write(b"%d\n" % self.process.pid)
        self.pids.add(self.process.pid)

    def upset(self, how):
        """Note a fault that may excuse something, and return the worker's process."""
        if process := self.process:
            self._record.note("upset", process.pid, how)
        return process

    def await_stop(self, process):
        with suppress(subprocess.TimeoutExpired):
            return process.wait(LONGEST_STOP)
        self._record.note("would_not_stop", process.pid)
        return process.kill()

    def close(self):
        if self.process:
            self.process.kill()  # Its children follow by themselves.
            self.process.wait()
        self._watchdog.kill()
        self._watchdog.wait()
        self._watchdog.stdin.close()
