"""The run that the calling code is part of."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from skiplock.errors import UsageError
from skiplock.model.job import Job

if TYPE_CHECKING:
    from skiplock.worker.execution.execution import Execution

current_execution: ContextVar["Execution"] = ContextVar("skiplock_run")


def current_job() -> Job[Any]:
    """The job that the calling handler is running."""
    execution = running("current_job()")
    if execution.definition.batch_size:
        raise UsageError("A batch has no current job: use current_jobs().")
    return execution.definition.job(execution.records[0], execution)


def current_jobs() -> list[Job[Any]]:
    """For middleware: the one job, or those of a batch, that have no outcome yet."""
    execution = running("current_jobs()")
    return [execution.definition.job(record, execution) for record in execution.undecided()]


def running(caller: str) -> "Execution":
    if (execution := current_execution.get(None)) is None:
        raise UsageError(f"{caller} was called outside a job.")
    return execution
