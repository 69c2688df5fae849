"""Carrying a value of the caller's context, such as a tenant, into the jobs that it enqueues."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from skiplock.errors import InvalidOption, InvalidPayload
from skiplock.model import validation
from skiplock.model.call import Call
from skiplock.model.job import Job
from skiplock.model.propagated import CONTEXT_HEADER
from skiplock.model.serialization import Shape
from skiplock.worker.context import running
from skiplock.worker.durable.step_execution import StepExecution
from skiplock.worker.execution.execution import Execution

Enter = Callable[[Any], AbstractContextManager[object]]


class Propagation:
    """An enqueue hook that stores the value in a header, and middleware that restores the value."""

    def __init__(
        self,
        source: str | ContextVar[Any],
        get: Callable[[], object] | None,
        enter: Enter | None,
        kind: object,
        in_batches: bool,
    ) -> None:
        if isinstance(source, ContextVar):
            if get or enter:
                raise InvalidOption("propagate: a ContextVar needs no get and no enter.")
            get, enter = partial(source.get, None), partial(_setting, source)
            source = source.name
        title = f"propagate {validation.name('propagate: the name', source)!r}"
        self.header = CONTEXT_HEADER + source
        self._get = _plain_function(f"{title}: get", get)
        self._enter: Enter = _plain_function(f"{title}: enter", enter)
        self._shape = Shape(f"{title}: the value", kind)
        self._in_batches = validation.flag(f"{title}: in_batches", in_batches)

    def capture(self, call: Call[Any]) -> dict[str, str] | None:
        return None if (value := self._get()) is None else {self.header: self._shape.encode(value)}

    def around_job(self) -> object:
        execution = running("propagate")
        if execution.definition.batch_size and not self._in_batches:
            return nullcontext()
        stored = self._shared_by_jobs(execution)
        return nullcontext() if stored is None else self.entering(self._shape.decode(stored))

    def entering(self, value: object) -> object:
        """Return the context manager, blocking or async, that restores the value."""
        return self._enter(value)

    def around_step(self) -> object:
        """A step on another thread lacks whatever `enter` keeps for each thread."""
        step = running("propagate")
        assert isinstance(step, StepExecution)
        return nullcontext() if step.is_inline else self.around_job()

    def _shared_by_jobs(self, execution: Execution) -> str | None:
        """Only jobs with the same value are put in one batch."""
        records = execution.undecided()
        try:
            return Job[Any](records[0], execution.codebook).headers.get(self.header)
        except InvalidPayload as error:  # Plain SQL can store any headers.
            for record in records:
                execution.reject(record, error)
            return None


def _plain_function(option: str, value: object) -> Callable[..., Any]:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise validation.refuse(option, "a plain function", value)
    return contextmanager(value) if inspect.isgeneratorfunction(value) else value


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
