"""Noticing handlers that run past their timeout, that hang, or that block the event loop.

One regular check of the running jobs replaces a timer for each.
"""

import asyncio
import math
import sys
import traceback
from contextlib import suppress
from time import monotonic

from skiplock.worker import log
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.slots import Slots

BLOCKED_AFTER = 1


class Watchdog:
    def __init__(self, slots: Slots, lease: float) -> None:
        self._lease = lease
        # Since when the worker has had a hung handler: one that is a lease past its timeout.
        self.hung_since = math.inf
        self._slots = slots
        # When each overdue handler was first found to be so.
        self._told_at: dict[Execution, float] = {}
        self._pinged_at: float | None = None
        self._looked_at = self._replied_at = monotonic()
        self._warned = False

    def silent_for(self) -> float:
        """Seconds for which the event loop, or the thread that calls `look`, is overdue."""
        return monotonic() - min(self._pinged_at or self._looked_at, self._looked_at)

    def look(self) -> float:
        """Return the seconds since the last look."""
        before, now = self._looked_at, monotonic()
        self._looked_at = now
        self._slots.hand_back_stale()
        executions = list(self._slots.running)
        hung, told_at = set(), {}
        for execution in executions:
            if function := execution.function:
                execution.overdue_at = function.check_timeouts(now)
            if not execution.began:
                self._slots.check_not_begun(execution, self._lease)
            elif execution.is_overdue(execution.policy.timeout, now):
                # Counted from here, since the whole process may have been frozen until now.
                told_at[execution] = self._told_at.get(execution, now)
                if now - told_at[execution] > self._lease:
                    hung.add(execution)
                self._time_out(execution)
        self._told_at = told_at
        self._note_hung(hung, now)
        if any(execution.definition.on_loop for execution in executions):
            self._check_loop(executions, now)
        elif self._pinged_at is None and now - self._replied_at > BLOCKED_AFTER:
            self._ping_loop(now)
        return now - before

    def _note_hung(self, hung: set[Execution], now: float) -> None:
        self.hung_since = min(self.hung_since, now) if hung else math.inf
        if hung != (known := set(self._slots.hung)):
            for execution in hung - known:
                log.warning("%s is hung. Its slot goes to other jobs.", str(execution))
            self._slots.set_hung(hung)

    def _time_out(self, execution: Execution) -> None:
        if execution.interruption:
            return
        thread, stack = execution.runner, ""
        if isinstance(thread, int) and (frame := sys._current_frames().get(thread)):
            stack = "".join(traceback.format_stack(frame, limit=10))
            log.warning(
                "%s is past its timeout, and keeps its thread until it returns.", str(execution)
            )
        self._slots.interrupt(execution, "timeout", stack)

    def _check_loop(self, executions: list[Execution], now: float) -> None:
        if (pinged_at := self._pinged_at) is None:
            self._ping_loop(now)
        elif now - pinged_at > BLOCKED_AFTER and not self._warned:
            self._warned = True
            task = asyncio.current_task(self._slots.loop)
            culprit = next((str(each) for each in executions if task and each.runner is task), None)
            log.warning(
                "The event loop has been blocked for %.1f s by %s. "
                "Blocking code belongs in a plain def task, which runs on a thread.",
                now - pinged_at,
                culprit or "code outside any job",
            )

    def _ping_loop(self, now: float) -> None:
        self._pinged_at = now
        with suppress(RuntimeError):  # The loop has closed.
            self._slots.loop.call_soon_threadsafe(self._reply)

    def _reply(self) -> None:
        self._replied_at, self._pinged_at, self._warned = monotonic(), None, False
