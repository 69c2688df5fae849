"""What must hold before a durable function acts: that is, starts a step or a wait."""

import asyncio

from skiplock.model.durable.waits import Wait
from skiplock.worker.durable.abandoning import AbandonedCalls
from skiplock.worker.durable.branches import Branches
from skiplock.worker.durable.journal import Journal
from skiplock.worker.durable.matching import CallMatcher
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.execution.execution import Execution

_RESTART = Wait("restart", "")


class ActionBarrier:
    def __init__(
        self,
        execution: Execution,
        services: DurableServices,
        branches: Branches,
        journal: Journal,
        matcher: CallMatcher,
        abandoned: AbandonedCalls,
    ) -> None:
        self._execution, self._services, self._branches = execution, services, branches
        self._journal, self._matcher, self._abandoned = journal, matcher, abandoned
        self._replays_always = services.client.connector.replays_always

    def must_wait(self) -> bool:
        self._journal.check_limits()
        return (
            self._has_unstored()
            or self._branches.has_spawned
            or self._execution.in_doubt()
            or self._services.is_stopping()
        )

    def _has_unstored(self) -> bool:
        return bool(
            self._journal.must_flush or self._matcher.doubtful or self._abandoned.unrecorded
        )

    async def wait(self) -> None:
        """Store all that the action may depend on, such as a `uuid()`, and confirm the claim."""
        if self._branches.has_spawned:
            await asyncio.sleep(0)  # A branch that has just been cancelled learns of that now.
        if self._has_unstored():
            await self._matcher.confirm_doubtful()
            self._abandoned.record()
            await self._journal.store()
        if self._execution.in_doubt():
            waiting = self._execution.wait_while_in_doubt(is_async=self._branches.is_async)
            await self._journal.while_busy(waiting)
        if self._services.is_stopping():
            await self.restart()
        self._branches.check()

    async def restart(self) -> None:
        """Hand the job back, once no step is running."""
        while True:
            await self._branches.wait(_RESTART)

    def restarts_after_result(self) -> bool:
        """Note that a call has ended, and return whether a test wants a replay now."""
        self._branches.note_activity()
        return self._replays_always
