"""Queues as a table, and why their jobs wait."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rich.text import Text

from skiplock import InvalidOption, JobNotFound, Rate
from skiplock.cli.admin import words
from skiplock.cli.admin.arguments import JobId
from skiplock.cli.admin.output import line
from skiplock.cli.admin.table import Column, optional_number
from skiplock.cli.admin.words import figure, length
from skiplock.model.histogram import quantile
from skiplock.model.limits import LIMIT_CHECKS
from skiplock.monitor import Monitor, Query
from skiplock.monitor.monitor import QueueStatus
from skiplock.monitor.reasons import Reason
from skiplock.monitor.words import per
from skiplock.store.queues import StoredSettings

MOST_EXPLAINED = 20
# Seconds after which a wait that will end by itself is worth explaining.
LONG_WAIT = 10
# The kinds of reason that are shown however short the wait is, the most serious first.
_URGENT = "stuck", "overdue"

Holdups = dict[str, tuple[JobId, Reason]]


def find_holdups(monitor: Monitor, queues: Sequence[QueueStatus]) -> Holdups:
    """For the queues that have waited longest, find a job that is overdue or waiting, and why."""
    waiting = [
        q
        for q in queues
        if q.due or q.overdue or q.stats.diverged or (q.stats.running and not q.workers)
    ]
    waiting.sort(key=lambda each: (not each.overdue, -each.stats.oldest_wait))
    found = {}
    for queue in waiting[:MOST_EXPLAINED]:
        heads = sorted(_heads(monitor, queue), key=lambda head: _rank(head[1]))
        if heads and (heads[0][1].kind in _URGENT or queue.stats.oldest_wait > LONG_WAIT):
            found[queue.stats.name] = heads[0]
    return found


def _rank(reason: Reason) -> int:
    return _URGENT.index(reason.kind) if reason.kind in _URGENT else len(_URGENT)


def _heads(monitor: Monitor, queue: QueueStatus) -> Iterator[tuple[JobId, Reason]]:
    source = queue.stats.name if queue.is_external else None
    known = [(JobId(id, source), "overdue") for id in queue.overdue[:1]]
    if queue.first_diverged:
        known.append((JobId(queue.first_diverged), "stuck"))
    for named, kind in known:
        with suppress(JobNotFound, InvalidOption):
            if (reason := monitor.job(*named, most_records=0).reason) and reason.kind == kind:
                yield named, reason
    for state in ("ready", "blocked", *["running"] * (not queue.workers)):
        if not getattr(queue.stats, state):
            continue
        # The job may be gone by now, and plain SQL may have given its queue any name.
        with suppress(JobNotFound, InvalidOption):
            first = monitor.page(Query(state, queue.stats.name), count=10).jobs
            for job in [each for each in first if not each.is_parked][:1]:
                reason = monitor.job(job.id, job.source, most_records=0).reason
                if reason and reason.kind != "running":
                    yield JobId(job.id, job.source), reason


def explain(holdups: Holdups) -> Iterator[Text]:
    for name, (job, reason) in sorted(holdups.items(), key=lambda each: _rank(each[1][1])):
        behind = f" That is job {reason.behind}." * bool(reason.behind)
        yield line(f"{name}, job {job}: ", words.STYLES[reason.kind]) + line(reason.text + behind)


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
        f"{name.replace('_', ' ')} {describe_limit(value)}{' (override)' * (name in changed)}"
        for name, value in limits_of(settings).items()
    )


def describe_limit(value: object) -> str:
    if isinstance(value, Rate):
        return per(value)
    if isinstance(value, Mapping):
        each = (describe_limit(value[key]) + f" for {key}" * (key != "*") for key in value)
        return " and ".join(each)
    return {"True": "on", "False": "off", "None": "none"}.get(str(value), str(value))


def _name(queue: QueueStatus) -> Text:
    return line(queue.stats.name) + Text(" paused" * queue.stats.paused, "yellow")


def _workers(queue: QueueStatus) -> Text:
    return Text("0", "red") if queue.due and not queue.workers else figure(queue.workers)


def _errors(queue: QueueStatus) -> Text:
    return figure(queue.last_minute.failed + queue.last_minute.retried, "red")


_LISTED: list[Column[QueueStatus]] = [
    Column("QUEUE", _name),
    Column("BACKLOG", lambda q: figure(q.due), right=True),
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
