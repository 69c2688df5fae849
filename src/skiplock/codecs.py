"""Values to JSON and back, by their annotations. A value comes back exactly or is refused."""

import dataclasses
import sys
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, get_args, get_origin

import msgspec

from skiplock.errors import InvalidOption, InvalidPayload

LARGEST_PAYLOAD = 4 * 1024 * 1024


class Codec:
    """Encodes and decodes one annotation. Errors start with `subject`."""

    def __init__(self, subject: str, annotation: Any) -> None:
        self._subject = subject
        try:
            self._decode = msgspec.json.Decoder(decodable(annotation), dec_hook=_revive).decode
        except (TypeError, NameError) as error:
            raise InvalidOption(f"{subject} cannot be stored as JSON: {error}") from None

    def encode(self, value: object) -> str:
        try:
            encoded = _encode(value)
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
        except InvalidPayload as error:
            if b"null" in encoded:
                error.add_note("JSON has no NaN or infinity: such a float is written as null.")
            raise
        try:
            if back == value:
                return encoded.decode()
        except ArithmeticError:
            pass  # A signalling NaN refuses to be compared.
        if change := _difference(value, back, "$"):
            raise InvalidPayload(f"{self._subject} would not survive storage: {change}")
        return encoded.decode()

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


def decodable(annotation: Any) -> Any:
    """The annotation in a form that msgspec accepts."""
    if not any(map(_mentions_model, get_args(annotation))):
        return annotation
    adapter = sys.modules["pydantic"].TypeAdapter(annotation)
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


def _flatten(value: Any) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if _is_model(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    for plain in (str, int, float):
        # Such as Django's SafeString, or NumPy's float64.
        if isinstance(value, plain):
            return str.__str__(value) if plain is str else plain(value)
    raise TypeError(
        f"a {type(value).__qualname__} has no JSON form. Pass its id, a dataclass or a model."
    )


def _revive(kind: Any, value: Any) -> object:
    if _is_model(kind):
        return kind.model_validate_json(_encode(value))
    if isinstance(kind, _Anything):
        return kind.adapter.validate_json(_encode(value))  # type: ignore[attr-defined]
    if kind is object:
        return value
    if issubclass(kind, PurePath):
        return kind(value)
    raise TypeError(f"a {kind.__qualname__} cannot be made from JSON")


_encode = msgspec.json.Encoder(enc_hook=_flatten).encode


def _difference(sent: Any, back: Any, path: str) -> str | None:
    """Describe the first real change. Some values are unequal though nothing was lost."""
    if type(sent) is type(back):
        if isinstance(sent, Decimal) and str(sent) == str(back):
            return None
        # A time in the repeated hour of autumn equals no time of another zone.
        if isinstance(sent, datetime) and sent.isoformat() == back.isoformat():
            return None
        if (ours := _parts(sent)) is not None and (theirs := _parts(back)) is not None:
            if ours.keys() != theirs.keys():
                return f"the keys of `{path}` would change. Annotate their type, or use strings."
            changes = (_difference(ours[key], theirs[key], f"{path}.{key}") for key in ours)
            return next(filter(None, changes), None)
    if sent == back:
        return None
    before, after = type(sent).__qualname__, type(back).__qualname__
    if before == after:
        return f"the {before} at `{path}` would come back changed."
    if isinstance(sent, float):
        return f"the float at `{path}` is {sent}, which JSON cannot hold."
    return (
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
        return dict(value) | (value.__pydantic_private__ or {})
    return None


ANY = Codec("the result", Any)


def codec_for_value(value: object) -> Codec:
    """For data sent by name, whose only annotation is its own class."""
    return _codec_for_class(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _codec_for_class(kind: type) -> Codec:
    plain = issubclass(kind, dict | list | str) and not issubclass(kind, Enum)
    return Codec("the data", Any if plain else kind)
