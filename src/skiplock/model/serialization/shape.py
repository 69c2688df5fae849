"""Values to JSON and back, by their annotations. A value comes back exactly or is refused."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from typing import Any

import msgspec

from skiplock.errors import InvalidOption, InvalidPayload, MisplacedOutput
from skiplock.model.serialization import exactness, models, stand_ins
from skiplock.model.serialization.stand_ins import Decoder
from skiplock.model.serialization.translation import decodable

LARGEST_PAYLOAD = 4 * 1024 * 1024
# How a codec's stored form begins. A plain string that begins this way is written with an escape.
CODEC_PREFIX = '"skiplock:'


class Placeholder:
    """The base class of placeholders for values that do not exist yet."""

    __slots__ = ()


class Shape:
    """Encodes and decodes one annotation. Errors start with `subject`."""

    def __init__(
        self, subject: str, annotation: Any, decode: Decoder | None = None, advice: str = ""
    ) -> None:
        """`decode` replaces the usual decoder. `advice` is for a type that has no JSON form."""
        self._advice = advice
        self.subject = subject
        self.annotation = type(None) if annotation is None else annotation
        annotation = decodable(subject, annotation)
        try:
            usual = stand_ins.decoder(annotation)
        except (TypeError, NameError) as error:
            raise InvalidOption(f"{subject} cannot be stored as JSON: {error}") from None
        # A hook would parse a model's JSON twice.
        is_model = models.is_model(annotation)
        self._decode = decode or (models.reader(annotation) if is_model else usual)
        self._needs_syntax_check = is_model and not decode
        self._equal_is_same = exactness.equal_means_same(annotation)
        self._has_validators = exactness.has_validators(annotation)

    def encode(self, value: object) -> str:
        try:
            text = self._encode_with(_encode, value)
            return escape_codec_prefix(text) if text.startswith(CODEC_PREFIX) else text
        except MisplacedOutput:
            raise
        except InvalidPayload:
            for encode in _OTHER_ENCODERS:
                with suppress(InvalidPayload):
                    return escape_codec_prefix(self._encode_with(encode, value))
            with suppress(RecursionError):  # The value may contain itself.
                if reason := exactness.overlong_integer(value, "$"):
                    raise InvalidPayload(f"{self.subject} cannot be stored: {reason}") from None
            raise

    def _encode_with(
        self, encode: Callable[[object], bytes], value: object, again: bool = False
    ) -> str:
        try:
            encoded = encode(value)
            if self._needs_syntax_check:  # A model may write and read Infinity, which is not JSON.
                _check_syntax(encoded)
        except MisplacedOutput:
            raise
        except RecursionError:
            raise InvalidPayload(
                f"{self.subject} cannot be stored: a value contains itself or is nested too "
                "deeply, which exceeds the recursion limit."
            ) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidPayload(f"{self.subject} cannot be stored: {error}") from None
        if len(encoded) > LARGEST_PAYLOAD:
            raise InvalidPayload(
                f"{self.subject} would take {len(encoded):,} bytes as JSON, and the limit is "
                f"{LARGEST_PAYLOAD:,}. Store the data elsewhere and pass a reference to it."
            )
        if self._has_validators:
            return self._round_trip_with_validators(value, encoded, again)
        # Only a round trip proves that nothing is lost: NaN turns into null, a tuple into a list.
        try:
            back = self.decode(encoded)
        except InvalidPayload:
            if not (change := exactness.non_finite(value, "$")):
                raise
        else:
            try:
                if self._equal_is_same and back == value:
                    return encoded.decode()
            except ArithmeticError:
                pass  # A signalling NaN refuses to be compared.
            if not (change := exactness.difference(value, back, "$")):
                return encoded.decode()
        raise InvalidPayload(f"{self.subject} would not survive storage: {change}")

    def _round_trip_with_validators(self, value: object, encoded: bytes, again: bool) -> str:
        """The same round trip, when a validator may change the value. The original is stored."""
        seen: list[stand_ins.Conversion] = []
        token = stand_ins.conversions.set(seen)
        try:
            back = self.decode(encoded)
            change = exactness.difference(value, back, "$", exactness.Originals(seen))
        except InvalidPayload:
            if not (change := exactness.non_finite(value, "$")):
                raise
        finally:
            stand_ins.conversions.reset(token)
        if not change and any(each.reshaped for each in seen):
            # What is stored has the annotated type, so that every release can read it.
            if again:
                raise InvalidPayload(f"{self.subject} cannot be stored as the annotated type.")
            encoded = self._encode_with(_encode, back, again=True).encode()
            change = exactness.difference(back, self.decode(encoded), "$")
        if change:
            raise InvalidPayload(f"{self.subject} would not survive storage: {change}")
        return encoded.decode()

    def decode(self, encoded: str | bytes) -> Any:
        try:
            return self._decode(encoded)
        except Exception as error:  # A model's own validation may raise anything.
            reason = _with_joined_path(str(error))
            if self._advice and stand_ins.NO_JSON_FORM in reason:
                reason += f".{self._advice}"
            raise InvalidPayload(f"{self.subject} must fit the annotation: {reason}") from None

    def plain(self, encoded: str) -> Any:
        """JSON values, but with bytes as they are wherever that is certain."""
        with suppress(TypeError):
            kept = bytes, bytearray
            values = msgspec.to_builtins(self.decode(encoded), builtin_types=kept, str_keys=True)
            if _encode(values).decode() == encoded:
                return values
        return msgspec.json.decode(encoded)


def _with_joined_path(message: str) -> str:
    """Each stand-in that an error passes through adds its part of the path, innermost first."""
    reason, *places = message.split(" - at `$")
    if len(places) < 2:
        return message
    return f"{reason} - at `${''.join(place.removesuffix('`') for place in reversed(places))}`"


def escape_codec_prefix(text: str) -> str:
    return f'"\\u0073{text[2:]}' if text.startswith(CODEC_PREFIX) else text


def _flatten(value: Any, *, by_alias: bool = True, sparse: bool = True) -> object:
    if models.is_model(type(value)):
        return msgspec.Raw(models.dump(value, by_alias, sparse))
    if isinstance(value, Placeholder):
        raise MisplacedOutput(
            "A call's output can only be an argument of prepare(...), or what a task returns: "
            "alone, or as an item of a list. It cannot be in a dict, an object or an inner list."
        )
    if isinstance(value, Shape):  # The encoder reaches a Shape only inside a Call.
        raise TypeError("a call is not a value. To pass on its result, give its .output.")
    if isinstance(value, stand_ins.TEXT_TYPES):
        return str(value)
    for plain in (str, int, float):
        # Such as Django's SafeString, or NumPy's float64.
        if isinstance(value, plain):
            return str.__str__(value) if plain is str else plain(value)
    if exactness.is_secret(value):
        remedy = exactness.SECRET_REMEDY
    elif models.has_schema(type(value)):
        return models.json_form(value)
    else:
        remedy = "Pass its id, its str(), a dataclass or a Pydantic model."
    raise TypeError(f"a {type(value).__qualname__} has no JSON form. {remedy}")


_encode = msgspec.json.Encoder(enc_hook=_flatten).encode
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
# A model may write an alias that it does not read, or need its defaults to identify it in a union.
_OTHER_ENCODERS = [
    msgspec.json.Encoder(enc_hook=partial(_flatten, by_alias=by_alias, sparse=False)).encode
    for by_alias in (True, False)
]


def as_json(value: object) -> object:
    """The JSON values that a value is stored as."""
    return msgspec.json.decode(_encode(value))


ANY = Shape("the result", Any)
# The result of a function with `ignore_result`. Jobs from before that option may have any result.
IGNORED = Shape("the result", None, lambda encoded: None)


def shape_for_value(value: object) -> Shape:
    """The shape of data that is sent by name, whose only annotation is its own class."""
    return _shape_for_class(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def checkpoint_shape(annotation: Any) -> Shape:
    return Shape("the checkpoint", annotation)


@lru_cache(maxsize=256)
def _shape_for_class(kind: type) -> Shape:
    plain = issubclass(kind, dict | list | str) and not issubclass(kind, Enum)
    return Shape("the data", Any if plain else kind)
