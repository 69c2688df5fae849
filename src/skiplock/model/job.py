"""A job, as handlers and callers see it."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Generic, Literal, Protocol, TypeVar, overload

import msgspec

from skiplock.codecs.codebook import Codebook
from skiplock.errors import CodecError, InvalidOption, InvalidPayload, UsageError
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.methods import DurableMethods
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
    """The failed job that a dead letter was made for.

    Attributes:
        queue: The queue that the job first failed in.
        id: The failed job's id.
        task: The failed job's task, or None for data that was sent to a queue.
    """

    queue: str
    id: int
    task: str | None


@dataclass(frozen=True, slots=True)
class AttemptError:
    """The error of one failed attempt, as listed in `job.errors`.

    For an encrypted job that is read without its key, `message` is "[encrypted]" and `traceback` is
    empty.

    Attributes:
        attempt: The attempt's number, counted from 1.
        at: When the attempt failed, in UTC.
        type: The name of the exception's class.
        message: The exception's message, shortened to about 4,000 characters.
        traceback: The formatted traceback, shortened to about 16,000 characters.
        module: The module of the exception's class.
        took: Seconds from the claim to the error.
        fingerprint: A hash that is the same for errors of one type from one line of code.
    """

    attempt: int
    at: datetime
    type: str
    message: str
    traceback: str
    module: str = ""
    took: float = 0
    # Keep this field last: SQL finds it at the end of the stored text.
    fingerprint: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _from_epoch(seconds: float) -> datetime:
    # Not fromtimestamp, which on Windows ends with the year 3000. A job may be due later.
    return _EPOCH + timedelta(seconds=seconds)


def to_datetime(epoch: float | None, tz: str = "UTC") -> datetime | None:
    zone: tzinfo = UTC
    with suppress(InvalidOption):  # This machine may lack the zone. UTC gives the same instant.
        zone = zones.find("tz", tz)
    return None if epoch is None else _from_epoch(epoch).astimezone(zone)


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
    """An encrypted error keeps both its message and its traceback in the `traceback` field."""
    if error.message != ENCRYPTED:
        return error
    message, traceback = decrypted_list(error.traceback, codebook) or (ENCRYPTED, "")
    return replace(error, message=str(message), traceback=str(traceback))


def guard_errors(record: Record, codebook: Codebook, secrets: Secrets) -> Record:
    """Make the record mask and encrypt new errors, since they may quote the job's data."""
    record.secrets, record.encrypt = secrets, encrypter(record, codebook)
    return record


def secrets_of(records: Iterable[Record], codebook: Codebook, marked: Collection[str]) -> Secrets:
    """Collect the secret values from every part of these jobs that can be decoded."""
    records = list(records)
    # A dead letter has the data of its original job.
    secrets = Secrets({*marked, *(name for r in records for name in origin_of(r.origin).secret)})
    # An output that cannot be read must not keep the other arguments from being read.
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

    @property
    def interruption(self) -> Literal["timeout", "cancel", "stop", "lost", "lease"] | None: ...

    def notice_interruption(self) -> bool: ...

    def emit(self, record: Record, value: object) -> None: ...

    async def store_notes(self, *, is_async: bool) -> None: ...

    def mark(self, record: Record, *, result: object, error: BaseException | None) -> None: ...

    def reject(self, record: Record, error: InvalidPayload) -> None: ...

    def note(self, record: Record, note: Report | Checkpoint) -> None: ...

    def complete(self, record: Record, connection: object, result: object) -> None: ...

    async def acomplete(self, record: Record, connection: object, result: object) -> None: ...


class _Unread:
    """Marks data that is not decoded yet. It is a class, so that it survives pickling."""


class Job(DurableMethods, Generic[T_co]):
    """A snapshot of a job, from when it was read or claimed.

    A handler gets its job as a parameter or from `current_job()`. Other code reads a job with
    `jobs.get(id)`, `handle.get()` or `jobs.where(...)`. The type parameter is the type of `data`:
    in a handler that takes `Job[T]`, the data is decoded as `T`.
    """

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
        """The job's 64-bit id."""
        return self._record.id

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same for every attempt of this job, and differs for any other job.

        Give it to a payment or email service, so that a repeated attempt has no second effect. It
        stays the same after a `retry()` or a redrive.
        """
        return self._record.idempotency_key

    @property
    def queue(self) -> str:
        """The name of the job's queue."""
        return self._record.queue

    @property
    def task(self) -> str | None:
        """The task's name, or None for data sent to a queue."""
        return self._record.task

    @property
    def state(self) -> State:
        """The job's state when it was read.

        A waiting job is "scheduled" (due later), "blocked" (waiting for its parents, its group, a
        signal, a join or a worker that can run it) or "ready". A claimed job is "running". A job
        that has ended is "completed", "failed" or "cancelled".
        """
        return self._record.state

    @property
    def priority(self) -> int:
        """The job's priority. Within a queue, higher priorities start first."""
        return self._record.priority

    @property
    def group(self) -> str | None:
        """The key that the queue's group limits apply to, or None."""
        return self._record.group or None

    @property
    def schedule(self) -> str | None:
        """The name of the schedule that made this job, or None."""
        return Origin.load(self._record.origin).schedule

    @property
    def tick(self) -> datetime | None:
        """The schedule's tick that this job is for, in the schedule's time zone, or None."""
        origin = Origin.load(self._record.origin)
        return to_datetime(origin.tick, origin.tz or "UTC")

    @property
    def topic(self) -> str | None:
        """The topic that this job's data was published to, or None."""
        return Origin.load(self._record.origin).topic

    @property
    def workflow(self) -> int | None:
        """The id of the workflow that this job is a step of, or None."""
        return Origin.load(self._record.origin).workflow or None

    @property
    def original(self) -> Original | None:
        """For a dead letter, the job that failed. Otherwise None."""
        origin = Origin.load(self._record.origin)
        return Original(origin.queues[0], origin.id, origin.task) if origin.queues else None

    @property
    def dead_letter(self) -> str | None:
        """For a failed job, the queue that its dead letter went to. Otherwise None."""
        return self._record.dead_letter

    @property
    def data(self) -> T_co:
        """The data that was sent. For a task, this is its arguments by name, as JSON values.

        Raises:
            MissingCodec: This app lacks the job's codec or encryption key.
            InvalidPayload: The stored data cannot be decoded. `payload` still gives its text.
        """
        if self._data is _Unread:
            text = self._stored_json("data", self._record.payload, self._record.inputs)
            self._data = self._decode("data", text)
        return self._data  # type: ignore[no-any-return]

    @property
    def payload(self) -> str:
        """The data as stored text. It is available even if `data` cannot be decoded."""
        raw = self._record.payload
        return raw if isinstance(raw, str) else raw.decode(errors="backslashreplace")

    @property
    def headers(self) -> dict[str, str]:
        """A copy of the headers that the job was enqueued with.

        Raises:
            InvalidPayload: The stored headers are not a JSON object of strings.
        """
        return dict(self._decode("headers", self._record.headers or "{}", dict[str, str]))

    @property
    def attempt(self) -> int:
        """The number of the attempt that is running, comes next or ended the job, from 1."""
        return self._record.failures + (self.state != "failed")

    @property
    def errors(self) -> list[AttemptError]:
        """The errors of failed attempts, oldest first.

        Beyond 100 errors or 512 KiB, only the first error and the latest errors are kept.
        """
        return [decrypt_error(each, self._codebook) for each in read_errors(self._record)]

    @property
    def result(self) -> Any:
        """What the handler returned, as JSON values, or None if there is no result.

        `Handle.result()` gives the result with its annotated type.

        Raises:
            MissingCodec: This app lacks the result's codec or encryption key.
            InvalidPayload: The stored result cannot be decoded.
        """
        return self._decode("result", self._stored_json("result", self._record.result or "null"))

    @property
    def created_at(self) -> datetime:
        """When the job was enqueued, in UTC."""
        return datetime.fromtimestamp(self._record.created_at, UTC)

    @property
    def run_at(self) -> datetime:
        """When the job is due, or was last due, in UTC."""
        return _from_epoch(self._record.run_at)

    @property
    def started_at(self) -> datetime | None:
        """When the job was last claimed, in UTC, or None."""
        return to_datetime(self._record.started_at)

    @property
    def expires_at(self) -> datetime | None:
        """When the job fails if it is still waiting, in UTC, or None if it has no deadline."""
        return to_datetime(self._record.deadline)

    @property
    def finished_at(self) -> datetime | None:
        """When the job ended, in UTC, or None if it has not ended."""
        return to_datetime(self._record.finished_at)

    @property
    def worker(self) -> WorkerContext:
        """The worker that is running this job.

        It has `name`, `counts`, `paused`, `pause()`, `resume()` and `stop()`.

        Raises:
            UsageError: This job was not given to a handler.
        """
        return self._running("worker").worker

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop, after a timeout, a cancel, a shutdown or a lost claim.

        Once the handler has seen True, its work counts as interrupted, even if it then returns.

        Raises:
            UsageError: This job was not given to a handler.
        """
        return self._running("cancelled").notice_interruption()

    @property
    def interruption(self) -> Literal["cancel", "timeout", "stop", "lost"] | None:
        """Why the handler should stop, or None if it should go on.

        "cancel" means that the job was cancelled, and "timeout" that it is past its timeout. After
        "stop" (the worker is stopping) or "lost" (the worker has lost its claim, or cannot confirm
        it), the job will run again. Reading a reason has the same effect as reading `cancelled`.

        Raises:
            UsageError: This job was not given to a handler.
        """
        execution = self._running("interruption")
        why = execution.interruption if execution.notice_interruption() else None
        return "lost" if why == "lease" else why

    def emit(self, value: object) -> None:
        """Send a value to whoever watches this job with `handle.watch()`, now or later.

        This does no I/O. The worker writes the value at once, and always before the job's outcome.
        The replay of a durable function does not emit a value again.

        Args:
            value: Any value that `send` accepts. It is stored with the job's codec.

        Raises:
            InvalidPayload: The value cannot be stored.
            Fail: The job has emitted or recorded more than its limit.
            UsageError: This job was not given to a handler, or the handler has returned.
        """
        self._running("emit()").emit(self._record, value)

    @property
    def progress(self) -> Progress:
        """The job's latest progress report.

        Read it anywhere, as in `job.progress.done`. In the job's handler, call it to make a new
        report: `job.progress(done, total, message)`.
        """
        return Progress(decrypt_report(self._record.report, self._codebook), self._note)

    def save_checkpoint(self, value: object, *, wait: bool = False) -> None:
        """Save a value that the job's next attempt can read with `load_checkpoint`.

        The worker writes the latest value twice a second, and before the attempt's outcome. So
        unless you `wait`, the checkpoint may be half a second older than the work after a crash.

        Args:
            value: Any value that `send` accepts. It is stored with the job's codec.
            wait: Whether to return only once the value is stored. In async code, use
                `asave_checkpoint` instead.

        Raises:
            ClaimLost: With `wait`, the handler was told to stop before the value was stored.
            InvalidPayload: The value cannot be stored.
            UsageError: This job was not given to a handler, or the handler has a `Transaction`.
        """
        self._note(Checkpoint(shape_for_value(value).encode(value)))
        if wait:
            finish_now(self._running("wait").store_notes(is_async=False))

    async def asave_checkpoint(self, value: object) -> None:
        """Save a value for the job's next attempt, and return once the value is stored.

        Args:
            value: Any value that `send` accepts. It is stored with the job's codec.

        Raises:
            ClaimLost: The handler was told to stop before the value was stored.
            InvalidPayload: The value cannot be stored.
            UsageError: This job was not given to a handler, or the handler has a `Transaction`.
        """
        self.save_checkpoint(value)
        await self._running("asave_checkpoint()").store_notes(is_async=True)

    @overload
    def load_checkpoint(self) -> Any: ...
    @overload
    def load_checkpoint(self, kind: type[C]) -> C | None: ...
    def load_checkpoint(self, kind: Any = Any) -> Any:
        """Read the latest checkpoint that this attempt or an earlier attempt saved.

        Args:
            kind: The type to decode the value as. Without it, the value is plain JSON values.

        Returns:
            The saved value, or None if there is no checkpoint.

        Raises:
            InvalidPayload: The saved value cannot be decoded as `kind`.
            UsageError: This job was not given to a handler.
        """
        self._running("load_checkpoint()")
        saved = self._record.checkpoint
        return saved and checkpoint_shape(kind).decode(self._stored_json("checkpoint", saved.text))

    def _note(self, note: Report | Checkpoint) -> None:
        self._running("reporting").note(self._record, note)

    def fail(self, error: BaseException) -> None:
        """Treat this job as if its handler had raised `error`.

        Use this in a batch handler to fail one job without affecting the others. The job is retried
        if it has attempts left.

        Args:
            error: An exception. `Fail`, `RetryAfter`, `Snooze` and `Cancel` have their usual
                effects.

        Raises:
            UsageError: `error` is not an exception, this job was not given to a handler, or the
                handler has already returned.
        """
        check_failure(error)
        self._running("fail()").mark(self._record, result=None, error=error)

    def succeed(self, result: object = None) -> None:
        """Treat this job as if its handler had returned `result`.

        Use this in a batch handler to give one job a result of its own.

        Args:
            result: The job's result.

        Raises:
            UsageError: This job was not given to a handler, or the handler has already returned.
        """
        self._running("succeed()").mark(self._record, result=result, error=None)

    def complete(self, result: object = None, *, connection: object) -> None:
        """Complete this job in the caller's open transaction, together with the caller's writes.

        Once the transaction commits, nothing that the handler returns or raises changes the
        outcome. If the transaction rolls back, the attempt has failed. End the transaction before
        the handler returns.

        Args:
            result: The job's result.
            connection: The caller's connection or session, with a transaction open.

        Raises:
            ClaimLost: The job was cancelled or went to another worker, or its handler was told to
                stop. Let this propagate, so that the transaction rolls back.
            InvalidPayload: `result` cannot be stored.
            UsageError: This job was not given to a handler, the handler has a `Transaction`, or the
                connection has no open transaction.
        """
        self._running("complete()").complete(self._record, connection, result)

    async def acomplete(self, result: object = None, *, connection: object) -> None:
        """Complete this job in the caller's open transaction, together with the caller's writes.

        Once the transaction commits, nothing that the handler returns or raises changes the
        outcome. If the transaction rolls back, the attempt has failed. End the transaction before
        the handler returns.

        Args:
            result: The job's result.
            connection: The caller's connection or session, with a transaction open.

        Raises:
            ClaimLost: The job was cancelled or went to another worker, or its handler was told to
                stop. Let this propagate, so that the transaction rolls back.
            InvalidPayload: `result` cannot be stored.
            UsageError: This job was not given to a handler, the handler has a `Transaction`, or the
                connection has no open transaction.
        """
        await self._running("acomplete()").acomplete(self._record, connection, result)

    def _stored_json(
        self, part: str, stored: str | bytes, inputs: Inputs | None = None
    ) -> str | bytes:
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
