"""`jobs.propagate` in async code, where Django keeps its connection on another thread."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from typing import Any

from skiplock.errors import UsageError
from skiplock.integrations.django.connections import on_djangos_thread
from skiplock.middleware.propagation import Propagation
from skiplock.model.call import Call
from skiplock.model.job import Job
from skiplock.worker.context import current_execution, running
from skiplock.worker.durable.step_execution import StepExecution


def has_own_connection(step: StepExecution) -> bool:
    # Async steps may run at once, so their transactions cannot share a connection.
    return not step.is_inline or bool(step.definition.is_async and step.definition.transaction)


class DjangoPropagation(Propagation):
    """Calls `get` and `enter` on the thread that makes the queries, where they may query too."""

    def capture(self, call: Call[Any]) -> dict[str, str] | None:
        if not asyncio._get_running_loop() or os.environ.get("DJANGO_ALLOW_ASYNC_UNSAFE"):
            return super().capture(call)
        # A blocking call cannot reach that thread, and the loop's connection has no tenant.
        if not (execution := current_execution.get(None)):
            raise UsageError(
                f"A blocking call on an event loop cannot read the caller's {self.header!r}. "
                "Await its async version, such as aenqueue or apush."
            )
        if execution.definition.batch_size and not self._in_batches:
            return None
        # Some calls in a job have no async version, such as `on_failure`.
        stored = Job[Any](execution.records[0], execution.codebook).headers.get(self.header)
        return None if stored is None else {self.header: stored}

    def entering(self, value: object) -> object:
        if not asyncio._get_running_loop():
            return self._enter(value)
        return on_djangos_thread(_in_one_context(self._enter, value))

    def around_step(self) -> object:
        step = running("propagate")
        assert isinstance(step, StepExecution)
        return self.around_job() if has_own_connection(step) else nullcontext()


@contextmanager
def _in_one_context(
    enter: Callable[[Any], AbstractContextManager[object]], value: object
) -> Iterator[None]:
    """Each `sync_to_async` call has a new context, but a `ContextVar` is reset where it was set."""
    context, stack = copy_context(), ExitStack()
    context.run(lambda: stack.enter_context(enter(value)))
    for variable, current in context.items():
        variable.set(current)
    try:
        yield
    except BaseException as error:
        context.run(stack.__exit__, type(error), error, error.__traceback__)
        raise
    context.run(stack.close)
