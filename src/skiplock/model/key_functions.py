"""Deriving a job's keys and costs from its arguments or its data."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import UTC, datetime
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property, lru_cache
from inspect import Parameter
from typing import Any, Protocol

import msgspec

from skiplock.errors import InvalidOption, InvalidPayload
from skiplock.model import validation
from skiplock.model.parameters import signature_of
from skiplock.model.serialization import as_json, models
from skiplock.model.signature import Supplied
from skiplock.model.unique import KeyFunction, Unique


class Content(Protocol):
    """What a job's keys are derived from: a task's arguments, or data that is sent by name."""

    def give_to(self, function: KeyFunction) -> object: ...

    def identity(self) -> object:
        """JSON values that are equal for calls that mean the same."""


def group_of(owner: str, group: Any, content: Content) -> str | None:
    if callable(group) and (group := content.give_to(group)) is not None:
        return validation.key(f"{owner}: the group", group)
    return group  # type: ignore[no-any-return]


def spells_out(options: Mapping[str, Any], option: str) -> bool:
    """Whether the option is given, and does not need the task's signature to compare arguments."""
    given = options.get(option, True)
    return given is not True and not (isinstance(given, Unique) and given.key is None)


@dataclasses.dataclass
class Data:
    data: object
    for_task: bool

    def give_to(self, function: KeyFunction) -> object:
        return function(self.data)

    def identity(self) -> object:
        if self.for_task and isinstance(self.data, dict):  # To match `CallArguments.identity`.
            return {name: _comparable(value) for name, value in self.data.items()}
        return _comparable(self.data)


@dataclasses.dataclass
class CallArguments:
    task: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @cached_property
    def _given(self) -> Mapping[str, Any]:
        return _signature(self.task).bind(*self.args, **self.kwargs).arguments

    def give_to(self, function: KeyFunction) -> object:
        defaults, given = _defaults(self.task), self._given
        arguments = {
            name: given[name] if name in given else models.default_of(defaults[name])
            for name in wanted_by(function, self.task)
        }
        return function(**arguments)

    def identity(self) -> object:
        return identity_of(self.task, self._given)


def identity_of(task: Callable[..., Any], given: Mapping[str, Any]) -> object:
    """JSON values that are equal for calls of a task that mean the same."""
    defaults = _defaults(task)
    # Leaving an argument out means the same as giving its default.
    return {
        name: _comparable(value)
        for name, value in given.items()
        if value is not msgspec.UNSET and value != defaults[name]
    }


def _comparable(value: object) -> object:
    try:
        return normalized(value)
    except RecursionError:
        raise InvalidPayload(
            "A value is nested too deeply to be compared with those of other jobs. Give a key."
        ) from None


def normalized(value: Any) -> object:
    """Convert a value to JSON values, so that equal values match even if stored differently."""
    if type(value) in (str, int):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal):
        return str(value.normalize(Context(prec=MAX_PREC)))
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC).isoformat()
    if isinstance(value, list | tuple):
        return [normalized(item) for item in value]
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return {"unordered": sorted(map(normalized, items), key=msgspec.json.encode)}
    if models.is_model(type(value)):
        parts = dict(value)
    elif isinstance(value, msgspec.Struct):
        parts = {"": value.__struct_config__.tag} | msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return as_json(value)
    return normalized({name: part for name, part in parts.items() if part is not msgspec.UNSET})


_signature = lru_cache(maxsize=1024)(signature_of)


@lru_cache(maxsize=1024)
def _defaults(task: Callable[..., Any]) -> dict[str, Any]:
    empty: dict[object, Any] = {Parameter.VAR_POSITIONAL: (), Parameter.VAR_KEYWORD: {}}
    return {
        each.name: empty.get(each.kind, _fixed_default(each.default))
        for each in _signature(task).parameters.values()
        if not isinstance(each.default, Supplied)
    }


def _fixed_default(default: Any) -> Any:
    """The value in a `Field(...)`, unless a factory makes a new one for each call."""
    return default.default if models.is_field(default) and not default.default_factory else default


@lru_cache(maxsize=1024)
def wanted_by(function: KeyFunction, task: Callable[..., Any]) -> tuple[str, ...]:
    """The task's arguments that a key function names. Raises if it needs anything else."""
    known = _defaults(task)
    _refuse_async(function)
    try:
        parameters = list(signature_of(function).parameters.values())
    except ValueError:
        raise InvalidOption(f"cannot tell which arguments {function!r} takes.") from None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return tuple(known)
    for each in parameters:
        by_name = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        if not (by_name and each.name in known) and each.default is each.empty:
            raise InvalidOption(
                f"a key function gets the task's arguments by name ({', '.join(known) or 'none'}), "
                f"and this one takes `{each}`."
            )
    return tuple(each.name for each in parameters if each.name in known)


def check_takes_data(function: KeyFunction) -> None:
    """Raise unless a key function can be called with a job's data."""
    _refuse_async(function)
    try:
        signature_of(function).bind(None)
    except TypeError:
        raise InvalidOption("a key function of a handler takes one argument, the data.") from None
    except ValueError:  # A built-in, such as `str`, may have no signature.
        return


def _refuse_async(function: KeyFunction) -> None:
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise InvalidOption("a key function must be a plain function that returns its value.")
