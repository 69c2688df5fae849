"""The worker: it claims to capacity, runs, settles in batches, and looks after the tables."""

from skiplock.worker.context import current_job, current_jobs
from skiplock.worker.settings import WorkerOptions
from skiplock.worker.worker import Worker

__all__ = ["Worker", "WorkerOptions", "current_job", "current_jobs"]
