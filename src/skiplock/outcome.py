"""The exceptions that decide how an attempt ends, and those that are recorded as its error.

A stored error names its exception's module, and the Django integration imports that name. So this
module must keep its path.
"""

from typing import TYPE_CHECKING

from skiplock.model import validation
from skiplock.model.validation import Duration

if TYPE_CHECKING:
    from skiplock.model.job import AttemptError


class Snooze(Exception):
    """Raise this in a handler to run the job again later, without using an attempt.

    Args:
        delay: How long the job waits, as seconds or a `timedelta`.

    Raises:
        InvalidOption: `delay` is not a duration from zero to 100 years.
    """

    def __init__(self, delay: Duration) -> None:
        self.delay = validation.duration("Snooze: delay", delay)
        super().__init__(self.delay)


class RetryAfter(Exception):
    """Raise this in a handler to fail the attempt, and choose the delay before the next.

    The attempt counts as usual, so the job fails if this was its last attempt.

    Args:
        delay: How long the job waits, as seconds or a `timedelta`. It replaces the `Retry` backoff.
        reason: The message that is recorded in `job.errors`. With no reason, the exception that
            this is raised from is recorded instead.

    Raises:
        InvalidOption: `delay` is not a duration from zero to 100 years.
    """

    def __init__(self, delay: Duration, reason: str = "") -> None:
        self.delay = validation.duration("RetryAfter: delay", delay)
        self.reason = reason
        super().__init__(self.delay, reason)

    def __str__(self) -> str:
        return self.reason


class Fail(Exception):
    """Raise this in a handler to fail the job permanently, even if it has attempts left.

    The message, as in `Fail("card declined")`, is recorded in `job.errors`. With no message, the
    exception that this is raised from is recorded instead.
    """


class Cancel(Exception):
    """Raise this in a handler to end the job as cancelled. No error is recorded."""


class JobTimeout(Exception):
    """Recorded for an attempt that ran past its timeout."""


class Interrupted(Exception):
    """Recorded for a job that cannot be started again after its worker died or stopped."""


class StepFailed(Fail):
    """Raised in a durable function by a step or a join that has failed permanently.

    A replay raises the same error again. If the function does not catch it, the job fails at once.
    This is also recorded for a workflow's step that cannot get the output of another step.

    Attributes:
        error: The last error of the step or the joined job, or None if it had no error.
        job_id: The id of the joined job that failed or was cancelled, or None.
    """

    error: "AttemptError | None" = None
    job_id: int | None = None


class SignalTimeout(Fail):
    """Raised in a durable function by `receive`, when no signal was sent in time.

    A replay raises it again. If the function does not catch it, the job fails at once.
    """


class Expired(Exception):
    """Recorded for a job that was still waiting at its deadline."""


class ProcessDied(Exception):
    """Recorded when the child process that ran a job died."""


class TaskExited(Exception):
    """Recorded when an asyncio task that a handler started called `sys.exit()`."""


class RolledBack(Exception):
    """Recorded when the transaction in which a job was completed did not commit."""
