"""The errors that Skiplock raises."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skiplock.model.call import Call
    from skiplock.model.job import Job


class SkiplockError(Exception):
    """The parent of every error below."""


class InvalidOption(SkiplockError, ValueError):
    """An option, a name or a declaration is wrong."""


class InvalidURL(InvalidOption):
    """The database URL is missing or cannot be understood."""


class MissingExtra(SkiplockError, ImportError):
    """A feature needs a package that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)
        self.msg = f"{feature} needs the {extra!r} extra. In a clone: pip install '.[{extra}]'"


class InvalidPayload(SkiplockError, ValueError):
    """A value does not fit its annotation, is too large, or would not survive storage."""


class MisplacedOutput(InvalidPayload):
    """A call's output is in a value that is being stored."""


class UnknownArgument(InvalidPayload):
    """A stored job has an argument, or a field in one, that this release of its task lacks.

    `field` is the path of the first such name, without indexes or dict keys: `order.lines.note`.
    """

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field  # Pickling restores this after it has called the class with `args`.


class CodecError(InvalidPayload):
    """A codec cannot read what is stored."""


class MissingCodec(CodecError):
    """A job or a result was stored by a codec, or with a key, that this app does not have."""


class UsageError(SkiplockError, RuntimeError):
    """A call was made where it cannot work."""


class DatabaseError(SkiplockError):
    """The database refused a statement. Nothing was written."""


class DataRejected(DatabaseError):
    """The database refused a value, such as text that its encoding cannot hold."""


class DatabaseBusy(DatabaseError):
    """A lock could not be had, even after retries. Nothing was written."""


class DatabaseUnavailable(DatabaseError):
    """The database cannot be reached, or takes no writes. Nothing was written."""


class ConnectionLost(DatabaseError):
    """The connection broke during a statement, so a write may or may not have been committed."""


class SchemaError(DatabaseError):
    """Skiplock's tables are missing, or belong to another version."""


class JobNotFound(SkiplockError, LookupError):
    """No job has this id."""


class WorkflowNotFound(SkiplockError, LookupError):
    """No workflow has this id."""


class ScheduleNotFound(SkiplockError, LookupError):
    """No schedule has this name."""


class JobFailed(SkiplockError):
    """The job whose result was asked for ended without one."""

    def __init__(self, job: "Job[Any]") -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        if job.state == "cancelled":
            return f"job {job.id} was cancelled"
        return f"job {job.id} failed: {job.errors[-1]}"


class JobCancelled(JobFailed):
    """The job whose result was asked for was cancelled."""


class WorkflowFailed(SkiplockError):
    """The workflow whose result was asked for ended without one. `job` is a step that failed."""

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
    """The workflow whose result was asked for was cancelled, or one of its steps was."""


class ResultTimeout(SkiplockError, TimeoutError):
    """The job had not ended when the wait for its result ran out."""


class SinkError(SkiplockError):
    """A sink could not write. Each call that it took is written, `unwritten` or `uncertain`."""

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
    """The job is no longer the caller's to complete."""
