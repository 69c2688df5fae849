"""Unique keys: which jobs count as duplicates, and what happens to a duplicate."""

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
    """Prevents duplicate jobs, for the `unique` option.

    While a job holds a key, an enqueue with the same key, queue and task stores nothing. It returns
    the existing job's handle, with `created` false.

    Args:
        key: A string, an integer, a UUID, a date, an enum or a tuple of these. Or a function that
            returns a key from the task's arguments that it names, or from the data that is sent. By
            default, the key is all of the arguments, and the values that `propagate` carries.
        until: How long the job holds the key: until the job has "started" or "finished", or for a
            duration from the enqueue. The default is "finished", or "started" with `replace`.
        replace: Whether a duplicate replaces the arguments, options and due time of a job that has
            not started.

    Raises:
        InvalidOption: `key` is None, another value is not valid, or `replace` is combined with an
            `until` other than "started".
    """

    key: str | KeyFunction | None
    until: Literal["started", "finished"] | float
    replace: bool
    wait: float | None
    max_wait: float | None
    _has_no_key: bool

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
        vars(self)["_has_no_key"] = given is None

    @classmethod
    def throttle(cls, period: Duration, *, key: Key | KeyFunction | EllipsisType = ...) -> Self:
        """Allow one job in each period. The first job is stored, and later ones are duplicates.

        Args:
            period: How long the key is held from the enqueue, as seconds or a `timedelta`.
            key: A key or a key function, as for `Unique`. The default is all of the arguments.

        Returns:
            A value for the `unique` option.

        Raises:
            InvalidOption: `period` is not a positive duration, or `key` is not valid.
        """
        return cls(key, until=validation.positive_duration("Unique.throttle: period", period))

    @classmethod
    def debounce(
        cls, wait: Duration, *, max_wait: Duration, key: Key | KeyFunction | EllipsisType = ...
    ) -> Self:
        """Run one job after a burst of enqueues, with the arguments of the last enqueue.

        An enqueue that comes after the job has started makes a new job.

        Args:
            wait: How long after the latest enqueue the job is due, as seconds or a `timedelta`.
            max_wait: The longest time from the first enqueue until the job is due.
            key: A key or a key function, as for `Unique`. The default is all of the arguments, so
                give a key to merge calls whose arguments differ.

        Returns:
            A value for the `unique` option.

        Raises:
            InvalidOption: A duration is not positive, `max_wait` is less than `wait`, or `key` is
                not valid.
        """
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
