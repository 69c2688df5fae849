"""The ticks of an RRULE: its recurrence between its start and end, with dates added and removed."""

from bisect import bisect_right

from skiplock.errors import InvalidOption
from skiplock.model.schedules import wall
from skiplock.model.schedules.ical import Moment, Rule
from skiplock.model.schedules.recurrence import Recurrence, names_days
from skiplock.model.schedules.wall import DAY

# How many of each period make the next larger unit, where that is always the same number.
CYCLES = {"SECONDLY": 60, "MINUTELY": 60, "HOURLY": 24, "MONTHLY": 12}


class RRule:
    def __init__(self, rule: Rule, *, stored: bool) -> None:
        check_parts(rule)
        self.when = rule.text
        self.zone = rule.zone
        start = rule.start or default_start(rule)
        self.recurrence = Recurrence(rule, start.wall)
        self.start = start.instant
        self.end = wall.END + DAY
        if until := rule.until:
            self.end = self.end_of_day(until.wall // DAY) if until.whole_day else until.instant
        if rule.count:
            self.end = self.last_counted_tick(rule.count)
        self.added = sorted(
            wall.to_instant(self.zone, added.wall + start.wall % DAY)
            if added.whole_day
            else added.instant
            for added in rule.added
        )
        self.excluded = {each.instant for each in rule.excluded if not each.whole_day}
        self.excluded_days = {each.wall // DAY for each in rule.excluded if each.whole_day}
        # An earlier release may have found ticks in a stored rule. Treat that rule as finished.
        if not stored and self.next_after(wall.START - DAY) is None:
            raise InvalidOption(f"when never ticks: {self.why_never(rule)}, in {self.when!r}.")

    def next_after(self, instant: float) -> int | None:
        while True:
            index = bisect_right(self.added, instant)
            ticks = self.added[index : index + 1]
            if (recurring := self.recurring_after(instant)) is not None:
                ticks.append(recurring)
            if not ticks:
                return None
            instant = tick = min(ticks)
            if (day := wall.at(self.zone, tick) // DAY) in self.excluded_days:
                instant = max(tick, self.end_of_day(day))
            elif tick not in self.excluded:
                return tick

    def recurring_after(self, instant: float) -> int | None:
        if instant >= self.end:
            return None
        tick = wall.next_after(self.recurrence, self.zone, max(instant, self.start - 1))
        return tick if tick is not None and tick <= self.end else None

    def last_counted_tick(self, count: int) -> int:
        """The instant of the last of the first `count` ticks."""
        last = self.start - 1
        for _ in range(count):
            if (tick := self.recurring_after(last)) is None:
                break
            last = tick
        return last

    def end_of_day(self, day: int) -> int:
        return wall.to_instant(self.zone, (day + 1) * DAY) - 1

    def why_never(self, rule: Rule) -> str:
        if self.added or self.recurring_after(self.start - 1) is not None:
            return "EXDATE removes every tick"
        if rule.until and wall.next_after(self.recurrence, self.zone, self.start - 1) is not None:
            return "UNTIL comes before the first tick"
        return "no date and time fits all the parts of the rule"


def check_parts(rule: Rule) -> None:
    if rule.count and rule.until:
        raise InvalidOption("when must have COUNT or UNTIL, not both.")
    if "BYWEEKNO" in rule.by and rule.frequency != "YEARLY":
        raise InvalidOption(f"when has BYWEEKNO, which needs FREQ=YEARLY, not {rule.frequency}.")
    furthest = max((abs(nth) for _, nth in rule.weekdays), default=0)
    if furthest and rule.frequency not in ("MONTHLY", "YEARLY"):
        raise InvalidOption(
            f"when has a numbered BYDAY, which needs FREQ=MONTHLY or YEARLY, not {rule.frequency}."
        )
    in_month = rule.frequency == "MONTHLY" or "BYMONTH" in rule.by
    period, most = ("month", 5) if in_month else ("year", 53)
    if furthest > most:
        raise InvalidOption(
            f"when has a BYDAY numbered {furthest}, but a {period} has at most {most} of a weekday."
        )


def default_start(rule: Rule) -> Moment:
    """The start of a rule without a DTSTART, unless its ticks would depend on the choice."""
    if rule.count:
        reason = "where COUNT counts from"
    elif CYCLES.get(rule.frequency, 1) % rule.interval:
        reason = f"where INTERVAL={rule.interval} counts from"
    elif not names_days(rule):
        part = "BYDAY" if rule.frequency == "WEEKLY" or "BYWEEKNO" in rule.by else "BYMONTHDAY"
        reason = f"which day FREQ={rule.frequency} ticks on, as it has no {part}"
    else:
        return Moment(wall.START, wall.to_instant(rule.zone, wall.START), whole_day=False)
    raise InvalidOption(
        f"when needs a DTSTART to say {reason}. Add a line such as DTSTART:20300107T090000."
    )
