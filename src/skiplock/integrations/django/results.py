"""Jobs as the `TaskResult`s of `django.tasks`."""

import hashlib
import hmac
from dataclasses import fields
from datetime import datetime
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.encoding import force_bytes

from skiplock import Handle, Job, State
from skiplock.integrations.django.project import client
from skiplock.model.serialization import ANY

# After a rollback, SQLite reuses the job's id. This header distinguishes the two jobs.
NONCE = "django-nonce"
# Nothing records which worker ran an attempt, so only that worker knows its name.
UNKNOWN_WORKER = "unknown"

_STATUSES: dict[State, TaskResultStatus] = {
    "running": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}
_CANCELLED = TaskError(
    exception_class_path="skiplock.errors.JobCancelled", traceback="The job was cancelled."
)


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
    task: "Task[..., Any]", job: Job[Any], backend: str, worker: str = UNKNOWN_WORKER
) -> "TaskResult[Any, Any]":
    state, errors, data = job.state, job.errors, job.data
    workers = [UNKNOWN_WORKER] * len(errors)
    if state in ("running", "completed"):
        workers.append(worker)
    elif workers:
        workers[-1] = worker
    failures = [
        TaskError(exception_class_path=f"{each.module}.{each.type}", traceback=each.traceback)
        for each in errors
    ]
    latest = _local(job.started_at) if workers else None
    nonce = job.headers.get(NONCE, "") if job._record.headers else ""
    result: TaskResult[..., Any] = TaskResult(
        task=_placed(task, backend, job),
        id=result_id(job.id, job.queue, job.task, nonce),
        status=_STATUSES.get(state, TaskResultStatus.READY),
        enqueued_at=_local(job.created_at),
        # Only the latest start is kept. The first attempt had begun by the time that it failed.
        started_at=min(_local(errors[0].at), latest) if errors and latest else latest,
        last_attempted_at=latest,
        finished_at=_local(job.finished_at),
        args=data["args"],
        kwargs=data["kwargs"],
        backend=backend,
        errors=[*failures, _CANCELLED] if state == "cancelled" else failures,
        worker_ids=workers,
    )
    if state == "completed":
        object.__setattr__(result, "_return_value", job.result)
    return result


def _local(moment: datetime | None) -> Any:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _placed(task: "Task[..., Any]", backend: str, job: Job[Any]) -> "Task[..., Any]":
    """Copy the task as it was enqueued. `using` would check it against the current settings."""
    record = job._record
    deferred = record.run_at > record.created_at + 0.01 and not record.failures
    place = {"backend": backend, "queue_name": record.queue, "priority": record.priority}
    if not deferred and (task.backend, task.queue_name, task.priority) == tuple(place.values()):
        return task
    place["run_after"] = _local(job.run_at) if deferred else None
    placed = object.__new__(type(task))
    for field in fields(task):
        object.__setattr__(placed, field.name, place.get(field.name, getattr(task, field.name)))
    return placed
