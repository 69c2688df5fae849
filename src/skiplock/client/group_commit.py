"""Concurrent enqueues share one statement and one commit.

There is no timer: a write takes whatever gathered while the last one was in flight. Each caller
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

IDLE_LIFE = 5

_Waiter = Future[int] | asyncio.Future[int]


class GroupCommit:
    def __init__(self, write: Callable[[Sequence[NewJob]], list[int]]) -> None:
        self._write = write
        self._lock = threading.Lock()
        self._gathered: list[tuple[NewJob, _Waiter]] = []
        self._writing = False
        # The writer's doorbell, while it has a thread. An executor would add a tenth to each write.
        self._bell: SimpleQueue[None] | None = None

    def add(self, job: NewJob) -> int:
        waiter: Future[int] | None = None
        with self._lock:
            if self._writing:
                self._gathered.append((job, waiter := Future()))
            self._writing = True
        if waiter:
            return waiter.result()
        # With no write in flight, this thread writes, and saves two hops between threads.
        try:
            return self._write([job])[0]
        finally:
            with self._lock:
                self._writing = others_wait = bool(self._gathered)
            if others_wait:
                self._write_in_background()

    def add_soon(self, job: NewJob) -> asyncio.Future[int]:
        waiter: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._gathered.append((job, waiter))
            if self._writing:
                return waiter
            self._writing = True
        self._write_in_background()
        return waiter

    def _write_in_background(self) -> None:
        with self._lock:
            if self._bell:
                self._bell.put(None)
                return
        try:
            threading.Thread(target=self._serve, name="skiplock enqueues", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._write_gathered()

    def _serve(self) -> None:
        bell = self._bell = SimpleQueue()
        bell.put(None)
        while True:
            try:
                bell.get(timeout=IDLE_LIFE)
            except Empty:
                with self._lock:
                    if bell.empty():
                        self._bell = None
                        return
            else:
                self._write_gathered()

    def _write_gathered(self) -> None:
        while True:
            with self._lock:
                gathered, self._gathered = self._gathered, []
                if not gathered:
                    self._writing = False
                    return
            if wanted := [(job, waiter) for job, waiter in gathered if not waiter.cancelled()]:
                jobs, waiters = zip(*wanted, strict=True)
                _answer(waiters, self._write_each(jobs))

    def _write_each(self, jobs: Sequence[NewJob]) -> list[int | BaseException]:
        """Return each job's id, or the error that kept it from being stored."""
        answers: list[int | BaseException] = []
        try:
            write_isolating(
                lambda part: answers.extend(self._write(part)),
                jobs,
                lambda _, error: answers.append(error),
            )
        except BaseException as error:
            # An exception each, because raising one rewrites its traceback.
            ours = isinstance(error, DatabaseError)
            answers += [copy.copy(error) if ours else error for _ in jobs[len(answers) :]]
        return answers


def _answer(waiters: Sequence[_Waiter], answers: Sequence[int | BaseException]) -> None:
    by_loop = defaultdict(list)
    for waiter, answer in zip(waiters, answers, strict=True):
        loop = None if isinstance(waiter, Future) else waiter.get_loop()
        by_loop[loop].append((waiter, answer))
    for loop, pairs in by_loop.items():
        if loop is None:
            _resolve(pairs)
        else:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_resolve, pairs)


def _resolve(pairs: Sequence[tuple[_Waiter, int | BaseException]]) -> None:
    for waiter, answer in pairs:
        if waiter.cancelled():
            continue
        if isinstance(answer, BaseException):
            waiter.set_exception(answer)
        else:
            waiter.set_result(answer)
