"""Jobs as the `TaskResult`s of `django.tasks`."""

import hashlib
import hmac
from dataclasses import fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.utils import timezone
from django.utils.encoding import force_bytes

from skiplock import Fail, Handle, Job, State
from skiplock.integrations.django.project import client
from skiplock.integrations.django.tasks_api import TasksApi
from skiplock.model.serialization import ANY

if TYPE_CHECKING:
    from django.tasks import Task, TaskResult

# After a rollback, SQLite reuses the job's id. This header distinguishes the two jobs.
NONCE = "django-nonce"
# The times that the enqueue's result had, so that a result that is read later is equal to it.
ENQUEUED_AT, RUN_AFTER = "django-enqueued-at", "django-run-after"
# Nothing records which worker ran an attempt, so only that worker knows its name.
UNKNOWN_WORKER = "unknown"

_STATUSES: dict[State, str] = {
    "running": "RUNNING",
    "completed": "SUCCESSFUL",
    "failed": "FAILED",
    "cancelled": "FAILED",
}
_CANCELLED = "skiplock.errors.JobCancelled", "The job was cancelled."


class ResultTypeError(Fail, TypeError):
    """A return value is of a type that JSON cannot hold. Its `TaskError` names `TypeError`."""


class ResultValueError(Fail, ValueError):
    """A return value is not valid in JSON, as NaN is not. Its `TaskError` names `ValueError`."""


# The classes that Django's own backends report.
_REPORTED_AS = {
    f"{__name__}.ResultTypeError": "builtins.TypeError",
    f"{__name__}.ResultValueError": "builtins.ValueError",
}


def result_id(job_id: int, queue: str, name: str | None, nonce: str, secret: object = None) -> str:
    """Sign the job's id. Sites put result ids in URLs, so they must not be guessable."""
    # An external source has its own sequence of ids.
    place = f"-{queue}" if queue in client.sources.external else ""
    mac = _mac(secret or settings.SECRET_KEY).copy()
    mac.update(f"{job_id} {name} {nonce}{place}".encode())
    return f"{job_id}-{mac.hexdigest()}{place}"


def handle_of(given: str) -> Handle[Any]:
    number, _, queue, *_ = *given.split("-", 2), ""
    return Handle(client, int(number), ANY, client.sources.of(queue))


@lru_cache(maxsize=8)
def _mac(secret: object) -> hashlib.blake2b:
    key = hashlib.sha256(b"skiplock result id " + force_bytes(secret)).digest()
    return hashlib.blake2b(key=key, digest_size=16)


def is_id_of(job: Job[Any], given: str) -> bool:
    nonce = job.headers.get(NONCE, "")
    return any(
        hmac.compare_digest(given, result_id(job.id, job.queue, job.task, nonce, secret))
        for secret in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    )


def result_of(
    api: TasksApi, task: "Task[..., Any]", job: Job[Any], backend: str, worker: str = UNKNOWN_WORKER
) -> "TaskResult[Any, Any]":
    state, errors, data = job.state, job.errors, job.data
    headers = job.headers if job._record.headers else {}
    workers = [UNKNOWN_WORKER] * len(errors)
    if state in ("running", "completed"):
        workers.append(worker)
    elif workers:
        workers[-1] = worker
    failures = [(f"{each.module}.{each.type}", each.traceback) for each in errors]
    if state == "cancelled":
        failures.append(_CANCELLED)
    enqueued_at = _time_in(headers.get(ENQUEUED_AT)) or job.created_at

    def since_enqueue(moment: datetime | None) -> Any:
        """The caller's clock may be ahead of the database's."""
        return moment and local(max(moment, enqueued_at))

    latest = job.started_at if workers else None
    result: TaskResult[..., Any] = api.TaskResult(
        task=_placed(task, backend, job, _time_in(headers.get(RUN_AFTER))),
        id=result_id(job.id, job.queue, job.task, headers.get(NONCE, "")),
        status=api.TaskResultStatus(_STATUSES.get(state, "READY")),
        enqueued_at=local(enqueued_at),
        # Only the latest start is kept. The first attempt had begun by the time that it failed.
        started_at=since_enqueue(min(errors[0].at, latest) if errors and latest else latest),
        last_attempted_at=since_enqueue(latest),
        finished_at=since_enqueue(job.finished_at),
        args=data["args"],
        kwargs=data["kwargs"],
        backend=backend,
        errors=[
            api.TaskError(exception_class_path=_REPORTED_AS.get(path, path), traceback=text)
            for path, text in failures
        ],
        worker_ids=workers,
    )
    if state == "completed":
        object.__setattr__(result, "_return_value", job.result)
    return result


def local(moment: datetime) -> datetime:
    return moment if settings.USE_TZ else timezone.make_naive(moment)


def _time_in(header: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(header).astimezone(UTC) if header else None
    except ValueError:  # Any caller can set any header.
        return None


def _placed(
    task: "Task[..., Any]", backend: str, job: Job[Any], run_after: datetime | None
) -> "Task[..., Any]":
    """Copy the task as it was enqueued. `using` would check it against the current settings."""
    record = job._record
    # A retry and an edit move `run_at`, and a job from `prepare` has no header.
    is_deferred = record.run_at > record.created_at + 0.01 and not record.failures
    if is_deferred and not (run_after and abs(run_after.timestamp() - record.run_at) < 0.01):
        run_after = job.run_at
    place = {"backend": backend, "queue_name": record.queue, "priority": record.priority}
    if not run_after and (task.backend, task.queue_name, task.priority) == tuple(place.values()):
        return task
    place["run_after"] = run_after and local(run_after)
    placed = object.__new__(type(task))
    for field in fields(task):
        object.__setattr__(placed, field.name, place.get(field.name, getattr(task, field.name)))
    return placed
