"""A job, as handlers and callers see it."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from typing import Any, Generic, Protocol, TypeVar, overload

import msgspec

from skiplock.codecs.codebook import Codebook
from skiplock.errors import CodecError, InvalidOption, InvalidPayload, UsageError
from skiplock.model.encryption import ENCRYPTED, decrypt_report, decrypted_list, encrypter
from skiplock.model.progress import Checkpoint, Progress, Report
from skiplock.model.record import Origin, Record, State, origin_of
from skiplock.model.redaction import Secrets
from skiplock.model.schedules import zones
from skiplock.model.serialization import checkpoint_shape, shape_for_value
from skiplock.model.workflows.inputs import Inputs, data_of

C = TypeVar("C")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Original:
    """The job that a dead letter stands for."""

    queue: str
    id: int
    task: str | None


@dataclass(frozen=True, slots=True)
class AttemptError:
    """Why one attempt failed."""

    attempt: int
    at: datetime
    type: str
    message: str
    traceback: str
    module: str = ""
    # Seconds from the claim to the error.
    took: float = 0
    # The same for errors of one type from one line of code. It is stored last, for SQL to find.
    fingerprint: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def moment(epoch: float | None, tz: str = "UTC") -> datetime | None:
    zone: tzinfo = UTC
    with suppress(InvalidOption):  # A zone that only another machine has. The instant is the same.
        zone = zones.find("tz", tz)
    return None if epoch is None else datetime.fromtimestamp(epoch, zone)


def check_failure(error: object) -> None:
    if not isinstance(error, BaseException):
        raise UsageError(f"fail() takes an exception, such as Fail('why'), got {error!r}.")


def read_errors(record: Record) -> list[AttemptError]:
    if record.errors is None:
        return []
    try:
        return msgspec.json.decode(record.errors, type=list[AttemptError])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        # Only another program can have written this, and it must not hide the job or keep it stuck.
        at, why = datetime.fromtimestamp(0, UTC), f"Its stored errors cannot be read: {error}"
        return [AttemptError(record.failures, at, InvalidPayload.__name__, why, "")]


def decrypt_error(error: AttemptError, codebook: Codebook) -> AttemptError:
    """An encrypted job's error has its message and its traceback in place of the traceback."""
    if error.message != ENCRYPTED:
        return error
    message, traceback = decrypted_list(error.traceback, codebook) or (ENCRYPTED, "")
    return replace(error, message=str(message), traceback=str(traceback))


def guard_errors(record: Record, codebook: Codebook, secrets: Secrets) -> Record:
    """Before an error that may quote the job's data is added: have it masked and encrypted."""
    record.secrets, record.encrypt = secrets, encrypter(record, codebook)
    return record


def secrets_of(records: Iterable[Record], codebook: Codebook, marked: Collection[str]) -> Secrets:
    """Those among as much of the jobs as can be read."""
    records = list(records)
    # A dead letter has the data of the job that it stands for.
    secrets = Secrets({*marked, *(name for r in records for name in origin_of(r.origin).secret)})
    # An output that cannot be read must not hide the arguments beside it.
    for record in records + [msgspec.structs.replace(r, inputs=None) for r in records if r.inputs]:
        job: Job[Any] = Job(record, codebook)
        parts = {"data": True, "result": record.result, "headers": record.headers}
        for part in filter(parts.get, parts):
            with suppress(InvalidPayload):
                secrets.learn(getattr(job, part), by_name=part == "headers")
    return secrets


class WorkerContext(Protocol):
    """What a handler may do with the worker that runs it."""

    @property
    def name(self) -> str: ...

    @property
    def counts(self) -> Counter[str]: ...

    @property
    def paused(self) -> bool: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def stop(self) -> None: ...


class Running(Protocol):
    """The worker's side of a job whose handler is running."""

    @property
    def worker(self) -> WorkerContext: ...

    @property
    def codebook(self) -> Codebook: ...

    @property
    def bare(self) -> bool:
        """Whether the payload is known to be plain JSON, and all of the job's data."""

    def notice_interruption(self) -> bool: ...

    def mark(self, record: Record, *, result: object, error: BaseException | None) -> None: ...

    def reject(self, record: Record, error: InvalidPayload) -> None: ...

    def note(self, record: Record, note: Report | Checkpoint) -> None: ...

    def complete(self, record: Record, connection: object, result: object) -> None: ...

    async def acomplete(self, record: Record, connection: object, result: object) -> None: ...


class _Unread:
    """In place of data that is not decoded yet. A class, so that it survives pickling."""


class Job(Generic[T_co]):
    """A job as it stood when it was read or claimed. `data` has the type that its handler asks."""

    __slots__ = ("_codebook", "_data", "_execution", "_record")

    def __init__(
        self,
        record: Record,
        codebook: Codebook,
        execution: Running | None = None,
        data: Any = _Unread,
    ) -> None:
        self._record = record
        self._codebook = codebook
        self._data = data
        self._execution = execution

    def __repr__(self) -> str:
        task = f" task={self.task!r}" if self.task else ""
        return f"<Job {self.id}{task} queue={self.queue!r} state={self.state!r}>"

    @property
    def id(self) -> int:
        return self._record.id

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same for each attempt of this job, and for no other job anywhere."""
        return self._record.idempotency_key

    @property
    def queue(self) -> str:
        return self._record.queue

    @property
    def task(self) -> str | None:
        """The task's name, or None for data sent to a queue."""
        return self._record.task

    @property
    def state(self) -> State:
        return self._record.state

    @property
    def priority(self) -> int:
        return self._record.priority

    @property
    def group(self) -> str | None:
        return self._record.group or None

    @property
    def schedule(self) -> str | None:
        """The name of the schedule that made this job."""
        return Origin.load(self._record.origin).schedule

    @property
    def tick(self) -> datetime | None:
        """The tick of its schedule that this job is for, in the schedule's zone."""
        origin = Origin.load(self._record.origin)
        return moment(origin.tick, origin.tz or "UTC")

    @property
    def topic(self) -> str | None:
        """The name that this job's data was published under."""
        return Origin.load(self._record.origin).topic

    @property
    def workflow(self) -> int | None:
        """The id of the workflow that this job is a step of."""
        return Origin.load(self._record.origin).workflow or None

    @property
    def original(self) -> Original | None:
        """For a dead letter, the job that failed."""
        origin = Origin.load(self._record.origin)
        return Original(origin.queues[0], origin.id, origin.task) if origin.queues else None

    @property
    def dead_letter(self) -> str | None:
        """For a failed job, the queue that its dead letter went to."""
        return self._record.dead_letter

    @property
    def data(self) -> T_co:
        """What was sent. For a task, its arguments by name, as JSON values."""
        if self._data is _Unread:
            text = self._decoded("data", self._record.payload, self._record.inputs)
            self._data = self._decode("data", text)
        return self._data  # type: ignore[no-any-return]

    @property
    def payload(self) -> str:
        """The data as it is stored, for a job whose data cannot be decoded."""
        raw = self._record.payload
        return raw if isinstance(raw, str) else raw.decode(errors="backslashreplace")

    @property
    def headers(self) -> dict[str, str]:
        return dict(self._decode("headers", self._record.headers or "{}", dict[str, str]))

    @property
    def attempt(self) -> int:
        """The attempt that is running, comes next or ended the job, counted from 1."""
        return self._record.failures + (self.state != "failed")

    @property
    def errors(self) -> list[AttemptError]:
        """The failed attempts, oldest first."""
        return [decrypt_error(each, self._codebook) for each in read_errors(self._record)]

    @property
    def result(self) -> Any:
        """What the handler returned, as JSON values. `Handle.result()` gives it typed."""
        return self._decode("result", self._decoded("result", self._record.result or "null"))

    @property
    def created_at(self) -> datetime:
        return datetime.fromtimestamp(self._record.created_at, UTC)

    @property
    def run_at(self) -> datetime:
        """When the job is, or was last, due."""
        return datetime.fromtimestamp(self._record.run_at, UTC)

    @property
    def started_at(self) -> datetime | None:
        """When the job was last claimed."""
        return moment(self._record.started_at)

    @property
    def expires_at(self) -> datetime | None:
        """When the job fails if it is still waiting."""
        return moment(self._record.deadline)

    @property
    def finished_at(self) -> datetime | None:
        return moment(self._record.finished_at)

    @property
    def worker(self) -> WorkerContext:
        return self._running("worker").worker

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop: for a timeout, a cancel, a shutdown or a lost claim."""
        return self._running("cancelled").notice_interruption()

    @property
    def progress(self) -> Progress:
        """Read its last report here, or in its handler call `progress(done, total, message)`."""
        return Progress(decrypt_report(self._record.report, self._codebook), self._note)

    def save_checkpoint(self, value: object) -> None:
        """Leave a value for the next attempt. This does no I/O: the worker writes the latest."""
        self._note(Checkpoint(shape_for_value(value).encode(value)))

    @overload
    def load_checkpoint(self) -> Any: ...
    @overload
    def load_checkpoint(self, kind: type[C]) -> C | None: ...
    def load_checkpoint(self, kind: Any = Any) -> Any:
        """The value that this attempt or an earlier one saved last, as `kind`, or None."""
        self._running("load_checkpoint()")
        saved = self._record.checkpoint
        return saved and checkpoint_shape(kind).decode(self._decoded("checkpoint", saved.text))

    def _note(self, note: Report | Checkpoint) -> None:
        self._running("reporting").note(self._record, note)

    def fail(self, error: BaseException) -> None:
        """Treat this job as if its handler had raised `error`, whatever the rest of a batch do."""
        check_failure(error)
        self._running("fail()").mark(self._record, result=None, error=error)

    def succeed(self, result: object = None) -> None:
        """Treat this job as if its handler had returned `result`."""
        self._running("succeed()").mark(self._record, result=result, error=None)

    def complete(self, result: object = None, *, connection: object) -> None:
        """Complete this job in the caller's open transaction, or raise `ClaimLost`.

        If that transaction does not commit, the attempt has failed.
        """
        self._running("complete()").complete(self._record, connection, result)

    async def acomplete(self, result: object = None, *, connection: object) -> None:
        await self._running("acomplete()").acomplete(self._record, connection, result)

    def _decoded(self, part: str, stored: str | bytes, inputs: Inputs | None = None) -> str | bytes:
        try:
            return data_of(stored, inputs, self._codebook)
        except CodecError as error:
            message = f"job {self.id}: cannot read its {part}. {error}"
            raise type(error)(message) from error.__cause__

    def _decode(self, part: str, stored: str | bytes, kind: Any = Any) -> Any:
        try:
            return msgspec.json.decode(stored, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidPayload(f"job {self.id}: cannot decode its {part}: {error}") from None

    def _running(self, member: str) -> Running:
        if self._execution is None:
            raise UsageError(f"job {self.id}: {member} is only for the handler that is running it.")
        return self._execution
