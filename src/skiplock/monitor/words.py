"""Formats counts, sizes, times, rates, pauses and missing handlers for people to read."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from skiplock.model.limits import Rate
from skiplock.model.retry import Retry
from skiplock.model.sentinels import MissingHandler
from skiplock.store.activity import ActivityEntry


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" * (len(items) > most)
    return ", ".join(items[:most]) + more


def size(length: float) -> str:
    return f"{length / 2**20:,.1f} MiB"


def span(seconds: float) -> str:
    """Format a duration, such as "1.5 min"."""
    if seconds < 0.0001:
        return "<0.1 ms"
    if seconds < 1:
        return f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"
    for unit, size, most in (("s", 1, 100), ("min", 60, 100), ("h", 3600, 48)):
        if (count := seconds / size) < most:
            return f"{count:.{int(count < 10)}f}".removesuffix(".0") + f" {unit}"
    return f"{seconds / 86400:,.0f} days"


def period(seconds: float) -> str:
    """Format a duration that somebody has chosen, so with no rounding."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size and seconds % size == 0:
            return f"{seconds // size:,.0f} {unit}"
    return f"{seconds:,.15g} s" if seconds >= 1 else f"{seconds * 1000:.15g} ms"


def per(rate: Rate) -> str:
    return f"{rate.count:,} per {period(rate.per)}"


def preview(value: Any) -> str:
    """A job's data on one line."""
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in value.items())


def setting(value: Any, name: str = "") -> str:
    """The value of one of a queue's options."""
    if isinstance(value, Rate):
        return per(value)
    if isinstance(value, Retry):
        return f"{counted(value.attempts, 'attempt')}, the first wait {period(value.delay)}"
    if isinstance(value, Mapping):
        return " and ".join(setting(value[key]) + f" for {key}" * (key != "*") for key in value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None:
        return "for ever" if name.endswith("retention") else "none"
    if isinstance(value, tuple):
        return ", ".join(value)
    return period(value) if name in ("timeout", "retention", "failed_retention") else str(value)


def settings(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{k.replace('_', ' ')} {setting(v, k)}" for k, v in options.items())


def cost(amount: float) -> str:
    return f"{amount:,.6f}".rstrip("0").removesuffix(".")


def limiter_key(name: str, key: str | None) -> str:
    return f'key "{key}" of the limiter {name}' if key else f"limiter {name}"


def pause_end(until: datetime | float | None, now: float) -> str:
    """Say for how long a pause goes on. One with no end has None or infinity."""
    end = until.timestamp() if isinstance(until, datetime) else until or math.inf
    return "until resumed" if math.isinf(end) else f"for another {span(max(1, end - now))}"


def paused(subject: str, seconds: float | None, until: float, now: float) -> str:
    """Report a pause that was asked to last for `seconds`, and lasts until `until`."""
    if seconds is not None and until > now + seconds + 1:
        return f"The longer pause of {subject} stays, {pause_end(until, now)}."
    return (
        f"Paused {subject}{f' for {period(seconds)}' if seconds else ''}. Its running jobs go on."
    )


def lacking(need: MissingHandler) -> str:
    code = f"the task {need.task}" if need.task else "a handler"
    if need.refused_by:
        return f"a release of {code} that takes `{need.field}`"
    return f"the codec or key {need.codec}" if need.codec else code


def relative(moment: datetime | float, now: float) -> str:
    ahead = (moment.timestamp() if isinstance(moment, datetime) else moment) - now
    words = span(max(1, round(abs(ahead))))
    return "now" if abs(ahead) < 1 else f"in {words}" if ahead > 0 else f"{words} ago"


def instant(moment: datetime, now: float) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z} ({relative(moment, now)})"


def outcome_of(entry: ActivityEntry) -> str:
    jobs = f" Ids: {listed(list(map(str, entry.jobs)), 10)}." if entry.rescued else ""
    return (entry.outcome or "It is under way, or its process ended first.") + jobs


def rescue(entry: ActivityEntry) -> str:
    """What a rescue meant for one of its jobs."""
    return f"Rescued from {entry.actor}, which was found dead. The job may have started there."
