"""The worker's threads. All are daemons, so that a hung handler cannot keep a process alive."""

import _thread
import contextvars
import random
import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic
from typing import Generic, TypeVar

from skiplock.errors import DatabaseError, UsageError
from skiplock.worker import log

T = TypeVar("T")

_GET_IDENT = _thread.get_ident


def refuse_late_patches() -> None:
    """Half of the worker's threads, locks and queues would be real, and would block the rest."""
    if _thread.get_ident is not _GET_IDENT:
        raise UsageError(
            "gevent or eventlet patched threads after Skiplock was imported, so a worker would "
            "hang. A worker needs no patches: apply them only where the web server starts, and "
            "not in a module that the worker imports."
        )


def thread_for(name: str, function: Callable[..., object], *args: object) -> threading.Thread:
    """A thread that will run in a copy of the caller's context."""
    run = contextvars.copy_context().run
    return threading.Thread(target=run, args=[function, *args], name=name, daemon=True)


class Repeater:
    """Calls `step` on a thread of its own until stopped, whatever it raises."""

    def __init__(self, doing: str, step: Callable[[], float | None], backoff: float = 1) -> None:
        """`step` may return the seconds until its next call. `backoff` bounds them if it raises."""
        self._backoff = backoff
        self._doing = doing
        self._step = step
        self.stopped = threading.Event()
        # Once this is set, the next step to begin is the last.
        self.finishing = threading.Event()
        self.stepped_at = monotonic()
        self.thread = thread_for(f"skiplock {doing}", self._repeat)

    def _repeat(self) -> None:
        failures, last_error = 0, None
        while not self.stopped.is_set():
            self.stepped_at = monotonic()
            if self.finishing.is_set():
                self.stopped.set()
            try:
                pause = self._step()
            except Exception as error:
                if str(error) != last_error and not self.stopped.is_set():
                    what = f"{self._doing.capitalize()} failed, and will be retried"
                    log.error(what, error, trace=not isinstance(error, DatabaseError))
                failures, last_error = failures + 1, str(error)
                pause = random.uniform(0.5, 1) * min(0.02 * 2 ** min(failures, 6), self._backoff)
            else:
                if last_error is not None:
                    log.info("%s works again.", self._doing.capitalize())
                failures, last_error = 0, None
            if pause:
                self.stopped.wait(pause)


class HandlerThreads(Generic[T]):
    """Gives each item to an idle thread, or to a new one. The caller bounds their number."""

    def __init__(self, work: Callable[[T], None]) -> None:
        self._work = work
        self._items: SimpleQueue[T | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._closed = False

    def submit(self, item: T) -> None:
        with self._lock:
            if self._idle:
                self._idle -= 1
                self._items.put(item)
                return
        threading.Thread(
            target=self._serve, args=([item],), name="skiplock job", daemon=True
        ).start()

    def _serve(self, first: list[T]) -> None:
        item: T | None = first.pop()  # Or the thread would keep it alive for ever.
        while item is not None:
            self._work(item)
            item = None
            with self._lock:
                if self._closed:
                    return
                self._idle += 1
            item = self._items.get()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._idle):
                self._items.put(None)
            self._idle = 0
