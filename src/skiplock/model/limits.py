"""The limits of a queue or a limiter, and the sliding window that a rate is counted in."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Generic, TypedDict, TypeVar

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.validation import Check, Duration

T = TypeVar("T")

MOST_PATTERNS = 1_000
# When jobs were admitted and what they cost, oldest first. Without a limiter, each job costs 1.
Window = Sequence[tuple[float, int | float]]
_SLICES = 100
# Allows for rounding in a sum of fractional costs.
TOLERANCE = 1e-9


@dataclass(frozen=True, init=False)
class Rate:
    """A rate limit: at most `count` jobs start in any window of `per` seconds.

    Use it for a queue's `rate` or `group_rate`, or for a limiter's `rate`, where it counts the
    jobs' costs. Retries count too. It does not spread jobs out: `Rate(600, per=60)` lets 600 jobs
    start together. Both arguments are also attributes.

    Args:
        count: The most jobs that may start in one window, from 1 to 1,000,000,000.
        per: The window's length, as seconds or a `timedelta`. The attribute is in seconds.

    Raises:
        InvalidOption: `count` is out of range, or `per` is not a positive duration.
    """

    count: int
    per: float

    def __init__(self, count: int, per: Duration = 1) -> None:
        vars(self).update(
            count=validation.integer(1, 10**9)("Rate: count", count),
            per=validation.positive_duration("Rate: per", per),
        )

    def _within(self, other: "Rate") -> "Rate":
        """The fastest rate that has the smaller count and exceeds neither of the two rates."""
        count = min(self.count, other.count)
        return Rate(count, max(each.per / (each.count // count) for each in (self, other)))

    def recent(self, window: Window, now: float) -> Window:
        return window[bisect_left(window, (now - self.per,)) :]

    def room(self, window: Window, now: float) -> float:
        return self.count - sum(map(itemgetter(1), self.recent(window, now)))

    def opens_at(self, window: Window, cost: float = 1) -> float:
        """When a window next has room for this cost."""
        if (left := self.count - cost) < -TOLERANCE:
            return math.inf
        for at, count in reversed(window):
            if (left := left - count) < -TOLERANCE:
                return at + self.per + 0.001
        return 0

    def without(self, window: Window, cost: float, taken_at: float, now: float) -> Window:
        """Take back a cost. It is in the first entry from its time on, unless that has expired."""
        kept = [*self.recent(window, now)]
        if taken_at > now - self.per and (place := bisect_left(kept, (taken_at,))) < len(kept):
            kept[place] = kept[place][0], max(0, kept[place][1] - cost)
        return kept

    def record(self, window: Window, count: float, now: float) -> Window:
        window = [*self.recent(window, now)]
        # Close entries merge into the later one. That bounds the list, and never admits more.
        width = self.per / _SLICES
        if window and window[-1][0] // width >= now // width:
            at, earlier = window.pop()
            return [*window, (max(at, now), earlier + count)]
        return [*window, (now, count)]


class ByGroup(dict[str, T | None], Generic[T]):
    """Limits by a group's name or, with `*` at the end, by how its name starts."""

    def of(self, group: str) -> T | None:
        if len(self) == 1 and "*" in self:
            return self["*"]
        if group in self or not self:
            return self.get(group)
        starts = (f"{group[:length]}*" for length in range(len(group), -1, -1))
        return next((self[start] for start in starts if start in self), None)


class LimitOptions(TypedDict, total=False):
    """A queue's limits, which apply across all workers. `QueueOptions` describes each key."""

    concurrency: int | None
    rate: Rate | None
    group_concurrency: int | Mapping[Any, int | None] | None
    group_rate: Rate | Mapping[Any, Rate | None] | None
    ordered: bool
    failure_blocks: bool
    fair: bool


@dataclass(frozen=True, slots=True)
class Limits:
    """A queue's limits, which apply across all workers together.

    Attributes:
        concurrency: The most jobs that run at once, or None for no limit.
        rate: The most jobs that start in a period, or None for no limit.
        group_concurrency: The concurrency of each group, by its name or by a prefix that ends in
            `*`. A value of None means no limit.
        group_rate: The rate of each group, in the same form.
        ordered: Whether each group runs one job at a time, oldest first.
        failure_blocks: With `ordered`, whether a failed job blocks the rest of its group.
        fair: Whether groups take turns to start their jobs.
    """

    concurrency: int | None = None
    rate: Rate | None = None
    group_concurrency: ByGroup[int] = field(default_factory=ByGroup)
    group_rate: ByGroup[Rate] = field(default_factory=ByGroup)
    ordered: bool = False
    failure_blocks: bool = True
    fair: bool = False

    @property
    def has_rate(self) -> bool:
        return bool(self.rate or any(self.group_rate.values()))

    @property
    def by_group(self) -> bool:
        caps = (*self.group_concurrency.values(), *self.group_rate.values())
        return self.ordered or self.fair or any(caps)

    @property
    def any(self) -> bool:
        return bool(self.concurrency or self.rate or self.by_group)

    def _of(self, group: str) -> tuple[float, Rate | None]:
        return self.slots(group), self.group_rate.of(group)

    def _lookup(self) -> Callable[[str], tuple[float, Rate | None]]:
        """A function from a group to its slots and rate, which is quick if all have the same."""
        usual = self._of("")
        return self._of if {*self.group_concurrency, *self.group_rate} - {"*"} else lambda _: usual

    def slots(self, group: str) -> float:
        return 1 if self.ordered else self.group_concurrency.of(group) or math.inf


def strictest(older: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Combine two declarations of a queue, keeping the stricter of each limit."""
    found: dict[str, Any] = {}
    for option, combine in (("concurrency", min), ("rate", Rate._within)):
        if limit := _stricter(older.get(option), newer.get(option), combine):
            found[option] = limit
        a, b = (each.get(f"group_{option}", ByGroup()) for each in (older, newer))
        if a or b:
            by_group = {group: _stricter(a.of(group), b.of(group), combine) for group in a | b}
            found[f"group_{option}"] = ByGroup(by_group)
    if ordered := [each for each in (older, newer) if each.get("ordered")]:
        found["ordered"] = True
        blocks = any(each.get("failure_blocks", True) for each in ordered)
        if blocks != newer.get("failure_blocks", True):
            found["failure_blocks"] = blocks
    return found


def _stricter(a: Any, b: Any, combine: Callable[[Any, Any], Any]) -> Any:
    return combine(a, b) if a and b else a or b


def _rate(option: str, value: object) -> Rate:
    if not isinstance(value, Rate):
        raise validation.refuse(option, "a Rate, such as Rate(10, per=1)", value)
    return value


def _by_group(
    check: Callable[[str, Any], T], noun: str = "group"
) -> Callable[[str, object], ByGroup[T]]:
    limit = validation.optional(check)

    def check_each(option: str, value: object) -> ByGroup[T]:
        if not isinstance(value, Mapping):
            return ByGroup({"*": limit(option, value)})
        if len(value) > MOST_PATTERNS:
            raise InvalidOption(
                f"{option} names {len(value):,} {noun}s, and the limit is {MOST_PATTERNS:,}. "
                "Name tiers instead, as in {'pro/*': ...}."
            )
        subject = f"each {noun} of {option}"
        named = {validation.key(subject, group): value[group] for group in value}
        for group in named:
            if "*" in group[:-1]:
                raise validation.refuse(subject, "a name, with * only last", group)
        return ByGroup({group: limit(f"{option}[{group!r}]", named[group]) for group in named})

    return check_each


_slots = validation.integer(1, 10**9)

LIMIT_CHECKS: dict[str, Check] = {
    "concurrency": validation.optional(_slots),
    "rate": validation.optional(_rate),
    "group_concurrency": _by_group(_slots),
    "group_rate": _by_group(_rate),
    "ordered": validation.flag,
    "failure_blocks": validation.flag,
    "fair": validation.flag,
}
LIMITER_CHECKS: dict[str, Check] = {
    "concurrency": _by_group(_slots, "key"),
    "rate": _by_group(_rate, "key"),
}
