"""The worker: it claims jobs, runs them, records their outcomes, and maintains the tables."""

from skiplock.worker.context import current_job, current_jobs
from skiplock.worker.settings import WorkerOptions
from skiplock.worker.worker import Worker

__all__ = ["Worker", "WorkerOptions", "current_job", "current_jobs"]
