"""What holds up each queue, and what else is wrong with it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from skiplock.db.connection import StoreConnection
from skiplock.errors import DatabaseBusy, SchemaError
from skiplock.model.histogram import JobMetrics
from skiplock.model.sentinels import home_queue
from skiplock.model.tracebacks import fingerprint
from skiplock.model.validation import did_you_mean
from skiplock.monitor import series
from skiplock.monitor.diagnosis import heads, reasons
from skiplock.monitor.diagnosis.concern import GRACE, LONG_WAIT, Cause, Concern, Severity
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.diagnosis.reasons import Reason
from skiplock.monitor.durable import parked
from skiplock.monitor.shown import Censor
from skiplock.monitor.words import counted, settings, span
from skiplock.outcome import Expired
from skiplock.store.limits import limiters
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.queries import diagnosis, failures
from skiplock.store.source import STORE, Source
from skiplock.store.sources import stored_external

# Each takes a few reads. For other queues, only what needs no read is reported.
MOST_EXPLAINED = 20
LEAST_RETRIES = 10
EXPIRED_WITHIN = 600

_REMEDIES: dict[Cause, str] = {
    "no_worker": "Start a worker for the queue, or check the workers' --queue.",
    "workers_paused": "Resume a worker, or start another.",
    "unknown_task": "Deploy the task, or cancel its jobs.",
    "missing_code": "Or cancel the jobs.",
    "paused": "Resume the queue.",
}


async def concerns(
    db: StoreConnection, deployment: Deployment, censor: Censor, counted: Sequence[QueueStats]
) -> list[Concern]:
    recent, external = await series.recent(db), await stored_external(db)
    stats = {name: QueueStats(name) for name in (*deployment.settings, *recent)}
    stats |= {each.name: each for each in counted}
    found = await _set_aside(db, deployment, external, stats)
    waiting = [each for each in stats.values() if each.backlog]
    # A queue with no worker has a cause that needs no read.
    waiting.sort(key=lambda each: (not deployment.serving(each.name), -each.oldest_wait))
    for place, each in enumerate(waiting):
        if place < MOST_EXPLAINED:
            for source in {STORE, external.get(each.name, STORE)}:
                with suppress(*(SchemaError, DatabaseBusy) if source is not STORE else ()):
                    explained = await heads.explain(db, source, each, deployment, censor)
                    found += _holdups(each, source, explained)
        elif reason := reasons.unserved(each.name, None, deployment):
            found += _holdups(each, STORE, [(None, reason)])
    found += await _paused_limiters(db, found) if waiting else ()
    diverged = await parked.first_diverged(db) if any(e.diverged for e in counted) else {}
    expired = await failures.recent(db, fingerprint(Expired()), EXPIRED_WITHIN)
    for name, each in sorted(stats.items()):
        minute = recent.get(name) or JobMetrics()
        found += _troubled_jobs(each, deployment, diverged.get(name), name in external)
        found += _failing_jobs(each, deployment, minute, expired[name])
        found += _differences_from_code(each, deployment, minute)
    # A backlog that no worker serves has been reported with the same advice.
    unserved = {each.subject for each in found if each.cause in ("no_worker", "unknown_task")}
    return [e for e in found if not (e.cause == "undeclared_queue" and e.subject in unserved)]


async def _set_aside(
    db: StoreConnection,
    deployment: Deployment,
    external: Mapping[str, Source],
    stats: Mapping[str, QueueStats],
) -> list[Concern]:
    found = []
    for source in (STORE, *(external[n] for n in external if n in stats and stats[n].blocked)):
        with suppress(*(SchemaError, DatabaseBusy) if source is not STORE else ()):
            for need, count, first in await source.viewed(diagnosis.set_aside)(db):
                reason = reasons.missing_code(need, deployment)
                cause, text = reason.cause or "missing_code", f"{counted(count, 'job')} set aside."
                about = need.queue, f"{text} {reason.text}", _REMEDIES[cause]
                found.append(Concern("problem", cause, *about, first, source.name, is_stuck=True))
    return found


async def _paused_limiters(db: StoreConnection, reported: Sequence[Concern]) -> list[Concern]:
    """A limiter may hold jobs that are not at the front of any queue."""
    named = {each.limiter for each in reported if each.is_stuck}
    return [
        Concern("warning", "limiter", None, text, "Resume it.", limiter=name, is_stuck=True)
        for name, each in sorted((await limiters.read(db, None)).items())
        if each.paused and not each.paused_until and name not in named
        for text in [f"The limiter {name} is paused until resumed."]
    ]


def _holdups(
    stats: QueueStats, source: Source, explained: Sequence[tuple[int | None, Reason]]
) -> list[Concern]:
    """One concern for each cause that is worth reporting yet."""
    oldest = span(max(1, stats.oldest_wait))
    wait = f"{counted(stats.backlog, 'job')} waiting, the oldest for {oldest}."
    found: dict[Cause, Concern] = {}
    for job, reason in sorted(explained, key=lambda each: each[1].kind != "stuck"):
        cause = reason.cause or "turn"
        if cause in found or not (severity := _severity(stats, reason)):
            continue
        # Among other causes, this one says nothing.
        if cause == "turn" and any(other.cause != "turn" for _, other in explained):
            continue
        text = "Workers take its jobs in turn." if cause == "turn" else reason.text
        remedy = _REMEDIES.get(cause, "") if reason.kind == "stuck" else ""
        about = reason.behind or job, source.name, reason.limiter, reason.kind == "stuck"
        found[cause] = Concern(severity, cause, stats.name, f"{wait} {text}", remedy, *about)
    return list(found.values())


def _severity(stats: QueueStats, reason: Reason) -> Severity | None:
    if reason.kind != "stuck":
        is_due = reason.cause == "paused" or stats.oldest_wait > LONG_WAIT
        return "warning" if stats.is_behind else "notice" if is_due else None
    is_deploy = reason.cause in ("no_worker", "workers_paused") and stats.oldest_wait <= GRACE
    return "warning" if is_deploy or reason.cause in ("paused", "limiter") else "problem"


def _troubled_jobs(
    stats: QueueStats, deployment: Deployment, diverged: int | None, is_external: bool
) -> Iterator[Concern]:
    if diverged:
        text = f"{counted(stats.diverged, 'job')} diverged: a replay made other calls."
        remedy = "Deploy code that makes the recorded calls, or use `skiplock jobs resolve`."
        yield Concern("problem", "diverged", stats.name, text, remedy, diverged, is_stuck=True)
    if overdue := [
        (job, worker)
        for worker in deployment.workers
        for job in worker.jobs
        if job.overdue and job.queue == stats.name
    ]:
        job, worker = overdue[0]
        yield Concern(
            "warning",
            "overdue",
            stats.name,
            f"{counted(len(overdue), 'overdue job')}, still running past the timeout, such as "
            f"{job.task or 'a handler'} on the worker {worker.name}.",
            "Restart each worker's process, which `skiplock worker` does by itself once it has no "
            'other job. Give blocking calls their own timeouts, or use executor="process".',
            job.id,
            stats.name if is_external else None,
        )


def _failing_jobs(
    stats: QueueStats, deployment: Deployment, minute: JobMetrics, expired: int
) -> Iterator[Concern]:
    name, see = stats.name, "See `skiplock jobs failures`."
    if max(stats.retrying, minute.retried) >= max(LEAST_RETRIES, minute.completed):
        text = (
            f"{counted(stats.retrying, 'job')} waiting for a retry. In the last minute "
            f"{counted(minute.retried, 'attempt')} failed, and {minute.completed:,} completed."
        )
        yield Concern("warning", "retries", name, text, see)
    if expired:
        text = (
            f"{counted(expired, 'job')} expired while waiting, in the last {span(EXPIRED_WITHIN)}."
        )
        if reason := reasons.unserved(name, None, deployment):
            text += f" {reason.text}"
        yield Concern("warning", "expired", name, text, "Add workers, or raise `expires`.")
    elif minute.failed:
        text = f"{counted(minute.failed, 'job')} failed for good in the last minute."
        yield Concern("notice", "failures", name, text, see)
    if stats.dead_letters and not deployment.serving(name):
        text = f"{counted(stats.dead_letters, 'dead letter')} waiting to be redriven or deleted."
        yield Concern("notice", "dead_letters", name, text)


def _differences_from_code(
    stats: QueueStats, deployment: Deployment, minute: JobMetrics
) -> Iterator[Concern]:
    name, declared = stats.name, deployment.declared_queues
    if options := deployment.stale_options(name):
        text = f"No running worker declares these options, which still apply: {settings(options)}."
        remedy = "If no other code does either, remove them with `skiplock queues forget`."
        yield Concern("notice", "stale_declaration", name, text, remedy)
    has_jobs = stats.waiting + stats.running > stats.dead_letters or minute.completed
    is_known = home_queue(name) in declared or name in deployment.fetched
    if has_jobs and deployment.tasks and not (is_known or deployment.settings_of(name).overrides):
        hint = did_you_mean(name, declared)
        text = f"Jobs are sent to this queue, which no code declares.{hint}"
        yield Concern("warning" if hint else "notice", "undeclared_queue", name, text)
