"""Queues as a table, and why their jobs wait."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rich.text import Text

from skiplock import InvalidOption
from skiplock.cli.admin import words
from skiplock.cli.admin.arguments import JobId
from skiplock.cli.admin.output import line
from skiplock.cli.admin.table import Column, optional_number
from skiplock.cli.admin.words import figure, length
from skiplock.model.histogram import quantile
from skiplock.model.limits import LIMIT_CHECKS
from skiplock.monitor.diagnosis import Concern
from skiplock.monitor.monitor import QueueStatus
from skiplock.monitor.words import setting
from skiplock.store.queues import StoredSettings


def explain(concerns: Sequence[Concern]) -> Iterator[Text]:
    for each in concerns:
        job = f", job {JobId(each.job, each.source)}" if each.job else ""
        subject = f"schedule {each.subject}" if each.cause == "schedule" else each.subject
        heading = f"{subject or each.limiter or 'workers'}{job}: "
        yield line(heading, words.STYLES[each.severity]) + line(each.text)


def limits_of(settings: StoredSettings) -> dict[str, Any]:
    """Return the limits that apply. Limits that cannot be read are reported as a holdup."""
    with suppress(InvalidOption):
        return {name: value for name, value in settings.options().items() if name in LIMIT_CHECKS}
    return {}


def overridden(settings: StoredSettings) -> list[str]:
    with suppress(InvalidOption):
        return sorted(StoredSettings(overrides=settings.overrides).options())
    return []


def describe_limits(settings: StoredSettings) -> str:
    changed = overridden(settings)
    return ", ".join(
        f"{name.replace('_', ' ')} {setting(value)}{' (override)' * (name in changed)}"
        for name, value in limits_of(settings).items()
    )


def _name(queue: QueueStatus) -> Text:
    return line(queue.stats.name) + Text(" paused" * queue.stats.paused, "yellow")


def _workers(queue: QueueStatus) -> Text:
    return Text("0", "red") if queue.stats.backlog and not queue.workers else figure(queue.workers)


def _errors(queue: QueueStatus) -> Text:
    return figure(queue.last_minute.failed + queue.last_minute.retried, "red")


_LISTED: list[Column[QueueStatus]] = [
    Column("QUEUE", _name),
    Column("BACKLOG", lambda q: figure(q.stats.backlog), right=True),
    Column("READY", lambda q: figure(q.stats.ready), right=True),
    Column("BLOCKED", lambda q: figure(q.stats.blocked, "yellow"), right=True),
    optional_number("SCHEDULED", lambda q: figure(q.stats.scheduled)),
    Column("RUNNING", lambda q: figure(q.stats.running, "cyan"), right=True),
    optional_number("FAILED", lambda q: figure(q.stats.failed, "red")),
    Column("OLDEST", lambda q: length(q.stats.oldest_wait), right=True),
    optional_number("WORKERS", _workers),
    optional_number("DONE/MIN", lambda q: figure(q.last_minute.completed)),
    optional_number("ERR/MIN", _errors),
    optional_number("WAIT P95", lambda q: length(quantile(q.last_minute.waits, 0.95))),
    optional_number("RUN P95", lambda q: length(quantile(q.last_minute.runs, 0.95))),
    Column("LIMITS", lambda q: describe_limits(q.settings), least=24, otherwise="dropped"),
]


def columns(titles: str) -> list[Column[QueueStatus]]:
    by_title = {column.title: column for column in _LISTED}
    return [by_title[title] for title in titles.split(", ")]
