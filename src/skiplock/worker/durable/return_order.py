"""Returning results to a function's branches in the same order in every run.

Branches may share a lock or an iterator, or race. So a replay takes the same path only if their
calls return in the recorded order, and as many iterations of the event loop apart.
"""

import asyncio
import heapq
import math
from itertools import count
from time import monotonic

from skiplock.model.durable.records import Returned
from skiplock.worker.durable.branches import PARK_AFTER, TICK, Branches
from skiplock.worker.durable.journal import DurableCall, Journal

# After this many iterations, all that follows at once from a call's return is taken to be done.
SETTLED = 12


class ReturnOrder:
    """Made once the function has a second branch."""

    def __init__(self, journal: Journal, branches: Branches) -> None:
        self._journal, self._branches = journal, branches
        self._loop = asyncio.get_running_loop()
        recorded = journal.replay.returned()
        self._places = {each.call: (place, each.ticks) for place, each in enumerate(recorded)}
        self._next, self._end = 0, len(recorded)
        self._queue: list[tuple[float, int, int, asyncio.Future[None]]] = []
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

    async def turn(self, call: DurableCall) -> None:
        """Wait until this call, which has ended, may return."""
        place, ticks = self._places.get(call.id, (math.inf, 0))
        if self._branches.is_alone():
            self._pass(place)
            return
        if place < math.inf or self._next < self._end or self.is_busy:
            await self._wait(place, ticks)
        if place == math.inf:
            generation = self._journal.replay.generation(call.id)
            self._journal.returned.append(Returned(call.id, generation, self._ticks))
        self.note_activity()

    def _pass(self, place: float) -> None:
        if self._next <= place < math.inf:
            self._next, self._missed_since = int(place) + 1, None

    async def _wait(self, place: float, ticks: int) -> None:
        turn: asyncio.Future[None] = self._loop.create_future()
        heapq.heappush(self._queue, (place, next(self._arrivals), ticks, turn))
        if self._ticks >= SETTLED:  # Otherwise the next tick will look.
            self._loop.call_soon(self._release)
        try:
            with self._branches.staying():
                await turn
        finally:
            if turn.done() and not turn.cancelled():
                self._released -= 1
            self.note_activity()
        self._branches.note_activity()
        self._branches.check()

    def _release(self) -> None:
        while self._queue:
            place, _, ticks, turn = self._queue[0]
            if not turn.cancelled():
                is_early = self._next < min(place, self._end)
                if self._ticks < (SETTLED if is_early else ticks) or (ticks and self._released):
                    return
                if is_early and self._may_yet_come():
                    return
                self._released += 1
                turn.set_result(None)
            heapq.heappop(self._queue)
            self._pass(place)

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
