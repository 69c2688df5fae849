"""The wall times that an RRULE's FREQ, INTERVAL and BY parts describe.

dateutil walks forward from DTSTART and cannot be stopped while it finds nothing. So it is asked
only which days of one year fit the rule, and INTERVAL and the times of day are arithmetic.
"""

from array import array
from bisect import bisect_left
from calendar import isleap, monthrange
from collections.abc import Iterator, Sequence
from itertools import product

from skiplock.model.schedules import wall
from skiplock.model.schedules.ical import Rule
from skiplock.model.schedules.wall import DAY, HOUR, MINUTE

# The frequencies whose periods are all of one length, and no longer than a day.
PERIODS = {"SECONDLY": 1, "MINUTELY": MINUTE, "HOURLY": HOUR, "DAILY": DAY}
CLOCK = (("BYHOUR", HOUR, 24), ("BYMINUTE", MINUTE, 60), ("BYSECOND", 1, 60))


def names_days(rule: Rule) -> bool:
    """Whether the rule says which days it ticks on, or leaves that to DTSTART."""
    parts = rule.by.keys() & {"BYMONTHDAY", "BYYEARDAY"}
    return rule.frequency in PERIODS or bool(rule.weekdays or parts)


def year_of(day: int) -> int:
    return wall.to_datetime(day * DAY).year


def new_year_of(year: int) -> int:
    return wall.from_datetime(wall.EPOCH.replace(year=year)) // DAY


class Weeks:
    """Numbered weeks. A whole week belongs to the year that has at least four of its days."""

    def __init__(self, week_start: int) -> None:
        self.week_start = week_start

    def first_day(self, day: int) -> int:
        """The first day of the week that holds `day`."""
        return day - (day + wall.EPOCH.weekday() - self.week_start) % 7

    def year(self, day: int) -> int:
        return year_of(self.first_day(day) + 3)

    def span(self, year: int) -> tuple[int, int]:
        """The first day of week 1 in a year, and in the next. That week holds 4 January."""
        return self.first_day(new_year_of(year) + 3), self.first_day(new_year_of(year + 1) + 3)

    def days(self, year: int, numbers: Sequence[int]) -> Iterator[int]:
        """The days of a year's weeks with these numbers. Negative numbers count from its end."""
        first, stop = self.span(year)
        for number in numbers:
            day = first + 7 * (number - 1) if number > 0 else stop + 7 * number
            if first <= day < stop:
                yield from range(day, day + 7)


class Days:
    """The days, numbered from the epoch, that fit a rule's BY parts."""

    def __init__(self, rule: Rule, start: int) -> None:
        self.weeks = Weeks(rule.week_start)
        self.weekdays = rule.weekdays
        self.by = dict(rule.by)
        self.years: dict[tuple[int, bool, bool, bool], list[int]] = {}
        if not names_days(rule):
            local = wall.to_datetime(start)
            if rule.frequency == "WEEKLY" or "BYWEEKNO" in rule.by:
                self.weekdays = [(local.weekday(), 0)]
            else:
                self.by["BYMONTHDAY"] = [local.day]
                if rule.frequency == "YEARLY":
                    self.by.setdefault("BYMONTH", [local.month])
        if rule.frequency == "MONTHLY":
            # With BYMONTH, 2TU is the second Tuesday of a month and not of the year.
            self.by.setdefault("BYMONTH", list(range(1, 13)))

    def between(self, first: int, stop: int) -> Iterator[int]:
        for year in range(year_of(first), year_of(stop - 1) + 1):
            new_year = new_year_of(year)
            # Years that agree in these have the same calendar, week numbers included.
            kind = (new_year % 7, isleap(year - 1), isleap(year), isleap(year + 1))
            if kind not in self.years:
                self.years[kind] = self.of_year(year)
            days = self.years[kind]
            low, high = bisect_left(days, first - new_year), bisect_left(days, stop - new_year)
            for day in days[low:high]:
                yield new_year + day

    def of_year(self, year: int) -> list[int]:
        from dateutil import rrule

        new_year = wall.EPOCH.replace(year=year)
        weekdays = self.weekdays or [(day, 0) for day in range(7)]
        plain = [rrule.weekday(day) for day, nth in weekdays if not nth]
        numbered = [rrule.weekday(day, nth) for day, nth in weekdays if nth]
        days: set[int] = set()
        # Given MO,1FR at once, dateutil would look for days that are both.
        for group in filter(None, (plain, numbered)):
            found = rrule.rrule(
                rrule.YEARLY,
                dtstart=new_year,
                interval=10_000,  # There is no such second year, so the search ends with the first.
                bymonth=self.by.get("BYMONTH"),
                bymonthday=self.by.get("BYMONTHDAY"),
                byyearday=self.by.get("BYYEARDAY"),
                byweekday=group,
            )
            days.update((local - new_year).days for local in found)
        if numbers := self.by.get("BYWEEKNO"):
            # dateutil gives the wrong number to some weeks that span New Year.
            first, nearby = new_year_of(year), (year - 1, year, year + 1)
            days &= {day - first for each in nearby for day in self.weeks.days(each, numbers)}
        return sorted(days)


class Recurrence:
    """A rule's wall times, counted from `start` but reaching both before and after it."""

    def __init__(self, rule: Rule, start: int) -> None:
        self.rule = rule
        self.start = start
        self.days = Days(rule, start)
        self.first_period = self.period_of_start()
        self.unit = PERIODS.get(rule.frequency, DAY)
        self.every_hour = (
            self.unit * rule.interval <= HOUR and len(rule.by.get("BYHOUR", range(24))) == 24
        )
        # Parts finer than the unit say where in it to tick. The rest say which units to keep.
        finer = [
            [value * size for value in rule.by.get(name, [start // size % limit])]
            for name, size, limit in CLOCK
            if size < self.unit
        ]
        self.offsets = [sum(parts) for parts in product(*finer)]
        self.filters = [
            (size, limit, set(rule.by[name]))
            for name, size, limit in CLOCK
            if size >= self.unit and name in rule.by
        ]
        if rule.frequency in PERIODS and "BYSETPOS" in rule.by:
            self.offsets = [self.offsets[index] for index in self.positions(len(self.offsets))]
        self.phases: dict[int, Sequence[int]] = {}
        self.picked: tuple[int | None, dict[int, list[int]]] = (None, {})

    def first_from(self, start: int) -> int | None:
        times_on = self.short_periods if self.rule.frequency in PERIODS else self.long_period
        for day in self.days.between(start // DAY, wall.END // DAY):
            times = times_on(day)
            index = bisect_left(times, start - day * DAY)
            if index < len(times):
                return day * DAY + times[index]
        return None

    def short_periods(self, day: int) -> Sequence[int]:
        """The times on a day, for DAILY and finer."""
        step = self.unit * self.rule.interval
        # Days whose first period begins at the same time have all their times in common.
        phase = (self.start - self.start % self.unit - day * DAY) % step
        if phase >= DAY:
            return ()
        if phase not in self.phases:
            starts: Sequence[int] = range(phase, DAY, step)
            for size, limit, kept in self.filters:
                starts = [start for start in starts if start // size % limit in kept]
            self.phases[phase] = array("i", [a + b for a in starts for b in self.offsets])
        return self.phases[phase]

    def long_period(self, day: int) -> Sequence[int]:
        """The times on a day, for WEEKLY and coarser."""
        number = self.period_number(day)
        if (number - self.first_period) % self.rule.interval:
            return ()
        if "BYSETPOS" not in self.rule.by:
            return self.offsets
        known, picked = self.picked
        if known != number:
            days = list(self.days.between(*self.period_days(day)))
            picked = {}
            for index in self.positions(len(days) * len(self.offsets)):
                which_day, which_time = divmod(index, len(self.offsets))
                picked.setdefault(days[which_day], []).append(self.offsets[which_time])
            self.picked = (number, picked)
        return picked.get(day, ())

    def period_of_start(self) -> int:
        """The week, month or year that INTERVAL counts from."""
        day = self.start // DAY
        if "BYWEEKNO" in self.rule.by:
            # A start on 1 January may lie in the last week of the year before. It means that
            # year only if the rule ticks in what is left of the week.
            next_week = self.days.weeks.first_day(day) + 7
            if not list(self.days.between(day, next_week)):
                return year_of(day)
        return self.period_number(day)

    def period_number(self, day: int) -> int:
        if "BYWEEKNO" in self.rule.by:
            return self.days.weeks.year(day)
        if self.rule.frequency == "WEEKLY":
            return (day + wall.EPOCH.weekday() - self.rule.week_start) // 7
        local = wall.to_datetime(day * DAY)
        return local.year * 12 + local.month if self.rule.frequency == "MONTHLY" else local.year

    def period_days(self, day: int) -> tuple[int, int]:
        """The first day of the week, month or year that holds `day`, and of the one after."""
        if "BYWEEKNO" in self.rule.by:
            return self.days.weeks.span(self.period_number(day))
        local = wall.to_datetime(day * DAY)
        if self.rule.frequency == "WEEKLY":
            passed, length = day - self.days.weeks.first_day(day), 7
        elif self.rule.frequency == "MONTHLY":
            passed, length = local.day - 1, monthrange(local.year, local.month)[1]
        else:
            passed, length = local.timetuple().tm_yday - 1, 365 + isleap(local.year)
        return day - passed, day - passed + length

    def positions(self, size: int) -> list[int]:
        """The indexes that BYSETPOS picks from a period with this many times."""
        wanted = self.rule.by["BYSETPOS"]
        return sorted({n - 1 if n > 0 else size + n for n in wanted if abs(n) <= size})
