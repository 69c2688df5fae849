"""A short-lived cache that shares each read, so that twenty viewers cost as much as one."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

# Seconds for which an answer is reused.
FRESH = 1.5
# A slow read stays fresh for this many times as long as it took.
FRESH_FACTOR = 10
MOST_KEPT = 100


class Pending(Exception):
    """The answer is still being read, and there is no earlier answer."""


@dataclass
class _Reading:
    version: int
    answer: Future[Any] = field(default_factory=Future)
    took: float = 0
    stale_at: float = 0
    earlier: "_Reading | None" = None


class Memo:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[Hashable, _Reading] = {}
        self._version = 0

    def outdate(self) -> None:
        """Invalidate every answer, so that the user who made a change sees its effect."""
        with self._lock:
            self._version += 1

    def wait(self) -> None:
        """Return once no read is under way."""
        while True:
            with self._lock:
                answers = [each.answer for each in self._readings.values()]
            if all(each.done() for each in answers):
                return
            wait(answers)

    def get(self, key: Hashable, read: Callable[[], T], timeout: float | None) -> T:
        """After `timeout` seconds, return the previous answer while the read continues."""
        thread = None
        with self._lock:
            reading = self._readings.pop(key, None)
            if reading is None or self._is_stale(reading):
                usable = reading and reading.answer.done() and not reading.answer.exception()
                earlier = reading if usable else None
                if earlier:
                    earlier.earlier = None
                reading = _Reading(self._version, earlier=earlier)
                thread = threading.Thread(
                    target=_run_read, args=[reading, read], name="skiplock monitor", daemon=True
                )
            self._readings[key] = reading
            if len(self._readings) > MOST_KEPT:
                del self._readings[next(iter(self._readings))]
        # Not under the lock: gevent switches here, and may have patched after the lock was made.
        if thread:
            try:
                thread.start()
            except RuntimeError as error:  # Otherwise others would wait for this reading for ever.
                reading.answer.set_exception(error)
        # An answer from before a change would make the change seem to have failed.
        earlier = reading.earlier
        if earlier and earlier.version != self._version:
            earlier = None
        too_slow = earlier and timeout is not None and earlier.took > timeout
        try:
            reading.answer.exception(0 if too_slow else timeout)
        except TimeoutError:
            if earlier is None:
                raise Pending from None
            reading = earlier
        return reading.answer.result()  # type: ignore[no-any-return]

    def _is_stale(self, reading: _Reading) -> bool:
        if not reading.answer.done():
            return False
        return reading.version < self._version or monotonic() >= reading.stale_at


def _run_read(reading: _Reading, read: Callable[[], object]) -> None:
    began = monotonic()
    try:
        answer = read()
    except BaseException as error:
        reading.stale_at = monotonic() + FRESH
        reading.answer.set_exception(error)
    else:
        reading.took = monotonic() - began
        reading.stale_at = began + max(FRESH, FRESH_FACTOR * reading.took)
        reading.answer.set_result(answer)
