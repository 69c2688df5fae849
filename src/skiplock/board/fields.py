"""Parses the parameters of a URL or a form."""

import re
from collections import defaultdict
from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import QueryParams

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.monitor import Query
from skiplock.monitor.query import MULTI_VALUED, Texts
from skiplock.store.queries.filters import TIMES, values_of

# The URL parameter that gives a job's source.
SOURCE = "pgmq"
# The parameters that filter jobs, other than by id.
FILTERS = [each.name for each in fields(Query) if each.name not in ("ids", "source")]
# The parameters that say what to do to what, and where to go afterwards.
OF_CHANGE = ["change", "all", "job", *FILTERS, "do", "id", "name", "worker", "back"]


def texts(given: QueryParams, name: str) -> Texts:
    """Read a parameter that may be repeated. Skip blank values, which a form also sends."""
    values = tuple(dict.fromkeys(filter(None, map(str.strip, given.getlist(name)))))
    return values if len(values) > 1 else next(iter(values), None)


def text(given: QueryParams, name: str) -> str | None:
    if isinstance(value := texts(given, name), tuple):
        raise InvalidOption(f"{name} takes one value, and got {len(value)}. Give it once.")
    return value


def required(given: QueryParams, name: str) -> str:
    if not (value := text(given, name)):
        raise InvalidOption(f"The {name} is missing.")
    return value


def integer(given: QueryParams, name: str) -> int | None:
    return _whole(name, value) if (value := text(given, name)) else None


def required_integer(given: QueryParams, name: str) -> int:
    return _whole(name, required(given, name))


def _whole(name: str, value: str) -> int:
    if not re.fullmatch("-?[0-9]{1,18}", value):
        raise validation.refuse(name.replace("_", " "), "a whole number", value)
    return int(value)


def job_id(value: Texts) -> int | None:
    """Return the id that a searched text could be."""
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value) else None


def _moment(given: QueryParams, name: str) -> datetime | None:
    value = text(given, name)
    try:
        moment = datetime.fromisoformat(value) if value else None
    except ValueError:
        raise validation.refuse(name, "a time such as 2030-01-31T08:00", value) from None
    # The form says that its times are in UTC.
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


def query(given: QueryParams) -> Query:
    values: dict[str, Any] = {name: texts(given, name) for name in MULTI_VALUED}
    values |= {name: _moment(given, name) for name in TIMES}
    values |= {name: bool(text(given, name)) for name in ("dead_letters", "no_task", "no_letter")}
    workflows = values_of(texts(given, "workflow"))
    values["workflow"] = tuple(_whole("workflow", each) for each in workflows) or None
    return Query(**values)


def typed_filters(given: QueryParams) -> dict[str, Texts]:
    """Return the filters without checking them, to fill in a form that was refused."""
    typed = {name: texts(given, name) for name in FILTERS}
    return typed | {name: given.get(name) for name in TIMES}


def chosen(given: QueryParams) -> list[Query]:
    """Return the jobs to change: all that match the filter, or only the selected matches."""
    for name, value in given.multi_items():
        if name in FILTERS and not value.strip():
            raise InvalidOption(f"The filter by {name} is blank. Give it a value, or leave it out.")
    if text(given, "all"):
        return [query(given)]
    ids: dict[str | None, list[int]] = defaultdict(list)
    for value in given.getlist("job"):
        if not (found := re.fullmatch("([0-9]{1,18})(?::(.+))?", value)):
            raise validation.refuse("job", "an id", value)
        ids[found[2]].append(int(found[1]))
    if not ids:
        raise InvalidOption("No job is selected.")
    return [replace(query(given), ids=tuple(each), source=name) for name, each in ids.items()]
