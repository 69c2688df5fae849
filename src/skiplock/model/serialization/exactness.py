"""Checking whether a value is the same after encoding and decoding, and if not, what changed."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, get_origin

import msgspec
import msgspec.inspect

from skiplock.model.serialization.models import SCALARS, is_model
from skiplock.model.serialization.stand_ins import Checked, Conversion, PydanticType, StandIn
from skiplock.model.validation import MOST_DIGITS, is_overlong

SECRET_REMEDY = "Jobs are stored in the clear, so let the handler look the secret up."
_SIMPLE = frozenset([str, int, float, bool, type(None)])


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def equal_means_same(annotation: Any) -> bool:
    return not any(map(_equality_misses_changes, _types_within(annotation)))


def has_validators(annotation: Any) -> bool:
    """Whether decoding may change a value on purpose."""
    kinds = (getattr(node, "cls", None) for node in _types_within(annotation))
    readers = (kind.reader for kind in kinds if isinstance(kind, StandIn))
    return any(isinstance(reader, Checked | PydanticType) for reader in readers)


def _types_within(annotation: Any) -> Iterator[object]:
    pending: list[object] = [msgspec.inspect.type_info(annotation)]
    seen: dict[int, object] = {}  # It keeps each object, so that no id is used twice.
    while pending:
        node = pending.pop()
        if isinstance(node, tuple):
            pending += node
        elif isinstance(node, msgspec.inspect.Field):
            pending.append(node.type)
        elif isinstance(node, msgspec.inspect.Type) and id(node) not in seen:
            seen[id(node)] = node  # A type may contain itself.
            pending += msgspec.structs.astuple(node)
            yield node
        elif isinstance(node, StandIn) and id(node) not in seen:
            seen[id(node)] = node
            pending += map(msgspec.inspect.type_info, node.reader.parts)


def _equality_misses_changes(node: object) -> bool:
    if isinstance(node, msgspec.inspect.TimeType):
        return True
    kind: Any = getattr(node, "cls", object)
    if isinstance(kind, StandIn):
        if any(map(_has_own_equality, kind.reader.classes)):
            return True
        kind = getattr(kind.reader, "kind", object)
    kind = get_origin(kind) or kind
    if dataclasses.is_dataclass(kind) and not all(f.compare for f in dataclasses.fields(kind)):
        return True
    # An __eq__ that was not generated has a source file, and may compare no more than an id.
    code = getattr(kind.__eq__, "__code__", None)
    return code is not None and not code.co_filename.startswith("<")


def _has_own_equality(model: Any) -> bool:
    return not getattr(model.__eq__, "__module__", "pydantic").startswith("pydantic")


class Originals:
    """Finds what a validator was given, by the value that it returned."""

    def __init__(self, conversions: list[Conversion]) -> None:
        self._conversions = conversions
        self._by_result: dict[int, deque[Conversion]] = {}
        self._indexed = 0

    def explain(self, sent: Any, back: Any) -> bool:
        """Whether `sent` survived storage, and a validator then converted it to `back`."""
        for each in self._conversions[self._indexed :]:  # Asking for a value may add more.
            self._by_result.setdefault(id(each.result), deque()).append(each)
        self._indexed = len(self._conversions)
        # Removed during the search to avoid endless recursion: a validator may return its input.
        found = self._by_result.pop(id(back), deque())
        try:
            for n, each in enumerate(found):
                try:
                    given = each.given()
                except msgspec.ValidationError:
                    continue
                if not difference(sent, given, "$", self):
                    # Many values may have one result. They mostly come in the order of decoding.
                    found.rotate(-n - 1)
                    return True
            return False
        finally:
            self._by_result[id(back)] = found

    def explain_all(self, sent: Collection[Any], back: Collection[Any]) -> list[Any] | None:
        """For a set, or the keys of a dict: what each of `back` was sent as."""
        given = {id(each.result): each for each in self._conversions}
        found = [
            each if each in sent or id(each) not in given else given[id(each)].given()
            for each in back
        ]
        return found if set(found) == set(sent) else None


def non_finite(value: Any, path: str) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"the float at `{path}` is {value}, which JSON cannot hold."
    parts = _parts(list(value) if isinstance(value, set | frozenset) else value) or {}
    return next(filter(None, (non_finite(parts[key], f"{path}.{key}") for key in parts)), None)


def overlong_integer(value: Any, path: str) -> str | None:
    """Describe an integer in the value that a reader of JSON would refuse."""
    if is_overlong(value):
        return (
            f"the integer at `{path}` has more than {MOST_DIGITS:,} digits, counting a minus sign "
            "as one. Pass it as bytes, or as the text that hex() gives."
        )
    parts = _parts(list(value) if isinstance(value, set | frozenset) else value) or {}
    for key, part in parts.items():
        if found := overlong_integer(key, path) or overlong_integer(part, f"{path}.{key}"):
            return found
    return None


def difference(sent: Any, back: Any, path: str, originals: Originals | None = None) -> str | None:
    """Describe the first real change. Some values are unequal though nothing was lost."""
    change, kind = None, type(sent)
    if kind is not type(back) or kind in _SIMPLE:
        change = _other_value(sent, back, path)
    elif parts_of := _parts_reader(kind):  # type: ignore[arg-type]
        ours, theirs = parts_of(sent), parts_of(back)
        if originals and ours.keys() != theirs.keys():
            keys = originals.explain_all(ours, theirs)
            theirs = dict(zip(keys, theirs.values(), strict=True)) if keys else theirs
        if ours.keys() != theirs.keys():
            change = f"the keys of `{path}` would change. Annotate their type, or use strings."
        else:
            for key, part in ours.items():
                other = theirs[key]
                try:
                    if part is other or (type(part) in SCALARS and part == other):
                        continue
                except ArithmeticError:
                    pass  # A signalling NaN refuses to be compared.
                if change := difference(part, other, f"{path}.{key}", originals):
                    break
    elif _same_text(sent, back):
        return None
    elif isinstance(sent, time) and sent.tzinfo and not back.tzinfo:
        return f"the time at `{path}` would lose its zone. Pass the zone's name beside it."
    elif sent != back:
        if originals and isinstance(sent, Set) and originals.explain_all(sent, back):
            return None
        change = _other_value(sent, back, path)
    if change and originals and not is_secret(back) and originals.explain(sent, back):
        return None
    return change


def _same_text(sent: Any, back: Any) -> bool:
    if isinstance(sent, Decimal):
        return str(sent) == str(back)
    # A time in the hour that daylight saving repeats never equals a time in another zone.
    return isinstance(sent, datetime) and sent.isoformat() == back.isoformat()


def _other_value(sent: Any, back: Any, path: str) -> str | None:
    if sent == back and (type(sent) in _SIMPLE or not _has_more_fields(sent, back)):
        return None
    before, after = type(sent).__qualname__, type(back).__qualname__
    if is_secret(sent):
        return f"the {before} at `{path}` would come back masked. {SECRET_REMEDY}"
    if is_secret(back):
        return f"the {before} at `{path}` is a secret. {SECRET_REMEDY}"
    if before == after:
        return f"the {before} at `{path}` would come back changed."
    return non_finite(sent, path) or (
        f"the {before} at `{path}` would come back as a {after}. "
        f"Pass a {after}, or annotate it as {before} in a parameter or a dataclass."
    )


def _has_more_fields(sent: Any, back: Any) -> bool:
    """A subclass can equal its parent by an id alone, and still lose the fields that it adds."""
    ours, theirs = _parts(sent), _parts(back)
    return ours is not None and theirs is not None and not ours.keys() <= theirs.keys()


def _parts(value: Any) -> Mapping[Any, Any] | None:
    parts_of = _parts_reader(type(value))  # type: ignore[arg-type]
    return parts_of(value) if parts_of else None


@lru_cache(maxsize=1024)
def _parts_reader(kind: Any) -> Callable[[Any], Mapping[Any, Any]] | None:
    """The function that gives the items or fields of this type's values, if they have any."""
    if issubclass(kind, Mapping):
        return lambda value: value
    if issubclass(kind, list | tuple):
        return lambda value: dict(enumerate(value))
    if issubclass(kind, msgspec.Struct):
        return msgspec.structs.asdict
    if dataclasses.is_dataclass(kind):
        return partial(_attributes, [field.name for field in dataclasses.fields(kind)])
    if is_model(kind):
        return partial(_model_parts, list(kind.model_fields))
    if attributes := getattr(kind, "__attrs_attrs__", None):
        return partial(_attributes, [each.name for each in attributes])
    return None


def _attributes(names: Collection[str], value: Any) -> dict[str, Any]:
    return {name: getattr(value, name, None) for name in names}


def _model_parts(names: Collection[str], model: Any) -> dict[str, Any]:
    fields: dict[str, Any] = model.__dict__
    if len(fields) != len(names):  # A cached property is stored there too.
        fields = _attributes(names, model)
    extra, private = model.__pydantic_extra__, model.__pydantic_private__
    return {**fields, **(extra or {}), **(private or {})} if extra or private else fields
