"""Calling a handler with all that it asks for: middleware outermost, then services, then its
transaction."""

import random
from collections.abc import Iterable
from time import monotonic
from typing import Any

from skiplock.errors import UsageError
from skiplock.outcome import Interrupted, Snooze
from skiplock.tasks.definition import Definition, supply
from skiplock.tasks.inject import Provider, ProviderCall
from skiplock.worker import log
from skiplock.worker.durable.function import DurableFunction
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.durable.step_execution import StepExecution
from skiplock.worker.execution.cleanups import Cleanups
from skiplock.worker.execution.dependencies import Dependencies
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.transactions import Transactions

LONGEST_SNOOZE = 300


class Throttled(Snooze):
    """Raised by middleware that will let no job through for `delay`."""


class PerWorker:
    """The base class of middleware that keeps one count for a whole worker."""


def refuse_in_child(definition: Definition, chain: Iterable[Provider]) -> None:
    for each in chain:
        if isinstance(each, PerWorker):
            raise UsageError(
                f"{definition.title}: with executor='process' its middleware runs in each child, "
                f"where a {type(each).__name__} cannot keep one count. Leave that off this task. "
                "A queue's rate= holds for all processes."
            )


class Invoker:
    def __init__(
        self, dependencies: Dependencies, transactions: Transactions, durable: DurableServices
    ) -> None:
        self._dependencies = dependencies
        self._transactions = transactions
        self._durable = durable

    async def call(self, execution: Execution) -> object:
        """Return the handler's result. For a plain `def`, this needs no event loop."""
        definition, result = execution.definition, None
        if not (binding := definition.bind(execution.records, execution)):
            return None
        made: dict[ProviderCall, Any] = {}
        chain, execution.is_outside_handler = execution.middleware, True
        try:
            async with Cleanups() as stack:
                for middleware in chain:
                    decided = len(execution.marked or ())
                    try:
                        await self._dependencies.surround(stack, middleware, made)
                    except Throttled as throttled:
                        raise _snooze_for(execution, middleware, throttled.delay) from None
                    # Jobs that it has decided do not reach the handler.
                    if execution.marked and len(execution.marked) > decided:
                        left = execution.undecided()
                        if not (binding := definition.bind(left, execution) if left else None):
                            execution.relay([execution.marked[job.id] for job in execution.records])
                            return None
                assert binding
                for name, injection in definition.injections.items():
                    service = await self._dependencies.provide(stack, injection, made)
                    binding = supply(binding, name, injection, service)
                # A thread is not cancelled, so it would start a job that was told to stop.
                if (chain or definition.injections) and execution.notice_interruption():
                    raise Interrupted("It was told to stop before its handler began.")
                if definition.transaction:
                    await self._transactions.call(execution, binding)
                elif definition.is_durable:
                    function = DurableFunction(execution, self._durable, self.call)
                    result = await function.call(binding)
                else:
                    result = execution.call_handler(binding)
                    if definition.is_async:
                        result = await result
        except BaseException as error:
            if execution.committed:
                log.error(f"{execution} is complete, but its clean-up failed", error, trace=True)
            raise
        return result


def covers_queue(execution: Execution, middleware: object) -> bool:
    """Whether every job of the execution's queue goes through this middleware."""
    definition = execution.definition
    if isinstance(execution, StepExecution):
        return False
    return execution.claim.queue.sole is definition or middleware not in definition.middleware


def _snooze_for(execution: Execution, middleware: object, seconds: float) -> Snooze:
    if covers_queue(execution, middleware):
        # No job of this queue would pass, so none is claimed, and other workers may have it.
        execution.claim.queue.rests_until = monotonic() + seconds
        return Snooze(0)
    # Longer each time, or a backlog would be claimed and snoozed again without pause.
    longer = seconds * random.uniform(1, 2) ** min(execution.records[0].times_claimed, 100)
    return Snooze(max(seconds, min(longer, LONGEST_SNOOZE * random.uniform(0.5, 1))))
