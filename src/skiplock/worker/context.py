"""The run that the calling code is part of."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from skiplock.errors import UsageError
from skiplock.model.job import Job

if TYPE_CHECKING:
    from skiplock.worker.execution.execution import Run

current_run: ContextVar["Run"] = ContextVar("skiplock_run")


def current_job() -> Job[Any]:
    """The job that the calling handler is running."""
    run = running("current_job()")
    if run.definition.batch_size:
        raise UsageError("A batch has no current job: use current_jobs().")
    return run.definition.job(run.records[0], run)


def current_jobs() -> list[Job[Any]]:
    """For middleware: the one job, or those of a batch, that have no outcome yet."""
    run = running("current_jobs()")
    return [run.definition.job(record, run) for record in run.undecided()]


def running(caller: str) -> "Run":
    if (run := current_run.get(None)) is None:
        raise UsageError(f"{caller} was called outside a job.")
    return run
