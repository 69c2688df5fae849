"""Keeps several worker processes running.

Each child shares a socket with the supervisor. The child writes lines that report whether it
started, and its health. The child stops when it is told to, or when the socket closes because the
supervisor has died.
"""

import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue

import msgspec
from msgspec.structs import replace

from skiplock.cli.runnable import Runnable
from skiplock.cli.signals import STOPS
from skiplock.worker.reporting.health import Health
from skiplock.worker.threads import thread_for

LINK = "SKIPLOCK_SUPERVISOR_FD"
# The status of a worker that stopped for max_jobs or max_memory_mb, and should be replaced.
RETIRED = 75
STARTED, REFUSED, STOP, HURRY = b"+", b"-", b".", b"!"
REPORT_EVERY = 0.5

log = logging.getLogger("skiplock")


@contextmanager
def supervised(*, reports: bool) -> Iterator[Callable[[Runnable], None]]:
    """Serve a child's end of the socket. Call the yielded function with the worker."""
    link = socket.socket(fileno=int(os.environ.pop(LINK)))
    link.set_inheritable(False)
    sending = threading.RLock()
    attached: list[Runnable] = []

    def send(line: bytes) -> None:
        with sending, suppress(OSError):
            link.sendall(line + b"\n")

    def report(worker: Runnable) -> None:
        with sending:  # Otherwise an older report could be sent after a newer one.
            send(msgspec.json.encode(worker.health()))

    def stop(*, hurry: bool) -> None:
        if not attached:
            os._exit(0)  # The child has no job yet, and importing the app may never finish.
        attached[0].stop(hurry=hurry)

    def read_commands() -> None:
        with suppress(OSError):
            while order := link.recv(1):
                stop(hurry=order == HURRY)
        stop(hurry=False)

    def announce(worker: Runnable) -> None:
        if worker.wait_until_started():
            send(STARTED)
        while reports:
            report(worker)
            time.sleep(REPORT_EVERY)

    def attach(worker: Runnable) -> None:
        attached.append(worker)
        thread_for("skiplock link", announce, worker).start()
        if reports:
            at_end.callback(report, worker)

    thread_for("skiplock link", read_commands).start()
    with ExitStack() as at_end:
        try:
            yield attach
        except BaseException:
            send(REFUSED)
            raise


class ChildProcess:
    """One of the worker processes, across its restarts."""

    def __init__(self) -> None:
        self._command = [sys.executable, *sys.orig_argv[1:]]
        self._failures = 0
        self.start_at = 0.0
        self.process: subprocess.Popen[bytes] | None = None
        self.start_report = b""
        # Whether its code has changed since it was started.
        self.outdated = False
        self._report = self._unread = b""
        self._reported_at = math.inf

    def start(self) -> None:
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        with theirs:
            # In its own process group, or Ctrl-C would reach it twice and count as "hurry".
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                env=os.environ | {LINK: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._began = time.monotonic()
        self.start_report, self.outdated = b"", False

    def listen(self) -> None:
        with suppress(OSError):
            while received := self._link.recv(2**16):
                self._unread += received
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            if line in (STARTED, REFUSED):
                self.start_report = self.start_report or line
            else:
                self._report, self._reported_at = line, time.monotonic()

    def health(self, timeout: float) -> Health:
        health = msgspec.json.decode(self._report or b"{}", type=Health)
        silent = time.monotonic() - self._reported_at > timeout
        return replace(health, stalled=True, ready=False) if silent else health

    def stop(self, *, hurry: bool) -> None:
        # Not by signal: a service manager may signal every process, and two would mean "hurry".
        if self.process:
            with suppress(OSError):
                self._link.send(HURRY if hurry else STOP)

    def record_exit(self, status: int) -> None:
        self._link.close()
        self.process = None
        self._report, self._unread, self._reported_at = b"", b"", math.inf
        now = time.monotonic()
        failed_early = status not in (0, RETIRED) and now - self._began < 5 and not self.outdated
        self._failures = self._failures + 1 if failed_early else 0
        self.start_at = now + min(0.1 * (2 ** min(self._failures, 6) - 1), 5)


class Supervisor:
    def __init__(self, count: int, *, lease: float) -> None:
        self._children = [ChildProcess() for _ in range(count)]
        self._timeout = lease + REPORT_EVERY
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._stopping = self._any_started = False
        self._status = 0
        # The counts of workers that have exited, so that no total decreases.
        self._exited = Health()
        self._lock = threading.Lock()

    def health(self) -> Health:
        """Combine the workers' health. One ready worker is enough, since they retire in turn."""
        with self._lock:
            each = [child.health(self._timeout) for child in list(self._children)]
            total = Health.of_all(each, self._exited)
        return replace(total, ready=not self._stopping and any(one.ready for one in each))

    def run(self, *, until_idle: bool, changes: Iterator[list[str]] | None) -> int:
        """Run the workers until a signal or, with `until_idle`, until each has found no work."""
        for number in STOPS:
            signal.signal(number, lambda number, _: self._signals.put(number))
        while self._children:
            for child in list(self._children):
                self._supervise(child, until_idle=until_idle, reloads=changes is not None)
            if changes and (files := next(changes)) and not self._stopping:
                self._reload(files)
            with suppress(Empty):
                self._signals.get(timeout=0.1)
                for child in self._children:
                    child.stop(hurry=self._stopping)
                self._stopping = True
        return self._status

    def _supervise(self, child: ChildProcess, *, until_idle: bool, reloads: bool) -> None:
        if child.process is None:
            if self._stopping:
                self._children.remove(child)
            elif time.monotonic() >= child.start_at:
                child.start()
            return
        pid, status = child.process.pid, child.process.poll()
        child.listen()
        self._any_started = self._any_started or child.start_report == STARTED
        if status is None:
            return
        with self._lock:
            self._exited = Health.of_all([child.health(math.inf)], self._exited)
            child.record_exit(status)
        if self._stopping or child.outdated:
            return
        if reloads and child.start_report != STARTED:
            log.warning("The worker could not start. Waiting for a file to change.")
            child.start_at = math.inf
        elif not self._any_started and child.start_report == REFUSED:
            # No worker has ever started, so restarting would only repeat the mistake.
            self._status = status
            self._signals.put(signal.SIGTERM)
            self._children.remove(child)
        elif until_idle and status == 0:
            self._children.remove(child)
        elif status not in (0, RETIRED):
            log.warning("Worker process %d died (%d). Starting another.", pid, status)

    def _reload(self, files: list[str]) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        log.info("%s%s changed. Reloading.", files[0], more)
        for child in self._children:
            child.outdated, child.start_at = True, 0
            child.stop(hurry=False)
