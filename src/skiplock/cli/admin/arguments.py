"""Parses durations, times, rates and ids from the command line."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self

import click

from skiplock import Rate
from skiplock.model import validation

# The key under which JSON output gives a job's source.
SOURCE_KEY = "pgmq"

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]*\.?[0-9]+"
_PART = rf"({_NUMBER}) *({'|'.join(_UNITS)})(?![a-z]) *"


def _expected(what: str, text: str) -> click.BadParameter:
    return click.BadParameter(f"expected {what}, got {text!r}.")


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    return None


def duration(text: str) -> float:
    if (seconds := _seconds(text.strip())) is None:
        raise _expected("a duration such as 90, 90s, 5m, 1h30m or 2d", text)
    return seconds


def instant(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        example = "a time such as 2030-01-31T08:00Z or 2030-01-31T09:00+01:00"
        raise _expected(example, text) from None
    if moment.tzinfo is None:
        plain = moment.isoformat()
        raise click.BadParameter(
            f"{text!r} has no time zone. Write {plain}Z for UTC, or an offset as in {plain}+01:00."
        )
    return moment


def past_instant(text: str) -> datetime:
    """Parse a time, or a duration that means how long ago."""
    # A bare number is ambiguous: it could be a year, a date or a Unix time.
    if not text.isdecimal() and (seconds := _seconds(text.removesuffix(" ago"))) is not None:
        return datetime.now(UTC) - timedelta(seconds=min(seconds, validation.LONGEST / 2))
    if not re.match("[0-9]{4}-?[0-9]{2}", text):
        raise _expected("how long ago, such as 2h, or a time such as 2030-01-31T08:00Z", text)
    return instant(text)


def slots(text: str) -> int | str:
    if text != "none" and not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise _expected("a number from 1 up, or none", text)
    return text if text == "none" else int(text)


def rate(text: str) -> Rate | str:
    if text == "none":
        return text
    count, _, period = text.partition("/")
    with suppress(ValueError):
        return Rate(int(count), _UNITS.get(period) or _seconds(period) or 0)
    raise _expected("a rate such as 10/s, 500/h or 100/5m, or none", text)


def header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise _expected("NAME=VALUE", text)
    return name, value


def some_text(text: str) -> str:
    """Refuse blank text, so that an unset shell variable is not treated as no filter."""
    if not text.strip():
        raise _expected("some text", text)
    return text


class JobId(NamedTuple):
    """Each external source counts its own ids, so its ids are written as in 17:events."""

    id: int
    source: str | None = None

    @classmethod
    def in_queue(cls, id: int, queue: str, external_queues: Collection[str]) -> Self:
        return cls(id, queue if queue in external_queues else None)

    def __str__(self) -> str:
        return f"{self.id}:{self.source}" if self.source else str(self.id)

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, SOURCE_KEY: self.source}


def job_id(text: str) -> JobId:
    if not (found := re.fullmatch("([1-9][0-9]{0,17})(?::(.+))?", text)):
        raise _expected("an id such as 17, or 17:events for a message in a pgmq queue", text)
    return JobId(int(found[1]), found[2])
