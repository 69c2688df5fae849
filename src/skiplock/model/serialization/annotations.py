"""Reading annotations: what an alias stands for, and which fields a class has."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from types import UnionType
from typing import (
    Annotated,
    Any,
    Final,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec


class DeclaredField(msgspec.Struct):
    name: str
    key: str  # Its name in JSON.
    annotation: Any
    required: bool
    default: Any = None
    factory: Callable[[], Any] | None = None


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (Union, UnionType)


def is_alias(annotation: Any) -> bool:
    # By name, since typing and typing_extensions each have this class.
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def meaning(annotation: Any) -> Any:
    """What an alias, a NewType, a TypeVar or Final stands for. Anything else is returned as is."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if is_alias(annotation):
        alias = origin or annotation
        return _filled(alias.__value__, dict(zip(alias.__type_params__, arguments, strict=False)))
    if isinstance(annotation, TypeVar):
        return annotation.__bound__ or Any
    if origin is Final:
        return arguments[0]
    return annotation if origin else getattr(annotation, "__supertype__", annotation)


def fields_of(annotation: Any) -> list[DeclaredField] | None:
    """The fields of a Struct, dataclass, attrs class, TypedDict or NamedTuple, or else None."""
    kind: Any = get_origin(annotation) or annotation
    if not isinstance(kind, type):
        return None
    if issubclass(kind, msgspec.Struct):
        read = _struct_fields
    elif dataclasses.is_dataclass(kind):
        read = _dataclass_fields
    elif hasattr(kind, "__attrs_attrs__"):
        read = _attrs_fields
    elif issubclass(kind, dict) and hasattr(kind, "__total__"):
        read = _typed_dict_fields
    elif issubclass(kind, tuple) and hasattr(kind, "_field_defaults"):
        read = _named_tuple_fields
    else:
        return None
    try:
        return read(kind, _hints(annotation))
    except (NameError, TypeError):
        return None  # msgspec reports this, if it needs the annotation that cannot be read.


def _struct_fields(kind: Any, hints: Mapping[str, Any]) -> list[DeclaredField]:
    return [
        DeclaredField(f.name, f.encode_name, hints[f.name], f.required, f.default)
        for f in msgspec.structs.fields(kind)
    ]


def _dataclass_fields(kind: Any, hints: Mapping[str, Any]) -> list[DeclaredField]:
    found = []
    for f in dataclasses.fields(kind):
        factory = None if f.default_factory is dataclasses.MISSING else f.default_factory
        required = f.default is dataclasses.MISSING and factory is None
        found.append(DeclaredField(f.name, f.name, hints[f.name], required, f.default, factory))
    return found


def _attrs_fields(kind: Any, hints: Mapping[str, Any]) -> list[DeclaredField]:
    found = []
    for f in kind.__attrs_attrs__:
        hint, factory = hints.get(f.name, f.type or Any), getattr(f.default, "factory", None)
        required = type(f.default).__name__ == "_Nothing"
        found.append(DeclaredField(f.name, f.name, hint, required, f.default, factory))
    return found


def _typed_dict_fields(kind: Any, hints: Mapping[str, Any]) -> list[DeclaredField]:
    found = []
    for name, hint in hints.items():
        inner, *metadata = get_args(hint) if get_origin(hint) is Annotated else [hint]
        required = name in kind.__required_keys__
        # __required_keys__ misses these two where annotations are postponed.
        if get_origin(inner) in (Required, NotRequired):
            required, inner = get_origin(inner) is Required, get_args(inner)[0]
        found.append(DeclaredField(name, name, annotated(inner, metadata), required))
    return found


def _named_tuple_fields(kind: Any, hints: Mapping[str, Any]) -> list[DeclaredField]:
    return [
        DeclaredField(name, name, hints.get(name, Any), name not in kind._field_defaults)
        for name in kind._fields
    ]


def annotated(annotation: Any, metadata: list[Any]) -> Any:
    return Annotated[(annotation, *metadata)] if metadata else annotation


def _hints(annotation: Any) -> dict[str, Any]:
    """The annotations of a class, with the type arguments of it and of its parents filled in."""
    kind = get_origin(annotation) or annotation
    parameters = {each.__name__: each for each in getattr(kind, "__type_params__", ())}
    hints = get_type_hints(kind, localns=parameters or None, include_extras=True)
    for parent in vars(kind).get("__orig_bases__", kind.__bases__):
        if isinstance(origin := get_origin(parent) or parent, type) and origin is not object:
            declared = get_type_hints(origin, include_extras=True) if get_args(parent) else {}
            for name, hint in _hints(parent).items():
                inherited = name not in inspect.get_annotations(kind)
                # A TypedDict copies its parents' annotations.
                if inherited or (issubclass(kind, dict) and hints[name] == declared.get(name)):
                    hints[name] = hint
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(annotation), strict=False))
    return {name: _filled(hint, given) for name, hint in hints.items()}


def _filled(annotation: Any, arguments: Mapping[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return arguments.get(annotation, annotation)
    if arguments and get_origin(annotation) and getattr(annotation, "__parameters__", ()):
        return annotation[tuple(arguments.get(each, each) for each in annotation.__parameters__)]
    return annotation
