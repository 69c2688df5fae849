"""Formats numbers, times and values for the pages."""

import json
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from skiplock.monitor.words import relative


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
