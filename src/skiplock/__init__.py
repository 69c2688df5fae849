"""A fast, typed job queue that lives in PostgreSQL, MySQL/MariaDB or SQLite."""

from skiplock.app import Skiplock
from skiplock.connections.lent import AsyncConnection, Connection
from skiplock.errors import (
    ClaimLost,
    ConnectionLost,
    DatabaseBusy,
    DatabaseError,
    DatabaseUnavailable,
    DataRejected,
    InvalidOption,
    InvalidPayload,
    InvalidURL,
    JobCancelled,
    JobFailed,
    JobNotFound,
    MissingExtra,
    ResultTimeout,
    SchemaError,
    SkiplockError,
    UsageError,
)
from skiplock.handle import Handle
from skiplock.job import AttemptError, Job, State
from skiplock.options import Policy
from skiplock.outcome import Fail, RetryAfter, Snooze
from skiplock.queue import Queue, QueueSettings
from skiplock.retry import Retry
from skiplock.router import Router
from skiplock.task import AsyncTask, Call, Enqueuer, Task
from skiplock.transaction import Transaction
from skiplock.worker import Worker, current_job

__all__ = [
    "AsyncConnection",
    "AsyncTask",
    "AttemptError",
    "Call",
    "ClaimLost",
    "Connection",
    "ConnectionLost",
    "DataRejected",
    "DatabaseBusy",
    "DatabaseError",
    "DatabaseUnavailable",
    "Enqueuer",
    "Fail",
    "Handle",
    "InvalidOption",
    "InvalidPayload",
    "InvalidURL",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobNotFound",
    "MissingExtra",
    "Policy",
    "Queue",
    "QueueSettings",
    "ResultTimeout",
    "Retry",
    "RetryAfter",
    "Router",
    "SchemaError",
    "Skiplock",
    "SkiplockError",
    "Snooze",
    "State",
    "Task",
    "Transaction",
    "UsageError",
    "Worker",
    "current_job",
]
