"""Calls that a function's own code cancels, as after `asyncio.timeout` or a lost race.

The function has then gone on without the call. So in a replay the call does nothing, and waits to
be cancelled again.
"""

from collections.abc import Iterator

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
        # Each with the seconds that it lasted, and whether it had returned in an earlier run.
        # They are recorded only if the function goes on: a failure cancels other branches too.
        self.unrecorded: list[tuple[DurableCall, float, bool]] = []

    def __contains__(self, call: DurableCall) -> bool:
        return call.id in self._ids

    def just_before(self, call: DurableCall) -> Iterator[str]:
        """The ids of the identical calls before this one, for as long as they were abandoned."""
        digest, _, count = call.id.partition(".")
        for earlier in reversed(range(int(count))):
            if (id := f"{digest}.{earlier}") not in self._ids:
                return
            yield id

    def add(self, call: DurableCall, order: ReturnOrder | None) -> None:
        if call.id not in self._ids:
            self._ids.add(call.id)
            has_returned = bool(order and order.has_returned(call))
            self.unrecorded.append((call, self._branches.now() - call.began, has_returned))

    async def record(self) -> None:
        journal = self._journal
        while self.unrecorded:
            call, seconds, has_returned = self.unrecorded[0]
            if has_returned and not self._resolution(call, journal.job.claim - 1):
                await self._diverge(call)
            del self.unrecorded[0]
            journal.add(journal.record(ABANDONED, call, f"/{journal.job.claim}", repr(seconds)))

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
