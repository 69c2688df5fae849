"""What a durable function can wait for."""

import hashlib
from typing import Any, Literal

import msgspec

from skiplock.codecs.codebook import Codebook

# "retry" is a step's next attempt. "restart" only hands the job back, between two steps.
WaitKind = Literal["sleep", "signal", "join", "retry", "divergence", "restart"]

# Ends the title of a divergence over whether the function cancels a call.
CANCELLED = " (cancelled in only one run)"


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

    @classmethod
    def divergence(
        cls, title: str, recorded: str | None, new: str | None, secret: str | None
    ) -> "Wait":
        # Each of the two is in its own stored form, which is JSON.
        pair = {"recorded": msgspec.Raw(recorded or "null"), "new": msgspec.Raw(new or "null")}
        return cls("divergence", title, detail=msgspec.json.encode(pair).decode(), secret=secret)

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
