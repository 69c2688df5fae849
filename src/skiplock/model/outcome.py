"""How a claim ends, as pure functions of the job's record and policy."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, ClassVar, Literal

import msgspec

from skiplock.codecs.codebook import UNSTORED, Codebook
from skiplock.errors import (
    CodecError,
    DatabaseError,
    InvalidOption,
    InvalidPayload,
    UnknownArgument,
)
from skiplock.model import tracebacks
from skiplock.model.durable.waits import Wait
from skiplock.model.encryption import ENCRYPTED, missing_codec, stored_result
from skiplock.model.job import AttemptError, guard_errors, read_errors, secrets_of, to_datetime
from skiplock.model.options import Policy, load_options
from skiplock.model.record import Origin, Record, origin_of
from skiplock.model.retry import Retry
from skiplock.model.sentinels import DIVERGED, PARKED, MissingHandler
from skiplock.model.serialization import IGNORED, Shape
from skiplock.model.workflows.graph import Graph
from skiplock.model.workflows.inputs import WHOLE, joined
from skiplock.outcome import (
    Cancel,
    Expired,
    Fail,
    Interrupted,
    JobTimeout,
    ProcessDied,
    RetryAfter,
    RolledBack,
    Snooze,
    StepFailed,
)

MOST_ERRORS = 100
LARGEST_ERRORS = 512 * 1024
LONGEST_MESSAGE = 4_000
LONGEST_TRACEBACK = 16_000
# The space that is left in MySQL's `waits_for` column after a queue name and a task name.
LONGEST_FIELD = 80

# These count `open_starts`, which leaves out the start before a job's first rescue. So a job that
# crashes its worker starts twice as usual, then five times beside fewer and fewer jobs, and fails.
ALONE_AT = 5
FAIL_AT = 6

# What `Retry(on=...)` does not judge: a handler's own choice, and faults outside its code.
_ALWAYS_RETRIED = RetryAfter, Snooze, JobTimeout, ProcessDied, RolledBack, CodecError, DatabaseError


class Ending(msgspec.Struct, omit_defaults=True, gc=False):
    """The job moves to history, for `retention` seconds or, with None, until it is deleted."""

    id: int
    claim: int
    retention: float | None
    state: Literal["completed", "failed", "cancelled"] = "completed"
    result: str | None = None
    errors: str | None = None
    # The queue that gets a dead letter, and that letter's origin.
    dead_letter: str | None = None
    origin: str | None = None
    workflow: int = 0
    # For an external source's message: the id and claim of the workflow step that ends with it.
    step: tuple[int, int] | None = None
    # The queues that got work. Set once the job's workflow has been advanced.
    woke: tuple[str, ...] | None = None
    # How many times this ending was postponed because its workflow was locked.
    passes: int = 0
    # The lines that this claim logged, as a `StoredLog`.
    log: str | None = None


class Continuation(msgspec.Struct, gc=False):
    """The job waits for a new workflow, whose result will be its own."""

    id: int
    claim: int
    graph: Graph
    origin: str | None
    workflow: int
    woke: tuple[str, ...] | None = None
    state: ClassVar[Literal["continued"]] = "continued"
    errors: ClassVar[None] = None


class Change(msgspec.Struct, omit_defaults=True, gc=False):
    """The job does not end. Setting `errors` uses an attempt."""

    id: int
    claim: int
    state: Literal["scheduled", "blocked", "ready", "running"]
    open_starts: int
    delay: float | None = None
    errors: str | None = None
    waits_for: str | None = None
    # Keys that were derived after the enqueue. An empty `limiters` clears the column.
    limiters: str | None = None
    group_key: str | None = None


class Parking(Change, omit_defaults=True, gc=False):
    """A durable function gives up its slot until one of its waits ends."""

    waits: tuple[Wait, ...] = ()


Outcome = Ending | Change | Continuation
# How a handler's own transaction can settle its job.
Success = Ending | Continuation
SUCCEEDED = "completed", "continued"


def completed(record: Record, policy: Policy, result: str | None) -> Ending:
    ending = Ending(record.id, record.claim, policy.retention, "completed", result)
    return _with_workflow(ending, record) if record.origin else ending


def cancelled(record: Record, policy: Policy) -> Ending:
    return _with_workflow(Ending(record.id, record.claim, policy.retention, "cancelled"), record)


def _with_workflow(ending: Ending, record: Record) -> Ending:
    if workflow := record.workflow:
        # A step's row is kept for as long as its workflow, which may need it.
        ending.workflow, ending.retention = workflow, None
    elif record.is_message and record.origin and (origin := origin_of(record.origin)).step:
        ending.workflow, ending.step = origin.workflow, origin.step
    return ending


def handed_back(record: Record) -> Change:
    return Change(record.id, record.claim, "ready", record.open_starts)


def parked(record: Record, waits: Sequence[Wait], now: float) -> Parking:
    claim, kinds = (record.id, record.claim), {wait.kind for wait in waits}
    if "restart" in kinds:
        return Parking(*claim, "ready", 0)
    if "divergence" in kinds:
        first = next(wait for wait in waits if wait.kind == "divergence")
        return Parking(*claim, "blocked", 0, waits_for=DIVERGED, waits=(first,))
    if times := [wait.due_at for wait in waits if wait.due_at is not None]:
        return Parking(*claim, "scheduled", 0, max(min(times) - now, 0.001), waits=tuple(waits))
    return Parking(*claim, "blocked", 0, waits_for=PARKED, waits=tuple(waits))


def with_keys(record: Record, limiters: str | None, group: str | None) -> Change:
    """Return a job to its queue with the keys that it lacked, to be admitted under them."""
    keys = {"limiters": limiters or "", "group_key": group}
    return msgspec.structs.replace(handed_back(record), **keys)


def set_aside(record: Record, codec: str, field: str = "", refused_by: str = "") -> Change:
    """Block a job until a worker has what this worker lacks: its code, its codec or a field."""
    field = re.sub(r"[^\w.-]", "?", field[:LONGEST_FIELD])
    missing = MissingHandler(record.queue, record.task or "", codec, field, refused_by)
    key = storable(missing.dump(), 1000)
    return Change(record.id, record.claim, "blocked", record.open_starts, waits_for=key)


def starting(record: Record) -> Change:
    """Record that the job is starting, so that the start is known if the worker dies."""
    return Change(record.id, record.claim, "running", record.open_starts + 1)


def slots_while_running(record: Record, concurrency: int, has_found_culprit: bool) -> int:
    """How many slots a worker may use while it runs a job that was running at earlier crashes.

    The number falls by the same factor at each crash, which is by half for 32 slots. So the jobs
    that share every crash get fewer, and the others are not run one at a time. Once another job
    has failed for the crashes, only a job that is on its last start still needs to be alone.
    """
    if has_found_culprit and record.open_starts < ALONE_AT:
        return concurrency
    return round(math.pow(concurrency, max(0, 1 - record.open_starts / ALONE_AT)))


def failed(record: Record, policy: Policy, error: BaseException, elapsed: float = 0) -> Ending:
    errors = _with_error(record, error, elapsed)
    origin = Origin.load(record.origin)
    if not origin.queues:
        origin.id, origin.claim = record.id, record.claim
        origin.task, origin.options = record.task, record.options
        origin.key, origin.limiters = record.idempotency_key, record.limiters
    origin.queues += (record.queue,)
    origin.secret = tuple(sorted({*origin.secret, *policy.secret}))
    # A dead letter never returns to a queue that it failed in, so a cycle of queues ends.
    # There is also no dead letter for a job that a redrive could not run again.
    cannot_redrive = origin.step or (record.inputs and record.inputs.continued)
    if policy.dead_letter is None or policy.dead_letter in origin.queues or cannot_redrive:
        keep = policy.failed_retention
        ending = Ending(record.id, record.claim, keep, "failed", errors=errors)
        return _with_workflow(ending, record)
    # The dead letter waits for someone to act on it, so this job need not be kept forever.
    keep = policy.retention if policy.failed_retention is None else policy.failed_retention
    letter = policy.dead_letter, storable(origin.dump() or "", LARGEST_ERRORS)
    return _with_workflow(
        Ending(record.id, record.claim, keep, "failed", None, errors, *letter), record
    )


def expired(record: Record, policy: Policy, now: float) -> Ending:
    error = Expired(f"It was still waiting at its deadline, {to_datetime(record.deadline)}.")
    return failed(record, policy, error, now - (record.started_at or 0))


def raised(
    record: Record,
    policy: Policy,
    error: BaseException,
    elapsed: float,
    *,
    ignores_on: bool = False,
) -> Outcome:
    """The outcome when a handler raises `error`, `elapsed` seconds after the claim."""
    cause = deciding(error)
    if isinstance(cause, Snooze):
        return _run_again(record, cause.delay, None)
    if isinstance(cause, Cancel):
        return cancelled(record, policy)
    failures = record.failures + 1
    is_final_timeout = isinstance(cause, JobTimeout) and policy.on_timeout == "fail"
    is_final = isinstance(cause, Fail) or is_final_timeout
    if (
        failures >= policy.retry.attempts
        or is_final
        or not (ignores_on or _is_retried(error, policy.retry))
    ):
        return failed(record, policy, error, elapsed)
    delay = cause.delay if isinstance(cause, RetryAfter) else policy.retry.wait(failures)
    return _run_again(record, delay, _with_error(record, error, elapsed))


def _is_retried(error: BaseException, retry: Retry) -> bool:
    if retry.on is None or isinstance(error, retry.on + _ALWAYS_RETRIED):
        return True
    if isinstance(error, BaseExceptionGroup):
        return all(_is_retried(each, retry) for each in error.exceptions)
    return False


def recorded(error: BaseException) -> BaseException:
    """The exception that explains a failure. A bare `RetryAfter` or `Fail` stands for its cause."""
    error = deciding(error)
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    if cause and type(error) in (RetryAfter, Fail) and not summarise(error):
        return deciding(cause)
    return error


def deciding(error: BaseException) -> BaseException:
    """The exception that decides the outcome: `error` itself, or a member if it is a group."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    return max(map(deciding, error.exceptions), key=_precedence)


def _precedence(error: BaseException) -> tuple[int, float]:
    if isinstance(error, Snooze):  # Last, so that a real failure beside it still uses an attempt.
        return 0, error.delay
    if isinstance(error, RetryAfter):
        return 2, error.delay
    return 4 if isinstance(error, Fail) else 3 if isinstance(error, Cancel) else 1, 0


def without_running(
    record: Record, policy: Policy, codebook: Codebook, result: Shape | None, *, decodes: bool
) -> Outcome | None:
    """The outcome of a job that was just claimed, or None if its handler is to be called.

    `result` is the shape of the handler's result, or None if this process has no handler for the
    job. `decodes` says whether the job's data must be decoded before it can be handed over.
    """
    inputs = record.inputs
    continued = bool(inputs and inputs.continued)
    if record.cancelling:
        return cancelled(record, policy)
    codec = missing_codec(record, codebook) if decodes or continued else ""
    if codec or result is None:
        return set_aside(record, codec)
    if problem := _options_error(record.options):
        return failed(record, Policy(), InvalidOption(problem))
    ending = _ending_before_start(record, policy)
    if continued and not ending:
        return _continuation_ending(record, policy, codebook, result)
    return ending


@lru_cache(maxsize=1024)
def _options_error(options: str | None) -> str | None:
    try:
        load_options(options)
    except Exception as error:
        return summarise(error)
    return None


def _ending_before_start(record: Record, policy: Policy) -> Ending | None:
    if record.inputs and record.inputs.cancelled:
        return cancelled(record, policy)
    if record.overdue:
        return expired(record, policy, record.started_at or 0)
    if record.inputs and record.inputs.problem:
        return failed(record, policy, StepFailed(record.inputs.problem))
    if record.open_starts and policy.retry.attempts == 1:
        reason = "Its worker died after it had been started, and it has only one attempt."
    elif record.open_starts >= FAIL_AT:
        reason = (
            f"It crashes its worker: {record.open_starts + 1} starts each ended with the worker "
            "dead or frozen, the last with no other job started beside it."
        )
    else:
        return None
    return failed(record, policy, Interrupted(reason))


def _continuation_ending(
    record: Record, policy: Policy, codebook: Codebook, shape: Shape
) -> Ending:
    """How a job ends once the workflow that it continued as has a result."""
    assert record.inputs
    outputs = record.inputs.outputs[WHOLE]
    if shape is IGNORED:
        return completed(record, policy, None)
    if shape.annotation is Any and UNSTORED in (
        outputs if isinstance(outputs, list) else [outputs]
    ):
        return completed(record, policy, UNSTORED)
    try:
        text = shape.encode(shape.decode(joined(outputs, codebook)))
        stored = stored_result(record, codebook, text, shape)
    except InvalidPayload as error:
        guard_errors(record, codebook, secrets_of([record], codebook, policy.secret))
        return failed(record, policy, error)
    return completed(record, policy, None if text == "null" else stored)


def undecodable(record: Record, policy: Policy, error: InvalidPayload, fingerprint: str) -> Outcome:
    """`fingerprint` is that of the task's code, or empty for a handler."""
    if isinstance(error, UnknownArgument) and fingerprint:
        # In a rolling deploy, another release takes it.
        return set_aside(record, "", error.field, fingerprint)
    if isinstance(error, CodecError):  # A codec may depend on a service.
        return raised(record, policy, error, 0)
    return failed(record, policy, error)


def stopped(record: Record, policy: Policy, why: str, elapsed: float) -> Outcome:
    """The outcome when a running job is interrupted for its worker's sake."""
    if policy.retry.attempts > 1:
        return handed_back(record)
    error = Interrupted(f"Its worker {why} while it was running, and it has only one attempt.")
    return failed(record, policy, error, elapsed)


def storable_instead(
    record: Record, policy: Policy, outcome: Outcome, refusal: Exception
) -> Outcome:
    """A simpler outcome to write when the database refuses the text of `outcome`."""
    reason = summarise(refusal).encode("ascii", "backslashreplace").decode()
    lost = "error" if outcome.errors else "result"
    error = InvalidPayload(f"The database refused this attempt's {lost}: {reason}")
    plain = failed(msgspec.structs.replace(record, errors=None), policy, error)
    return msgspec.structs.replace(outcome, errors=plain.errors) if outcome.errors else plain


def is_stored(written: Outcome, claimed: Record, now: Record | None) -> bool:
    """Whether a job's row shows that a write whose reply was lost went through.

    `claimed` is the row as it was claimed. If the row cannot tell, the answer is no.
    """
    if now is None:
        return False
    if written.errors:
        return msgspec.json.decode(written.errors, type=list[AttemptError])[-1] in read_errors(now)
    if isinstance(written, Ending):
        return (now.claim, now.state) == (written.claim, written.state)
    return now.finished_at is None and now.rescues == claimed.rescues


def _run_again(record: Record, delay: float, errors: str | None) -> Change:
    return Change(record.id, record.claim, "scheduled" if delay else "ready", 0, delay, errors)


def summarise(error: BaseException, mask: Callable[[str], str] = str) -> str:
    """The error's message as text that every database can store."""
    try:
        return storable(mask(str(error)), LONGEST_MESSAGE)
    except BaseException:
        return "<the exception's __str__ raised>"


def _with_error(record: Record, error: BaseException, elapsed: float) -> str:
    errors = read_errors(record)
    trace = tracebacks.format_error(error)
    error = recorded(error)  # Only the traceback shows the rest of a group or a chain.
    mask = record.secrets.mask if record.secrets else str
    texts = summarise(error, mask), storable(mask(trace), LONGEST_TRACEBACK)
    if record.encrypt:
        texts = ENCRYPTED, _encrypted(record.encrypt, texts)
    errors.append(
        AttemptError(
            attempt=record.failures + 1,
            at=datetime.fromtimestamp((record.started_at or 0) + elapsed, UTC),
            type=storable(type(error).__qualname__, 200),
            message=texts[0],
            traceback=texts[1],
            module=storable(str(type(error).__module__), 200),
            took=round(elapsed, 6),
            fingerprint=tracebacks.fingerprint(error),
        )
    )
    # The first error often explains the others, so drop the second.
    while len(encoded := msgspec.json.encode(errors)) > LARGEST_ERRORS or len(errors) > MOST_ERRORS:
        del errors[1 if len(errors) > 2 else 0]
    return encoded.decode()


def _encrypted(encrypt: Callable[[str], str], texts: tuple[str, str]) -> str:
    try:
        return encrypt(msgspec.json.encode(texts).decode())
    except InvalidPayload:  # A wrapper may depend on a service. The attempt is recorded even so.
        return ""


def storable(text: str, longest: int) -> str:
    """Shorten text in the middle to about `longest` characters, and escape lone surrogates."""
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]} ... {len(text) - longest:,} characters left out ... {text[-half:]}"
    is_plain = type(text) is str and text.isascii()
    return text if is_plain else text.encode(errors="backslashreplace").decode()
