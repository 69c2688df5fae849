"""The execution that the calling code is part of."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from skiplock.errors import UsageError
from skiplock.model.job import Job

if TYPE_CHECKING:
    from skiplock.worker.execution.execution import Execution

current_execution: ContextVar["Execution"] = ContextVar("skiplock_execution")


def current_job() -> Job[Any]:
    """Return the job that the calling handler, middleware or provider is running for.

    Raises:
        UsageError: If it is called outside a job, or in a batch handler (use `current_jobs`).
    """
    execution = running("current_job()")
    if execution.definition.batch_size:
        raise UsageError("A batch has no current job: use current_jobs().")
    return execution.definition.job(execution.records[0], execution)


def current_jobs() -> list[Job[Any]]:
    """Return the jobs of the current call that have no outcome yet: one job, or a batch.

    This is for middleware, which may surround either kind of handler.

    Raises:
        UsageError: If it is called outside a job.
    """
    execution = running("current_jobs()")
    return [execution.definition.job(record, execution) for record in execution.undecided()]


def running(caller: str) -> "Execution":
    if (execution := current_execution.get(None)) is None:
        raise UsageError(f"{caller} was called outside a job.")
    return execution
