"""SIGTERM and SIGINT: the first stops the worker gracefully, and the second interrupts jobs."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

if sys.platform == "win32":  # No other process can send SIGTERM there, but it can send Ctrl-Break.
    STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def terminable() -> Iterator[None]:
    """Let SIGTERM end a container's first process, which ignores a signal that has no handler."""
    if os.getpid() != 1:
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def stop_on_signals(stop: Callable[[bool], None]) -> None:
    """Call `stop` at each signal, with whether to hurry.

    This listens in two ways, each with a count of its own, because either can miss a signal.
    Python's handler waits for a C call on the main thread to return. The wake-up socket does not,
    but an event loop may replace the socket with its own.
    """
    handled, piped = count(), count()
    reader, writer = socket.socketpair()  # Under gevent, reading a pipe would block every thread.

    def handle(*_: object) -> None:
        stop(next(handled) > 0)

    def listen() -> None:
        while number := reader.recv(1):
            if number[0] in STOPS:
                stop(next(piped) > 0)

    # Not the loop's add_signal_handler, whose callback a blocked loop would never run.
    _restore_in_children({number: signal.signal(number, handle) for number in STOPS})
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    threading.Thread(target=listen, name="skiplock signals", daemon=True).start()


def _restore_in_children(handlers: Mapping[signal.Signals, Any]) -> None:
    """Without this, terminate() on a process that a job forked would stop the worker instead."""
    if sys.platform == "win32":
        return
    pid, forking = os.getpid(), threading.local()

    def block() -> None:
        forking.pid = os.getpid()
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        if forking.pid == pid:  # A grandchild keeps what its own parent set.
            signal.set_wakeup_fd(-1)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
