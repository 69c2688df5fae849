"""Leaving the context managers of a job's middleware and services."""

from collections.abc import Callable
from typing import Any, Self


class Cleanups(list[tuple[Callable[..., Any], bool]]):
    """Exit methods, each with whether it is async. The last one that was added is called first.

    Unlike `AsyncExitStack`, this ignores what they return: a job whose handler raised has failed,
    whoever catches the exception.
    """

    __slots__ = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        while self:
            leave, is_async = self.pop()
            try:
                left = leave(*exception)
                if is_async:
                    await left
            except BaseException as error:
                await self.__aexit__(type(error), error, error.__traceback__)
                raise
