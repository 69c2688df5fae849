"""Finding work that has not been done in a handler's result, such as a call or a coroutine."""

from collections import deque
from collections.abc import ValuesView
from dataclasses import fields, is_dataclass
from types import AsyncGeneratorType, CoroutineType, GeneratorType

from skiplock.model.call import Batch, Call
from skiplock.model.serialization import Placeholder

_WORK = Placeholder, Call, Batch, CoroutineType, GeneratorType, AsyncGeneratorType, map
_CONTAINERS = list, tuple, set, frozenset, deque, ValuesView


def undone_work(result: object) -> object:
    """Return the first such value at any depth, or None. Lazy collections are not read."""
    pending, seen = [result], set()
    while pending:
        if isinstance(value := pending.pop(), _WORK):
            return value
        if id(value) in seen:
            continue
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, _CONTAINERS):
            pending += value
        elif is_dataclass(value):
            pending += [getattr(value, each.name, None) for each in fields(value)]
        else:
            continue
        seen.add(id(value))
    return None
