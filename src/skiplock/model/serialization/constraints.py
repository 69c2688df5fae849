"""The constraints and validators that Pydantic and annotated_types put in `Annotated`."""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec

from skiplock.model.serialization import models

# Pydantic's rules that take another type than the annotated one, by the names of their classes.
_RESHAPING = ("BeforeValidator", "WrapValidator", "PlainValidator", "Json")
_ABOUT_THE_TYPE = ("Json", "Strict", "InstanceOf", "Discriminator", "Tag")
_NOT_RULES = ("PlainSerializer", "WrapSerializer", "SerializeAsAny", "WithJsonSchema", "Examples")


def _is_multiple(value: Any, step: Any) -> bool:
    if isinstance(value, float):
        return math.isclose(value, round(value / step) * step, rel_tol=1e-12)
    return not value % type(value)(str(step)) if hasattr(value, "quantize") else not value % step


def _is_in_zone(value: Any, zone: Any) -> bool:
    if zone is None or zone is ... or value.tzinfo is None:
        return (value.tzinfo is None) == (zone is None)
    # Only the offset is stored, so only the offset can be checked.
    return isinstance(zone, str) or bool(value.utcoffset() == value.astimezone(zone).utcoffset())


# By class of annotated_types: the attribute that holds its bound, and the test of a value.
_TESTS: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "Gt": ("gt", operator.gt),
    "Ge": ("ge", operator.ge),
    "Lt": ("lt", operator.lt),
    "Le": ("le", operator.le),
    "MinLen": ("min_length", lambda value, least: len(value) >= least),
    "MaxLen": ("max_length", lambda value, most: len(value) <= most),
    "MultipleOf": ("multiple_of", _is_multiple),
    "Timezone": ("tz", _is_in_zone),
    "Predicate": ("func", lambda value, holds: holds(value)),
}
_SAME_IN_MSGSPEC = ("Gt", "Ge", "Lt", "Le", "MinLen", "MaxLen")


def rules_in(metadata: Iterable[Any]) -> Iterator[Any]:
    """Each constraint and validator, in order. A Field's alias or description is neither."""
    for each in metadata:
        if models.is_field(each):
            yield from rules_in(each.metadata)
        elif isinstance(each, type):
            if hasattr(each, "__get_pydantic_core_schema__") and not models.is_model(each):
                yield each
        elif getattr(each, "__is_annotated_types_grouped_metadata__", False):
            yield from rules_in(each)
        elif _is_portable(each) or (_is_pydantics(each) and _name(each) not in _NOT_RULES):
            yield each


def reshapes(rule: Any) -> bool:
    """Whether the rule is given the value before it has the annotated type."""
    return _name(rule) in _RESHAPING


def for_typed_values(rules: Sequence[Any]) -> list[Any]:
    """The rules that are left once msgspec has made a value of the annotated type."""
    return [rule for rule in rules if _name(rule) not in _ABOUT_THE_TYPE]


def as_meta(annotation: Any, rules: Sequence[Any]) -> Any | None:
    """The annotation with the rules as a faster `msgspec.Meta`, or None if that cannot be done."""
    if not all(_is_portable(rule) and _name(rule) in _SAME_IN_MSGSPEC for rule in rules):
        return None
    bounds = {(name := _TESTS[_name(rule)][0]): getattr(rule, name) for rule in rules}
    try:
        constrained = Annotated[annotation, msgspec.Meta(**bounds)]
        msgspec.json.Decoder(constrained)
    except (TypeError, ValueError, OverflowError, NameError):
        return None
    return constrained if len(bounds) == len(rules) else None


def checker(base: Any, rules: Sequence[Any]) -> Callable[[Any], Any]:
    """A function that applies the rules to a value of type `base`. It returns a value or raises."""
    # An application can use annotated_types without Pydantic.
    if all(map(_is_portable, rules)):
        return partial(_check, rules)
    return partial(models.load, models.adapter(Annotated[(base, *rules)]).validate_python)


def json_reader(base: Any, rules: Sequence[Any]) -> Callable[[bytes], Any] | None:
    """A function that has Pydantic read JSON by the rules, or None if it does not know `base`."""
    try:
        return partial(models.load, models.adapter(Annotated[(base, *rules)]).validate_json)
    except sys.modules["pydantic"].PydanticUserError:
        return None


def takes_only_text(rules: Sequence[Any]) -> bool:
    return any(_name(rule) == "Json" for rule in rules)


def _check(rules: Sequence[Any], value: Any) -> Any:
    for rule in rules if value is not None else ():
        attribute, test = _TESTS[_name(rule)]
        if not test(value, getattr(rule, attribute)):
            raise models.Refusal(f"Expected a value that meets {rule!r}")
    return value


def _name(rule: Any) -> str:
    return (rule if isinstance(rule, type) else type(rule)).__name__


def _is_portable(rule: Any) -> bool:
    return type(rule).__module__ == "annotated_types" and _name(rule) in _TESTS


def _is_pydantics(rule: Any) -> bool:
    if "pydantic" not in sys.modules:
        return False
    hook = hasattr(rule, "__get_pydantic_core_schema__")
    return hook or type(rule).__module__.startswith("pydantic.")
