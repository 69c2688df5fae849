"""Concurrent writes, such as enqueues or steps' records, share one statement and one commit.

There is no timer: each write takes the items that arrived during the previous write. Each caller
returns only once its own item is durable.
"""

import asyncio
import copy
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, Generic, TypeVar

from skiplock.errors import DatabaseError
from skiplock.store.isolation import write_isolating

# Seconds after which an idle writer thread exits.
IDLE_TIMEOUT = 5

T = TypeVar("T")
R = TypeVar("R")

_Waiter = Future[Any] | asyncio.Future[Any]


class GroupCommit(Generic[T, R]):
    def __init__(
        self, write: Callable[[Sequence[T]], list[R]], name: str, start_within: float = math.inf
    ) -> None:
        """After `start_within` seconds, a busy event loop releases the GIL for the writer.

        Otherwise a write begins only once all of the loop's tasks wait, and the loop is then idle.
        """
        self._write, self._name, self._start_within = write, f"skiplock {name}", start_within
        self._lock = threading.Lock()
        self._pending: list[tuple[T, _Waiter]] = []
        self._writing, self._start_by = False, math.inf
        # Wakes the writer thread, if there is one. An executor would make each write 10% slower.
        self._wakeups: SimpleQueue[None] | None = None

    def add(self, item: T) -> R:
        waiter: Future[R] | None = None
        with self._lock:
            if self._writing:
                self._pending.append((item, waiter := Future()))
            self._writing = True
        if waiter:
            return waiter.result()
        # With no write in flight, this thread writes, which saves two thread switches.
        try:
            return self._write([item])[0]
        finally:
            with self._lock:
                self._writing = others_wait = bool(self._pending)
            if others_wait:
                self._write_in_background()

    def add_soon(self, item: T) -> asyncio.Future[R]:
        waiter: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._queue(item, waiter)
        if monotonic() > self._start_by:
            self._start_by = math.inf
            sleep(1e-6)
        return waiter

    def add_unawaited(self, item: T) -> None:
        self._queue(item, Future())

    def _queue(self, item: T, waiter: _Waiter) -> None:
        with self._lock:
            self._pending.append((item, waiter))
            if self._writing:
                return
            self._writing, self._start_by = True, monotonic() + self._start_within
        self._write_in_background()

    def _write_in_background(self) -> None:
        with self._lock:
            if self._wakeups:
                self._wakeups.put(None)
                return
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._write_pending()

    def _serve(self) -> None:
        wakeups = self._wakeups = SimpleQueue()
        wakeups.put(None)
        while True:
            try:
                wakeups.get(timeout=IDLE_TIMEOUT)
            except Empty:
                with self._lock:
                    if wakeups.empty():
                        self._wakeups = None
                        return
            else:
                self._write_pending()

    def _write_pending(self) -> None:
        while True:
            with self._lock:
                pending, self._pending, self._start_by = self._pending, [], math.inf
                if not pending:
                    self._writing = False
                    return
            if wanted := [(item, waiter) for item, waiter in pending if not waiter.cancelled()]:
                items, waiters = zip(*wanted, strict=True)
                _deliver(waiters, self._write_each(items))

    def _write_each(self, items: Sequence[T]) -> list[R | BaseException]:
        """Return each item's result, or the error that kept it from being stored."""
        results: list[R | BaseException] = []

        def write(part: Sequence[T]) -> None:
            results.extend(self._write(part))

        try:
            write_isolating(write, items, lambda _, error: results.append(error))
        except BaseException as error:
            # Each waiter gets a copy, because raising an exception changes its traceback.
            ours = isinstance(error, DatabaseError)
            results += [copy.copy(error) if ours else error for _ in items[len(results) :]]
        return results


def _deliver(waiters: Sequence[_Waiter], results: Sequence[object]) -> None:
    by_loop = defaultdict(list)
    for waiter, result in zip(waiters, results, strict=True):
        loop = None if isinstance(waiter, Future) else waiter.get_loop()
        by_loop[loop].append((waiter, result))
    for loop, pairs in by_loop.items():
        if loop is None:
            _resolve(pairs)
        else:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_resolve, pairs)


def _resolve(pairs: Sequence[tuple[_Waiter, object]]) -> None:
    for waiter, result in pairs:
        if waiter.cancelled():
            continue
        if isinstance(result, BaseException):
            waiter.set_exception(result)
        else:
            waiter.set_result(result)
