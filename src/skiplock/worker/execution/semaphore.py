"""A fair semaphore that threads and tasks share."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from weakref import WeakValueDictionary


class FairSemaphore:
    def __init__(self, count: int, resource: object = None) -> None:
        self._free = count
        self._resource = resource  # Kept alive, so that no other object gets its id.
        self._waiting: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    async def acquire(self, *, is_async: bool) -> None:
        """Unless `is_async`, this blocks the thread and never suspends."""
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn: Future[None] = Future()
            self._waiting.append(turn)
        if not is_async:
            turn.result()
            return
        try:
            await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            if not turn.cancel():  # It was granted meanwhile.
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            while self._waiting:
                if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._free += 1


_shared: WeakValueDictionary[int, FairSemaphore] = WeakValueDictionary()
_sharing = threading.Lock()


def semaphore_of(resource: object, count: int) -> FairSemaphore:
    """The semaphore that all workers of this process share for a resource, while any uses it."""
    with _sharing:
        if (semaphore := _shared.get(id(resource))) is None:
            semaphore = _shared[id(resource)] = FairSemaphore(count, resource)
        return semaphore
