"""Stand-in types, which replace annotations that msgspec cannot decode, and their readers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any, get_origin

import msgspec
from msgspec import UNSET

from skiplock.model.serialization import models
from skiplock.model.serialization.annotations import DeclaredField

# Each of these is stored as its str(), and made from that.
TEXT_TYPES = PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network

NO_JSON_FORM = "cannot be made from JSON, so annotate another type"

_to_json = msgspec.json.Encoder().encode


class Conversion(msgspec.Struct):
    """A value that a validator returned, and a way to get what the validator was given."""

    result: Any
    given: Callable[[], Any]
    # True if the validator's input did not have the annotated type.
    reshaped: bool = False


# Set during a value's round trip, which must distinguish a validator's change from lost data.
conversions: ContextVar[list[Conversion] | None] = ContextVar("conversions", default=None)


class Reader(ABC):
    """Makes the values of one annotation from JSON values."""

    # The annotations that msgspec decodes for this reader.
    parts: Sequence[Any] = ()
    # The models that Pydantic chooses from for this reader.
    classes: Sequence[type] = ()

    @abstractmethod
    def read(self, value: Any) -> Any: ...

    @cached_property
    def decoders(self) -> list[Callable[[bytes], Any]]:
        # Made late, since a class may contain itself.
        return [decoder(part) for part in self.parts]


class StandIn(type):
    """The metaclass of stand-ins. Any value is an instance, as msgspec checks a hook's result."""

    reader: Reader

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def stand_in(reader: Reader) -> Any:
    return StandIn(type(reader).__name__, (), {"reader": reader})


Decoder = Callable[[str | bytes], Any]


def decoder(annotation: Any) -> Decoder:
    return msgspec.json.Decoder(annotation, dec_hook=_revive).decode


def decoder_with_models(struct: Any, kinds: Mapping[str, Any]) -> Decoder:
    """For a struct whose `Raw` fields hold these models. A hook would parse their JSON twice."""
    decode_rest = decoder(struct)
    readers = [(name, models.reader(kind)) for name, kind in kinds.items()]

    def decode(encoded: str | bytes) -> Any:
        values = decode_rest(encoded)
        for name, read in readers:
            if (raw := getattr(values, name)) is not UNSET:
                try:
                    setattr(values, name, read(bytes(raw)))
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{error} - at `$.{name}`") from None
        return values

    return decode


def _revive(kind: Any, value: Any) -> object:
    if type(kind) is StandIn:
        try:
            return kind.reader.read(value)
        except msgspec.ValidationError as error:  # msgspec adds the path only to other errors.
            raise ValueError(str(error)) from None
    if models.is_model(kind):
        return models.reader(kind)(_to_json(value))
    if kind is object:
        return value
    kind = get_origin(kind) or kind
    if not issubclass(kind, TEXT_TYPES):
        raise TypeError(f"{kind.__qualname__} {NO_JSON_FORM}")
    try:
        return kind(value)
    except ValueError:
        raise ValueError(f"Invalid {kind.__qualname__}") from None


def _converted(result: Any, given: Callable[[], Any], *, reshaped: bool = False) -> Any:
    if (seen := conversions.get()) is not None:
        seen.append(Conversion(result, given, reshaped))
    return result


class ByPydantic(Reader):
    """For what only Pydantic can read, such as a union of models."""

    def __init__(self, annotation: Any, classes: Sequence[type] = ()) -> None:
        self.classes = classes
        self.adapter = models.adapter(annotation)

    def read(self, value: Any) -> Any:
        return models.load(self.adapter.validate_json, _to_json(value))


class PydanticType(ByPydantic):
    """For a type such as HttpUrl or AwareDatetime, which may also be given in its JSON form."""

    def __init__(self, annotation: Any, without_rules: Any = None) -> None:
        super().__init__(annotation)
        self.parts = [without_rules] if without_rules else []

    def read(self, value: Any) -> Any:
        result = _converted(_call_validator(super().read, value, value), lambda: value)
        if not self.parts:
            return result
        return _converted(result, partial(self.decoders[0], _to_json(value)))


class Checked(Reader):
    """For `Annotated`. msgspec reads the type as it does without rules, and then they apply."""

    def __init__(self, inner: Any, check: Callable[[Any], Any], *, is_key: bool) -> None:
        self.parts = [dict[inner, None] if is_key else inner]
        self._check = check
        self._is_key = is_key

    def read(self, value: Any) -> Any:
        # The round trip decodes the input again, because a validator may change it in place.
        given = self._given(value)
        return _converted(_call_validator(self._check, given(), value), given)

    def _given(self, value: Any) -> Callable[[], Any]:
        return partial(self._typed, _to_json({value: None} if self._is_key else value))

    def _typed(self, encoded: bytes) -> Any:
        typed = self.decoders[0](encoded)
        return next(iter(typed)) if self._is_key else typed


class Reshaping(Checked):
    """For `Annotated` with a validator that gets the JSON values, and may take any form of them."""

    def __init__(
        self,
        inner: Any,
        check: Callable[[Any], Any],
        read_json: Callable[[bytes], Any],
        *,
        is_key: bool,
        typed_first: bool,
    ) -> None:
        super().__init__(inner, check, is_key=is_key)
        self._read_json = read_json
        # For where Pydantic would misread the form that msgspec stores.
        self._typed_first = typed_first

    def read(self, value: Any) -> Any:
        given, encoded = self._given(value), _to_json(value)
        try:
            given()
        except msgspec.ValidationError:
            result = _call_validator(self._read_json, encoded, value)
            return _converted(result, lambda: value, reshaped=True)
        if self._typed_first:
            return super().read(value)
        result = _converted(_call_validator(self._read_json, encoded, value), given)
        return _converted(result, lambda: value)


def _call_validator(validator: Callable[[Any], Any], given: Any, value: Any) -> Any:
    """Call a validator, and remove the value from the text of any error that Pydantic lets out."""
    try:
        return validator(given)
    except models.Refusal:
        raise
    except Exception as error:
        text = models.without_value(str(error), value)
        raise ValueError(f"its validator raised {type(error).__name__}: {text}") from None


class OneOf(Reader):
    """For a union with rules in its members. msgspec allows no stand-in beside another type."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.parts = members

    def read(self, value: Any) -> Any:
        encoded, results, reasons = _to_json(value), [], []
        for decode in self.decoders:
            try:
                results.append(decode(encoded))
            except msgspec.ValidationError as error:
                reasons.append(str(error).replace(" - at `", " at `"))
        if not results:
            raise ValueError(f"it fits no member of the union ({'; '.join(reasons)})")
        # As in msgspec, 1 stays an int where a float would fit too.
        return next((each for each in results if type(each) is type(value)), results[0])


class Rebuilt(Reader):
    """For a class with rules in its fields. They are decoded as a Struct, and then moved over."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.fields: list[DeclaredField] = []

    def set_fields(self, fields: list[DeclaredField]) -> None:
        kind, self.fields = self.kind, fields
        layout: dict[str, Any] = {}
        if issubclass(kind, msgspec.Struct):
            names = "tag", "tag_field", "array_like", "forbid_unknown_fields"
            layout = {name: getattr(kind.__struct_config__, name) for name in names}
        elif issubclass(kind, tuple):
            layout = {"array_like": True, "forbid_unknown_fields": True}
        # Numbered, since the keys of a TypedDict can be any text.
        keys = {f"field{n}": field.key for n, field in enumerate(fields)}
        specs: list[Any] = [
            (name, field.annotation, *([] if field.required else [UNSET]))
            for name, field in zip(keys, fields, strict=True)
        ]
        self.parts = [msgspec.defstruct(kind.__name__, specs, kw_only=True, rename=keys, **layout)]

    def read(self, value: Any) -> Any:
        decoded = msgspec.structs.astuple(self.decoders[0](_to_json(value)))
        pairs = zip(self.fields, decoded, strict=True)
        values = {field.name: each for field, each in pairs if each is not UNSET}
        if models.is_pydantic_dataclass(self.kind):
            return models.make_dataclass(self.kind, value | values)
        if issubclass(self.kind, dict):
            return values
        if issubclass(self.kind, msgspec.Struct | tuple):
            return self.kind(**values)
        return self._instance(values)

    def _instance(self, values: dict[str, Any]) -> Any:
        """As msgspec makes a dataclass or an attrs class: without calling __init__."""
        made = object.__new__(self.kind)
        getattr(made, "__attrs_pre_init__", lambda: None)()
        for field in self.fields:
            if field.name not in values:
                values[field.name] = field.factory() if field.factory else field.default
            object.__setattr__(made, field.name, values[field.name])
        for attribute in getattr(made, "__attrs_attrs__", ()):
            if attribute.validator:
                attribute.validator(made, attribute, values[attribute.name])
        for hook in ("__post_init__", "__attrs_post_init__"):
            getattr(made, hook, lambda: None)()
        return made
