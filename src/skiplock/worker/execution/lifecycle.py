"""The phases of a job in a worker, and every transition between them. No I/O and no clock.

One thread at a time owns an execution, and only the owner makes a transition. Ownership passes
from the claimer to whoever takes the execution for a slot, and from there to the settler.
docs/explanation/architecture.md has the diagram.
"""

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Literal

import msgspec

from skiplock.model.outcome import Outcome

Phase = Literal[
    "claimed",  # It waits for a slot, or has one and is on its way to a thread or the event loop.
    "isolating",  # It has a slot, and waits until few enough other jobs are running.
    "recording",  # Its start is being written.
    "recorded",  # Its start is stored, and it is on its way to a thread or the event loop.
    "running",  # Its middleware or its handler is running. Only this time counts for its timeout.
    "preparing",  # It waits for a transaction, a child process or a rate, before its handler.
    "ended",  # Its outcomes are decided, and wait to be written.
]
# "lease" is for a job under an order or a cap, when the worker's lease is about to expire.
Interruption = Literal["timeout", "cancel", "stop", "lost", "lease"]

# Makes `interrupt` and `proceed` atomic. Neither is on the usual job's path.
_interrupting = threading.Lock()


class StartMode(IntEnum):
    AT_ONCE = 0
    # Stored first, since after a crash a job that was only claimed looks like one that had started.
    RECORDED = 1
    # Recorded, and beside fewer jobs at each start, so that crashes show which job causes them.
    ISOLATED = 2


class Lifecycle(msgspec.Struct, kw_only=True, eq=False, gc=False):
    start_mode: StartMode = StartMode.AT_ONCE

    # Written by the owner alone. Times are by `monotonic()`.
    phase: Phase = "claimed"
    # What the settler is to write: while recording, the start, and once ended, the outcomes.
    outcomes: Sequence[Outcome] = ()
    recording_at: float = 0
    # When it began to run, moved on by any time spent preparing. 0 if it has not begun.
    began: float = 0
    # None until it ends, and also if it is handed back without having begun.
    took: float | None = None
    # The asyncio task, or the thread's id, that runs the handler.
    runner: asyncio.Task[None] | int | None = None
    # Closes the handler's connection, in case the handler is waiting for a reply there.
    sever: Callable[[], None] | None = None
    # For a durable function: when it is overdue, which depends on the steps that are running.
    overdue_at: float = 0
    _preparing_at: float = 0
    _noticed: bool = False

    # Written by `interrupt` and `withdraw` alone, under their lock, from any thread.
    interruption: Interruption | None = None
    # Where the handler's thread was when it was interrupted.
    stack: str = ""
    _forced: bool = False

    @property
    def must_record(self) -> bool:
        """Whether its start has yet to be stored before it may begin."""
        return bool(self.start_mode) and self.phase in ("claimed", "isolating", "recording")

    def is_overdue(self, timeout: float | None, now: float) -> bool:
        limit = self.overdue_at or self.began + (timeout or math.inf)
        return self.phase == "running" and now > limit

    def set_overdue_at(self, at: float) -> None:
        self.overdue_at = at

    def isolate(self) -> None:
        assert (self.phase, self.start_mode) == ("claimed", StartMode.ISOLATED)
        self.phase = "isolating"

    def record_start(self, starts: Sequence[Outcome], now: float) -> None:
        allowed = ("claimed", StartMode.RECORDED), ("isolating", StartMode.ISOLATED)
        assert (self.phase, self.start_mode) in allowed
        self.phase, self.outcomes, self.recording_at = "recording", starts, now

    def start_recorded(self) -> None:
        assert self.phase == "recording"
        self.phase, self.outcomes = "recorded", ()

    def begin(self, now: float) -> bool:
        """Start running, unless it has been interrupted. Return whether it started."""
        if self.interruption:
            return False
        assert self.phase == ("recorded" if self.start_mode else "claimed")
        self.began, self.phase = now, "running"
        return True

    def prepare(self, now: float) -> None:
        """Stop the timeout's clock. A job that is interrupted from here on has not started."""
        if self.phase == "running":
            self.phase, self._preparing_at = "preparing", now

    def proceed(self, now: float) -> bool:
        """Return to running, unless it has been interrupted. Return whether it may go on."""
        with _interrupting:
            if self.notice_interruption():
                return False
            if self.phase == "preparing":
                self.began += now - self._preparing_at
                self.phase = "running"
            return True

    def finish(self, now: float) -> bool:
        """End after `begin`. Return False if it was still preparing. The caller sets `outcomes`."""
        phase = self.phase
        assert phase == "running" or phase == "preparing"
        self.phase, self.took, self.runner = "ended", now - self.began, None
        return phase == "running"

    def skip(self, outcomes: Sequence[Outcome]) -> None:
        """End with outcomes that the claimed rows decide, such as a cancel or a deadline."""
        assert self.phase == "claimed"
        self.phase, self.outcomes, self.took = "ended", outcomes, 0

    def hand_back(self, outcomes: Sequence[Outcome]) -> None:
        """End without having begun, so that any worker can claim the jobs again."""
        assert self.phase in ("claimed", "isolating", "recorded")
        self.phase, self.outcomes, self.runner = "ended", outcomes, None

    def revise(self, outcomes: Sequence[Outcome]) -> None:
        """For the settler: replace outcomes with those that the database holds or will accept."""
        self.outcomes = outcomes

    def interrupt(self, why: Interruption, *, stack: str = "", force: bool = False) -> None:
        """Ask the handler to stop. The first reason stands.

        With `force`, the handler is being stopped from outside, so its work counts as cut short.
        """
        with _interrupting:
            if not self.interruption:
                self.stack, self.interruption = stack, why
            self._forced |= force

    def withdraw(self) -> bool:
        """If it is preparing, keep its handler from starting and return True."""
        with _interrupting:
            if is_preparing := self.phase == "preparing":
                self.interruption = self.interruption or "stop"
            return is_preparing

    def notice_interruption(self) -> bool:
        """For the owner: whether it is interrupted. If so, its work now counts as cut short."""
        if self.interruption:
            self._noticed = True
        return self._noticed

    @property
    def cut_short(self) -> bool:
        """A handler that never learned of its interruption did all of its work, which stands."""
        return self._noticed or self._forced
