"""A fast, typed job queue that lives in PostgreSQL, MySQL/MariaDB or SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING

from skiplock import codecs, events
from skiplock.app import Skiplock
from skiplock.client.handle import Handle
from skiplock.client.limiter import Limiter
from skiplock.client.manual_claims import Claim
from skiplock.client.queue import Queue, QueueSettings
from skiplock.client.schedules import Schedule, ScheduleOptions, Schedules
from skiplock.client.selection import JobFilter, Selection
from skiplock.client.signal import Signal
from skiplock.client.sink import Sink
from skiplock.client.watch import Update, Watch
from skiplock.client.workflow import Workflow, WorkflowOptions, WorkflowStatus
from skiplock.db.handler_connection import AsyncConnection, Connection
from skiplock.errors import (
    ClaimLost,
    CodecError,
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
    MissingCodec,
    MissingExtra,
    ResultTimeout,
    ScheduleNotFound,
    SchemaError,
    SinkError,
    SkiplockError,
    UsageError,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
)
from skiplock.model.call import Batch, Call
from skiplock.model.job import AttemptError, Job, Original
from skiplock.model.limiters import LimiterOptions, LimiterUse
from skiplock.model.limits import Limits, Rate
from skiplock.model.options import (
    HandlerOptions,
    JobOptions,
    Pgmq,
    Policy,
    QueueOptions,
    SendOptions,
    TaskOptions,
)
from skiplock.model.progress import Progress
from skiplock.model.record import State
from skiplock.model.retry import Retry
from skiplock.model.unique import Unique
from skiplock.model.workflows.diagram import Diagram
from skiplock.outcome import Cancel, Fail, RetryAfter, SignalTimeout, Snooze, StepFailed
from skiplock.store.metrics.limiter_use import LimiterKeyStats, LimiterStats
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.workers import RunningJob, WorkerStatus
from skiplock.tasks.inject import Inject
from skiplock.tasks.router import Router
from skiplock.tasks.task import AsyncTask, Enqueuer, Task
from skiplock.tasks.transaction import Transaction
from skiplock.worker import Worker, WorkerOptions, current_job, current_jobs

if TYPE_CHECKING:
    from skiplock import middleware
else:

    def __getattr__(name: str) -> object:
        # Imported lazily: it loads much of the worker, which is not needed to enqueue.
        if name != "middleware":
            raise AttributeError(f"module 'skiplock' has no attribute {name!r}")
        return import_module("skiplock.middleware")


__all__ = [
    "AsyncConnection",
    "AsyncTask",
    "AttemptError",
    "Batch",
    "Call",
    "Cancel",
    "Claim",
    "ClaimLost",
    "CodecError",
    "Connection",
    "ConnectionLost",
    "DataRejected",
    "DatabaseBusy",
    "DatabaseError",
    "DatabaseUnavailable",
    "Diagram",
    "Enqueuer",
    "Fail",
    "Handle",
    "HandlerOptions",
    "Inject",
    "InvalidOption",
    "InvalidPayload",
    "InvalidURL",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobFilter",
    "JobNotFound",
    "JobOptions",
    "Limiter",
    "LimiterKeyStats",
    "LimiterOptions",
    "LimiterStats",
    "LimiterUse",
    "Limits",
    "MissingCodec",
    "MissingExtra",
    "Original",
    "Pgmq",
    "Policy",
    "Progress",
    "Queue",
    "QueueOptions",
    "QueueSettings",
    "QueueStats",
    "Rate",
    "ResultTimeout",
    "Retry",
    "RetryAfter",
    "Router",
    "RunningJob",
    "Schedule",
    "ScheduleNotFound",
    "ScheduleOptions",
    "Schedules",
    "SchemaError",
    "Selection",
    "SendOptions",
    "Signal",
    "SignalTimeout",
    "Sink",
    "SinkError",
    "Skiplock",
    "SkiplockError",
    "Snooze",
    "State",
    "StepFailed",
    "Task",
    "TaskOptions",
    "Transaction",
    "Unique",
    "Update",
    "UsageError",
    "Watch",
    "Worker",
    "WorkerOptions",
    "WorkerStatus",
    "Workflow",
    "WorkflowCancelled",
    "WorkflowFailed",
    "WorkflowNotFound",
    "WorkflowOptions",
    "WorkflowStatus",
    "codecs",
    "current_job",
    "current_jobs",
    "events",
    "middleware",
]
