"""Formats the details of one job, as text or as JSON."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict, astuple
from rich.text import Text

from skiplock import AttemptError
from skiplock.cli.admin import activity, timeline, words
from skiplock.cli.admin.arguments import JobId
from skiplock.cli.admin.output import line
from skiplock.cli.admin.sections import as_text, indented, section, values_json
from skiplock.model.job_log import StoredLog
from skiplock.monitor.monitor import JobStatus
from skiplock.monitor.shown import Shown, ShownUse, Value
from skiplock.monitor.words import cost, counted, relative, rescue, span
from skiplock.store.activity import ActivityEntry

_PLAIN_KEYS = """queue task state attempt priority group created_at run_at started_at
    finished_at expires_at headers errors schedule workflow original dead_letter limiters"""
_LEVELS = {"DEBUG": "dim", "INFO": "", "WARNING": "yellow"}


def job_json(job: Shown) -> dict[str, Any]:
    progress = job.progress and dict(zip(("done", "total", "message"), job.progress, strict=True))
    return {
        **JobId(job.id, job.source).as_json(),
        **{name: getattr(job, name) for name in _PLAIN_KEYS.split()},
        **values_json(data=job.data, result=job.result),
        "progress": progress,
    }


def status_json(status: JobStatus) -> dict[str, Any]:
    logs = [
        {"attempt": page.attempt, **asdict(each), "at": datetime.fromtimestamp(each.at, UTC)}
        for page in status.job.logs
        for each in page.lines
    ]
    more: dict[str, Any] = {"why": status.reason and status.reason._asdict(), "logs": logs}
    rescues = [activity.as_json_object(each) | {"jobs": [status.job.id]} for each in status.rescues]
    more |= {"letter": status.letter, "rescues": rescues}
    return job_json(status.job) | more | timeline.as_json(status.timeline)


def progress_of(job: Shown) -> str | None:
    if not job.progress:
        return None
    done, total, message = job.progress
    share = f" of {total:,.15g} ({done / total:.0%})" if total else ""
    return f"{done:,.15g}{share}{f', {message}' if message else ''}"


def describe(status: JobStatus, now: float) -> Iterator[Text]:
    job, reason = status.job, status.reason
    title = line(f"Job {JobId(job.id, job.source)}  {job.task or job.queue}  ", "bold")
    yield title + words.state(job.state)
    if reason:
        behind = f" That is job {reason.behind}." * bool(reason.behind and reason.limiter)
        yield line(reason.text + behind, words.STYLES[reason.kind])
    elif job.state == "failed" and job.errors:
        yield line(job.errors[-1], "red")
    yield Text()
    for name, value in _facts(status, now).items():
        if value:
            yield Text.assemble((f"{name:<13}", "dim"), line(value))
    for use in job.limiters:
        yield Text.assemble((f"{'Limiter':<13}", "dim"), line(_use(use)))
    yield from section("Arguments" if job.task else "Data", as_text(job.data, 2))
    if job.headers:
        yield from section("Headers", as_text(Value(job.headers), 2))
    if job.state == "completed":
        yield from section("Result", as_text(job.result, 2))
    yield from timeline.describe(job.id, status.timeline, now)
    yield from _attempts(job, status.rescues)


def _facts(status: JobStatus, now: float) -> dict[str, object]:
    def when(moment: datetime | None) -> str | None:
        return f"{words.stamp(moment)} ({relative(moment, now)})" if moment else None

    job = status.job
    start, first = job.started_at, job.original
    letter = f"job {status.letter}" if status.letter else "deleted or handled"
    end = now if job.state == "running" else job.finished_at and job.finished_at.timestamp()
    return {
        "Queue": job.queue,
        "Attempt": job.attempt,
        "Priority": job.priority,
        "Group": job.group,
        "Schedule": job.schedule,
        "Workflow": job.workflow,
        "Stands for": first and f"job {first.id}, {first.task or 'data'} in {first.queue}",
        "Dead letter": job.dead_letter and f"in {job.dead_letter}: {letter}",
        "Enqueued": when(job.created_at),
        "Due": when(job.run_at),
        "Started": when(start),
        "Ended": when(job.finished_at),
        "Ran for": start and end and span(max(0, end - start.timestamp())),
        "Expires": when(job.expires_at),
        "Progress": progress_of(job),
    }


def _use(use: ShownUse) -> str:
    key = f', key "{use.key}"' if use.key else ""
    return f"{use.limiter}{key}, cost {cost(use.cost)}"


def _attempts(job: Shown, rescues: Sequence[ActivityEntry]) -> Iterator[Text]:
    """Yield logs and errors in order of time, since a manual retry restarts the attempt count."""
    events: list[tuple[float, Iterator[Text]]] = [
        *((page.lines[0].at, _log(page)) for page in job.logs if page.lines),
        *((error.at.timestamp(), _error(error)) for error in job.errors),
        *((entry.at, _rescue(entry)) for entry in rescues),
    ]
    for _, lines in sorted(events, key=lambda event: event[0]):
        yield from lines


def _rescue(entry: ActivityEntry) -> Iterator[Text]:
    title = f"Its claim was lost at {words.stamp(datetime.fromtimestamp(entry.at, UTC))}"
    return section(title, rescue(entry), "yellow")


def _error(error: AttemptError) -> Iterator[Text]:
    took = f", after {span(error.took)}" * bool(error.took)
    title = f"Attempt {error.attempt} failed at {words.stamp(error.at)}{took}"
    yield from section(title, error.traceback or str(error), "red")
    if error.fingerprint:
        yield from indented(f"Others like it: --error {error.fingerprint}", "dim")


def _log(page: StoredLog) -> Iterator[Text]:
    dropped = f"({counted(page.dropped, 'earlier line')} not kept)" * bool(page.dropped)
    yield from section(f"Log of attempt {page.attempt}", dropped)
    for at, level, logger, text in map(astuple, page.lines):
        time = datetime.fromtimestamp(at, UTC).astimezone().time().isoformat("milliseconds")
        entry = f"{time} {level:<7} {logger}: {text}".replace("\n", "\n    ")
        yield from indented(entry, _LEVELS.get(level, "red"))
