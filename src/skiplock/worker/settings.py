"""A worker's options."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import msgspec

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.sentinels import home_queue
from skiplock.model.validation import Duration
from skiplock.store.workers import LONGEST_LEASE

# Seconds between a busy worker's checks of its timeouts, and of whether to stop.
TICK = 0.05


class WorkerOptions(TypedDict, total=False):
    """The options of `Skiplock.worker`. A duration is seconds or a `timedelta`.

    Attributes:
        queues: The queues to run. By default, those of the app's tasks and handlers, and any other
            queue that has jobs of its tasks and does not belong to another app.
        except_queues: Queues to leave to other workers. It cannot be given with `queues`.
        concurrency: The most handlers that run at once, over all queues. Default 32.
        poll_interval: The time between polls for jobs when no notification comes. Default 1 s.
        lease: The time without a heartbeat after which other workers rescue its jobs. Default 10 s.
        grace: The time that running jobs get to end when the worker stops. Default 25 s.
        name: The worker's name in logs and on the board. Default `host:pid`.
        max_jobs: Retire the worker after about this many jobs.
        max_memory_mb: Retire the worker once its process has used this much memory.
        capture_logs: The least level of log line to store with a job, or None. Default "info".
    """

    queues: list[str] | tuple[str, ...] | None
    except_queues: list[str] | tuple[str, ...]
    concurrency: int
    poll_interval: Duration
    lease: Duration
    grace: Duration
    name: str
    max_jobs: int | None
    max_memory_mb: int | None
    capture_logs: Literal["debug", "info", "warning", "error"] | None


def _queues(option: str, value: object) -> tuple[str, ...]:
    if not (names := validation.names(option, value)):
        raise validation.refuse(option, "at least one name, or None for all", value)
    return names


def _seconds(low: float, high: float) -> validation.Check:
    return lambda option, value: validation.number(low, high)(
        option, validation.duration(option, value)
    )


_CHECKS: dict[str, validation.Check] = {
    "queues": validation.optional(_queues),
    "except_queues": validation.names,
    "concurrency": validation.integer(1, 100_000),
    "poll_interval": _seconds(0.01, 300),
    # A shorter lease would leave a healthy worker no margin.
    "lease": _seconds(1, LONGEST_LEASE),
    "grace": validation.duration,
    "name": validation.name,
    "max_jobs": validation.optional(validation.integer(1, 10**12)),
    "max_memory_mb": validation.optional(validation.integer(1, 10**7)),
    "capture_logs": validation.optional(validation.one_of("debug", "info", "warning", "error")),
}


class Settings(msgspec.Struct, frozen=True):
    queues: tuple[str, ...] | None = None
    except_queues: tuple[str, ...] = ()
    concurrency: int = 32
    poll_interval: float = 1
    lease: float = 10
    grace: float = 25
    name: str | None = None
    max_jobs: int | None = None
    max_memory_mb: int | None = None
    capture_logs: str | None = "info"

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> "Settings":
        settings = cls(**validation.check_all("worker", options, _CHECKS))
        if settings.queues and settings.except_queues:
            raise InvalidOption("worker: give queues or except_queues, not both.")
        return settings

    def serves(self, queue: str) -> bool:
        names = {queue, home_queue(queue)}
        if self.queues:
            return not names.isdisjoint(self.queues)
        return names.isdisjoint(self.except_queues)

    @property
    def beat(self) -> float:
        """Seconds between heartbeats, and between checks for cancels, pauses and dead workers."""
        return min(1, self.lease / 5)
