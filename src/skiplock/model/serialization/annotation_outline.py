"""The outline of an annotation that msgspec decodes."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from skiplock.model.serialization import models, stand_ins
from skiplock.model.serialization.annotations import DeclaredField, fields_of, is_union, meaning
from skiplock.model.serialization.outline import (
    ANYTHING,
    SCALAR,
    AnyOf,
    Entries,
    Fields,
    Items,
    Outline,
    Reshaped,
    Row,
    Scalar,
)
from skiplock.model.serialization.schema_outline import outline_of_class, outline_of_schema


def outline_of(annotation: Any) -> Outline:
    """Build the outline of an annotation that `decodable` has returned."""
    return _Outlining().of(annotation)


class _Outlining:
    def __init__(self) -> None:
        # Not a dict, since an annotation need not be hashable.
        self._classes: list[tuple[Any, Outline]] = []

    def of(self, annotation: Any) -> Outline:
        while (meant := meaning(annotation)) is not annotation:
            annotation = meant
        for known, outline in self._classes:
            if known == annotation:
                return outline
        kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if kind is Annotated:
            return self.of(arguments[0])
        if is_union(annotation):
            return AnyOf([self.of(each) for each in arguments])
        if kind is Literal:
            return Scalar(frozenset(arguments)) if {*map(type, arguments)} == {str} else SCALAR
        if kind in (Any, object, msgspec.Raw):
            return ANYTHING
        if isinstance(kind, stand_ins.StandIn):
            return self._reader(kind, kind.reader)
        if models.is_model(kind):
            return outline_of_class(kind)
        if (fields := fields_of(annotation)) is not None:
            return self._class(annotation, kind, fields)
        if not isinstance(kind, type) or issubclass(kind, str | bytes | bytearray | memoryview):
            return SCALAR
        if kind is tuple and arguments and arguments[-1] is not ...:
            return Row([self.of(each) for each in arguments])
        if issubclass(kind, Mapping):
            return Entries(self.of(arguments[-1]) if arguments else ANYTHING)
        if kind.__module__ in ("builtins", "collections.abc") and issubclass(kind, Collection):
            return Items(self.of(arguments[0]) if arguments else ANYTHING)
        return SCALAR

    def _reader(self, annotation: Any, reader: stand_ins.Reader) -> Outline:
        if isinstance(reader, stand_ins.ByPydantic):
            outline = outline_of_schema(reader.adapter.core_schema)
            return Reshaped(outline) if isinstance(reader, stand_ins.PydanticType) else outline
        if isinstance(reader, stand_ins.Rebuilt):
            if models.is_pydantic_dataclass(reader.kind):
                return outline_of_class(reader.kind)
            return self._class(annotation, reader.kind, reader.fields)
        either = AnyOf([self.of(part) for part in reader.parts])
        return Reshaped(either) if isinstance(reader, stand_ins.Reshaping) else either

    def _class(self, annotation: Any, kind: Any, fields: list[DeclaredField]) -> Outline:
        config = getattr(kind, "__struct_config__", None)
        tag = {}
        if config and config.tag is not None:
            is_text = isinstance(config.tag, str)
            tag[config.tag_field] = Scalar(frozenset([config.tag])) if is_text else SCALAR
        if issubclass(kind, tuple) or (config and config.array_like):
            self._classes.append((annotation, row := Row(names=[*tag, *(f.key for f in fields)])))
            row.places = [*tag.values(), *(self.of(field.annotation) for field in fields)]
            return row
        outline = Fields(lenient=models.is_lenient(getattr(kind, "__pydantic_config__", {})))
        self._classes.append((annotation, outline))
        outline.known = tag | {field.key: self.of(field.annotation) for field in fields}
        outline.required = [frozenset([field.key]) for field in fields if field.required]
        return outline
