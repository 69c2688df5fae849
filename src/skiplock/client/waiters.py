"""Waiting for jobs and workflows to end. The waiters of one process share one poll.

The poll only wakes a waiter, which then reads its own job. Workers take no part, so a job that
nobody waits for costs nothing.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from time import monotonic, sleep
from typing import Any, NamedTuple, TypeVar

from skiplock.client.connector import Connector
from skiplock.client.wakeup import Wakeup
from skiplock.db.connection import Operation
from skiplock.errors import ResultTimeout
from skiplock.model import validation
from skiplock.model.coroutines import finish_now
from skiplock.model.validation import Duration
from skiplock.store.source import Source

T = TypeVar("T")

# Seconds between shared polls. The pause grows with the time that the newest waiter has waited.
SHORTEST_PAUSE = 0.01
LONGEST_PAUSE = 0.5
# Seconds between a waiter's own reads, while the shared poll works.
RECHECK_EVERY = 5


class Awaited(NamedTuple):
    kind: str
    id: Hashable
    source: Source
    # Returns those of some ids that are still to be waited for.
    unfinished: Operation[[Sequence[Any]], Container[Any]]


class _Waiter(NamedTuple):
    awaited: Awaited
    since: float
    wake: Callable[[], object]


class Waiters:
    def __init__(self, connector: Callable[[], Connector]) -> None:
        self._connector = connector
        # Guards the fields below.
        self._changed = threading.Condition()
        self._waiters: set[_Waiter] = set()
        self._has_thread = self._is_working = False
        self._retry_at = 0.0

    def wait(self, awaited: Awaited, read: Callable[[], T | None], timeout: Duration | None) -> T:
        """Call `read` whenever the end may have come, until it returns something."""

        async def read_now() -> T | None:
            return read()

        return finish_now(self.await_end(awaited, read_now, timeout, is_async=False))

    async def await_end(
        self,
        awaited: Awaited,
        read: Callable[[], Awaitable[T | None]],
        timeout: Duration | None,
        *,
        is_async: bool = True,
    ) -> T:
        wakeup = Wakeup(is_async=is_async)
        with closing(self._pauses(awaited, wakeup.set, _limit(timeout))) as pauses:
            while (found := await read()) is None:
                await wakeup.wait(next(pauses))
        return found

    @contextmanager
    def waking(self, awaited: Awaited, wake: Callable[[], object], since: float) -> Iterator[bool]:
        """Have the shared poll call `wake`, for a caller that also waits for other things.

        This yields whether the poll is known to work.
        """
        waiter = _Waiter(awaited, since, wake)
        try:
            yield self._join(waiter)
        finally:
            with self._changed:
                self._waiters.discard(waiter)

    def _pauses(
        self, awaited: Awaited, wake: Callable[[], object], limit: float
    ) -> Generator[float, None, None]:
        """The longest that a waiter sleeps each time. Raises `ResultTimeout` after `limit`."""
        waiter = _Waiter(awaited, monotonic(), wake)
        try:
            while (waited := monotonic() - waiter.since) < limit:
                # A quick job is seen by the waiter's own reads, with no thread.
                pause = min(max(waited / 4, 0.002), LONGEST_PAUSE)
                if pause > SHORTEST_PAUSE and self._join(waiter):
                    pause = RECHECK_EVERY
                yield min(pause, limit - waited)
        finally:
            with self._changed:
                self._waiters.discard(waiter)
        raise ResultTimeout(
            f"{awaited.kind} {awaited.id} had not ended after {limit:g} s. "
            "Was its enqueue committed? Is a worker running its queue? "
            "Is it waiting for a limit?"
        )

    def _join(self, waiter: _Waiter) -> bool:
        """Return whether the shared poll will wake this waiter."""
        with self._changed:
            if waiter not in self._waiters:
                self._waiters.add(waiter)
                self._changed.notify()
            if not self._has_thread and monotonic() >= self._retry_at:
                with suppress(RuntimeError):  # No more threads can be started.
                    threading.Thread(target=self._serve, name="skiplock waits", daemon=True).start()
                    self._has_thread = True
            return self._is_working

    def _serve(self) -> None:
        connector = self._connector()
        try:
            with connector.on_own_thread():
                while self._poll(connector):
                    pass
        except Exception:  # Each waiter now polls for itself, and raises its own error.
            with self._changed:
                self._has_thread = self._is_working = False
                self._retry_at, waiters = monotonic() + RECHECK_EVERY, list(self._waiters)
            _wake(waiters)

    def _poll(self, connector: Connector) -> bool:
        """Poll once and pause. Return False if no waiter is left."""
        with self._changed:
            if not (waiters := list(self._waiters)):
                self._has_thread = self._is_working = False
                return False
        began, alike = monotonic(), defaultdict(list)
        for each in waiters:
            alike[each.awaited.source, each.awaited.unfinished].append(each)
        for (source, unfinished), group in alike.items():
            left = connector.run(source.viewed(unfinished), [each.awaited.id for each in group])
            _wake([each for each in group if each.awaited.id not in left])
        now = monotonic()
        # A slow poll takes at most a fifth of the time.
        shortest = min(max(SHORTEST_PAUSE, 4 * (now - began)), LONGEST_PAUSE)
        sleep(shortest)
        with self._changed:
            self._is_working = True
            waited = now - max((each.since for each in self._waiters), default=now)
            self._changed.wait(max(0, min(waited / 200, LONGEST_PAUSE) - shortest))
        return True


def _limit(timeout: Duration | None) -> float:
    return math.inf if timeout is None else validation.duration("timeout", timeout)


def _wake(waiters: Sequence[_Waiter]) -> None:
    for waiter in waiters:
        with suppress(RuntimeError):  # Its event loop has closed.
            waiter.wake()
