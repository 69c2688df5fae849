"""Rewriting an annotation, so that msgspec applies the rules of the Pydantic types in it."""

import sys
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import GenericAlias, NoneType
from typing import Annotated, Any, ForwardRef, Literal, Union, get_args, get_origin
from uuid import UUID

import msgspec

from skiplock.errors import InvalidOption
from skiplock.model.serialization import constraints, models
from skiplock.model.serialization.annotations import (
    DeclaredField,
    annotated,
    fields_of,
    is_alias,
    is_union,
    meaning,
)
from skiplock.model.serialization.stand_ins import (
    TEXT_TYPES,
    ByPydantic,
    Checked,
    OneOf,
    PydanticType,
    Reader,
    Rebuilt,
    Reshaping,
    stand_in,
)

_SCALARS = str, bytes, int, float, Decimal, UUID, date, time, timedelta, NoneType, *TEXT_TYPES
_CONTAINERS = list, tuple, set, frozenset, dict


def decodable(subject: str, annotation: Any) -> Any:
    """The annotation in a form that msgspec accepts. Most annotations are returned unchanged."""
    if "pydantic" not in sys.modules and "annotated_types" not in sys.modules:
        return annotation
    translation = _Translation()
    try:
        translated = translation.of(annotation)
        for reader in translation.readers:
            _ = reader.decoders
    except (TypeError, NameError, RuntimeError) as error:
        reason = getattr(error, "message", error)
        raise InvalidOption(f"{subject} cannot be stored as JSON: {reason}") from None
    return translated


class _Translation:
    def __init__(self) -> None:
        self.readers: list[Reader] = []
        # Not a dict, since an annotation need not be hashable.
        self._classes: list[tuple[Any, Any]] = []

    def of(self, annotation: Any, *, is_key: bool = False) -> Any:
        within = _within(annotation, fields=True)
        if not any(models.is_model(each) or _changes(each) for each in within):
            return annotation
        if _is_pydantic_type(annotation):
            return self._stand_in(PydanticType(annotation))
        if _only_pydantic_reads(annotation):
            classes = list(filter(models.is_model, _within(annotation, fields=False)))
            return self._stand_in(ByPydantic(annotation, classes))
        if (meant := meaning(annotation)) is not annotation:
            return self.of(meant, is_key=is_key)
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1:], is_key=is_key)
        if (fields := fields_of(annotation)) is not None:
            return self._class(annotation, fields)
        keyed = isinstance(origin, type) and issubclass(origin, Mapping)
        parts = tuple(self.of(each, is_key=keyed and n == 0) for n, each in enumerate(arguments))
        if parts == arguments:
            return annotation
        if not is_union(annotation):
            return GenericAlias(origin, parts)
        if len(parts) == 2 and NoneType in parts:
            return Union[parts]  # noqa: UP007
        return self._stand_in(OneOf(parts))

    def _stand_in(self, reader: Reader) -> Any:
        self.readers.append(reader)
        return stand_in(reader)

    def _annotated(self, base: Any, metadata: tuple[Any, ...], *, is_key: bool) -> Any:
        rules = list(constraints.rules_in(metadata))
        members = get_args(base) if is_union(base) else [base]
        # Pydantic does not check a URL that is already made, so it has to get the text.
        if rules and all(each is NoneType or _is_pydantic_type(each) for each in members):
            return self._stand_in(PydanticType(annotated(base, rules), self.of(base)))
        own = [each for each in metadata if isinstance(each, msgspec.Meta)]
        inner = annotated(self.of(base, is_key=is_key), own)
        typed_rules = constraints.for_typed_values(rules)
        reshapes = any(map(constraints.reshapes, rules))
        if not (typed_rules or reshapes):
            return inner
        if not reshapes and (native := constraints.as_meta(inner, typed_rules)) is not None:
            return native
        check = constraints.checker(_outer_type(base), typed_rules)
        if not (read_json := reshapes and constraints.json_reader(base, rules)):
            return self._stand_in(Checked(inner, check, is_key=is_key))
        has_bytes = any(each in (bytes, bytearray) for each in _within(base, fields=True))
        first = has_bytes or constraints.takes_only_text(rules)
        return self._stand_in(Reshaping(inner, check, read_json, is_key=is_key, typed_first=first))

    def _class(self, annotation: Any, fields: list[DeclaredField]) -> Any:
        for known, translated in self._classes:
            if known == annotation:
                return translated
        kind = get_origin(annotation) or annotation
        validates_itself = models.is_pydantic_dataclass(kind)
        if not validates_itself and not any(map(_changes, _within(annotation, fields=True))):
            return annotation
        translated = self._stand_in(reader := Rebuilt(kind))
        self._classes.append((annotation, translated))
        for field in fields:
            if validates_itself:
                field.required = False  # It may come under an alias.
            elif models.is_field(field.default):
                field.annotation = Annotated[field.annotation, field.default]
                field.required = field.default.is_required()
                field.factory = partial(models.default_of, field.default)
            field.annotation = self.of(field.annotation)
        reader.set_fields(fields)
        return translated


def _within(annotation: Any, *, fields: bool) -> Iterator[Any]:
    """The annotation and all that it is made of, perhaps with the fields of its classes."""
    pending, seen = [annotation], []
    while pending:
        yield (each := pending.pop())
        if (meant := meaning(each)) is not each:
            inner = [meant]
        elif get_origin(each) is Annotated:
            inner = [get_args(each)[0]]
        elif get_origin(each) is Literal:
            inner = []
        else:
            inner = list(get_args(each))
        if each not in seen:
            seen.append(each)
            pending += inner
            for field in (fields_of(each) or ()) if fields else ():
                has_rules = models.is_field(field.default)
                pending.append(annotated(field.annotation, [field.default] * has_rules))


def _changes(annotation: Any) -> bool:
    """Whether msgspec would misread this part itself. It reads a lone model through a hook."""
    if get_origin(annotation) is Annotated:
        metadata = annotation.__metadata__
        if any(map(models.is_field, metadata)) or list(constraints.rules_in(metadata)):
            return True
    if is_alias(annotation):
        return any(map(models.is_model, _within(annotation, fields=False)))
    return (
        _is_pydantic_type(annotation)
        or models.is_pydantic_dataclass(get_origin(annotation) or annotation)
        or _only_pydantic_reads(annotation)
    )


def _is_pydantic_type(annotation: Any) -> bool:
    """Whether it is a class like HttpUrl, which tells Pydantic how to make it."""
    kind = get_origin(annotation) or annotation
    if "pydantic" not in sys.modules or not isinstance(kind, type) or models.is_model(kind):
        return False
    ours = issubclass(kind, Enum) or fields_of(annotation) is not None
    return not ours and models.has_schema(kind)


def _only_pydantic_reads(annotation: Any) -> bool:
    """Whether it is something like a union of models, or an alias that contains itself."""
    if "pydantic" not in sys.modules or not (get_args(annotation) or is_alias(annotation)):
        return False
    if is_alias(annotation):
        inner = list(_within(meaning(annotation), fields=False))
        return annotation in inner or any(isinstance(each, str | ForwardRef) for each in inner)
    if fields_of(annotation) is not None:
        return False
    if not any(map(models.tells_union_apart, _within(annotation, fields=False))):
        return False
    # msgspec writes whatever surrounds a model, so it should read that too where it can.
    try:
        msgspec.json.Decoder(annotation)
    except (TypeError, NameError, RecursionError):
        return True
    return False


def _outer_type(annotation: Any) -> Any:
    """As much of a type as its rules need. msgspec has already checked what is inside."""
    while (meant := meaning(annotation)) is not annotation:
        annotation = meant
    kind = get_origin(annotation) or annotation
    if kind is Annotated:
        return _outer_type(get_args(annotation)[0])
    if is_union(annotation):
        return Union[tuple(map(_outer_type, get_args(annotation)))]  # noqa: UP007
    is_scalar = isinstance(kind, type) and issubclass(kind, _SCALARS)
    return kind if is_scalar or kind in _CONTAINERS else Any
