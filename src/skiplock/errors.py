"""The errors that Skiplock raises."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skiplock.model.call import Call
    from skiplock.model.job import Job


class SkiplockError(Exception):
    """The base class of every error that Skiplock raises. It is never raised itself."""


class InvalidOption(SkiplockError, ValueError):
    """An option, a name or a declaration is not valid. This is also a `ValueError`."""


class InvalidURL(InvalidOption):
    """The database URL is missing or not valid."""


class MissingExtra(SkiplockError, ImportError):
    """A feature needs an optional package that is not installed.

    This is also an `ImportError`. The message names the extra to install.
    """

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)
        self.msg = f"{feature} needs the {extra!r} extra. In a clone: pip install '.[{extra}]'"


class InvalidPayload(SkiplockError, ValueError):
    """A value cannot be stored or read.

    The value does not fit its annotation, is too large, or would come back changed. This is also a
    `ValueError`.
    """


class MisplacedOutput(InvalidPayload):
    """A call's `output` is inside a value that is being encoded."""


class UnknownArgument(InvalidPayload):
    """A stored job has an argument, or a field of one, that this release of its task lacks.

    `field` is the path of the first such name, without indexes or dict keys: `order.lines.note`.
    """

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field  # Pickling restores this after it has called the class with `args`.


class CodecError(InvalidPayload):
    """A codec cannot decode stored data, as when the data is damaged."""


class MissingCodec(CodecError):
    """A job or a result was stored with a codec or an encryption key that this app lacks.

    Add the key to `Encrypted(keys=...)`, or the codec to `Skiplock(old_codecs=...)`.
    """


class UsageError(SkiplockError, RuntimeError):
    """A method was called at a time or in a place where it cannot work.

    An example is `job.fail()` outside the job's handler. This is also a `RuntimeError`.
    """


class DatabaseError(SkiplockError):
    """The database refused a statement. This is also the base class of the database errors.

    Nothing was written, except perhaps after a `ConnectionLost`.
    """


class DataRejected(DatabaseError):
    """The database refused a value, such as text that its encoding cannot hold."""


class DatabaseBusy(DatabaseError):
    """A database lock could not be acquired, even after retries. Nothing was written."""


class DatabaseUnavailable(DatabaseError):
    """The database cannot be reached, or accepts no writes. Nothing was written."""


class ConnectionLost(DatabaseError):
    """The connection broke during a statement, so a write may or may not have been committed."""


class SchemaError(DatabaseError):
    """Skiplock's tables are missing, or belong to another version."""


class JobNotFound(SkiplockError, LookupError):
    """No job has this id. The job may have been deleted, or its retention may have ended."""


class WorkflowNotFound(SkiplockError, LookupError):
    """No workflow has this id."""


class ScheduleNotFound(SkiplockError, LookupError):
    """No schedule has this name."""


class JobFailed(SkiplockError):
    """A job's result was requested, but the job failed or was cancelled.

    Attributes:
        job: The job. If it failed, `job.errors[-1]` is its last error.
    """

    def __init__(self, job: "Job[Any]") -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        if job.state == "cancelled":
            return f"job {job.id} was cancelled"
        return f"job {job.id} failed: {job.errors[-1]}"


class JobCancelled(JobFailed):
    """A job's result was requested, but the job was cancelled.

    Attributes:
        job: The cancelled job.
    """


class WorkflowFailed(SkiplockError):
    """A workflow's result was requested, but the workflow failed or was cancelled.

    Attributes:
        workflow: The workflow's id.
        job: A step that failed, or None if no failed step was found.
    """

    def __init__(self, workflow: int, job: "Job[Any] | None" = None) -> None:
        super().__init__(workflow, job)
        self.workflow = workflow
        self.job = job

    def __str__(self) -> str:
        if (job := self.job) is None:
            ending = "was cancelled" if isinstance(self, WorkflowCancelled) else "failed"
            return f"workflow {self.workflow} {ending}"
        return f"workflow {self.workflow} failed at {job.task or job.queue}: {JobFailed(job)}"


class WorkflowCancelled(WorkflowFailed):
    """A workflow's result was requested, but the workflow or one of its steps was cancelled.

    Attributes:
        workflow: The workflow's id.
        job: None, unless a failed step was found.
    """


class ResultTimeout(SkiplockError, TimeoutError):
    """The wait for a job or a workflow timed out. This is also a `TimeoutError`.

    Only the wait has ended: the job or the workflow is not cancelled.
    """


class SinkError(SkiplockError):
    """A sink could not write, and has stopped.

    Each call that the sink accepted is counted in `written`, or is in one of the two lists.

    Attributes:
        written: How many calls were stored, including duplicates.
        unwritten: The calls that were not stored.
        uncertain: The calls that may have been stored, as when the connection broke in a write.
    """

    def __init__(
        self, reason: str, written: int, unwritten: "list[Call[Any]]", uncertain: "list[Call[Any]]"
    ) -> None:
        super().__init__(reason, written, unwritten, uncertain)
        self.written = written
        self.unwritten = unwritten
        self.uncertain = uncertain

    def __str__(self) -> str:
        doubt = f" {len(self.uncertain):,} may be, and are in .uncertain." * bool(self.uncertain)
        return (
            f"The sink stopped: {self.args[0]} The first {self.written:,} calls are written."
            f"{doubt} {len(self.unwritten):,} are not, and are in .unwritten."
        )


class ClaimLost(SkiplockError):
    """The caller no longer has its claim on a job, so it cannot complete the job.

    The job was cancelled or went to another worker, or its handler was told to stop. Inside a
    transaction, let this error propagate, so that the transaction rolls back.
    """
