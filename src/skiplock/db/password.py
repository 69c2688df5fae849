"""Calling the application's function that gives the password."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable

PasswordFunction = Callable[[], str | Awaitable[str]]
Password = str | PasswordFunction | None

# By process id, since a loop's thread does not survive a fork.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def call(function: PasswordFunction, timeout: float) -> object:
    """Return the function's result. An async function gets `timeout` seconds."""
    result = function()
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_awaited(result), _own_loop())
    try:
        return future.result(timeout)
    except TimeoutError:
        if future.cancel():
            raise TimeoutError(f"no answer in {timeout:g} s") from None
        raise


async def _awaited(result: Awaitable[str]) -> str:
    return await result


def _own_loop() -> asyncio.AbstractEventLoop:
    """One loop for every call, because an async HTTP client works only on its first loop.

    It cannot be the caller's loop, which may be blocked by the call that is connecting.
    """
    pid = os.getpid()
    if pid not in _loops:
        loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=[loop], name="skiplock password", daemon=True).start()
        if _loops.setdefault(pid, loop) is not loop:
            loop.call_soon_threadsafe(loop.stop)  # Another thread was first.
    return _loops[pid]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
