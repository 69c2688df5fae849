"""Calls that a function's own code cancels, as after `asyncio.timeout` or a lost race.

The function has then gone on without the call. So in a replay the call does nothing, and waits to
be cancelled again.
"""

import asyncio
import math
from collections.abc import Iterator
from time import monotonic
from typing import Any

from skiplock.model.coroutines import pause
from skiplock.model.durable.records import ABANDONED
from skiplock.model.durable.waits import CANCELLED, Wait
from skiplock.worker.durable.branches import PARK_AFTER, TICK, Branches
from skiplock.worker.durable.journal import DurableCall, Journal
from skiplock.worker.durable.return_order import ReturnOrder


class AbandonedCalls:
    def __init__(self, journal: Journal, branches: Branches) -> None:
        self._journal, self._branches = journal, branches
        self._ids: set[str] = set()
        # Each with the seconds since the run began, which is as long as any timeout has lasted.
        # They are recorded only if the function goes on: a failure cancels other branches too.
        self.unrecorded: list[tuple[DurableCall, float]] = []
        # Tasks whose cancel has been put off, each with how many cancels it had had before.
        self._deferred: dict[asyncio.Task[Any], float] = {}

    def __contains__(self, call: DurableCall) -> bool:
        return call.id in self._ids

    def just_before(self, call: DurableCall) -> Iterator[str]:
        """The ids of the identical calls before this one, for as long as they were abandoned."""
        digest, _, count = call.id.partition(".")
        for earlier in reversed(range(int(count))):
            if (id := f"{digest}.{earlier}") not in self._ids:
                return
            yield id

    def add(self, call: DurableCall) -> None:
        if call.id not in self._ids:
            self._ids.add(call.id)
            self.unrecorded.append((call, monotonic() - self._branches.began))

    def record(self) -> None:
        journal = self._journal
        for call, seconds in self.unrecorded:
            journal.add(journal.record(ABANDONED, call, f"/{journal.job.claim}", repr(seconds)))
        self.unrecorded = []

    def defer_cancel(self) -> bool:
        """Put off the cancel that this task has just got, unless it comes from the worker.

        A call that has committed, or has returned in an earlier run, must not seem cancelled.
        """
        if (task := asyncio.current_task()) and not self._branches.is_unwinding:
            self._deferred.setdefault(task, max(0, task.cancelling() - 1))
            return True
        return False

    def raise_deferred_cancel(self) -> None:
        """A timeout whose block has ended has withdrawn its cancel."""
        task = asyncio.current_task() if self._deferred else None
        if task and task.cancelling() > self._deferred.pop(task, math.inf):
            raise asyncio.CancelledError

    async def replay(self, call: DurableCall, order: ReturnOrder | None) -> None:
        """Return only if an operator has said that the call is to be made after all."""
        record, is_async = self._journal.replay.abandoned[call.id], self._branches.is_async
        if (resolution := self._resolution(call, record.claim)) == "new":
            return
        self._ids.add(call.id)
        self._branches.timing_out += 1
        with self._branches.staying():
            try:
                await pause(PARK_AFTER + 1.5 * float(record.value or 0), is_async=is_async)
            finally:
                self._branches.timing_out -= 1
            while order and order.is_busy:
                await pause(TICK, is_async=is_async)
        if resolution == "recorded":
            raise TimeoutError(f"An earlier run had cancelled {call.titles[0]}.")
        await self._diverge(call)

    def _resolution(self, call: DurableCall, claim: int) -> str | None:
        return self._journal.replay.resolution(call.titles[0] + CANCELLED, claim)

    async def _diverge(self, call: DurableCall) -> None:
        arguments = call.arguments and self._journal.brief(call.arguments)
        wait = Wait.divergence(call.titles[0] + CANCELLED, arguments, arguments, call.secret)
        while True:
            await self._branches.wait(wait)
