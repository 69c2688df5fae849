"""Whether the JSON of a type's values is free of any order that may differ between processes."""

import datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin, is_typeddict
from uuid import UUID

from skiplock.model.serialization import models
from skiplock.model.serialization.annotations import fields_of, is_union, meaning

_TIMES = datetime.date, datetime.time, datetime.timedelta
_SCALARS = (type(None), int, float, str, bytes, Decimal, UUID, Enum, *_TIMES)


def has_fixed_order(annotation: Any) -> bool:
    """False if a value may hold a set or a dict, or if that is not known."""
    pending, seen = [annotation], []
    while pending:
        if (each := pending.pop()) not in seen:
            seen.append(each)
            if (parts := _parts(each)) is None:
                return False
            pending += parts
    return True


def _parts(kind: Any) -> list[Any] | None:
    origin, arguments = get_origin(kind), [each for each in get_args(kind) if each is not ...]
    if (meant := meaning(kind)) is not kind:
        return [meant]
    if origin is Annotated:
        return arguments[:1]
    if is_union(kind) or origin in (list, tuple):
        return arguments or None
    if kind is None or origin is Literal or (isinstance(kind, type) and issubclass(kind, _SCALARS)):
        return []
    if models.is_model(kind):
        has_extras = kind.model_config.get("extra") == "allow"
        return None if has_extras else [field.annotation for field in kind.model_fields.values()]
    fields = None if is_typeddict(origin or kind) else fields_of(kind)
    return None if fields is None else [field.annotation for field in fields]
