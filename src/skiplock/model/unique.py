"""`Unique`: which jobs count as duplicates, and what becomes of one."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from enum import Enum
from types import EllipsisType
from typing import Literal, Self
from uuid import UUID

import msgspec

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.validation import Duration

Key = str | int | UUID | date | Enum | tuple["Key", ...]
# A function of whichever of the task's arguments it names, or of the data that is sent.
KeyFunction = Callable[..., Key | None]


@dataclass(frozen=True, init=False)
class Unique:
    """Store no second job of the same queue and task while the first holds `key`.

    The key is all of the arguments, unless one is given or derived. It is held `until` the job has
    "started" or "finished", or for a period from its enqueue. With `replace`, a duplicate gives a
    job that has not started its own arguments, options and time.
    """

    key: str | KeyFunction | None
    until: Literal["started", "finished"] | float
    replace: bool
    wait: float | None
    max_wait: float | None

    def __init__(
        self,
        key: Key | KeyFunction | EllipsisType = ...,
        *,
        until: Literal["started", "finished"] | Duration | None = None,
        replace: bool = False,
    ) -> None:
        if until is None:
            until = "started" if replace else "finished"
        if not isinstance(until, str):
            until = validation.positive_duration("Unique: until", until)
        elif until not in ("started", "finished"):
            raise validation.refuse("Unique: until", "'started', 'finished' or a duration", until)
        if validation.flag("Unique: replace", replace) and until != "started":
            raise InvalidOption(
                "Unique: replace needs until='started'. Otherwise a duplicate that came after the "
                "start would be dropped, with nothing left to replace."
            )
        # None is refused: an unset variable must not change what counts as a duplicate.
        given = None if key is ... else key if callable(key) else validation.key("Unique: key", key)
        vars(self).update(key=given, until=until, replace=replace, wait=None, max_wait=None)

    @classmethod
    def throttle(cls, period: Duration, *, key: Key | KeyFunction | EllipsisType = ...) -> Self:
        """The first job wins, and the others of the next `period` are duplicates."""
        return cls(key, until=validation.positive_duration("Unique.throttle: period", period))

    @classmethod
    def debounce(
        cls, wait: Duration, *, max_wait: Duration, key: Key | KeyFunction | EllipsisType = ...
    ) -> Self:
        """The last job wins, and runs once none has come for `wait`, or `max_wait` has passed."""
        wait = validation.positive_duration("Unique.debounce: wait", wait)
        max_wait = validation.positive_duration("Unique.debounce: max_wait", max_wait)
        if max_wait < wait:
            raise InvalidOption(
                f"Unique.debounce: max_wait ({max_wait:g} s) must not be less than wait "
                f"({wait:g} s)."
            )
        unique = cls(key, replace=True)
        vars(unique).update(wait=wait, max_wait=max_wait)
        return unique


def unique_option(option: str, value: object) -> Unique | None:
    if isinstance(value, bool):
        return Unique() if value else None
    if isinstance(value, Unique):
        return value
    return Unique(value if callable(value) else validation.key(option, value))


def digest(queue: str, task: str | None, key: object) -> str:
    """The stored form of a key: text, or arguments as JSON values."""
    encoded = msgspec.json.encode([queue, task, key], order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:32]
