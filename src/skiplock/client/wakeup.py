"""`Wakeup`: an event that any thread can set, for one blocking or async waiter."""

import asyncio
import threading
from contextlib import suppress


class Wakeup:
    def __init__(self, *, is_async: bool) -> None:
        self._loop = asyncio.get_running_loop() if is_async else None
        self._event: asyncio.Event | threading.Event = (
            asyncio.Event() if is_async else threading.Event()
        )

    def set(self) -> None:
        if self._loop is None or self._loop is asyncio._get_running_loop():
            self._event.set()
        else:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float) -> None:
        """Wait until it is set or the time has passed, and then clear it."""
        if isinstance(self._event, threading.Event):
            self._event.wait(seconds)
        else:
            timer = asyncio.get_running_loop().call_later(seconds, self._event.set)
            try:
                await self._event.wait()
            finally:
                timer.cancel()
        self._event.clear()
