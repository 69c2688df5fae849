"""What a heartbeat says of the worker's running jobs."""

from collections.abc import Sequence
from itertools import islice

from skiplock.model.record import Record
from skiplock.worker.execution.execution import Execution

MOST_LISTED = 10
MOST_OVERDUE = 100


def describe_jobs(running: Sequence[Execution], now: float) -> dict[str, object]:
    """The `jobs` and `overdue` of a `WorkerStatus`. `running` has the oldest execution first."""
    overdue = {each: None for each in running if each.is_overdue(each.policy.timeout, now)}
    listed = [(each, each.records[0]) for each in running[:MOST_LISTED] if each not in overdue]
    listed[:0] = islice(((each, job) for each in overdue for job in each.records), MOST_OVERDUE)
    return {
        "jobs": [_describe(each, job, now, each in overdue) for each, job in listed],
        "overdue": sum(len(each.records) for each in overdue),
    }


def _describe(execution: Execution, job: Record, now: float, overdue: bool) -> dict[str, object]:
    return {
        "id": job.id,
        "queue": execution.claim.queue.home,
        "task": job.task,
        "seconds": execution.began and max(0, now - execution.began),
        "overdue": overdue,
    }
