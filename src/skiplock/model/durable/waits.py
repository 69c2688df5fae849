"""What a durable function can wait for."""

import hashlib
from typing import Any, Literal

import msgspec

from skiplock.codecs.codebook import Codebook

# "retry" is a step's next attempt. "restart" only hands the job back, between two steps.
WaitKind = Literal["sleep", "signal", "join", "retry", "divergence", "restart"]


class Wait(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    kind: WaitKind
    title: str
    # When the wait ends by itself, in seconds from the epoch on the database's clock.
    due_at: float | None = None
    # What wakes the job sooner: a `signal_address` or a `workflow_address`.
    address: int | None = None
    # A signal's `{"key": ...}` in a codec's stored form, or what `arguments` reads.
    detail: str | None = None
    # As in a `DurableRecord`.
    secret: str | None = None

    def arguments(self, codebook: Codebook) -> tuple[Any, Any]:
        """A divergence's recorded and new arguments, as JSON values. Raises `CodecError`."""
        pair = msgspec.json.decode(self.detail or "{}", type=dict[str, msgspec.Raw])
        recorded, new = (codebook.decode(bytes(pair[name])) for name in ("recorded", "new"))
        return msgspec.json.decode(recorded), msgspec.json.decode(new)


def signal_digest(name: str, key: str) -> str:
    return hashlib.sha256(f"{name} {key}".encode()).hexdigest()[:32]


def signal_address(digest: str) -> int:
    """A positive bigint. Two signals may share one, so a receiver also compares the digests."""
    return int(digest[:15], 16) + 1


def workflow_address(workflow: int) -> int:
    return -workflow
