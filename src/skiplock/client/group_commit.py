"""Concurrent enqueues share one statement and one commit.

There is no timer: each write takes the jobs that arrived during the previous write. Each caller
returns only once its own job is durable.
"""

import asyncio
import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from skiplock.errors import DatabaseError
from skiplock.model.record import NewJob
from skiplock.store.isolation import write_isolating

# Seconds after which an idle writer thread exits.
IDLE_TIMEOUT = 5

_Waiter = Future[int] | asyncio.Future[int]


class GroupCommit:
    def __init__(self, write: Callable[[Sequence[NewJob]], list[int]]) -> None:
        self._write = write
        self._lock = threading.Lock()
        self._pending: list[tuple[NewJob, _Waiter]] = []
        self._writing = False
        # Wakes the writer thread, if there is one. An executor would make each write 10% slower.
        self._wakeups: SimpleQueue[None] | None = None

    def add(self, job: NewJob) -> int:
        waiter: Future[int] | None = None
        with self._lock:
            if self._writing:
                self._pending.append((job, waiter := Future()))
            self._writing = True
        if waiter:
            return waiter.result()
        # With no write in flight, this thread writes, which saves two thread switches.
        try:
            return self._write([job])[0]
        finally:
            with self._lock:
                self._writing = others_wait = bool(self._pending)
            if others_wait:
                self._write_in_background()

    def add_soon(self, job: NewJob) -> asyncio.Future[int]:
        waiter: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._pending.append((job, waiter))
            if self._writing:
                return waiter
            self._writing = True
        self._write_in_background()
        return waiter

    def _write_in_background(self) -> None:
        with self._lock:
            if self._wakeups:
                self._wakeups.put(None)
                return
        try:
            threading.Thread(target=self._serve, name="skiplock enqueues", daemon=True).start()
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
                pending, self._pending = self._pending, []
                if not pending:
                    self._writing = False
                    return
            if wanted := [(job, waiter) for job, waiter in pending if not waiter.cancelled()]:
                jobs, waiters = zip(*wanted, strict=True)
                _deliver(waiters, self._write_each(jobs))

    def _write_each(self, jobs: Sequence[NewJob]) -> list[int | BaseException]:
        """Return each job's id, or the error that kept it from being stored."""
        results: list[int | BaseException] = []

        def write(part: Sequence[NewJob]) -> None:
            results.extend(self._write(part))

        try:
            write_isolating(write, jobs, lambda _, error: results.append(error))
        except BaseException as error:
            # Each waiter gets a copy, because raising an exception changes its traceback.
            ours = isinstance(error, DatabaseError)
            results += [copy.copy(error) if ours else error for _ in jobs[len(results) :]]
        return results


def _deliver(waiters: Sequence[_Waiter], results: Sequence[int | BaseException]) -> None:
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


def _resolve(pairs: Sequence[tuple[_Waiter, int | BaseException]]) -> None:
    for waiter, result in pairs:
        if waiter.cancelled():
            continue
        if isinstance(result, BaseException):
            waiter.set_exception(result)
        else:
            waiter.set_result(result)
