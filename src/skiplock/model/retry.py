"""How many times a job is tried, and how long it waits between attempts."""

import random
from dataclasses import dataclass

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.validation import Duration, ExceptionKinds


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Retry:
    """A retry policy with exponential backoff, for the `retry` option.

    A job's or a task's `Retry` replaces its queue's as a whole. Each argument is also an attribute,
    with durations in seconds.

    Args:
        attempts: How many times the job is tried, including the first. 1 means no retries.
        delay: The wait before the first retry, as seconds or a `timedelta`.
        factor: What each later wait is multiplied by, from 1 to 1,000. 1 gives a fixed delay.
        max_delay: The longest wait. The default is one hour or 100 times `delay`, whichever is
            longer.
        jitter: The fraction, from 0 to 1, by which each wait varies at random, so that jobs which
            failed together are not retried together.
        on: The exception class, or a tuple of classes, that is worth retrying. Any other exception
            from the handler fails the job at once. Timeouts, crashes and `RetryAfter` are retried
            in any case. Classes cannot be stored, so only a task, a handler or a `Router` can have
            this, and a job's own `Retry` keeps it. The default, None, retries every exception.

    Raises:
        InvalidOption: A value is out of range, or `max_delay` is less than `delay`.
    """

    attempts: int
    delay: float
    factor: float
    max_delay: float
    jitter: float

    def __init__(
        self,
        attempts: int = 3,
        *,
        delay: Duration = 1,
        factor: float = 2,
        max_delay: Duration | None = None,
        jitter: float = 0.1,
        on: type[BaseException] | ExceptionKinds | None = None,
    ) -> None:
        delay = validation.duration("Retry: delay", delay)
        if max_delay is None:
            max_delay = min(max(3600, 100 * delay), validation.LONGEST)
        max_delay = validation.duration("Retry: max_delay", max_delay)
        if max_delay < delay:
            raise InvalidOption(
                f"Retry: max_delay ({max_delay:g} s) must not be less than delay ({delay:g} s)."
            )
        vars(self).update(
            attempts=validation.integer(1, 1_000_000_000)("Retry: attempts", attempts),
            delay=delay,
            factor=validation.number(1, 1000)("Retry: factor", factor),
            max_delay=max_delay,
            jitter=validation.number(0, 1)("Retry: jitter", jitter),
            on=validation.optional(validation.exception_kinds)("Retry: on", on),
        )

    @property
    def on(self) -> ExceptionKinds | None:
        """The exception classes that are retried, or None for all. They are never stored."""
        return vars(self)["on"]  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Retry) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Retry({', '.join(given)})"

    def wait(self, failures: int) -> float:
        """Seconds to wait once a job has failed this many times."""
        if not self.delay:
            return 0.0
        try:
            wait = min(self.delay * self.factor ** (failures - 1), self.max_delay)
        except OverflowError:
            wait = self.max_delay
        longest = min(wait * (1 + self.jitter), self.max_delay)
        return random.uniform(wait * (1 - self.jitter), longest)
