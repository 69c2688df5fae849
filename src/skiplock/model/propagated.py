"""The headers in which `propagate` stores a caller's context."""

from collections.abc import Sequence

import msgspec

CONTEXT_HEADER = "context."

_decode = msgspec.json.Decoder(dict[str, str]).decode


def _readable(headers: str | None) -> dict[str, str] | None:
    try:
        return _decode(headers or "{}")
    except (msgspec.DecodeError, UnicodeError):  # Plain SQL can store any headers.
        return None


def context_in(headers: str | None) -> dict[str, str]:
    return {k: v for k, v in (_readable(headers) or {}).items() if k.startswith(CONTEXT_HEADER)}


def keeping_context(old: str | None, new: str) -> str:
    """A changed job's headers. The code that changes a job seldom has the job's context."""
    kept = context_in(old)
    return msgspec.json.encode(kept | _decode(new)).decode() if kept else new


def batch_key(headers: str | None, names: Sequence[str]) -> object:
    """Equal for jobs that have the same values under these names."""
    found = _readable(headers)
    return headers if found is None else tuple(map(found.get, names))
