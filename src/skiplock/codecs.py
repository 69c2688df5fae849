"""Values to JSON and back, by their annotations. A value comes back exactly or is refused."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, get_args, get_origin

import msgspec
import msgspec.inspect

from skiplock.errors import InvalidOption, InvalidPayload

LARGEST_PAYLOAD = 4 * 1024 * 1024

_SECRET_REMEDY = "Jobs are stored in the clear, so let the handler look the secret up."


class Codec:
    """Encodes and decodes one annotation. Errors start with `subject`."""

    def __init__(self, subject: str, annotation: Any) -> None:
        self._subject = subject
        annotation = decodable(subject, annotation)
        try:
            self._decode = msgspec.json.Decoder(annotation, dec_hook=_revive).decode
        except (TypeError, NameError) as error:
            raise InvalidOption(f"{subject} cannot be stored as JSON: {error}") from None
        self._equal_is_same = not any(map(_equality_misses_changes, _types_within(annotation)))

    def encode(self, value: object) -> str:
        try:
            return self._encode_with(_encode, value)
        except InvalidPayload:
            # A model may write an alias that it does not read.
            with suppress(InvalidPayload):
                return self._encode_with(_encode_without_aliases, value)
            raise

    def _encode_with(self, encode: Callable[[object], bytes], value: object) -> str:
        try:
            encoded = encode(value)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidPayload(f"{self._subject} cannot be stored: {error}") from None
        if len(encoded) > LARGEST_PAYLOAD:
            raise InvalidPayload(
                f"{self._subject} would take {len(encoded):,} bytes as JSON, and the limit is "
                f"{LARGEST_PAYLOAD:,}. Store the data elsewhere and pass a reference to it."
            )
        # Only a trial proves that nothing is lost: NaN turns into null, a tuple into a list.
        try:
            back = self.decode(encoded)
        except InvalidPayload:
            if not (change := _non_finite(value, "$")):
                raise
        else:
            try:
                if self._equal_is_same and back == value:
                    return encoded.decode()
            except ArithmeticError:
                pass  # A signalling NaN refuses to be compared.
            if not (change := _difference(value, back, "$")):
                return encoded.decode()
        raise InvalidPayload(f"{self._subject} would not survive storage: {change}")

    def decode(self, encoded: str | bytes) -> Any:
        try:
            return self._decode(encoded)
        except Exception as error:  # A model's own validation may raise anything.
            raise InvalidPayload(f"{self._subject} must fit the annotation: {error}") from None


class _Anything(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return True


class _ByPydantic(metaclass=_Anything):
    """Stands in for an annotation that Pydantic decodes, such as a union of models."""

    adapter: ClassVar[Any]


def decodable(subject: str, annotation: Any) -> Any:
    """The annotation in a form that msgspec accepts."""
    if not any(map(_mentions_model, get_args(annotation))):
        return annotation
    # msgspec writes whatever surrounds a model, so it should read that too where it can.
    with suppress(TypeError, NameError):
        msgspec.json.Decoder(annotation)
        return annotation
    pydantic = sys.modules["pydantic"]
    try:
        adapter = pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError as error:
        raise InvalidOption(f"{subject} cannot be stored as JSON: {error.message}") from None
    return _Anything("ByPydantic", (_ByPydantic,), {"adapter": adapter})


def _is_model(kind: object) -> bool:
    # If the application has not imported Pydantic, it has no models.
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _mentions_model(annotation: Any) -> bool:
    if get_origin(annotation) is None:
        return _is_model(annotation)
    parts = get_args(annotation)
    return any(map(_mentions_model, parts[:1] if get_origin(annotation) is Annotated else parts))


def _flatten(value: Any, *, by_alias: bool = True) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if _is_model(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=by_alias, round_trip=True))
    for plain in (str, int, float):
        # Such as Django's SafeString, or NumPy's float64.
        if isinstance(value, plain):
            return str.__str__(value) if plain is str else plain(value)
    remedy = _SECRET_REMEDY if _is_secret(value) else "Pass its id, a dataclass or a model."
    raise TypeError(f"a {type(value).__qualname__} has no JSON form. {remedy}")


def _is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def _revive(kind: Any, value: Any) -> object:
    if _is_model(kind):
        return _validate(kind.model_validate_json, value)
    if isinstance(kind, _Anything):
        return _validate(kind.adapter.validate_json, value)  # type: ignore[attr-defined]
    if kind is object:
        return value
    kind = get_origin(kind) or kind
    if issubclass(kind, PurePath):
        return kind(value)
    raise TypeError(f"{kind.__qualname__} cannot be made from JSON, so annotate another type")


def _validate(validate_json: Callable[..., object], value: object) -> object:
    pydantic = sys.modules["pydantic"]
    try:
        return validate_json(_encode(value), **_by_name(pydantic.VERSION))
    except pydantic.ValidationError as error:
        # Pydantic's own text quotes the input, and this one reaches the log.
        found = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        raise ValueError(f"invalid {error.title} ({'; '.join(found)})") from None


@lru_cache(maxsize=1)
def _by_name(version: str) -> dict[str, bool]:
    """Has a model read its fields' names as well as their aliases, where Pydantic can."""
    return {"by_name": True} if tuple(map(int, version.split(".")[:2])) >= (2, 11) else {}


_encode = msgspec.json.Encoder(enc_hook=_flatten).encode
_encode_without_aliases = msgspec.json.Encoder(enc_hook=partial(_flatten, by_alias=False)).encode


def _types_within(annotation: Any) -> Iterator[object]:
    pending: list[object] = [msgspec.inspect.type_info(annotation)]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, tuple):
            pending += node
        elif isinstance(node, msgspec.inspect.Field):
            pending.append(node.type)
        elif isinstance(node, msgspec.inspect.Type) and id(node) not in seen:
            seen.add(id(node))  # A type may contain itself.
            pending += msgspec.structs.astuple(node)
            yield node


def _equality_misses_changes(node: object) -> bool:
    if isinstance(node, msgspec.inspect.TimeType):
        return True
    kind: Any = getattr(node, "cls", object)
    kind = get_origin(kind) or kind
    if dataclasses.is_dataclass(kind) and not all(f.compare for f in dataclasses.fields(kind)):
        return True
    # An __eq__ that was not generated has a source file, and may compare no more than an id.
    code = getattr(kind.__eq__, "__code__", None)
    return code is not None and not code.co_filename.startswith("<")


def _non_finite(value: Any, path: str) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"the float at `{path}` is {value}, which JSON cannot hold."
    parts = _parts(list(value) if isinstance(value, set | frozenset) else value) or {}
    return next(filter(None, (_non_finite(parts[key], f"{path}.{key}") for key in parts)), None)


def _difference(sent: Any, back: Any, path: str) -> str | None:
    """Describe the first real change. Some values are unequal though nothing was lost."""
    if type(sent) is type(back):
        if isinstance(sent, Decimal) and str(sent) == str(back):
            return None
        # A time in the repeated hour of autumn equals no time of another zone.
        if isinstance(sent, datetime) and sent.isoformat() == back.isoformat():
            return None
        if isinstance(sent, time) and sent.tzinfo and not back.tzinfo:
            return f"the time at `{path}` would lose its zone. Pass the zone's name beside it."
        if (ours := _parts(sent)) is not None and (theirs := _parts(back)) is not None:
            if ours.keys() != theirs.keys():
                return f"the keys of `{path}` would change. Annotate their type, or use strings."
            changes = (_difference(ours[key], theirs[key], f"{path}.{key}") for key in ours)
            return next(filter(None, changes), None)
    if sent == back:
        return None
    before, after = type(sent).__qualname__, type(back).__qualname__
    if _is_secret(sent):
        return f"the {before} at `{path}` would come back masked. {_SECRET_REMEDY}"
    if before == after:
        return f"the {before} at `{path}` would come back changed."
    return _non_finite(sent, path) or (
        f"the {before} at `{path}` would come back as a {after}. "
        f"Pass a {after}, or annotate it as {before} in a parameter or a dataclass."
    )


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, msgspec.Struct):
        return {field: getattr(value, field) for field in value.__struct_fields__}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_model(type(value)):
        fields = {field: getattr(value, field, None) for field in type(value).model_fields}
        return {**fields, **(value.model_extra or {}), **(value.__pydantic_private__ or {})}
    return None


ANY = Codec("the result", Any)


def codec_for_value(value: object) -> Codec:
    """For data sent by name, whose only annotation is its own class."""
    return _codec_for_class(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _codec_for_class(kind: type) -> Codec:
    plain = issubclass(kind, dict | list | str) and not issubclass(kind, Enum)
    return Codec("the data", Any if plain else kind)
