"""Returning results to a function's branches in the same order in every run.

Branches may share a lock or an iterator, or race. So a replay takes the same path only if their
calls return in the recorded order, and as many iterations of the event loop apart.
"""

import asyncio
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from time import monotonic

from skiplock.model.durable.records import Returned
from skiplock.worker.durable.branches import PARK_AFTER, TICK, Branches
from skiplock.worker.durable.journal import DurableCall, Journal

# After this many iterations, all that follows at once from a call's return is taken to be done.
SETTLED = 12


@dataclass(order=True)
class _Turn:
    place: float
    arrival: int
    ticks: int
    # None once its call has stopped waiting.
    future: asyncio.Future[None] | None = None
    is_released: bool = False


class ReturnOrder:
    """Made once the function has a second branch."""

    def __init__(self, journal: Journal, branches: Branches) -> None:
        self._journal, self._branches = journal, branches
        self._loop = asyncio.get_running_loop()
        recorded = journal.replay.returned()
        self._places = {each.call: (place, each.ticks) for place, each in enumerate(recorded)}
        self._next, self._end = 0, len(recorded)
        self._queue: list[_Turn] = []
        self._arrivals, self._ticks = count(), SETTLED
        # How many calls have been let go, and have yet to return.
        self._released = 0
        # Since when the next recorded call has been awaited. After a deploy it may never come.
        self._missed_since: float | None = None
        self._patience: float = PARK_AFTER
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._released)

    def has_returned(self, call: DurableCall) -> bool:
        return call.id in self._places

    def note_activity(self) -> None:
        if self._ticks >= SETTLED:
            self._loop.call_soon(self._tick)
        self._ticks = 0

    def _tick(self) -> None:
        self._ticks += 1
        if self._ticks < SETTLED:
            self._loop.call_soon(self._tick)
        self._release()

    async def turn(self, call: DurableCall, keeps_waiting: Callable[[], bool]) -> None:
        """Wait until this call, which has ended, may return. `keeps_waiting` is for a cancel."""
        place, ticks = self._places.get(call.id, (math.inf, 1))
        turn = _Turn(place, next(self._arrivals), ticks)
        if self._branches.is_alone():
            self._pass(place)
        else:  # Even a new call, so that it returns at the same point of an iteration in every run.
            await self._wait(turn, keeps_waiting)
        # Even when alone, since a branch that has been cancelled may last longer in a replay.
        if place == math.inf:
            generation, path = self._journal.replay.generation(call.id), self._branches.path()
            self._journal.returned.append(Returned(call.id, generation, turn.ticks, path))
        self.note_activity()

    def _pass(self, place: float) -> None:
        if self._next <= place < math.inf:
            self._next, self._missed_since = int(place) + 1, None

    async def _wait(self, turn: _Turn, keeps_waiting: Callable[[], bool]) -> None:
        heapq.heappush(self._queue, turn)
        try:
            with self._branches.staying():
                while not turn.is_released:
                    turn.future = self._loop.create_future()
                    if self._ticks >= SETTLED:  # Otherwise the next tick will look.
                        self._loop.call_soon(self._release)
                    try:
                        await turn.future
                    except asyncio.CancelledError:
                        if not keeps_waiting():
                            raise
        finally:
            self._released -= turn.is_released
            turn.future = None
            self.note_activity()
        self._branches.note_activity()
        self._branches.check()

    def _release(self) -> None:
        has_released = False
        while self._queue:
            if future := (turn := self._queue[0]).future:
                if has_released and turn.place == math.inf:
                    turn.ticks = 0
                is_early = self._next < min(turn.place, self._end)
                is_soon = self._ticks < (SETTLED if is_early else turn.ticks)
                # After a cancel, its task has yet to say whether it goes on waiting.
                if future.cancelled() or is_soon or (turn.ticks and self._released):
                    return
                if is_early and self._may_yet_come():
                    return
                if not has_released:
                    turn.ticks = self._ticks
                self._released += 1
                has_released = turn.is_released = True
                future.set_result(None)
            heapq.heappop(self._queue)
            self._pass(turn.place)

    def _may_yet_come(self) -> bool:
        if self._branches.timing_out or self._missed_since is None:
            self._missed_since = monotonic()
        if monotonic() - self._missed_since >= self._patience:
            self._patience = 0
            return False
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(TICK, self._release)
        return True
