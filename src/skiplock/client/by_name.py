"""Applies a task's declared options to a job that is sent by name or to another queue."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from skiplock.errors import InvalidOption
from skiplock.model.key_functions import spells_out
from skiplock.model.limiters import PENDING, load_uses
from skiplock.model.manifest import TaskInfo
from skiplock.model.options import all_secret, dump_options, load_options, timing_part
from skiplock.model.record import NewJob, UniqueKey


def check_keys(queue: str, info: TaskInfo, given: Mapping[str, Any]) -> None:
    """Require explicit keys: key functions need arguments, and a lost key allows duplicates."""
    for option in ("group", "unique"):
        if option in info.needs and not spells_out(given, option):
            raise InvalidOption(
                f"sending to {queue!r}: the task {info.task!r} declares {option}, which a job "
                f"sent by name does not get. Call its enqueue, or pass the key as {option}= here."
            )


def refuse_plain_text(queue: str, info: TaskInfo) -> InvalidOption:
    whose = f"the task {info.task!r}" if info.task else "that queue"
    return InvalidOption(
        f"sending to {queue!r}: jobs of {whose} are encrypted, and this one would not be. "
        f"Give this app the same codec, as in jobs.queue({queue!r}, codec=...)."
    )


def lacks_limiters(job: NewJob, info: TaskInfo) -> bool:
    return bool(info.limiters and load_uses(job.limiters).lacks(info.limiters))


def with_task_options(job: NewJob, info: TaskInfo, given: Mapping[str, Any]) -> NewJob:
    changes: dict[str, Any] = {}
    delay, unique_key = job.delay, job.unique_key
    # A bare key only identifies duplicates. The task's `Unique` says how to treat them.
    if info.unique and unique_key and given.get("bare_key"):
        until, replaces, wait, max_wait = info.unique
        changes["unique_key"] = UniqueKey(unique_key.digest, until, replaces, max_wait)
        changes["yields_key"] = unique_key.digest if replaces else None
        if wait and delay is None and job.at is None:
            changes["delay"] = delay = wait
            changes["expires"] = job.expires and job.expires + wait
    if info.priority and "priority" not in given:
        changes["priority"] = info.priority
    if info.expires and "expires" not in given:
        timing = timing_part({"delay": delay, "at": job.at, "expires": info.expires})
        changes["expires"], changes["deadline"] = timing[2:]
    if info.secret:
        changes["options"] = _with_secrets(job.options, info.secret)
    if lacks_limiters(job, info) and not (uses := load_uses(job.limiters)).pending:
        changes["limiters"] = uses._replace(pending=PENDING).dump()
    return replace(job, **changes) if changes else job


@lru_cache(maxsize=256)
def _with_secrets(stored: str | None, secrets: tuple[str, ...]) -> str | None:
    options = load_options(stored)
    return dump_options(options | {"secret": all_secret(options, {"secret": secrets})})
