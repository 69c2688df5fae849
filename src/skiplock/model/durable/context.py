"""The durable function whose own code is running, as opposed to the code of one of its steps."""

from contextvars import ContextVar
from datetime import datetime
from typing import Any, Protocol
from uuid import UUID

from skiplock.errors import UsageError


class RunningFunction(Protocol):
    """In a plain `def`, the async methods never suspend."""

    is_async: bool
    has_ended: bool

    async def step(self, task: Any, options: Any, args: Any, kwargs: Any) -> Any: ...

    async def sleep(self, seconds: float | None, at: float | None, key: str | None) -> None: ...

    async def receive(self, signal: Any, key: str, timeout: float | None) -> Any: ...

    async def join(self, calls: Any, key: str | None) -> Any: ...

    def on_failure(self, call: Any, key: str | None) -> None: ...

    def now(self, key: str | None) -> datetime: ...

    def uuid(self, key: str | None) -> UUID: ...

    def is_new_update(self, value: object) -> str | None:
        """The id of this call of `emit`, or None if an earlier run has made it."""

    def spawned(self, task: Any) -> None: ...


current_function: ContextVar[RunningFunction | None] = ContextVar("skiplock_durable", default=None)


def durable_function(method: str, *, is_async: bool | None = None) -> RunningFunction:
    """The calling function. `is_async` says which form of the method was called, if it has two."""
    if (function := current_function.get()) is None:
        raise UsageError(
            f"{method}() works only in the code of a task that has durable=True, when a worker "
            "runs it as a job. It does not work inside a step."
        )
    if is_async is not None and is_async != function.is_async:
        right = f"await a{method}()" if function.is_async else f"call {method[1:]}()"
        kind = "an async def" if function.is_async else "a plain def"
        raise UsageError(f"This durable function is {kind}, so {right} instead of {method}().")
    return function


def refuse_in_function(what: str) -> None:
    """Raise if a write would be made again each time that the calling code is replayed."""
    if (function := current_function.get()) and not function.has_ended:
        raise UsageError(
            f"A durable function would {what} again at each replay. Do that in a step, or use "
            "job.join() for jobs whose results it needs."
        )
