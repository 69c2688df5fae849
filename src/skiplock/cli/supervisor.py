"""Keeping several worker processes running.

Each child shares a socket with the supervisor. It says, a line at a time, whether it could start
and how it is doing. It stops when it is told to, or when the socket closes because the supervisor
has died.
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
# The status of a worker that stopped for max_jobs or max_memory_mb, and wants a successor.
RETIRED = 75
STARTED, REFUSED, STOP, HURRY = b"+", b"-", b".", b"!"
REPORT_EVERY = 0.5

log = logging.getLogger("skiplock")


@contextmanager
def supervised(*, reports: bool) -> Iterator[Callable[[Runnable], None]]:
    """In a child, keep its side of the socket. Pass the worker to what this yields."""
    link = socket.socket(fileno=int(os.environ.pop(LINK)))
    link.set_inheritable(False)
    turn = threading.RLock()
    attended: list[Runnable] = []

    def say(line: bytes) -> None:
        with turn, suppress(OSError):
            link.sendall(line + b"\n")

    def report(worker: Runnable) -> None:
        with turn:  # Or an older reading could be sent after a newer one.
            say(msgspec.json.encode(worker.health()))

    def stop(*, hurry: bool) -> None:
        if not attended:
            os._exit(0)  # It holds no job, and its import may never end.
        attended[0].stop(hurry=hurry)

    def obey() -> None:
        with suppress(OSError):
            while order := link.recv(1):
                stop(hurry=order == HURRY)
        stop(hurry=False)

    def announce(worker: Runnable) -> None:
        if worker.wait_until_started():
            say(STARTED)
        while reports:
            report(worker)
            time.sleep(REPORT_EVERY)

    def attend(worker: Runnable) -> None:
        attended.append(worker)
        thread_for("skiplock link", announce, worker).start()
        if reports:
            at_end.callback(report, worker)

    thread_for("skiplock link", obey).start()
    with ExitStack() as at_end:
        try:
            yield attend
        except BaseException:
            say(REFUSED)
            raise


class Place:
    """One of the worker processes, through its restarts."""

    def __init__(self) -> None:
        self._command = [sys.executable, *sys.orig_argv[1:]]
        self._failures = 0
        self.start_at = 0.0
        self.process: subprocess.Popen[bytes] | None = None
        self.first_word = b""
        # Whether its code has changed since it was started.
        self.outdated = False
        self._report = self._unread = b""
        self._reported_at = math.inf

    def start(self) -> None:
        self._link, theirs = socket.socketpair()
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
        self.first_word, self.outdated = b"", False

    def listen(self) -> None:
        with suppress(OSError):
            while heard := self._link.recv(2**16, socket.MSG_DONTWAIT):
                self._unread += heard
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            if line in (STARTED, REFUSED):
                self.first_word = self.first_word or line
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

    def vacate(self, status: int) -> None:
        self._link.close()
        self.process = None
        self._report, self._unread, self._reported_at = b"", b"", math.inf
        now = time.monotonic()
        failed_early = status not in (0, RETIRED) and now - self._began < 5 and not self.outdated
        self._failures = self._failures + 1 if failed_early else 0
        self.start_at = now + min(0.1 * (2 ** min(self._failures, 6) - 1), 5)


class Supervisor:
    def __init__(self, count: int, *, lease: float) -> None:
        self._places = [Place() for _ in range(count)]
        self._timeout = lease + REPORT_EVERY
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._stopping = self._proven = False
        self._status = 0
        # What the workers that have gone had counted, so that no total falls.
        self._past = Health()
        self._lock = threading.Lock()

    def health(self) -> Health:
        """Those of all of the workers. It is ready if any is, since they retire in turn."""
        with self._lock:
            each = [place.health(self._timeout) for place in list(self._places)]
            total = Health.of_all(each, self._past)
        return replace(total, ready=not self._stopping and any(one.ready for one in each))

    def run(self, *, until_idle: bool, changes: Iterator[list[str]] | None) -> int:
        """Run the workers until a signal or, with `until_idle`, until each has found no work."""
        for number in STOPS:
            signal.signal(number, lambda number, _: self._signals.put(number))
        while self._places:
            for place in list(self._places):
                self._supervise(place, until_idle=until_idle, reloads=changes is not None)
            if changes and (files := next(changes)) and not self._stopping:
                self._reload(files)
            with suppress(Empty):
                self._signals.get(timeout=0.1)
                for place in self._places:
                    place.stop(hurry=self._stopping)
                self._stopping = True
        return self._status

    def _supervise(self, place: Place, *, until_idle: bool, reloads: bool) -> None:
        if place.process is None:
            if self._stopping:
                self._places.remove(place)
            elif time.monotonic() >= place.start_at:
                place.start()
            return
        pid, status = place.process.pid, place.process.poll()
        place.listen()
        self._proven = self._proven or place.first_word == STARTED
        if status is None:
            return
        with self._lock:
            self._past = Health.of_all([place.health(math.inf)], self._past)
            place.vacate(status)
        if self._stopping or place.outdated:
            return
        if reloads and place.first_word != STARTED:
            log.warning("The worker could not start. Waiting for a file to change.")
            place.start_at = math.inf
        elif not self._proven and place.first_word == REFUSED:
            # No worker has ever started, so restarting would only repeat the mistake.
            self._status = status
            self._signals.put(signal.SIGTERM)
            self._places.remove(place)
        elif until_idle and status == 0:
            self._places.remove(place)
        elif status not in (0, RETIRED):
            log.warning("Worker process %d died (%d). Starting another.", pid, status)

    def _reload(self, files: list[str]) -> None:
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        log.info("%s%s changed. Reloading.", files[0], more)
        for place in self._places:
            place.outdated, place.start_at = True, 0
            place.stop(hurry=False)
