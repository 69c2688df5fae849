"""The exceptions that decide how an attempt ends, and those that are recorded as its error.

A stored error names its exception's module, and the Django integration imports that name. So this
module must keep its path.
"""

from skiplock.model import validation
from skiplock.model.validation import Duration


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
        reason: The message that is recorded in `job.errors`.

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

    The message, as in `Fail("card declined")`, is recorded in `job.errors`.
    """


class Cancel(Exception):
    """Raise this in a handler to end the job as cancelled. No error is recorded."""


class JobTimeout(Exception):
    """Recorded for an attempt that ran past its timeout."""


class Interrupted(Exception):
    """Recorded for a job that cannot be started again after its worker died or stopped."""


class StepFailed(Exception):
    """Recorded for a job that depends on another step's output, and cannot get that output."""


class Expired(Exception):
    """Recorded for a job that was still waiting at its deadline."""


class ProcessDied(Exception):
    """Recorded when the child process that ran a job died."""


class TaskExited(Exception):
    """Recorded when an asyncio task that a handler started called `sys.exit()`."""


class RolledBack(Exception):
    """Recorded when the transaction in which a job was completed did not commit."""
