"""Pydantic's models and types, supported without importing Pydantic."""

import dataclasses
import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, get_origin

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
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: unset for key, item in items if (unset := _unset_fields(item))} or None
    if not is_model(type(value)) or type(value).__pydantic_root_model__:
        return None
    found = {}
    for name, field in type(value).model_fields.items():
        item = getattr(value, name, None)
        # A factory could give another value next time, and a literal may be a union's tag.
        fixed = field.default_factory is None and get_origin(field.annotation) is not Literal
        if name not in value.model_fields_set and fixed and item == field.default:
            found[name] = True
        elif unset := _unset_fields(item):
            found[name] = unset  # type: ignore[assignment]
    return found or None


def dump(model: Any, *, by_alias: bool, sparse: bool) -> str:
    unset = _unset_fields(model) if sparse else None
    return str(model.model_dump_json(by_alias=by_alias, round_trip=True, exclude=unset))


def load(validator: Callable[..., Any], value: object) -> Any:
    """Call one of Pydantic's validate functions."""
    pydantic = sys.modules["pydantic"]
    try:
        return validator(value, **_by_name(pydantic.VERSION))
    except pydantic.ValidationError as error:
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
    if not _by_name(sys.modules["pydantic"].VERSION):
        aliases = {name: f.validation_alias for name, f in kind.__pydantic_fields__.items()}
        given = {a if isinstance(a := aliases.get(k), str) else k: v for k, v in given.items()}
    arguments = sys.modules["pydantic_core"].ArgsKwargs((), given)
    made = load(kind.__pydantic_validator__.validate_python, arguments)
    for name in late:
        object.__setattr__(made, name, values[name])
    return made


@lru_cache(maxsize=1)
def _by_name(version: str) -> dict[str, bool]:
    """The options that make a model accept field names as well as aliases, from Pydantic 2.11."""
    return {"by_name": True} if tuple(map(int, version.split(".")[:2])) >= (2, 11) else {}
