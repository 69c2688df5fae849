"""Reading the text of an RRULE and the lines that go with it (RFC 5545).

dateutil's reader is not used: it lets values such as INTERVAL=0 through, fills in a missing
DTSTART from the clock, and its errors do not say which part is wrong.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.schedules import wall, zones

FREQUENCIES = ("SECONDLY", "MINUTELY", "HOURLY", "DAILY", "WEEKLY", "MONTHLY", "YEARLY")
WEEKDAYS = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
# The end of a counted rule is found by counting, each time that the rule is read.
LARGEST_COUNT = 10_000
LISTS = {
    "BYSECOND": (0, 59),
    "BYMINUTE": (0, 59),
    "BYHOUR": (0, 23),
    "BYMONTHDAY": (-31, 31),
    "BYYEARDAY": (-366, 366),
    "BYWEEKNO": (-53, 53),
    "BYMONTH": (1, 12),
    "BYSETPOS": (-366, 366),
}
PARTS = ("FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *LISTS)
LINES = ("DTSTART", "RRULE", "RDATE", "EXDATE")
# A line break inside a long line, as opposed to the indentation of a triple-quoted string.
FOLD = re.compile(r"\n[ \t]++(?!DTSTART|RRULE|RDATE|EXDATE|EXRULE|FREQ)", re.IGNORECASE)


@dataclass(frozen=True)
class Moment:
    wall: int
    instant: int
    whole_day: bool


@dataclass(frozen=True)
class Rule:
    text: str
    zone: tzinfo
    frequency: str
    interval: int
    count: int | None
    start: Moment | None
    until: Moment | None
    week_start: int
    # Each is (weekday, n). Monday is 0. n picks the nth in the month or year, or is 0 for all.
    weekdays: list[tuple[int, int]]
    by: dict[str, list[int]]
    added: list[Moment]
    excluded: list[Moment]


def parse(text: str, zone: tzinfo, *, stored: bool) -> Rule:
    lines, named_zones = read_lines(text)
    zone = choose_zone(zone, named_zones)
    if len(lines["RRULE"]) != 1:
        raise InvalidOption(f"when must have one RRULE line, got {len(lines['RRULE'])}.")
    if len(lines["DTSTART"]) > 1:
        raise InvalidOption(f"when must have at most one DTSTART, got {len(lines['DTSTART'])}.")
    parts = read_parts(lines["RRULE"][0])
    # A rule that starts in UTC recurs in UTC. It is stored with that zone, so that every release
    # finds the same ticks. A rule that 0.1.0 stored with another zone keeps that zone: if it were
    # read in UTC, its stored next tick would not be one of its ticks.
    if not stored and any(value.endswith("Z") for value in lines["DTSTART"]):
        for name in ("RDATE", "EXDATE"):
            lines[name] = [in_utc(name, value, zone) for value in lines[name]]
        if "UNTIL" in parts:
            parts["UNTIL"] = in_utc("UNTIL", parts["UNTIL"], zone)
        zone = UTC
    lines["RRULE"] = [";".join(f"{name}={parts[name]}" for name in PARTS if name in parts)]
    starts, added, excluded = (
        [moment(name, value, zone) for value in lines[name]]
        for name in ("DTSTART", "RDATE", "EXDATE")
    )
    return Rule(
        text="\n".join(f"{name}:{','.join(lines[name])}" for name in LINES if lines[name]),
        zone=zone,
        frequency=choice("FREQ", parts.get("FREQ", ""), FREQUENCIES),
        interval=number("INTERVAL", parts.get("INTERVAL", "1"), 1, 1_000_000_000),
        count=number("COUNT", parts["COUNT"], 1, LARGEST_COUNT) if "COUNT" in parts else None,
        start=starts[0] if starts else None,
        until=moment("UNTIL", parts["UNTIL"], zone) if "UNTIL" in parts else None,
        week_start=WEEKDAYS.index(choice("WKST", parts.get("WKST", "MO"), WEEKDAYS)),
        weekdays=[weekday(item) for item in parts["BYDAY"].split(",")] if "BYDAY" in parts else [],
        by={
            name: sorted({number(name, item, *limits) for item in parts[name].split(",")})
            for name, limits in LISTS.items()
            if name in parts
        },
        added=added,
        excluded=excluded,
    )


def read_lines(text: str) -> tuple[dict[str, list[str]], set[tzinfo]]:
    """The values given for each kind of line, and the zones named by TZID."""
    unfolded = FOLD.sub("", "\n".join(text.splitlines()))
    lines: dict[str, list[str]] = {name: [] for name in LINES}
    named_zones = set()
    for line in re.sub(r"[ \t]*([:;,=])[ \t]*", r"\1", unfolded).split():
        head, _, value = line.partition(":") if ":" in line else ("RRULE", "", line)
        name, *parameters = head.split(";")
        name, value = name.upper(), value.upper()
        if name not in LINES or (name == "RRULE" and "=" not in value):
            raise validation.refuse("when", "made of DTSTART, RRULE, RDATE and EXDATE lines", line)
        for parameter in parameters:
            if parameter.upper().startswith("TZID="):
                named_zones.add(zones.find("when: TZID", parameter[5:].strip('"')))
            elif parameter.upper() not in ("VALUE=DATE", "VALUE=DATE-TIME"):
                raise InvalidOption(f"when has an unsupported parameter, {parameter!r}, on {name}.")
        lines[name] += [value] if name == "RRULE" else value.split(",")
    return lines, named_zones


def choose_zone(zone: tzinfo, named: set[tzinfo]) -> tzinfo:
    names = sorted({str(each) for each in named})
    if len(names) > 1:
        raise InvalidOption(f"when must use one TZID, got {' and '.join(names)}.")
    if names and zone is not UTC and names != [str(zone)]:
        raise InvalidOption(f"tz is {str(zone)!r}, but when has TZID={names[0]}. Drop one of them.")
    return next(iter(named), zone)


def read_parts(text: str) -> dict[str, str]:
    parts = {}
    for part in filter(None, text.split(";")):
        name, _, value = part.partition("=")
        if name in LINES:
            raise InvalidOption(f"when must have {name} on a line of its own, as {name}:{value}.")
        if name not in PARTS:
            close = validation.closest(name, PARTS)
            hint = f"Did you mean {close}?" if close else f"Parts: {', '.join(PARTS)}."
            raise InvalidOption(f"when has an unknown RRULE part, {name!r}. {hint}")
        if name in parts:
            raise InvalidOption(f"when has {name} twice.")
        parts[name] = value
    return parts


def choice(name: str, text: str, choices: tuple[str, ...]) -> str:
    if text not in choices:
        raise validation.refuse(f"when: {name}", f"one of {', '.join(choices)}", text)
    return text


def number(name: str, text: str, low: int, high: int) -> int:
    value = int(text) if re.fullmatch(r"[+-]?[0-9]{1,18}", text) else text
    if low < 0 and value == 0:
        raise validation.refuse(f"when: {name}", f"from 1 to {high}, or from -1 to {low}", value)
    return validation.integer(low, high)(f"when: {name}", value)


def weekday(text: str) -> tuple[int, int]:
    match = re.fullmatch(rf"([+-]?0?[1-9][0-9]?)?({'|'.join(WEEKDAYS)})", text)
    if not match:
        raise validation.refuse("when: BYDAY", "days such as MO, 2TU or -1FR", text)
    return WEEKDAYS.index(match[2]), int(match[1] or 0)


def in_utc(name: str, text: str, zone: tzinfo) -> str:
    """A local time written as the same instant in UTC. Any other value stays as it is."""
    instant = moment(name, text, zone).instant
    if zone is UTC or "T" not in text or text.endswith("Z"):
        return text
    return f"{wall.to_datetime(instant):%Y%m%dT%H%M%SZ}"


def moment(name: str, text: str, zone: tzinfo) -> Moment:
    local = None
    if re.fullmatch(r"[0-9]{8}(T[0-9]{6}Z?)?", text):
        with suppress(ValueError):
            local = datetime.fromisoformat(text)
    if local is None:
        expected = "a date or a time such as 20300131, 20300131T090000 or 20300131T090000Z"
        raise validation.refuse(f"when: {name}", expected, text)
    if name == "UNTIL" and local.year > wall.LAST_YEAR:  # A common way to write "for ever".
        return Moment(wall.END, wall.END + wall.DAY, whole_day=False)
    if not wall.FIRST_YEAR <= local.year <= wall.LAST_YEAR:
        expected = f"between the years {wall.FIRST_YEAR} and {wall.LAST_YEAR}"
        raise validation.refuse(f"when: {name}", expected, text)
    seconds = wall.from_datetime(local)
    if local.tzinfo:
        return Moment(wall.at(zone, seconds), seconds, whole_day=False)
    return Moment(seconds, wall.to_instant(zone, seconds), whole_day="T" not in text)
