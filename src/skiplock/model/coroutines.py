"""Logic is written once, as an `async def`. For a blocking caller, it never suspends."""

import asyncio
from collections.abc import Coroutine
from time import sleep
from typing import Any, TypeVar

T = TypeVar("T")


def finish_now(operation: Coroutine[Any, Any, T]) -> T:
    try:
        operation.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    operation.close()
    raise RuntimeError("an operation on a blocking connection tried to suspend")


async def pause(seconds: float, *, is_async: bool) -> None:
    if is_async:
        await asyncio.sleep(seconds)
    else:
        sleep(seconds)
