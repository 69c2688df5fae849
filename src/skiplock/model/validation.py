"""Validating option values. Each check returns the value in its stored form, or raises."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from enum import Enum
from typing import Any, TypeVar
from uuid import UUID

from skiplock.errors import InvalidOption

Duration = float | timedelta
ExceptionKinds = tuple[type[BaseException], ...]
Check = Callable[[str, Any], Any]
T = TypeVar("T")

# Long enough for any job, and short enough that now plus a duration is valid in every database.
LONGEST = 100 * 365 * 86400
LONGEST_NAME = 128
LONGEST_KEY = 255
# The most that Python converts to text, and that msgspec reads, which counts a minus sign as one.
MOST_DIGITS = 4300
_TOO_LOW, _TOO_HIGH = -(10 ** (MOST_DIGITS - 1)), 10**MOST_DIGITS

_LIMITS = "concurrency rate group_concurrency group_rate ordered failure_blocks fair"
# For an option that is given in the wrong place: where it belongs.
_MISPLACED = dict.fromkeys(_LIMITS.split(), "It is a limit, which goes on jobs.queue(...).")
_MISPLACED |= dict.fromkeys(("key", "cost"), "It goes in a limiter's use(...).")
_MISPLACED |= dict.fromkeys(
    ("codec", "middleware"), "It goes in the declaration of an app, a queue or a task."
)
_MISPLACED["source"] = "It goes in the declaration of a queue."
_MISPLACED |= dict.fromkeys(
    ("group", "unique", "limiters"), "It goes on a task, or on a job as it is made."
)


def refuse(option: str, expected: str, value: object) -> InvalidOption:
    try:
        shown = repr(value)
    except ValueError:  # It has an integer of more than MOST_DIGITS.
        shown = "a value that is too long to show"
    if len(shown) > 80:
        shown = shown[:77] + "..."
    return InvalidOption(f"{option} must be {expected}, got {shown}.")


def is_overlong(value: object) -> bool:
    return isinstance(value, int) and not _TOO_LOW < value < _TOO_HIGH


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches  # Imported late, since only errors need it.

    return next(iter(get_close_matches(name, known, 1, cutoff)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to add to an error message, or an empty string."""
    return f" Did you mean {close!r}?" if (close := closest(name, known)) else ""


def duration(option: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise refuse(option, "zero or more seconds, as a number or a timedelta", value)
    if seconds > LONGEST:
        raise refuse(option, "at most 100 years", value)
    return float(seconds)


def positive_duration(option: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise refuse(option, "a positive number of seconds or a timedelta", value)
    return duration(option, value)


def instant(option: str, value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise refuse(option, "a datetime with a time zone, such as datetime.now(UTC)", value)
    if not 1970 <= value.year <= 9000:
        raise refuse(option, "between the years 1970 and 9000", value)
    return value.timestamp()


def name(option: str, value: object) -> str:
    if not isinstance(value, str) and isinstance(getattr(value, "name", None), str):
        raise refuse(option, "a name: pass its .name", value)
    text = value if isinstance(value, str) else ""
    if not (0 < len(text) <= LONGEST_NAME and text.isprintable() and " " not in text):
        raise refuse(option, f"1 to {LONGEST_NAME} printable characters without spaces", value)
    return str.__str__(text)  # The text of a string enum, not its member's name.


def names(option: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise refuse(option, "a list of names", value)
    return tuple(name(f"each of {option}", item) for item in value)


def key(option: str, value: object) -> str:
    """A group or a unique key, as text that every database stores and compares exactly."""
    text = _key_text(option, value)
    if not text:
        raise refuse(option, "a key that is not empty", value)
    if len(text) <= LONGEST_KEY and text.isprintable() and not text.endswith(" "):
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    return "".join(filter(str.isprintable, text[:200])) + f"#{digest}"


def _key_text(option: str, value: object) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, tuple):
        parts = (_key_text(option, part) for part in value)
        return "/".join(part.replace("\\", "\\\\").replace("/", "\\/") for part in parts)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID | date):
        raise refuse(option, "a string, an integer, a UUID, a date or a tuple of these", value)
    if isinstance(value, str):
        return str.__str__(value)
    if is_overlong(value):
        raise refuse(option, f"at most {MOST_DIGITS:,} digits long", value)
    return str(value)


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refuse(option, "True or False", value)
    return value


def integer(low: int, high: int) -> Callable[[str, object], int]:
    def check(option: str, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
            raise refuse(option, f"a whole number from {low:,} to {high:,}", value)
        return int(value)

    return check


def number(low: float, high: float) -> Callable[[str, object], float]:
    def check(option: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise refuse(option, "a number", value)
        if not low <= value <= high:
            raise refuse(option, f"from {low} to {high}", value)
        return float(value)

    return check


def one_of(*choices: str) -> Check:
    def check(option: str, value: object) -> object:
        if value not in choices:
            raise refuse(option, " or ".join(map(repr, choices)), value)
        return value

    return check


def optional(check: Callable[[str, Any], T]) -> Callable[[str, object], T | None]:
    return lambda option, value: None if value is None else check(option, value)


def check_all(owner: str, given: Mapping[str, Any], known: Mapping[str, Check]) -> dict[str, Any]:
    """Check a set of options. Errors start with `owner`, such as "task 'welcome'"."""
    checked = {}
    for option, value in given.items():
        if option not in known:
            hint = did_you_mean(option, known).strip() or f"Options: {', '.join(known)}."
            raise InvalidOption(
                f"{owner}: unknown option {option!r}. {_MISPLACED.get(option, hint)}"
            )
        try:
            checked[option] = known[option](option, value)
        except InvalidOption as error:
            raise InvalidOption(f"{owner}: {error}") from None
    return checked


def exception_kinds(option: str, value: object) -> ExceptionKinds:
    kinds = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in kinds):
        raise refuse(option, "an exception class, or a tuple of them", value)
    return kinds
