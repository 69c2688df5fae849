"""When a schedule ticks. Nothing here reads a clock or a database."""

import re
from dataclasses import dataclass, field
from datetime import timedelta, tzinfo
from typing import TYPE_CHECKING

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.schedules import zones
from skiplock.model.schedules.cron import Cron
from skiplock.model.schedules.interval import Interval
from skiplock.model.validation import Duration

if TYPE_CHECKING:
    from skiplock.model.schedules.rrule import RRule

__all__ = ["Timing"]

RRULE = re.compile(r"FREQ\s*=|RRULE|DTSTART", re.IGNORECASE)
# Such as "300", "5m", "1h 30m", "00:05:00", "PT5M" and "every 5 minutes".
DURATION = re.compile(
    r"@?every\b.*|[\d.:]+|([\d.]+ ?[a-z]+ ?)+|P[\dT][\dTWDHMS]+", re.IGNORECASE | re.DOTALL
)


@dataclass(frozen=True, init=False)
class Timing:
    """The ticks of a cron expression, an RRULE or an interval, in seconds from the epoch.

    They depend on `when` and `tz` alone, so every process that asks gets the same ones.
    `stored` means that both come from a stored schedule and not from a user, so the zone is final.
    """

    when: str | float
    tz: str
    zone: tzinfo = field(repr=False, compare=False)
    _ticks: "Cron | RRule | Interval" = field(repr=False, compare=False)

    def __init__(
        self, when: str | Duration, tz: str | tzinfo = "UTC", *, stored: bool = False
    ) -> None:
        ticks = read(when, zones.find("tz", tz), stored=stored)
        vars(self).update(when=ticks.when, tz=str(ticks.zone), zone=ticks.zone, _ticks=ticks)

    def next_after(self, instant: float) -> float | None:
        """The first tick strictly after `instant`, or None if there are no more."""
        tick = self._ticks.next_after(instant)
        return None if tick is None else float(tick)

    def last(self, after: float, until: float, count: int) -> list[float]:
        """The latest `count` ticks in (after, until], oldest first."""
        # Halve each span that holds several ticks and search the later half first, so that the
        # work grows with `count` and not with the number of ticks passed over.
        found: list[float] = []
        spans = [(after, until)]
        while spans and len(found) < count:
            low, high = spans.pop()
            first = self.next_after(low)
            if first is None or first > high:
                continue
            second = self.next_after(first)
            if second is None or second > high:
                found.append(first)
            else:
                middle = (first + high) / 2
                spans += [(low, middle), (middle, high)]
        return found[::-1]


def read(when: object, zone: tzinfo, *, stored: bool) -> "Cron | RRule | Interval":
    if isinstance(when, int | float | timedelta) and not isinstance(when, bool):
        return Interval(when, zone)
    if not isinstance(when, str) or not when.strip():
        raise validation.refuse("when", "a cron expression, an RRULE, seconds or a timedelta", when)
    if RRULE.search(when):
        from skiplock.model.schedules import ical, rrule  # Slow to import, and seldom needed.

        return rrule.RRule(ical.parse(when, zone, stored=stored), stored=stored)
    if DURATION.fullmatch(when.strip()):
        raise InvalidOption(
            f"when is a duration written as text, {when!r}. "
            "Pass seconds as a number or a timedelta, such as 300 or timedelta(minutes=5)."
        )
    return Cron(when, zone)
