"""A rate that each worker keeps by itself."""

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
from skiplock.worker.execution.execution import Run
from skiplock.worker.execution.invoke import Hold, PerWorker, covers_line

# A job waits no longer than this in its slot, which other queues may need.
PATIENCE = 1


class RateLimit(PerWorker):
    """Lets each worker call its handlers at most `count` times in any stretch of `per` seconds."""

    def __init__(self, count: int, per: Duration = 1) -> None:
        self._rate = Rate(count, per)
        self._lock = threading.Lock()
        self._windows: WeakKeyDictionary[object, Window] = WeakKeyDictionary()

    def __call__(self) -> Coroutine[Any, Any, None] | None:
        run = running("RateLimit")
        # Slots that are full of waiting jobs would keep the queue's other tasks from starting.
        give_up = monotonic() + PATIENCE * covers_line(run, self)
        if not (wait := self._take_turn(run, give_up)):
            return None
        run.preparing = run.preparing or monotonic()
        if run.definition.is_async:
            return self._await_turn(run, wait, give_up)
        while wait:
            sleep(wait)
            wait = self._take_turn(run, give_up)
        self._go_on(run)
        return None

    async def _await_turn(self, run: Run, wait: float, give_up: float) -> None:
        while wait:
            await asyncio.sleep(wait)
            wait = self._take_turn(run, give_up)
        self._go_on(run)

    def _go_on(self, run: Run) -> None:
        if run.worker.paused or run.in_doubt():
            raise Snooze(0)
        # One that was told to stop meanwhile has still not started.
        if not run.interruption:
            run.prepared()

    def _take_turn(self, run: Run, give_up: float) -> float:
        """Return 0, or how long to wait before asking again."""
        rate = self._rate
        with self._lock:
            now, window = monotonic(), self._windows.get(run.worker, [])
            if rate.room(window, now) > 0:
                self._windows[run.worker] = rate.record(window, 1, now)
                return 0
            opens_at = rate.opens_at(window)
        if opens_at > give_up:
            raise Hold(opens_at - now)
        return opens_at - now
