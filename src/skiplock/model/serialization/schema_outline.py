"""The outline of what Pydantic decodes, from its core schema, which has every alias and hook."""

import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from skiplock.model.serialization import models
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

Schema = Mapping[str, Any]

_SCALARS = {
    *("none", "bool", "int", "float", "decimal", "str", "bytes", "enum", "uuid"),
    *("date", "time", "datetime", "timedelta", "url", "multi-host-url"),
}
_JSON_METHODS = "model_dump_json", "model_validate_json"


def outline_of_class(kind: Any) -> Outline:
    """Build the outline of a model or a Pydantic dataclass."""
    try:
        schema = dict(kind.__pydantic_core_schema__)
    except sys.modules["pydantic"].PydanticUserError:
        return ANYTHING  # It is not fully defined, so decoding will fail and say so.
    return outline_of_schema(schema)


def outline_of_schema(schema: Schema) -> Outline:
    return _SchemaOutlining().of(schema, lenient=False)


class _SchemaOutlining:
    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._references: dict[str, Outline] = {}

    def of(self, schema: Schema | None, *, lenient: bool) -> Outline:
        """`lenient` is whether the nearest enclosing class accepts unknown fields."""
        if schema is None:
            return ANYTHING
        if "config" in schema:
            lenient = models.is_lenient({"extra": schema["config"].get("extra_fields_behavior")})
        outline = self._unless_reshaped(schema, lenient)
        return Reshaped(outline) if _is_reshaped(schema) else outline

    def _unless_reshaped(self, schema: Schema, lenient: bool) -> Outline:
        def of(inner: Schema | None) -> Outline:
            return self.of(inner, lenient=lenient)

        match kind := schema["type"]:
            case "definitions":
                self._definitions |= {each["ref"]: each for each in schema["definitions"]}
                return of(schema["schema"])
            case "definition-ref":
                if (name := schema["schema_ref"]) not in self._references:
                    self._references[name] = reference = AnyOf()
                    reference.members.append(of(self._definitions.get(name)))
                return self._references[name]
            case "model" | "dataclass" | "default" | "custom-error":
                return of(schema["schema"])
            case "function-after" | "function-before" | "function-wrap":
                return of(schema["schema"])
            case "json-or-python":
                return of(schema["json_schema"])
            case "lax-or-strict":
                return of(schema["lax_schema"])
            case "call":
                return of(schema["arguments_schema"])
            case "model-fields" | "typed-dict" | "dataclass-args":
                return self._fields(schema, lenient)
            case "named-tuple" | "arguments":  # The second is a NamedTuple in older versions.
                fields = schema.get("fields") or schema.get("arguments_schema", [])
                known = {field["name"]: of(field["schema"]) for field in fields}
                return AnyOf([Row(list(known.values()), list(known)), Fields(known)])
            case "nullable":
                return AnyOf([of(schema["schema"]), SCALAR])
            case "union":
                return AnyOf([of(c[0] if isinstance(c, tuple) else c) for c in schema["choices"]])
            case "tagged-union":
                choices = {id(c): c for c in schema["choices"].values() if isinstance(c, Mapping)}
                either = AnyOf([of(each) for each in choices.values()])
                # A function may choose by a key that is not a field.
                return Reshaped(either) if callable(schema["discriminator"]) else either
            case "list" | "set" | "frozenset" | "deque" | "generator":
                return Items(of(schema.get("items_schema")))
            case "dict" | "ordered-dict":
                return Entries(of(schema.get("values_schema")))
            case "tuple":
                places = [of(each) for each in schema["items_schema"]]
                fixed = schema.get("variadic_item_index") is None
                return Row(places) if fixed else Items(AnyOf(places))
            case "chain":
                return of(schema["steps"][0])
            case "literal":
                values = [v.value if isinstance(v, Enum) else v for v in schema["expected"]]
                return Scalar(frozenset(values)) if {*map(type, values)} == {str} else SCALAR
        return SCALAR if kind in _SCALARS else ANYTHING

    def _fields(self, schema: Schema, lenient: bool) -> Outline:
        fields = schema["fields"]
        named = fields.items() if isinstance(fields, dict) else [(f["name"], f) for f in fields]
        by_key: dict[str, list[Outline]] = {}
        outline = Fields(lenient=lenient or schema.get("extra_behavior") == "allow")
        for name, field in named:
            value = self.of(field["schema"], lenient=lenient)
            paths = [[name], *_alias_paths(field)]
            for key, *deeper in paths:
                by_key.setdefault(key, []).append(ANYTHING if deeper else value)
            if field.get("required", True) and field["schema"]["type"] != "default":
                outline.required.append(frozenset(path[0] for path in paths))
        for computed in schema.get("computed_fields") or ():
            for key in filter(None, (computed["property_name"], computed.get("alias"))):
                by_key.setdefault(key, []).append(ANYTHING)
        for key, values in by_key.items():
            first, *others = dict.fromkeys(values)
            outline.known[key] = AnyOf([first, *others]) if others else first
        return outline


def _alias_paths(field: Schema) -> Iterator[list[Any]]:
    """An alias is a key, a path, or a list of paths. The model may write what it does not read."""
    for alias in filter(None, (field.get("validation_alias"), field.get("serialization_alias"))):
        if isinstance(alias, str):
            yield [alias]
        else:
            yield from alias if isinstance(alias[0], list) else [alias]


def _is_reshaped(schema: Schema) -> bool:
    """Whether the application's code gets this JSON before the schema does, or writes it."""
    before = schema["type"] in ("function-before", "function-wrap")
    if before and _is_applications(schema["function"]["function"]):
        return True
    if _is_applications(schema.get("serialization", {}).get("function")):
        return True
    if schema["type"] != "model":
        return False
    methods = (getattr(schema["cls"], name) for name in _JSON_METHODS)
    return bool(schema.get("custom_init")) or any(map(_is_applications, methods))


def _is_applications(function: Any) -> bool:
    """Pydantic has functions of its own for some containers, and these keep every key."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return function is not None and not module.startswith("pydantic.")
