"""What happens in this process, for `jobs.on(...)`. A handler of a parent gets all of its kinds."""

from collections import Counter
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from skiplock.model.job import AttemptError, Job

if TYPE_CHECKING:
    from skiplock.worker import Worker


class Event(msgspec.Struct, frozen=True):
    pass


class Error(Event, frozen=True):
    """A worker's own work failed, such as a claim or a heartbeat. It goes on trying."""

    message: str
    exception: BaseException


class Warning(Event, frozen=True):
    """Something that an operator should know, such as a rescue or a blocked event loop."""

    message: str


class Migration(Event, frozen=True):
    version: int
    status: Literal["started", "completed", "failed"]


class Closed(Event, frozen=True):
    """The app has closed its connections."""


class WorkerEvent(Event, frozen=True):
    worker: "Worker"


class WorkerStarted(WorkerEvent, frozen=True):
    pass


class WorkInProgress(WorkerEvent, frozen=True):
    """Every two seconds while a worker has work, and once more when it has none."""

    running: list[Job[Any]]
    counts: Counter[str]


class WorkerStopping(WorkerEvent, frozen=True):
    pass


class WorkerStopped(WorkerEvent, frozen=True):
    pass


class JobEvent(Event, frozen=True):
    worker: "Worker"
    job: Job[Any]


class Started(JobEvent, frozen=True):
    pass


class Settled(JobEvent, frozen=True):
    """A job's outcome has been recorded. Its handler ran for `took` seconds."""

    took: float


class Completed(Settled, frozen=True):
    pass


class Cancelled(Settled, frozen=True):
    pass


class Failed(Settled, frozen=True):
    """The job has failed for good."""

    error: AttemptError


class Retried(Settled, frozen=True):
    """An attempt failed, and the next is due in `delay` seconds."""

    error: AttemptError
    delay: float


class Snoozed(Settled, frozen=True):
    delay: float


class HandedBack(Settled, frozen=True):
    """Its worker stopped while it ran, so it is ready for another."""
