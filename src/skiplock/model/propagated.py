"""The headers in which `propagate` stores a caller's context."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from skiplock.model.record import ArgumentsKey, NewJob
from skiplock.model.unique import digest

CONTEXT_HEADER = "context."

_decode = msgspec.json.Decoder(dict[str, str]).decode


def _readable(headers: str | None) -> dict[str, str] | None:
    try:
        return _decode(headers or "{}")
    except (msgspec.DecodeError, UnicodeError):  # Plain SQL can store any headers.
        return None


def context_in(headers: str | None) -> dict[str, str]:
    return {k: v for k, v in (_readable(headers) or {}).items() if k.startswith(CONTEXT_HEADER)}


def keeping_context(old: str | None, new: str | None, given: Mapping[str, str]) -> str:
    """A changed job's headers. Its context stays, but for the headers that were `given` by name.

    The code that changes a job often has another context, such as the public tenant's.
    """
    others = {k: v for k, v in _decode(new or "{}").items() if not k.startswith(CONTEXT_HEADER)}
    return msgspec.json.encode(others | context_in(old) | dict(given)).decode()


def batch_key(headers: str | None, names: Sequence[str]) -> object:
    """Equal for jobs that have the same values under these names."""
    found = _readable(headers)
    return headers if found is None else tuple(map(found.get, names))


def with_context_in_key(job: NewJob, headers: Mapping[str, str], names: Sequence[str]) -> NewJob:
    """Two tenants' calls are not duplicates of each other, even with equal arguments."""
    context = {name: headers[name] for name in names if name in headers}
    if not (context and isinstance(key := job.unique_key, ArgumentsKey)):
        return job
    wider = digest(job.queue, job.task, [key.digest, context])
    return replace(job, unique_key=replace(key, digest=wider), yields_key=job.yields_key and wider)
