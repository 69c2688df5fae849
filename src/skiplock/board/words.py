"""Formats numbers, times and values for the pages."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from skiplock.model.limits import Rate
from skiplock.model.retry import Retry
from skiplock.monitor.words import counted, per, relative, span

_DURATIONS = "timeout", "retention", "failed_retention"


def amount(number: float) -> str:
    """Format a number briefly, such as "12.3k"."""
    for size, letter, start in ((1e9, "B", 1e9), (1e6, "M", 999_500), (1e3, "k", 1e4)):
        if number >= start:
            return f"{number / size:.3g}{letter}"
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def stamp(moment: datetime | float, shape: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    when = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    return when.strftime(shape)


def when(moment: datetime | float, now: float) -> Markup:
    return Markup('<time title="{}">{}</time>').format(stamp(moment), relative(moment, now))


def pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def preview(value: Any) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)[:160]
    return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in value.items())[:160]


def setting(value: Any, name: str = "") -> str:
    if isinstance(value, Rate):
        return per(value)
    if isinstance(value, Retry):
        return f"{counted(value.attempts, 'attempt')}, the first wait {span(value.delay)}"
    if isinstance(value, Mapping):
        if value.keys() == {"*"}:
            return setting(value["*"])
        return ", ".join(f"{key}: {setting(each)}" for key, each in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return "for ever" if name.endswith("retention") else "none"
    if isinstance(value, tuple):
        return ", ".join(value)
    return span(value) if name in _DURATIONS else str(value)
