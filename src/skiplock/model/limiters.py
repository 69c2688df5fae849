"""Declared limiters, and the keys and costs that are stored with each job that uses them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict

import msgspec

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.limits import LIMITER_CHECKS, ByGroup, Rate
from skiplock.model.unique import Key, KeyFunction

if TYPE_CHECKING:
    from skiplock.model.key_functions import Content

MOST_USES = 100
# Costs are rounded up to a multiple of this.
LEAST_COST = 1e-6
# These go before a job's stored uses while a worker has yet to derive some of them, and its group.
PENDING, PENDING_GROUP = "?", "??"

CostFunction = Callable[..., float | Decimal]


class LimiterOptions(TypedDict, total=False):
    """The options of `jobs.limiter` and `Limiter.override`. Each applies to every key separately.

    Attributes:
        concurrency: The most jobs that run at once. Give one number, or a mapping from keys, or
            prefixes such as "pro/*", to numbers. None means no limit.
        rate: A `Rate`: the most that the jobs which start in a period may cost together. It takes
            the same forms.
    """

    concurrency: int | Mapping[Any, int | None] | None
    rate: Rate | Mapping[Any, Rate | None] | None


def check_limits(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A limiter's keys are limited as a queue's groups are, so its options are stored as theirs."""
    checked = validation.check_all(f"limiter {name!r}", options, LIMITER_CHECKS)
    return {f"group_{option}": value for option, value in checked.items()}


# A limiter's name and one of its keys.
LimiterKey = tuple[str, str]
# The keys that a job uses, and its cost for each.
KeysAndCosts = tuple[tuple[LimiterKey, ...], list[float]]


class Use(NamedTuple):
    """What one job takes from one key of a limiter: a slot, and `cost` of the rate."""

    limiter: str
    key: str
    cost: float


class StoredUses(NamedTuple):
    """A job's `limiters` column: any mark of `PENDING`, the keys, a space and the costs.

    The two lists are apart, so that the jobs which share their keys also share the decoding.
    """

    uses: tuple[Use, ...] = ()
    pending: str = ""

    def dump(self) -> str | None:
        keys, costs = tuple([use[:2] for use in self.uses]), [use.cost for use in self.uses]
        return self.pending + join(keys, costs) if keys else self.pending or None

    def lacks(self, names: Iterable[str]) -> set[str]:
        return set(names).difference([use.limiter for use in self.uses])

    def adding(self, uses: Iterable[Use]) -> "StoredUses":
        """A job that uses one key twice takes one slot, and pays both costs."""
        costs: dict[tuple[str, str], float] = {}
        for limiter, key, cost in (*self.uses, *uses):
            costs[limiter, key] = costs.get((limiter, key), 0) + cost
        return self._replace(uses=tuple(Use(*each, costs[each]) for each in sorted(costs)))


_encode = msgspec.json.Encoder().encode
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=validation.LONGEST_NAME)]
_Key = Annotated[str, msgspec.Meta(max_length=validation.LONGEST_KEY)]
_decode_keys = msgspec.json.Decoder(tuple[tuple[_Name, _Key], ...]).decode
_decode_costs = msgspec.json.Decoder(list[Annotated[float, msgspec.Meta(ge=0)]]).decode


def join(keys: tuple[LimiterKey, ...], costs: Sequence[float]) -> str:
    return f"{_encode(keys).decode()} {_encode(costs).decode()}"


def split(stored: str) -> KeysAndCosts | None:
    """None if the job's keys are pending. So are any that cannot be read, as from plain SQL."""
    keys, _, costs = stored.rpartition(" ")
    try:
        found = _keys(keys), _decode_costs(costs)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return found if 0 < len(found[0]) == len(found[1]) else None


def keys_of(stored: str) -> tuple[LimiterKey, ...]:
    return _keys(stored.rpartition(" ")[0])


@lru_cache(maxsize=16_384)
def _keys(text: str) -> tuple[LimiterKey, ...]:
    try:
        keys = _decode_keys(text) if text.startswith("[") else ()
    except (msgspec.DecodeError, UnicodeError):
        return ()
    # PostgreSQL cannot store a NUL in a key's row.
    return () if any("\0" in limiter + key for limiter, key in keys) else keys


def load_uses(stored: str | None) -> StoredUses:
    if stored is None:
        return StoredUses()
    text = stored.lstrip(PENDING)
    pending = stored[: min(len(stored) - len(text), len(PENDING_GROUP))]
    pairs = zip(*split(text) or ((), ()), strict=True)
    uses = tuple([Use(limiter, key, cost) for (limiter, key), cost in pairs])
    return StoredUses(uses, pending or PENDING * (not uses))


def is_complete(stored: str | None, names: frozenset[str]) -> bool:
    """Whether a job has no keys pending, and has those of these limiters."""
    if stored is None:
        return not names
    return (found := split(stored)) is not None and _covers(found[0], names)


@lru_cache(maxsize=16_384)
def _covers(keys: tuple[LimiterKey, ...], names: frozenset[str]) -> bool:
    return names.issubset([limiter for limiter, _ in keys])


class DeclaredLimiter:
    """The part of a `Limiter` that needs no database."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        # In the form of `check_limits`. Empty if the limiter is only referred to.
        self._options = options

    def __repr__(self) -> str:
        return f"<Limiter {self.name!r}>"

    def use(
        self, *, key: Key | KeyFunction | None = None, cost: float | Decimal | CostFunction = 1
    ) -> "LimiterUse":
        """Say how jobs use this limiter, as an item of `limiters=[...]`.

        A function gets the task's arguments that it names. For a handler, and for `send`, it gets
        the job's data.

        Args:
            key: The key whose limits apply, or a function that gives it. Jobs with no key share
                one set of limits.
            cost: How much of the rate each start uses: a number from zero up, or a function that
                gives it. A job takes one slot of the concurrency, whatever its cost.

        Returns:
            An item for the `limiters` option of a task, a handler or a job.

        Raises:
            InvalidOption: The key or the cost is invalid, or the rate could never admit the cost.
        """
        owner = f"limiter {self.name!r}"
        if not (key is None or callable(key)):
            key = validation.key(f"{owner}: key", key)
        if not callable(cost):
            cost = _cost(f"{owner}: cost", cost)
            if not callable(key):
                self._check_fits(owner, Use(self.name, str(key or ""), cost))
        return LimiterUse(self, key, cost)

    def _check_fits(self, owner: str, use: Use) -> None:
        rates: ByGroup[Rate] | None = self._options.get("group_rate")
        if rates and (rate := rates.of(use.key)) and use.cost > rate.count:
            raise InvalidOption(
                f"{owner}: a cost of {use.cost:,.10g} is more than the rate of {self.name!r} "
                f"admits, which is {rate.count:,} in {rate.per:g} s. The job could never start."
            )


@dataclass(frozen=True, eq=False)
class LimiterUse:
    """A limiter with a key and a cost, from `Limiter.use`."""

    _limiter: DeclaredLimiter
    _key: Any
    _cost: Any

    def __repr__(self) -> str:
        return f"<LimiterUse {self._limiter.name!r}>"

    def _functions(self) -> dict[str, KeyFunction]:
        given = {"key": self._key, "cost": self._cost}
        return {name: each for name, each in given.items() if callable(each)}

    def _wrapped(self, wrap: Callable[[KeyFunction], KeyFunction]) -> "LimiterUse":
        given = (wrap(each) if callable(each) else each for each in (self._key, self._cost))
        return LimiterUse(self._limiter, *given)

    def _derive(self, owner: str, content: "Content") -> Use:
        name, key, cost = self._limiter.name, self._key, self._cost
        if callable(key) and (key := content.give_to(key)) is not None:
            key = validation.key(f"{owner}: the key for {name!r}", key)
        if callable(cost):
            cost = _cost(f"{owner}: the cost for {name!r}", content.give_to(cost))
        return Use(name, key or "", cost)


def derive(
    owner: str, given: Sequence[LimiterUse], content: "Content", stored: StoredUses
) -> StoredUses:
    """Add a job's keys and costs for these uses."""
    stored = stored.adding([each._derive(owner, content) for each in given])
    limiters = {each._limiter.name: each._limiter for each in given}
    for use in stored.uses:
        if use.limiter in limiters:
            limiters[use.limiter]._check_fits(owner, use)
    return stored


def names_of(uses: Iterable[LimiterUse]) -> set[str]:
    return {each._limiter.name for each in uses}


def among(uses: Iterable[LimiterUse], names: Collection[str]) -> tuple[LimiterUse, ...]:
    return tuple(each for each in uses if each._limiter.name in names)


def overlaid(below: Sequence[LimiterUse], above: Sequence[LimiterUse]) -> tuple[LimiterUse, ...]:
    """Limiters add up. For a limiter that both name, `above` gives the keys and costs."""
    return (*among(below, names_of(below) - names_of(above)), *above)


def _cost(option: str, value: object) -> float:
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if not (is_number and value == value and 0 <= value <= 10**15):  # type: ignore[operator]
        raise validation.refuse(option, "a number from zero up", value)
    cost = float(value)  # type: ignore[arg-type]
    if cost.is_integer():
        return int(cost)
    return max(math.ceil(round(cost / LEAST_COST, 3)), 1) / round(1 / LEAST_COST)


def limiters_option(option: str, value: object) -> tuple[LimiterUse, ...]:
    if not isinstance(value, list | tuple) or len(value) > MOST_USES:
        raise validation.refuse(option, f"a list of up to {MOST_USES} limiters", value)
    for each in value:
        if not isinstance(each, DeclaredLimiter | LimiterUse):
            expected = "a limiter from jobs.limiter(...), or its .use(...)"
            raise validation.refuse(f"each of {option}", expected, each)
    return tuple(each if isinstance(each, LimiterUse) else each.use() for each in value)
