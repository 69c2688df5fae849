"""The options of queues, tasks and jobs, and how they combine into a job's policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypedDict

import msgspec

from skiplock import checks
from skiplock.checks import Check, Duration
from skiplock.errors import InvalidOption
from skiplock.retry import Retry

DEFAULT_QUEUE = "default"
LARGEST_HEADERS = 16 * 1024
LARGEST_BATCH = 10_000


class QueueOptions(TypedDict, total=False):
    """What a queue sets for its jobs. A task or a job can override each."""

    retry: Retry
    timeout: Duration | None
    on_timeout: Literal["retry", "fail"]
    retention: Duration | None
    failed_retention: Duration | None


class HandlerOptions(QueueOptions, total=False):
    executor: Literal["process"] | None


class TaskOptions(HandlerOptions, total=False):
    queue: str
    priority: int


class SendOptions(QueueOptions, total=False):
    priority: int
    delay: Duration
    at: datetime
    headers: Mapping[str, str]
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


def _retry(option: str, value: object) -> Retry:
    if not isinstance(value, Retry):
        raise checks.refuse(option, "a Retry, such as Retry(attempts=5)", value)
    return value


def _headers(option: str, value: object) -> str:
    if not isinstance(value, Mapping) or not all(
        isinstance(text, str) for pair in value.items() for text in pair
    ):
        raise checks.refuse(option, "a mapping of strings to strings", value)
    try:
        encoded = msgspec.json.encode(dict(value))
    except (TypeError, UnicodeError):
        raise checks.refuse(option, "plain, valid Unicode text", value) from None
    if len(encoded) > LARGEST_HEADERS:
        raise checks.refuse(option, f"at most {LARGEST_HEADERS:,} bytes as JSON", value)
    return encoded.decode()


QUEUE_CHECKS: dict[str, Check] = {
    "retry": _retry,
    "timeout": checks.optional(checks.positive_duration),
    "on_timeout": checks.one_of("retry", "fail"),
    "retention": checks.optional(checks.duration),
    "failed_retention": checks.optional(checks.duration),
}
HANDLER_CHECKS: dict[str, Check] = QUEUE_CHECKS | {
    "executor": checks.optional(checks.one_of("process")),
}
_PLACE_CHECKS: dict[str, Check] = {
    "queue": checks.name,
    "priority": checks.integer(-32_767, 32_767),
}
TASK_CHECKS = HANDLER_CHECKS | _PLACE_CHECKS
JOB_CHECKS: dict[str, Check] = (
    QUEUE_CHECKS
    | _PLACE_CHECKS
    | {
        "delay": checks.duration,
        "at": checks.instant,
        "headers": _headers,
        "connection": lambda option, value: value,
    }
)


def policy_part(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if option in QUEUE_CHECKS}


def dump_policy(options: Mapping[str, Any]) -> str | None:
    """The stored form of the policy options among `options`, or None if there are none."""
    part = policy_part(options)
    return msgspec.json.encode(part, order="sorted").decode() if part else None


def load_policy(stored: str | None) -> dict[str, Any]:
    """Read stored policy options. They may come from plain SQL, so they are checked again."""
    if stored is None:
        return {}
    try:
        options = msgspec.json.decode(stored, type=dict[str, Any])
        if isinstance(options.get("retry"), dict):
            options["retry"] = Retry(**options["retry"])
    except (msgspec.DecodeError, TypeError) as error:
        raise InvalidOption(f"stored options: {error}") from None
    return checks.check_all("stored options", options, QUEUE_CHECKS)
