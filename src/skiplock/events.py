"""Events for `jobs.on(...)`. A handler of an event class also gets the events of its subclasses.

Events describe what this process does. They are not stored.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from skiplock.model.job import AttemptError, Job

if TYPE_CHECKING:
    from skiplock.worker import Worker


class Event(msgspec.Struct, frozen=True):
    """The base class of all events. A handler of `Event` gets every event."""


class Error(Event, frozen=True):
    """One of a worker's own operations failed, such as a claim or a heartbeat.

    The worker keeps trying. A handler's exception gives `Retried` or `Failed` instead.

    Attributes:
        message: What failed.
        exception: The exception that was raised.
    """

    message: str
    exception: BaseException


class Warning(Event, frozen=True):
    """A worker logged a warning, such as for a rescued job or a blocked event loop.

    Attributes:
        message: The text of the warning.
    """

    message: str


class Migration(Event, frozen=True):
    """A migration of Skiplock's tables has started, completed or failed.

    Attributes:
        version: The schema version that the migration leads to.
        status: "started", "completed" or "failed".
    """

    version: int
    status: Literal["started", "completed", "failed"]


class Closed(Event, frozen=True):
    """The app has closed its connections, in `jobs.close()`."""


class WorkerEvent(Event, frozen=True):
    """The base class of the events about a worker.

    Attributes:
        worker: The worker that the event is about.
    """

    worker: "Worker"


class WorkerStarted(WorkerEvent, frozen=True):
    """A worker has started, and is about to claim jobs.

    Attributes:
        worker: The worker.
    """


class WorkInProgress(WorkerEvent, frozen=True):
    """Sent every two seconds while a worker has work, and once more when it becomes idle.

    Attributes:
        worker: The worker.
        running: The jobs that the worker is running.
        counts: How many jobs have had each outcome in this worker so far.
    """

    running: list[Job[Any]]
    counts: Counter[str]


class WorkerStopping(WorkerEvent, frozen=True):
    """A worker has begun to stop. Its running jobs may not have ended yet.

    Attributes:
        worker: The worker.
    """


class WorkerStopped(WorkerEvent, frozen=True):
    """A worker has stopped.

    Attributes:
        worker: The worker.
    """


class JobEvent(Event, frozen=True):
    """The base class of the events about a job that a worker runs.

    There is no such event for a job that is cancelled or expires while it waits, or for a job that
    is claimed with `Queue.fetch`.

    Attributes:
        worker: The worker that runs the job.
        job: The job at the time of the event.
    """

    worker: "Worker"
    job: Job[Any]


class Started(JobEvent, frozen=True):
    """An attempt of a job has begun.

    Attributes:
        worker: The worker that runs the job.
        job: The running job.
    """


class Settled(JobEvent, frozen=True):
    """The base class of the events that are sent when a worker has recorded an outcome.

    Attributes:
        worker: The worker that ran the job.
        job: The job, as the outcome left it.
        took: How many seconds the handler ran.
    """

    took: float


class Completed(Settled, frozen=True):
    """A job has completed.

    Attributes:
        worker: The worker that ran the job.
        job: The completed job, with its `result`.
        took: How many seconds the handler ran.
    """


class Cancelled(Settled, frozen=True):
    """A running job has ended as cancelled.

    Attributes:
        worker: The worker that ran the job.
        job: The cancelled job.
        took: How many seconds the handler ran.
    """


class Failed(Settled, frozen=True):
    """A job has failed permanently, and will not be retried.

    Attributes:
        worker: The worker that ran the job.
        job: The failed job.
        took: How many seconds the handler ran.
        error: The error of the last attempt.
    """

    error: AttemptError


class Retried(Settled, frozen=True):
    """An attempt has failed, and the job will be retried.

    Attributes:
        worker: The worker that ran the attempt.
        job: The job, waiting for its next attempt.
        took: How many seconds the handler ran.
        error: The error of this attempt.
        delay: Seconds until the next attempt is due.
    """

    error: AttemptError
    delay: float


class Snoozed(Settled, frozen=True):
    """A job was snoozed, so it will run again without using an attempt.

    Attributes:
        worker: The worker that ran the job.
        job: The job, waiting to run again.
        took: How many seconds the handler ran.
        delay: Seconds until the job is due again.
    """

    delay: float


class HandedBack(Settled, frozen=True):
    """A worker stopped while a job was running, so the job is ready for another worker.

    Attributes:
        worker: The worker that is stopping.
        job: The job. It has not used an attempt.
        took: How many seconds the handler ran.
    """
