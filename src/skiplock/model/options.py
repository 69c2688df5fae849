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
from skiplock.model.limits import LIMIT_CHECKS, LimitOptions, Rate
from skiplock.model.redaction import EVERYTHING
from skiplock.model.retry import Retry
from skiplock.model.unique import Key, KeyFunction, Unique, unique_option
from skiplock.model.validation import Check, Duration

DEFAULT_QUEUE = "default"
LARGEST_HEADERS = 16 * 1024
LARGEST_BATCH = 10_000


class PolicyOptions(TypedDict, total=False):
    """What a queue sets for its jobs. A task or a job can override each."""

    retry: Retry
    timeout: Duration | None
    on_timeout: Literal["retry", "fail"]
    retention: Duration | None
    failed_retention: Duration | None
    dead_letter: str | None
    secret: Sequence[str] | Literal[True]


class QueueOverrides(PolicyOptions, LimitOptions, total=False):
    pass


class CodeOptions(TypedDict, total=False):
    """What only code can hold, so each process has to declare it."""

    codec: Codec
    middleware: Sequence[Callable[..., Any]]


@dataclass(frozen=True, init=False)
class Pgmq:
    """A queue's source: the pgmq queue of that name, polled every `poll_interval`.

    With `notify`, it gets pgmq's insert trigger, and workers wait to hear from that.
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
    source: Literal["pgmq"] | Pgmq


class HandlerOptions(PolicyOptions, CodeOptions, total=False):
    executor: Literal["process"] | None


class UnplacedOptions(HandlerOptions, total=False):
    group: Key | KeyFunction | None
    unique: bool | Key | KeyFunction | Unique
    expires: Duration | None


class TaskDefaults(UnplacedOptions, total=False):
    queue: str
    priority: int


class TaskOptions(TaskDefaults, total=False):
    name: str
    aliases: list[str] | tuple[str, ...]


class EditOptions(PolicyOptions, total=False):
    priority: int
    delay: Duration
    at: datetime
    expires: Duration | datetime | None
    headers: Mapping[str, str]


class SendOptions(EditOptions, total=False):
    group: Key | KeyFunction | None
    unique: bool | Key | KeyFunction | Unique
    connection: object


class JobOptions(SendOptions, total=False):
    queue: str


@dataclass(frozen=True, slots=True)
class Policy:
    """How a job is treated, with the defaults for whatever nobody set."""

    retry: Retry = Retry()  # noqa: RUF009 - frozen, so sharing one is safe
    timeout: float | None = 15 * 60
    on_timeout: Literal["retry", "fail"] = "retry"
    retention: float | None = 7 * 86400
    failed_retention: float | None = None
    dead_letter: str | None = None
    # The names of values that people are not shown. "*" is all of them.
    secret: tuple[str, ...] = ()

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Policy":
        """Later layers override earlier ones, except that nothing stops being secret."""
        options = {option: value for layer in layers for option, value in layer.items()}
        options["secret"] = all_secret(*layers)
        return cls(**options)


def all_secret(*layers: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(sorted({name for layer in layers for name in layer.get("secret", ())}))


def _secret(option: str, value: object) -> tuple[str, ...]:
    return (EVERYTHING,) if value is True else tuple(sorted(validation.names(option, value)))


def _retry(option: str, value: object) -> Retry:
    if not isinstance(value, Retry):
        raise validation.refuse(option, "a Retry, such as Retry(attempts=5)", value)
    return value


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
    "retry": _retry,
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
HANDLER_CHECKS: dict[str, Check] = (
    POLICY_CHECKS | CODE_CHECKS | {"executor": validation.optional(validation.one_of("process"))}
)
PLACE_CHECKS: dict[str, Check] = {
    "queue": validation.name,
    "priority": validation.integer(-32_767, 32_767),
    "group": _group,
    "unique": unique_option,
    "expires": validation.optional(validation.positive_duration),
}
TASK_CHECKS = HANDLER_CHECKS | PLACE_CHECKS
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
    elif get("source") and (limit := _first_limit(options)):
        problem = (
            f"pgmq has nowhere to keep {limit}. Use a queue of Skiplock's own, or limit each "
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
    """A job's (delay, at, expires, deadline). A duration to expire counts from when it is due."""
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
