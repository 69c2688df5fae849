"""Pydantic's models and types, supported without importing Pydantic."""

import dataclasses
import re
import sys
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache, partial
from types import NoneType
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from skiplock.model.serialization.annotations import is_alias

# Their values have no parts, and lose nothing if they come back equal.
SCALARS = frozenset(
    [str, int, float, bool, NoneType, bytes, Decimal, UUID, date, datetime, timedelta]
)
# Pydantic's errors whose text may include the value. The first two come from the application.
_QUOTING_ERRORS = ("value_error", "assertion_error", "union_tag_invalid")
_EXTRA_ERRORS = ("Extra inputs are not permitted", "Unexpected keyword argument")


class Refusal(ValueError):
    """Why a value does not fit, in words that do not quote it."""


def is_model(kind: object) -> bool:
    # If the application has not imported Pydantic, it has no models.
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def is_pydantic_dataclass(kind: object) -> bool:
    # A plain dataclass inherits this attribute from a parent, but is not validated.
    return dataclasses.is_dataclass(kind) and "__pydantic_validator__" in vars(kind)


def is_field(value: object) -> bool:
    """Whether it is what `Field(...)` returns."""
    fields = sys.modules.get("pydantic.fields")
    return isinstance(value, getattr(fields, "FieldInfo", ()))


def default_of(default: Any) -> Any:
    """The value that a default stands for, which differs for `Field(...)`."""
    return default.get_default(call_default_factory=True) if is_field(default) else default


def is_lenient(config: Mapping[str, Any]) -> bool:
    """Whether a class says that it takes unknown fields. Pydantic's default does not count."""
    return config.get("extra") in ("ignore", "allow")


def has_schema(kind: type) -> bool:
    """Whether the class tells Pydantic how to read and write it, as HttpUrl does."""
    hook = hasattr(kind, "__get_pydantic_core_schema__")
    return "pydantic" in sys.modules and (hook or kind.__module__.startswith("pydantic_core"))


def tells_union_apart(annotation: Any) -> bool:
    """Whether it is a model or has a discriminator, which only Pydantic can handle in a union."""
    metadata = getattr(annotation, "__metadata__", ()) if get_origin(annotation) else ()
    tagged = any(getattr(each, "discriminator", None) for each in metadata)
    return tagged or is_model(annotation) or is_pydantic_dataclass(annotation)


def adapter(annotation: Any) -> Any:
    return sys.modules["pydantic"].TypeAdapter(annotation)


_class_adapter: Callable[[Any], Any] = lru_cache(maxsize=256)(adapter)


def json_form(value: Any) -> object:
    """The JSON values for an instance of a class that `has_schema`."""
    return _class_adapter(type(value)).dump_python(value, mode="json")


def _unset_fields(value: Any) -> dict[Any, Any] | None:
    """What to leave out of a model, so that it arrives knowing which of its fields were set."""
    found: dict[Any, Any] = {}
    if isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in SCALARS and (unset := _unset_fields(item)):
                found[key] = unset
        return found or None
    for name, is_fixed, default in _fields_to_check(type(value)):  # type: ignore[arg-type]
        item = value.__dict__.get(name)
        if is_fixed and name not in value.__pydantic_fields_set__ and item == default:
            found[name] = True
        elif type(item) not in SCALARS and (unset := _unset_fields(item)):
            found[name] = unset
    return found or None


@lru_cache(maxsize=1024)
def _fields_to_check(kind: Any) -> list[tuple[str, bool, Any]]:
    """Each field that may be left out, whole or in part, and whether its default is fixed."""
    if not is_model(kind) or kind.__pydantic_root_model__:
        return []
    return [
        (name, _has_fixed_default(field), field.default)
        for name, field in kind.model_fields.items()
        if _has_fixed_default(field) or _may_have_defaults(field.annotation, {kind})
    ]


def _has_fixed_default(field: Any) -> bool:
    # A factory could give another value next time, and a literal may be a union's tag.
    is_literal = get_origin(field.annotation) is Literal
    return not (field.is_required() or field.default_factory or is_literal)


def _may_have_defaults(annotation: Any, seen: set[type]) -> bool:
    if get_origin(annotation) is Literal:
        return False
    if not isinstance(annotation, type):
        # An alias with arguments may stand for anything.
        arguments = () if is_alias(annotation) else get_args(annotation)
        return not arguments or any(_may_have_defaults(each, seen) for each in arguments)
    if not is_model(annotation) or annotation in seen:
        return annotation not in SCALARS
    seen.add(annotation)
    fields = annotation.model_fields.values()  # type: ignore[attr-defined]
    return any(_has_fixed_default(f) or _may_have_defaults(f.annotation, seen) for f in fields)


def dump(model: Any, by_alias: bool, sparse: bool) -> str:
    unset = _unset_fields(model) if sparse else None
    return str(model.model_dump_json(by_alias=by_alias, round_trip=True, exclude=unset))


@lru_cache(maxsize=1024)
def reader(model: Any) -> Callable[[str | bytes], Any]:
    return partial(load, model.model_validate_json)


def load(validator: Callable[..., Any], value: object) -> Any:
    """Call one of Pydantic's validate functions."""
    try:
        return validator(value, by_name=True) if _reads_by_name() else validator(value)
    except sys.modules["pydantic"].ValidationError as error:
        # Pydantic's own text quotes the input, and this one reaches the log.
        found = "; ".join(map(_reason, error.errors()[:5]))
        named = error.title.isidentifier() or error.errors()[0]["loc"]
        raise Refusal(f"invalid {error.title if named else 'value'} ({found})") from None


def forbids(refusal: str, key: str) -> bool:
    """Whether the text of a refusal says that `extra="forbid"` is why, and names this key."""
    return any(f"{before}{key}: {words}" in refusal for before in "(. " for words in _EXTRA_ERRORS)


def _reason(error: dict[str, Any]) -> str:
    text: str = error["msg"]
    if error["type"] in _QUOTING_ERRORS:
        text = without_value(text, error.get("ctx", {}).get("tag", error["input"]))
    return f"{'.'.join(map(str, error['loc']))}: {text}" if error["loc"] else text


def without_value(text: str, value: object) -> str:
    for form in filter(None, (repr(value), str(value))):
        if form in text:
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "...", text)
    return text


def make_dataclass(kind: Any, values: dict[str, Any]) -> Any:
    """An instance of a Pydantic dataclass, validated as if its constructor was called."""
    late = [f.name for f in dataclasses.fields(kind) if not f.init and f.name in values]
    given = {name: value for name, value in values.items() if name not in late}
    if not _reads_by_name():
        aliases = {name: f.validation_alias for name, f in kind.__pydantic_fields__.items()}
        given = {a if isinstance(a := aliases.get(k), str) else k: v for k, v in given.items()}
    arguments = sys.modules["pydantic_core"].ArgsKwargs((), given)
    made = load(kind.__pydantic_validator__.validate_python, arguments)
    for name in late:
        object.__setattr__(made, name, values[name])
    return made


@cache
def _reads_by_name() -> bool:
    """Whether a model can be made to accept field names as well as aliases."""
    return tuple(map(int, sys.modules["pydantic"].VERSION.split(".")[:2])) >= (2, 11)
