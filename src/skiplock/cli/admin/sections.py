"""Formats a job's own values and texts, for the sections of `skiplock jobs show`."""

import json
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from skiplock.cli.admin.output import line
from skiplock.monitor.shown import Value

_WITHHELD = {
    "encrypted": "(encrypted)",
    "large": "(too large to list)",
    "unreadable": "(not JSON)",
    "unstored": "(not stored: the function needs a return annotation)",
}


def as_text(value: Value, indent: int | None = None) -> str:
    if value.withheld:
        return _WITHHELD[value.withheld]
    return json.dumps(value.json, indent=indent, ensure_ascii=False)


def values_json(**values: Value | None) -> dict[str, Any]:
    withheld = {name: value.withheld for name, value in values.items() if value and value.withheld}
    return {name: value and value.json for name, value in values.items()} | {"withheld": withheld}


def section(title: str, body: str = "", style: str = "") -> Iterator[Text]:
    yield Text()
    yield line(title, f"bold {style}")
    yield from indented(body)


def indented(text: str, style: str = "", depth: int = 1) -> Iterator[Text]:
    """Indent a job's own text, so that it cannot be mistaken for the command's output."""
    return (line("  " * depth + each, style) for each in text.rstrip("\n").split("\n") if text)
