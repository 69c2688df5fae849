"""The options of queues, tasks and jobs, and how they combine into a job's policy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypedDict

import msgspec

from skiplock.codecs import Codec
from skiplock.codecs.codebook import check_codec
from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.limiters import DeclaredLimiter, LimiterUse, limiters_option
from skiplock.model.limits import LIMIT_CHECKS, LimitOptions, Rate
from skiplock.model.redaction import EVERYTHING
from skiplock.model.retry import Retry
from skiplock.model.unique import Key, KeyFunction, Unique, unique_option
from skiplock.model.validation import Check, Duration

DEFAULT_QUEUE = "default"
LARGEST_HEADERS = 16 * 1024
LARGEST_BATCH = 10_000


class PolicyOptions(TypedDict, total=False):
    """The options that a queue sets for its jobs. A task or a job can override each of them."""

    retry: Retry
    timeout: Duration | None
    on_timeout: Literal["retry", "fail"]
    retention: Duration | None
    failed_retention: Duration | None
    dead_letter: str | None
    secret: Sequence[str] | Literal[True]


class QueueOverrides(PolicyOptions, LimitOptions, total=False):
    """The options of `Queue.override`. `QueueOptions` describes each key."""


class CodeOptions(TypedDict, total=False):
    """Options that cannot be stored in the database, so each process has to declare them."""

    codec: Codec
    middleware: Sequence[Callable[..., Any]]


@dataclass(frozen=True, init=False)
class Pgmq:
    """Keeps a queue's jobs in the pgmq queue of the same name, for the `source` option.

    `source="pgmq"` is short for `source=Pgmq()`. The arguments decide how workers find messages
    that other programs send. Skiplock's own enqueues wake workers in any case.

    Args:
        notify: Whether to add pgmq's insert trigger, so that workers are notified of new messages.
            With the trigger, one sender's open transaction can delay the other senders.
        poll_interval: How often a worker looks for new messages when it is not notified, from 0.01
            to 300 seconds.

    Raises:
        InvalidOption: `notify` is not a bool, or `poll_interval` is out of range.
    """

    notify: bool
    poll_interval: float

    def __init__(self, *, notify: bool = False, poll_interval: Duration = 0.1) -> None:
        seconds = validation.duration("Pgmq: poll_interval", poll_interval)
        vars(self).update(
            notify=validation.flag("Pgmq: notify", notify),
            poll_interval=validation.number(0.01, 300)("Pgmq: poll_interval", seconds),
        )


class QueueOptions(QueueOverrides, CodeOptions, total=False):
    """The options of `jobs.queue`. Durations are seconds or a `timedelta`.

    Limits apply across all workers together. A task or a job can override the keys from `retry` to
    `secret`.

    Attributes:
        retry: The `Retry` policy. The default is three attempts.
        timeout: The longest time for one attempt, or None. The default is 15 minutes.
        on_timeout: "retry" (the default), or "fail" to end the job at its first timeout.
        retention: How long a completed or cancelled job is kept. The default is 7 days. 0 keeps no
            history and no result, and None keeps the job forever.
        failed_retention: The same for a failed job. The default is None.
        dead_letter: The queue that gets a dead letter when a job fails.
        secret: The names of values to hide from people, or True for all values.
        concurrency: The most jobs that run at once.
        rate: A `Rate`: the most jobs that start in a period.
        group_concurrency: The concurrency of each group. Give one number, or a mapping from group
            names, or prefixes such as "pro/*", to numbers. None means no limit.
        group_rate: The `Rate` of each group, in the same forms.
        ordered: Whether each group runs one job at a time, oldest first.
        failure_blocks: With `ordered`, whether a failed job blocks its group. The default is True.
        fair: Whether groups take turns to start their jobs.
        codec: How data and results are stored. The default is the app's codec.
        middleware: Middleware that runs around the queue's handlers.
        source: "pgmq" or a `Pgmq`, to keep the jobs in pgmq instead of Skiplock's tables.
    """

    source: Literal["pgmq"] | Pgmq


class HandlerOptions(PolicyOptions, CodeOptions, total=False):
    """The options of `jobs.handler`. Durations are seconds or a `timedelta`.

    Each key overrides the queue's option, except that `secret` and `middleware` add to the queue's.

    Attributes:
        retry: The `Retry` policy. The default is three attempts.
        timeout: The longest time for one attempt, or None. The default is 15 minutes.
        on_timeout: "retry" (the default), or "fail" to end the job at its first timeout.
        retention: How long a completed or cancelled job is kept. The default is 7 days. 0 keeps no
            history and no result, and None keeps the job forever.
        failed_retention: The same for a failed job. The default is None.
        dead_letter: The queue that gets a dead letter when a job fails.
        secret: The names of values to hide from people, or True for all values.
        codec: How data and results are stored. The default is the queue's codec, or the app's.
        middleware: Middleware that runs around the handler.
        executor: "process" runs the handler in a child process.
        ignore_result: Whether to drop what the handler returns. The job's result is then None.
        limiters: The limiters that each job must have room in: a `Limiter`, or its `use(...)`.
    """

    executor: Literal["process"] | None
    ignore_result: bool
    limiters: Sequence[DeclaredLimiter | LimiterUse]


class UnplacedOptions(HandlerOptions, total=False):
    """`TaskOptions` without `queue`, `priority`, `name` and `aliases`, for Django's tasks."""

    group: Key | KeyFunction | None
    unique: bool | Key | KeyFunction | Unique
    expires: Duration | None
    durable: bool


class TaskDefaults(UnplacedOptions, total=False):
    """The options of a `Router`: `TaskOptions` without `name` and `aliases`."""

    queue: str
    priority: int


class TaskOptions(TaskDefaults, total=False):
    """The options of `jobs.task`. Durations are seconds or a `timedelta`.

    A task's options override its queue's, except that `secret` and `middleware` add to the queue's.

    Attributes:
        name: The name by which jobs refer to the task. The default is the function's name.
        aliases: Earlier names of the task, so that jobs stored under them still run.
        queue: The task's queue. The default is "default".
        priority: From -32,767 to 32,767. Higher starts first within a queue. The default is 0.
        group: The key that group limits apply to, or a function of the arguments that gives it.
        unique: What makes a job a duplicate: True for all of the arguments, a key, a key function
            or a `Unique`.
        expires: How long after it is first due a job fails, if it is still waiting.
        retry: The `Retry` policy. The default is three attempts.
        timeout: The longest time for one attempt, or None. The default is 15 minutes.
        on_timeout: "retry" (the default), or "fail" to end the job at its first timeout.
        retention: How long a completed or cancelled job is kept. The default is 7 days. 0 keeps no
            history and no result, and None keeps the job forever.
        failed_retention: The same for a failed job. The default is None.
        dead_letter: The queue that gets a dead letter when a job fails.
        secret: The names of values to hide from people, or True for all values.
        codec: How arguments and results are stored. The default is the queue's codec, or the app's.
        middleware: Middleware that runs around the task's function.
        executor: "process" runs the function in a child process.
        ignore_result: Whether to drop what the function returns. The job's result is then None.
        limiters: The limiters that each job must have room in: a `Limiter`, or its `use(...)`.
        durable: Whether the function can have steps, sleeps, signals and joins. It is then replayed
            after a crash or a wait, and `timeout` applies to its code between those calls.
    """

    name: str
    aliases: list[str] | tuple[str, ...]


class EditOptions(PolicyOptions, total=False):
    """The options of `update`: `SendOptions` without the keys and `connection`."""

    priority: int
    delay: Duration
    at: datetime
    expires: Duration | datetime | None
    headers: Mapping[str, str]


class SendOptions(EditOptions, total=False):
    """The options of `jobs.send`. Durations are seconds or a `timedelta`.

    A job's options override its task's and its queue's, except that `secret` adds to theirs.

    Attributes:
        connection: The caller's connection or session. The job is stored in its transaction.
        delay: How long from now the job is due. Give `delay` or `at`, not both.
        at: When the job is due, as a `datetime` with a time zone.
        expires: When the job fails if it is still waiting: a `datetime`, or a duration from when
            the job is first due.
        priority: From -32,767 to 32,767. Higher starts first within a queue.
        group: The key that group limits apply to, or a function of the data that gives it.
        unique: What makes the job a duplicate: True for all of the data, a key, a key function or a
            `Unique`. False turns the task's option off.
        limiters: More limiters for the job, or other keys and costs for those of its task.
        headers: Strings by name, for the handler. The limit is 16 KiB as JSON.
        retry: The `Retry` policy.
        timeout: The longest time for one attempt, or None for no limit.
        on_timeout: "retry", or "fail" to end the job at its first timeout.
        retention: How long the job is kept once it is completed or cancelled. 0 keeps no history
            and no result, and None keeps the job forever.
        failed_retention: The same, if the job fails.
        dead_letter: The queue that gets a dead letter if the job fails.
        secret: The names of values to hide from people, or True for all values.
    """

    group: Key | KeyFunction | None
    unique: bool | Key | KeyFunction | Unique
    limiters: Sequence[DeclaredLimiter | LimiterUse]
    connection: object


class JobOptions(SendOptions, total=False):
    """The options of `task.using`. Durations are seconds or a `timedelta`.

    A job's options override its task's and its queue's, except that `secret` adds to theirs.

    Attributes:
        connection: The caller's connection or session. The job is stored in its transaction.
        queue: The queue to use instead of the task's.
        delay: How long from now the job is due. Give `delay` or `at`, not both.
        at: When the job is due, as a `datetime` with a time zone.
        expires: When the job fails if it is still waiting: a `datetime`, or a duration from when
            the job is first due.
        priority: From -32,767 to 32,767. Higher starts first within a queue.
        group: The key that group limits apply to, or a function of the arguments that gives it.
        unique: What makes the job a duplicate: True for all of the arguments, a key, a key function
            or a `Unique`. False turns the task's option off.
        limiters: More limiters for the job, or other keys and costs for those of its task.
        headers: Strings by name, for the handler. The limit is 16 KiB as JSON.
        retry: The `Retry` policy.
        timeout: The longest time for one attempt, or None for no limit.
        on_timeout: "retry", or "fail" to end the job at its first timeout.
        retention: How long the job is kept once it is completed or cancelled. 0 keeps no history
            and no result, and None keeps the job forever.
        failed_retention: The same, if the job fails.
        dead_letter: The queue that gets a dead letter if the job fails.
        secret: The names of values to hide from people, or True for all values.
        key: Only for `step`: a name by which a replay finds the step, instead of by its arguments.
    """

    queue: str
    key: Key


@dataclass(frozen=True, slots=True)
class Policy:
    """How jobs are retried, timed out and kept, with defaults for the options that are not set.

    Attributes:
        retry: The retry policy.
        timeout: The most seconds for one attempt, or None for no limit.
        on_timeout: "retry", or "fail" if a job ends at its first timeout.
        retention: How many seconds a completed or cancelled job is kept, or None for forever.
        failed_retention: The same for a failed job.
        dead_letter: The queue that gets a dead letter when a job fails, or None.
        secret: The names of values that are hidden from people. "*" means all values.
    """

    retry: Retry = Retry()  # noqa: RUF009 - frozen, so sharing one is safe
    timeout: float | None = 15 * 60
    on_timeout: Literal["retry", "fail"] = "retry"
    retention: float | None = 7 * 86400
    failed_retention: float | None = None
    dead_letter: str | None = None
    secret: tuple[str, ...] = ()

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Policy":
        """Merge options. Later layers override earlier layers, but `secret` names add up."""
        options = {option: value for layer in layers for option, value in layer.items()}
        options["secret"] = all_secret(*layers)
        for retry in (layer["retry"] for layer in layers if "retry" in layer):
            if retry.on is not None:  # A job's own `Retry` cannot have `on`.
                options["retry"] = Retry(**vars(options["retry"]) | {"on": retry.on})
        return cls(**options)


def all_secret(*layers: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(sorted({name for layer in layers for name in layer.get("secret", ())}))


def _secret(option: str, value: object) -> tuple[str, ...]:
    return (EVERYTHING,) if value is True else tuple(sorted(validation.names(option, value)))


def _retry(option: str, value: object) -> Retry:
    if not isinstance(value, Retry):
        raise validation.refuse(option, "a Retry, such as Retry(attempts=5)", value)
    return value


def _stored_retry(option: str, value: object) -> Retry:
    if (retry := _retry(option, value)).on is not None:
        raise InvalidOption(
            f"{option}: this Retry is stored in the database, which cannot hold the classes in "
            "`on`. Give Retry(on=...) to the task, the handler or their Router."
        )
    return retry


def check_headers(option: str, value: object) -> str:
    if not isinstance(value, Mapping) or not all(
        isinstance(text, str) for pair in value.items() for text in pair
    ):
        raise validation.refuse(option, "a mapping of strings to strings", value)
    try:
        encoded = msgspec.json.encode(dict(value))
    except (TypeError, UnicodeError):
        raise validation.refuse(option, "plain, valid Unicode text", value) from None
    if len(encoded) > LARGEST_HEADERS:
        raise validation.refuse(option, f"at most {LARGEST_HEADERS:,} bytes as JSON", value)
    return encoded.decode()


def check_middleware(option: str, value: object) -> Callable[..., Any]:
    if not callable(value) or inspect.iscoroutinefunction(value):
        expected = "a generator, or a function that returns a context manager"
        raise validation.refuse(option, expected, value)
    if isinstance(value, type) and value.__module__.startswith("skiplock."):
        raise InvalidOption(f"{option}: write {value.__name__}(...), with the parentheses.")
    return value


def _all_middleware(option: str, value: object) -> tuple[Callable[..., Any], ...]:
    if not isinstance(value, list | tuple):
        raise validation.refuse(option, "a list", value)
    return tuple(check_middleware(f"each of {option}", each) for each in value)


def _source(option: str, value: object) -> Pgmq:
    source = Pgmq() if value == "pgmq" else value
    if not isinstance(source, Pgmq):
        raise validation.refuse(option, "'pgmq' or a Pgmq(...)", value)
    return source


def _group(option: str, value: object) -> object:
    return value if value is None or callable(value) else validation.key(option, value)


def _expires(option: str, value: object) -> object:
    if isinstance(value, datetime):
        validation.instant(option, value)
        return value
    return validation.positive_duration(option, value)


POLICY_CHECKS: dict[str, Check] = {
    "retry": _stored_retry,
    "timeout": validation.optional(validation.positive_duration),
    "on_timeout": validation.one_of("retry", "fail"),
    "retention": validation.optional(validation.duration),
    "failed_retention": validation.optional(validation.duration),
    "dead_letter": validation.optional(validation.name),
    "secret": _secret,
}
QUEUE_CHECKS = POLICY_CHECKS | LIMIT_CHECKS
CODE_CHECKS: dict[str, Check] = {"codec": check_codec, "middleware": _all_middleware}
DECLARATION_CHECKS = QUEUE_CHECKS | CODE_CHECKS | {"source": _source}
STORED_CHECKS = QUEUE_CHECKS | {"source": validation.one_of("pgmq")}
HANDLER_CHECKS: dict[str, Check] = {
    **POLICY_CHECKS,
    **CODE_CHECKS,
    "retry": _retry,
    "ignore_result": validation.flag,
    "executor": validation.optional(validation.one_of("process")),
    "limiters": limiters_option,
}
PLACE_CHECKS: dict[str, Check] = {
    "queue": validation.name,
    "priority": validation.integer(-32_767, 32_767),
    "group": _group,
    "unique": unique_option,
    "limiters": limiters_option,
    "expires": validation.optional(validation.positive_duration),
}
TASK_CHECKS = HANDLER_CHECKS | PLACE_CHECKS | {"durable": validation.flag}
EDIT_CHECKS: dict[str, Check] = POLICY_CHECKS | {
    "priority": PLACE_CHECKS["priority"],
    "delay": validation.duration,
    "at": validation.instant,
    "expires": validation.optional(_expires),
    "headers": check_headers,
}
JOB_CHECKS: dict[str, Check] = (
    POLICY_CHECKS | PLACE_CHECKS | EDIT_CHECKS | {"connection": lambda option, value: value}
)
USING_CHECKS = JOB_CHECKS | {"key": validation.key}


def check_together(owner: str, queue: str | None, options: Mapping[str, Any]) -> None:
    """Refuse options that are each valid, but contradict one another."""
    get: Callable[..., Any] = options.get
    if get("delay") is not None and get("at") is not None:
        problem = "give delay or at, not both."
    elif isinstance(get("expires"), datetime) and get("expires").timestamp() <= (get("at") or 0):
        problem = "expires must be later than at."
    elif get("unique") and get("unique").wait and (get("delay") or get("at")):
        problem = "a debounce decides when its job is due, so leave out delay and at."
    elif queue and get("dead_letter") == queue:
        problem = f"dead_letter must be another queue than {queue!r}."
    elif get("durable") and get("dead_letter"):
        problem = "a durable job fails with its records, for retry() to resume: drop dead_letter."
    elif get("source") and (limit := _first_limit(options)):
        problem = (
            f"pgmq queues do not support {limit}. Use a queue in Skiplock's tables, or limit each "
            "worker by its concurrency or a middleware.RateLimit."
        )
    elif get("source") and get("ordered") and get("failure_blocks", not get("dead_letter")):
        problem = "on pgmq a failed job cannot block its group: set failure_blocks=False."
    elif get("ordered") and set(get("group_concurrency", {}).values()) - {1, None}:
        problem = "ordered runs one job of a group at a time, so leave out group_concurrency."
    elif get("failure_blocks") and not get("ordered"):
        problem = "failure_blocks needs ordered=True."
    elif get("failure_blocks") and get("dead_letter"):
        problem = "a job that goes to the dead_letter queue frees its group: drop failure_blocks."
    elif get("ordered") and get("failure_blocks", True) and get("failed_retention") == 0:
        problem = "a failed job that is not kept cannot block its group: set failure_blocks=False."
    else:
        return
    raise InvalidOption(f"{owner}: {problem}")


def _first_limit(options: Mapping[str, Any]) -> str | None:
    for option in ("concurrency", "rate", "group_concurrency", "group_rate", "fair"):
        value = options.get(option)
        if any(value.values()) if isinstance(value, Mapping) else value:
            return option
    return None


def check_edit(options: Mapping[str, Any]) -> dict[str, Any]:
    if not (changes := validation.check_all("update", options, EDIT_CHECKS)):
        raise InvalidOption(f"update: give at least one of {', '.join(EDIT_CHECKS)}.")
    check_together("update", None, changes)
    return changes


def policy_part(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if option in POLICY_CHECKS}


def timing_part(options: Mapping[str, Any]) -> tuple[float | None, ...]:
    """A job's (delay, at, expires, deadline). An `expires` duration starts when the job is due."""
    delay, at, expires = options.get("delay") or None, options.get("at"), options.get("expires")
    if isinstance(expires, datetime):
        return delay, at, None, expires.timestamp()
    if expires is None:
        return delay, at, None, None
    if at is None:
        return delay, None, (delay or 0) + expires, None
    return None, at, None, at + expires


def dump_options(options: Mapping[str, Any]) -> str | None:
    """The stored form of options, or None if there are none."""
    return msgspec.json.encode(options, order="sorted").decode() if options else None


def load_options(stored: str | None, known: Mapping[str, Check] = POLICY_CHECKS) -> dict[str, Any]:
    """Read stored options. They may come from plain SQL, so they are checked again."""
    if stored is None:
        return {}
    try:
        options = msgspec.json.decode(stored, type=dict[str, Any])
        for option, kind in (("retry", Retry), ("rate", Rate)):
            if isinstance(options.get(option), dict):
                options[option] = kind(**options[option])
        if isinstance(rates := options.get("group_rate"), dict):
            options["group_rate"] = {group: rate and Rate(**rate) for group, rate in rates.items()}
    except (msgspec.DecodeError, TypeError) as error:
        raise InvalidOption(f"stored options: {error}") from None
    return validation.check_all("stored options", options, known)
