"""The exceptions that decide how an attempt ends, and those that are recorded as its error.

A stored error names its exception's module, and Django imports that name. So this module must
keep its path.
"""

from skiplock.model import validation
from skiplock.model.validation import Duration


class Snooze(Exception):
    """Raise this to run the job again after `delay`, with no attempt spent."""

    def __init__(self, delay: Duration) -> None:
        self.delay = validation.duration("Snooze: delay", delay)
        super().__init__(self.delay)


class RetryAfter(Exception):
    """Raise this to fail the attempt and choose how long the next one waits."""

    def __init__(self, delay: Duration, reason: str = "") -> None:
        self.delay = validation.duration("RetryAfter: delay", delay)
        self.reason = reason
        super().__init__(self.delay, reason)

    def __str__(self) -> str:
        return self.reason


class Fail(Exception):
    """Raise this to fail the job for good, whatever attempts it has left."""


class Cancel(Exception):
    """Raise this to end the job as cancelled."""


class JobTimeout(Exception):
    """Recorded for an attempt that ran past its timeout."""


class Interrupted(Exception):
    """Recorded for a job that cannot be started again after its worker died or stopped."""


class StepFailed(Exception):
    """Recorded for a job that cannot have an output that it depends on."""


class Expired(Exception):
    """Recorded for a job that was still waiting at its deadline."""


class ProcessDied(Exception):
    """Recorded when the child process that ran a job died."""


class RolledBack(Exception):
    """Recorded when the transaction in which a job was completed did not commit."""
