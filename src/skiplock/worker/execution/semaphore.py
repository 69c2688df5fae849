"""A fair semaphore that threads and tasks share."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary


class FairSemaphore:
    def __init__(self, count: int, resource: object = None) -> None:
        self._free = count
        self._resource = resource  # Kept alive, so that no other object gets its id.
        # Each wakes one waiter. A waiter that is no longer here has been given its turn.
        self._waiting: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()

    async def acquire(self, *, is_async: bool) -> bool:
        """Return whether it waited. Unless `is_async`, it blocks and never suspends."""
        wake: Callable[[], object]
        with self._lock:
            if self._free:
                self._free -= 1
                return False
            if is_async:
                turn = asyncio.get_running_loop().create_future()
                self._waiting.append(wake := partial(_wake_task, turn))
            else:
                (blocked := threading.Lock()).acquire()
                self._waiting.append(wake := blocked.release)
        try:
            if is_async:
                await turn
            else:
                blocked.acquire()
        except asyncio.CancelledError:
            self._withdraw(wake)
            raise
        return True

    def _withdraw(self, wake: Callable[[], object]) -> None:
        with self._lock:
            if wake in self._waiting:
                self._waiting.remove(wake)
                return
        self.release()

    def release(self) -> None:
        with self._lock:
            while self._waiting:
                with suppress(RuntimeError):  # The waiter's event loop has closed.
                    self._waiting.popleft()()
                    return
            self._free += 1


def _wake_task(turn: asyncio.Future[None]) -> None:
    if asyncio._get_running_loop() is not turn.get_loop():
        turn.get_loop().call_soon_threadsafe(_wake_task, turn)
    elif not turn.done():
        turn.set_result(None)


_shared: WeakValueDictionary[int, FairSemaphore] = WeakValueDictionary()
_sharing = threading.Lock()


def semaphore_of(resource: object, count: int) -> FairSemaphore:
    """The semaphore that all workers of this process share for a resource, while any uses it."""
    with _sharing:
        if (semaphore := _shared.get(id(resource))) is None:
            semaphore = _shared[id(resource)] = FairSemaphore(count, resource)
        return semaphore
