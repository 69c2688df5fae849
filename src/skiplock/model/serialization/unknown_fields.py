"""Finding the fields in stored JSON that decoding would drop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Union

import msgspec
from msgspec import Raw

from skiplock.model.serialization import models
from skiplock.model.serialization.outline import (
    AnyOf,
    Entries,
    Fields,
    Items,
    Outline,
    Reshaped,
    Row,
    Scalar,
    levels,
)

Path = tuple[str, ...]


def first_unknown(outline: Outline, value: Any, refusal: str) -> Path | None:
    """The names that lead to the first unknown field. `refusal` is why decoding failed, or ""."""
    return _Search(refusal, reshaped=False).within(outline, value)


class _Search:
    def __init__(self, refusal: str, *, reshaped: bool) -> None:
        self._refusal = refusal
        # If the application's code has seen the JSON, only Pydantic knows which keys were left.
        self._reshaped = reshaped
        # Without this, the members of a union that contains itself would multiply the work.
        self._found: dict[tuple[Outline, int], Path | None] = {}

    def within(self, outline: Outline, value: Any) -> Path | None:
        if not isinstance(value, dict | list):
            return None
        match outline, value:
            case AnyOf(), _:
                if (key := (outline, id(value))) not in self._found:
                    self._found[key] = self._in_union(outline, value)
                return self._found[key]
            case Reshaped(inner), _ if self._refusal:
                search = self if self._reshaped else _Search(self._refusal, reshaped=True)
                return search.within(inner, value)
            case Items(inner), list():
                return _first(self.within(inner, each) for each in value)
            case Entries(inner), dict():
                return _first(self.within(inner, each) for each in value.values())
            case Fields(), dict():
                return _first(self._in_field(outline, *each) for each in value.items())
            case Row(places, names), list():
                for n, (place, item) in enumerate(zip(places, value, strict=False)):
                    if (path := self.within(place, item)) is not None:
                        return (names[n], *path) if names else path
                longer = names is not None and len(value) > len(places)
                return () if longer and not self._reshaped else None
        return None

    def _in_field(self, outline: Fields, key: str, value: Any) -> Path | None:
        if key not in outline.known:
            dropped = models.forbids(self._refusal, key) if self._reshaped else not outline.lenient
            return (key,) if dropped else None
        path = self.within(outline.known[key], value)
        return None if path is None else (key, *path)

    def _in_union(self, union: AnyOf, value: Any) -> Path | None:
        """A field is unknown only if every member that could take the value would drop one."""
        members = [each for each in _members(union) if _may_take(each, value)]
        complete = [each for each in members if _has_required(each, value)]
        # A field that was renamed is both missing and unknown.
        members = complete or (members if self._refusal else [])
        paths = [self.within(each, value) for each in members]
        if not paths or None in paths:
            return None
        closest = max(members, key=lambda each: _known_keys(each, value))
        return paths[members.index(closest)]


def _first(paths: Iterable[Path | None]) -> Path | None:
    return next((path for path in paths if path is not None), None)


def _members(union: AnyOf, around: tuple[AnyOf, ...] = ()) -> Iterator[Outline]:
    for member in union.members:
        if not isinstance(member, AnyOf):
            yield member
        elif member not in around:
            yield from _members(member, (*around, union))


def _may_take(outline: Outline, value: Any) -> bool:
    """False only if the value is the wrong kind of JSON, or has the tag of another member."""
    if isinstance(outline, Fields) and isinstance(value, dict):
        return not any(_is_other_tag(outline.known.get(key), item) for key, item in value.items())
    if isinstance(outline, Row) and isinstance(value, list):
        return not any(map(_is_other_tag, outline.places, value))
    if isinstance(outline, Fields | Entries):
        return isinstance(value, dict)
    if isinstance(outline, Row | Items):
        return isinstance(value, list)
    return not isinstance(outline, Scalar)


def _is_other_tag(outline: Outline | None, value: Any) -> bool:
    choices = outline.choices if isinstance(outline, Scalar) else None
    return choices is not None and isinstance(value, str) and value not in choices


def _has_required(outline: Outline, value: Any) -> bool:
    return not isinstance(outline, Fields) or not any(k.isdisjoint(value) for k in outline.required)


def _known_keys(outline: Outline, value: Any) -> int:
    return len(outline.known.keys() & value.keys()) if isinstance(outline, Fields) else 0


def quick_check(outline: Outline) -> Callable[[str | bytes], object] | None:
    """A function that raises unless JSON surely has no unknown field below its top level.

    Returns None if no such field is possible. The function builds no values, so it is fast.
    """
    if not any(map(_has_fields, outline.children().values())):
        return None
    with suppress(TypeError, ValueError):  # msgspec does not take every text as a key.
        return msgspec.json.Decoder(_Skeleton().of(outline)).decode
    return msgspec.json.Decoder(None).decode


def _has_fields(outline: Outline) -> bool:
    parts = (part for level in levels(outline) for part in level)
    return any(isinstance(part, Fields) or getattr(part, "names", None) for part in parts)


class _Skeleton:
    """Builds a type with an outline's keys and no values. A part that it cannot check is None."""

    def __init__(self) -> None:
        self._structs: dict[tuple[Outline, str | None], Any] = {}

    def of(
        self, outline: Outline, tag_field: str | None = None, around: tuple[Outline, ...] = ()
    ) -> Any:
        """`around` has the lists, dicts and unions since the last struct."""
        if struct := self._structs.get((outline, tag_field)):
            return struct
        if outline in around:
            return None
        around = (*around, outline)
        if isinstance(outline, Reshaped) or not _has_fields(outline):
            return Raw
        match outline:
            case Items(inner):
                return list[self.of(inner, None, around)]  # type: ignore[misc]
            case Entries(inner):
                return dict[str, self.of(inner, None, around)]  # type: ignore[misc]
            case Fields(known, _, lenient):
                tag = min(_tags(outline)[tag_field]) if tag_field else None
                parts = {key: part for key, part in known.items() if key != tag_field}
                layout = {"tag": tag, "tag_field": tag_field, "forbid_unknown_fields": not lenient}
                return self._struct(outline, parts, layout)
            case Row():
                layout = {"array_like": True, "forbid_unknown_fields": True}
                return self._struct(outline, outline.children(), layout)
            case AnyOf():
                members = [each for each in _members(outline) if not isinstance(each, Scalar)]
                return self._union(members, around)
        return None

    def _struct(self, outline: Outline, parts: Mapping[str, Outline], layout: Any) -> Any:
        keys = {f"field{n}": key for n, key in enumerate(parts)}
        fields = [(name, Any, None) for name in keys]
        struct = msgspec.defstruct("Skeleton", fields, rename=keys, gc=False, **layout)
        # The types come later, since one of them may be this struct.
        self._structs[outline, layout.get("tag_field")] = struct
        struct.__annotations__ = {name: self.of(parts[key]) for name, key in keys.items()}
        return struct

    def _union(self, members: list[Outline], around: tuple[Outline, ...]) -> Any:
        if len(members) == 1:
            only = self.of(members[0], None, around)
            return only if only is Raw else Union[only, None, str, float, bool]  # noqa: UP007
        tags = [_tags(each) for each in members]
        for field in tags[0] if tags else ():
            values = [min(each[field]) for each in tags if field in each]
            if len(set(values)) == len(members):
                return Union[(*(self.of(each, field) for each in members), None)]
        return None


def _tags(outline: Outline) -> dict[str, frozenset[str]]:
    known = outline.known.items() if isinstance(outline, Fields) else ()
    return {key: part.choices for key, part in known if isinstance(part, Scalar) and part.choices}
