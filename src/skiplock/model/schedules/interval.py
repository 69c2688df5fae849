"""Ticks at whole multiples of an interval from the epoch."""

from datetime import UTC, tzinfo

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.validation import Duration

MILLION = 1_000_000


class Interval:
    def __init__(self, when: Duration, zone: tzinfo) -> None:
        seconds = validation.positive_duration("when", when)
        if seconds < 1:
            raise validation.refuse("when", "at least 1 second", when)
        if zone is not UTC:
            raise InvalidOption(
                f"tz must be 'UTC' with an interval, which ignores local time, got {str(zone)!r}. "
                "Use a cron expression or an RRULE for local times."
            )
        # Ticks are whole microseconds, so one that was stored as a timestamp reads back equal.
        self.microseconds = round(seconds * MILLION)
        self.when = self.microseconds / MILLION
        self.zone = zone

    def next_after(self, instant: float) -> float:
        # The division can round either way, so start low and compare the ticks themselves.
        number = int(instant // self.when) - 1
        while (tick := number * self.microseconds / MILLION) <= instant:
            number += 1
        return tick
