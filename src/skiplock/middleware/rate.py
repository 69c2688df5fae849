"""`RateLimit`: middleware that limits the rate of calls in each worker separately."""

import asyncio
import threading
from collections.abc import Coroutine
from time import monotonic, sleep
from typing import Any
from weakref import WeakKeyDictionary

from skiplock.model.limits import Rate, Window
from skiplock.model.validation import Duration
from skiplock.outcome import Snooze
from skiplock.worker.context import running
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.invoke import PerWorker, Throttled, covers_queue

# A job waits no longer than this in its slot, which other queues may need.
WAIT_TIMEOUT = 1


class RateLimit(PerWorker):
    """Middleware that limits how often each worker calls a handler.

    A batch is one call, and jobs that are held back use no attempt. Tasks that share a limit share
    its count. It does not work with `executor="process"`. For a rate across all workers, use the
    queue's `rate`.

    Args:
        count: The most calls in any period of length `per`.
        per: The period, as seconds or a timedelta.

    Raises:
        InvalidOption: An argument is invalid.
    """

    def __init__(self, count: int, per: Duration = 1) -> None:
        self._rate = Rate(count, per)
        self._lock = threading.Lock()
        self._windows: WeakKeyDictionary[object, Window] = WeakKeyDictionary()

    def __call__(self) -> Coroutine[Any, Any, None] | None:
        execution = running("RateLimit")
        # Slots that are full of waiting jobs would keep the queue's other tasks from starting.
        deadline = monotonic() + WAIT_TIMEOUT * covers_queue(execution, self)
        if not (wait := self._take_turn(execution, deadline)):
            return None
        execution.prepare(monotonic())
        if execution.definition.is_async:
            return self._await_turn(execution, wait, deadline)
        while wait:
            sleep(wait)
            wait = self._take_turn(execution, deadline)
        self._proceed(execution)
        return None

    async def _await_turn(self, execution: Execution, wait: float, deadline: float) -> None:
        while wait:
            await asyncio.sleep(wait)
            wait = self._take_turn(execution, deadline)
        self._proceed(execution)

    def _proceed(self, execution: Execution) -> None:
        if execution.worker.paused or execution.in_doubt():
            raise Snooze(0)
        execution.proceed(monotonic())  # If it was interrupted, its handler is not called.

    def _take_turn(self, execution: Execution, deadline: float) -> float:
        """Return 0 if the call may start now, or else the seconds to wait before asking again."""
        rate = self._rate
        with self._lock:
            now, window = monotonic(), self._windows.get(execution.worker, [])
            if rate.room(window, now) > 0:
                self._windows[execution.worker] = rate.record(window, 1, now)
                return 0
            opens_at = rate.opens_at(window)
        if opens_at > deadline:
            raise Throttled(opens_at - now)
        return opens_at - now
