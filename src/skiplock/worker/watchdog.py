"""Noticing handlers that run past their timeout, or that block the event loop.

One regular check of the running jobs replaces a timer for each.
"""

import asyncio
import sys
import traceback
from contextlib import suppress
from time import monotonic

from skiplock.worker import log
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.slots import Slots

BLOCKED_AFTER = 1


class Watchdog:
    def __init__(self, slots: Slots, isolation_timeout: float) -> None:
        self._isolation_timeout = isolation_timeout
        self._slots = slots
        self._pinged_at: float | None = None
        self._looked_at = self._replied_at = monotonic()
        self._warned = False

    def silent_for(self) -> float:
        """Seconds for which the event loop, or the thread that calls `look`, is overdue."""
        return monotonic() - min(self._pinged_at or self._looked_at, self._looked_at)

    def look(self) -> None:
        now = self._looked_at = monotonic()
        self._slots.hand_back_stale()
        executions = list(self._slots.running)
        for execution in executions:
            timeout = execution.policy.timeout
            if not execution.began:
                self._slots.check_not_begun(execution, self._isolation_timeout)
            elif timeout and execution.phase == "running" and now - execution.began > timeout:
                self._time_out(execution)
        if any(execution.definition.on_loop for execution in executions):
            self._check_loop(executions, now)
        elif self._pinged_at is None and now - self._replied_at > BLOCKED_AFTER:
            self._ping_loop(now)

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
