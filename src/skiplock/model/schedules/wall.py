"""From local times to instants: the daylight-saving rules of both cron and RRULE.

A wall time is what a local clock shows, as whole seconds from 1970-01-01 00:00 on that clock.
"""

import math
from bisect import bisect_left
from datetime import datetime, timedelta, tzinfo
from typing import Protocol

MINUTE, HOUR, DAY = 60, 3600, 86400
SECOND = timedelta(seconds=1)
EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
# No clock change is larger than this, and no two in one zone are closer together.
CHANGE_MARGIN = 2 * DAY


def from_datetime(local: datetime) -> int:
    return (local.replace(tzinfo=None) - EPOCH) // SECOND


def to_datetime(wall: int) -> datetime:
    return EPOCH + timedelta(seconds=wall)


# The calendar has fixed ends, so that a search for a tick that never comes stops soon, and at
# the same place wherever it began. It starts on a day that is both a Monday and 1 January.
FIRST_YEAR, LAST_YEAR = 1900, 2199
START = from_datetime(EPOCH.replace(year=FIRST_YEAR))
END = from_datetime(EPOCH.replace(year=LAST_YEAR + 1))


class Pattern(Protocol):
    """A set of wall times."""

    # True if it has a time in every hour of the day, and so means "this often", not "at this time".
    every_hour: bool

    def first_from(self, wall: int) -> int | None:
        """The first of the set that is at or after `wall` and before END."""


def next_after(pattern: Pattern, zone: tzinfo, instant: float) -> int | None:
    if instant > END + DAY:
        return None
    second = math.floor(max(instant, START - DAY))
    return (next_showing if pattern.every_hour else next_once)(pattern, zone, second)


def next_once(pattern: Pattern, zone: tzinfo, after: int) -> int | None:
    """Tick once for each wall time, even one that the clock skips or repeats."""
    wall = at(zone, after) + 1
    if datetime.fromtimestamp(after, zone).fold:
        # The clock is repeating itself, and all of the repeated times have had their tick.
        earlier = to_instant(zone, wall - 1)
        wall = at(zone, change(zone, earlier, after) - 1) + 1
    found = pattern.first_from(wall)
    return None if found is None else to_instant(zone, found)


def next_showing(pattern: Pattern, zone: tzinfo, after: int) -> int | None:
    """Tick whenever the clock shows a wall time: twice if it is repeated, never if skipped."""
    start = after + 1
    while (found := pattern.first_from(at(zone, start))) is not None:
        tick = found - offset(zone, start)
        near = min(tick, start + CHANGE_MARGIN)
        if offset(zone, near) != offset(zone, start):
            start = change(zone, start, near)
        elif near == tick:
            return tick
        else:
            # Only a change close to one end of a long wait can move the tick.
            start = max(near, tick - CHANGE_MARGIN)
    return None


def to_instant(zone: tzinfo, wall: int) -> int:
    """The first instant at which the clock shows `wall`, or at which it jumps over it."""
    local = to_datetime(wall).replace(tzinfo=zone)
    by_old_offset, by_new_offset = (int(local.replace(fold=fold).timestamp()) for fold in (0, 1))
    if by_new_offset < by_old_offset:
        return change(zone, by_new_offset, by_old_offset)
    return by_old_offset


def at(zone: tzinfo, instant: int) -> int:
    """The wall time at an instant."""
    return instant + offset(zone, instant)


def offset(zone: tzinfo, instant: int) -> int:
    return (datetime.fromtimestamp(instant, zone).utcoffset() or timedelta()) // SECOND


def change(zone: tzinfo, low: int, high: int) -> int:
    """The instant of the one clock change in (low, high]."""
    old = offset(zone, low)
    return low + bisect_left(range(low, high), True, key=lambda now: offset(zone, now) != old)
