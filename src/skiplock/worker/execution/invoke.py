"""Calling a handler with all that it asks for: middleware outermost, then services, then its
transaction."""

import random
from collections.abc import Iterable
from contextlib import AsyncExitStack
from time import monotonic
from typing import Any

from skiplock.errors import UsageError
from skiplock.outcome import Interrupted, Snooze
from skiplock.tasks.definition import Definition, supply
from skiplock.tasks.inject import Provider, Recipe
from skiplock.tasks.registry import Catalogue
from skiplock.worker import log
from skiplock.worker.execution.dependencies import Services
from skiplock.worker.execution.execution import Run
from skiplock.worker.execution.transactions import Transactions

LONGEST_HOLD = 300


class Hold(Snooze):
    """Raised by middleware that will let no job through for `delay`."""


class PerWorker:
    """The parent of middleware that keeps count for a whole worker."""


def refuse_in_child(definition: Definition, chain: Iterable[Provider]) -> None:
    for each in chain:
        if isinstance(each, PerWorker):
            raise UsageError(
                f"{definition.title}: with executor='process' its middleware runs in each child, "
                f"where a {type(each).__name__} cannot keep one count. Leave that off this task. "
                "A queue's rate= holds for all processes."
            )


class Caller:
    def __init__(
        self, catalogue: Catalogue, services: Services, transactions: Transactions
    ) -> None:
        self._catalogue = catalogue
        self._services = services
        self._transactions = transactions

    def chain(self, run: Run) -> list[Provider]:
        return self._catalogue.middleware_for(run.lot.line.home, run.definition)

    async def call(self, run: Run) -> object:
        """Return the handler's result. For a plain def this never suspends."""
        definition, result = run.definition, None
        if not (binding := definition.bind(run.records, run)):
            return None
        made: dict[Recipe, Any] = {}
        chain = self.chain(run)
        try:
            async with AsyncExitStack() as stack:
                for middleware in chain:
                    decided = len(run.marked or ())
                    try:
                        await self._services.surround(stack, middleware, made)
                    except Hold as hold:
                        raise _held(run, middleware, hold.delay) from None
                    # Jobs that it has decided do not reach the handler.
                    if run.marked and len(run.marked) > decided:
                        left = run.undecided()
                        if not (binding := definition.bind(left, run) if left else None):
                            run.relayed = [run.marked[record.id] for record in run.records]
                            return None
                assert binding
                for name, injection in definition.injections.items():
                    service = await self._services.provide(stack, injection, made)
                    binding = supply(binding, name, injection, service)
                # A thread is not cancelled, so it would start a job that was told to stop.
                if (chain or definition.injections) and run.notice_interruption():
                    raise Interrupted("It was told to stop before its handler began.")
                if definition.transaction:
                    await self._transactions.call(run, binding)
                else:
                    result = definition.function(*binding[0], **binding[1])
                    if definition.is_async:
                        result = await result
        except BaseException as error:
            if run.committed:
                log.error(f"{run} is complete, but tidying up after it failed", error, trace=True)
            raise
        return result


def covers_line(run: Run, middleware: object) -> bool:
    """Whether every job of the run's queue goes through this middleware."""
    return run.lot.line.sole is run.definition or middleware not in run.definition.middleware


def _held(run: Run, middleware: object, seconds: float) -> Snooze:
    if covers_line(run, middleware):
        # No job of this queue would pass, so none is claimed, and other workers may have it.
        run.lot.line.rests_until = monotonic() + seconds
        return Snooze(0)
    # Longer each time, or a backlog would be claimed and put off again without pause.
    longer = seconds * random.uniform(1, 2) ** min(run.records[0].times_claimed, 100)
    return Snooze(max(seconds, min(longer, LONGEST_HOLD * random.uniform(0.5, 1))))
