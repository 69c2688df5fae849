"""Notifications that wake workers. They may be dropped, since workers also poll.

A notification is a queue's name, or empty for all queues. A commit that notifies takes a lock
across the whole PostgreSQL cluster, so each process throttles its notifications. While it does, it
marks those that it sends (with the suffix " brisk"), and workers then poll often for a moment.

The lock is held until the commit is on disk. A notification in a statement of its own writes
nothing, and holds the lock only briefly. So after a commit of our own, many more can be sent.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from skiplock.model.record import NewJob

BURST = 10
PER_SECOND = 20
# Separate notifications take at most a fifth of a process's time, and come 1 ms apart on average.
_COST_FACTOR = 5
_LEAST_COST = 0.001
_BURST_SECONDS = 0.05
# A job that is due later than this needs no notification, since polling finds it in time.
_DUE_SOON_SECONDS = 600


class Notification(NamedTuple):
    queue: str = ""
    throttled: bool = False
    # Whether the jobs are older than some that have been claimed. Never sent to other processes.
    behind: bool = False

    @classmethod
    def parse(cls, text: str) -> "Notification":
        queue, _, mark = text.partition(" ")
        return cls(queue, mark == "brisk")


def subject(jobs: Sequence[NewJob]) -> str | None:
    """Return the queue to notify about these jobs, "" for all queues, or None for no queue."""
    found = None
    for job in jobs:
        if job.delay is None and job.at is None:
            if found is not None and found != job.queue:
                return ""
            found = job.queue
        elif (job.delay or (job.at or 0) - time.time()) < _DUE_SOON_SECONDS:
            return ""
    return found


class Throttle:
    """A token bucket for each queue. It has no lock: a race costs only one notification."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def allow(self, queue: str) -> str | None:
        now = time.monotonic()
        used = max(self._full_at.get(queue, 0) - now, 0) * PER_SECOND + 1
        if used > BURST:
            return None
        if len(self._full_at) > 10_000:
            self._full_at.clear()
        self._full_at[queue] = now + used / PER_SECOND
        return f"{queue} brisk" if used > BURST - 1 else queue

    def took(self, notification: str, seconds: float) -> None:
        """Leave a longer gap after a slow commit, which may have queued for the lock."""
        queue, throttled, _ = Notification.parse(notification)
        if throttled:  # Only then do workers poll often, for up to a second.
            self._full_at[queue] = self._full_at.get(queue, 0) + min(30 * seconds, 0.5)


class SeparateThrottle:
    """For notifications that follow a commit. A process that wants too many sends none at all.

    Workers then find its jobs by polling, in larger claims. This has no lock either.
    """

    def __init__(self) -> None:
        self._cost = _LEAST_COST
        self._busy_until = 0.0

    def allow(self) -> bool:
        now = time.monotonic()
        debt = min(max(self._busy_until - now, 0) + self._cost, 2 * _BURST_SECONDS)
        self._busy_until = now + debt
        return debt <= _BURST_SECONDS

    def took(self, seconds: float) -> None:
        # One slow statement says little. The cost has a limit, so that a later one is still timed.
        cost = min(_COST_FACTOR * seconds, 1.25 * self._cost, _BURST_SECONDS)
        self._cost = max(cost, _LEAST_COST)
