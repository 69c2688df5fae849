"""Keeping `sys.exit()` in a task that a handler started from stopping the event loop.

asyncio lets `SystemExit` and `KeyboardInterrupt` pass from any task to whoever runs the loop. So
while a worker runs, the loop's task factory wraps the coroutines of the tasks that jobs start.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from skiplock.model.durable.context import current_function
from skiplock.outcome import TaskExited
from skiplock.worker.context import current_execution


class _Contained(Coroutine[Any, Any, Any]):
    """Not an `async def`, which would leave the coroutine unawaited if cancelled at once."""

    __slots__ = ("_inner",)

    def __init__(self, inner: Coroutine[Any, Any, Any]) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # For whatever inspects a task's coroutine.

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def send(self, value: Any) -> Any:
        try:
            return self._inner.send(value)
        except (SystemExit, KeyboardInterrupt) as error:
            raise _instead_of(error) from error

    def throw(self, *exception: Any) -> Any:
        try:
            return self._inner.throw(*exception)
        except (SystemExit, KeyboardInterrupt) as error:
            raise _instead_of(error) from error

    def close(self) -> None:
        self._inner.close()


def _instead_of(error: BaseException) -> TaskExited:
    return TaskExited(f"A task that the handler started raised {error!r}.")


class SubtaskFactory:
    """Use this on the loop's thread alone."""

    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self.earlier = earlier
        self.workers = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.earlier, name)  # anyio inspects a factory to see whether it is eager.

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if current_execution.get(None) and asyncio.iscoroutine(coroutine):
            coroutine = _Contained(coroutine)
        if self.earlier:
            task = self.earlier(loop, coroutine, **options)
        else:
            task = asyncio.Task(coroutine, loop=loop, **options)
        if function := current_function.get():
            function.spawned(task)
        return task


@contextmanager
def containing_exits(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    found = loop.get_task_factory()
    factory = found if isinstance(found, SubtaskFactory) else SubtaskFactory(found)
    loop.set_task_factory(factory)
    factory.workers += 1
    try:
        yield
    finally:
        factory.workers -= 1
        # A factory that was set since then may call this one, so it has to stay.
        if not factory.workers and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.earlier)


def has_task_factory(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the application has set a task factory of its own."""
    factory = loop.get_task_factory()
    return (factory.earlier if isinstance(factory, SubtaskFactory) else factory) is not None
