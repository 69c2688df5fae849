"""Formats counts, sizes, times, rates, pauses and missing handlers for people to read."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from skiplock.client.handle import Handle
from skiplock.client.workflow import Workflow
from skiplock.model.limits import Rate
from skiplock.model.sentinels import MissingHandler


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


def per(rate: Rate) -> str:
    return f"{rate.count:,} per {span(rate.per)}"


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
    return f"Paused {subject}{f' for {span(seconds)}' if seconds else ''}. Its running jobs go on."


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


def cancelled_workflow(id: int, *, was_running: bool, cleanup: bool) -> str:
    if not was_running:
        return f"Workflow {id} had already ended."
    steps = "Any clean-up steps still run." if cleanup else "No clean-up step will run."
    return f"Cancelled workflow {id}. {steps}"


def ran_now(name: str, made: Handle[Any] | Workflow[Any], shown: object) -> str:
    if isinstance(made, Workflow):
        return f"Enqueued workflow {made.id} for {name}."
    if not made.created:
        return f"Job {shown} holds the unique key of {name}, so none was added."
    return f"Enqueued job {shown} for {name}."
