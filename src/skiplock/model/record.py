"""A job's row: as it is written, and as it is read back."""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Literal, get_args
from uuid import UUID

import msgspec

from skiplock.model.progress import Checkpoint, Report
from skiplock.model.redaction import Secrets
from skiplock.model.workflows.inputs import Inputs

State = Literal["scheduled", "blocked", "ready", "running", "completed", "failed", "cancelled"]
"""The type of a job's state. `Job.state` explains each value."""
STATES: frozenset[State] = frozenset(get_args(State))
WAITING: frozenset[State] = frozenset({"scheduled", "blocked", "ready"})
ENDED: frozenset[State] = frozenset({"completed", "failed", "cancelled"})

# In an external source, a message's claim number is its read count plus a multiple of this. The
# multiple distinguishes messages that have the same id because their queue was recreated.
MESSAGE = 2**32
# Plain SQL may write any origin, and an id beyond bigint would fail every statement that used it.
Id = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class UniqueKey(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A new job's unique key, with the options of its `Unique`."""

    digest: str
    until: Literal["started", "finished"] | float
    replace: bool = False
    max_wait: float | None = None
    # Other digests of the same key: those that the job also takes, and those from earlier forms.
    aliases: tuple[str, ...] = ()
    former: tuple[str, ...] = ()
    # In a stored schedule whose `digest` is keyed: the plain digest, encrypted.
    plain: str | None = None


class ArgumentsKey(UniqueKey, frozen=True, omit_defaults=True, gc=False):
    """A key that is all of a call's arguments, because the application has named no key."""


class Origin(msgspec.Struct, omit_defaults=True, gc=False):
    """What made a job, other than an enqueue."""

    schedule: str | None = None
    tick: float | None = None
    tz: str | None = None
    topic: str | None = None
    workflow: Id = 0
    # Whether the job takes outputs of other steps.
    has_inputs: bool = msgspec.field(default=False, name="fed")
    # For an external source's message: the id and claim of the step that it runs for.
    step: tuple[Id, Id] | None = None
    # For a dead letter: the queues that it failed in, oldest first, and the job that failed first.
    queues: tuple[str, ...] = ()
    id: Id = 0
    claim: Id = 0
    task: str | None = None
    options: str | None = None
    secret: tuple[str, ...] = ()
    # The idempotency key of a dead letter's original job, or of a message's step.
    key: str | None = None
    # A dead letter uses no limiter, but the job that a redrive makes of it does.
    limiters: str | None = None

    def dump(self) -> str | None:
        return None if self == Origin() else msgspec.json.encode(self).decode()

    def before_failing(self) -> str | None:
        made_by = self.schedule, self.tick, self.tz, self.topic, self.workflow, self.has_inputs
        return Origin(*made_by, key=self.key).dump()

    @staticmethod
    def load(stored: str | bytes | None) -> "Origin":
        try:
            return msgspec.json.decode(stored or "{}", type=Origin)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return Origin()  # Only plain SQL can have written this.


# Cached, since the steps of a workflow mostly share one origin. Do not modify the result.
origin_of = lru_cache(maxsize=1024)(Origin.load)


class NewJob(msgspec.Struct, omit_defaults=True, gc=False):
    """A row to insert. `delay` and `expires` are seconds from now, the others from the epoch."""

    queue: str
    task: str | None
    payload: str
    priority: int = 0
    options: str | None = None
    headers: str | None = None
    delay: float | None = None
    at: float | None = None
    expires: float | None = None
    deadline: float | None = None
    group_key: str | None = None
    unique_key: UniqueKey | None = msgspec.field(default=None, name="hold")
    origin: str | None = None
    # A unique key's digest. The next job with that key supersedes this job.
    yields_key: str | None = None
    # See `StoredUses`.
    limiters: str | None = None


class Existing(int):
    """The id of an existing job, returned when a new job is a duplicate of it."""


class Record(msgspec.Struct, gc=False):
    """A job's row. Nothing in it is decoded yet, so that a bad row can only fail its own job."""

    id: int
    task: str | None
    payload: str | bytes
    priority: int
    options: str | None
    headers: str | None
    errors: str | None
    failures: int
    created_at: float
    run_at: float
    started_at: float | None
    queue: str
    claim: int = 0
    group: str | None = None
    origin: str | None = None
    # A random even number at the enqueue. The first claim adds 1, unless release 0.1 makes that
    # claim or may make the next. So a claimed job with an even seed keeps 0.1's idempotency key.
    key_seed: int = 0
    limiters: str | None = None
    deadline: float | None = None
    rescues: int = 0
    # Recorded starts that no outcome has followed, because the worker died.
    open_starts: int = 0
    cancelling: bool = False
    state: State = "running"
    result: str | None = None
    finished_at: float | None = None
    dead_letter: str | None = None
    inputs: Inputs | None = None
    report: Report | None = None
    checkpoint: Checkpoint | None = None
    # These mask and encrypt the job's errors. Both are set when there is an error to record.
    secrets: Secrets | None = None
    encrypt: Callable[[str], str] | None = None

    @property
    def workflow(self) -> int:
        """The id of this step's workflow, or 0. A dead letter or a message is not a step."""
        if not self.origin:
            return 0
        origin = origin_of(self.origin)
        return 0 if origin.queues or origin.step or self.is_message else origin.workflow

    @property
    def is_message(self) -> bool:
        return self.claim >= MESSAGE

    @property
    def times_claimed(self) -> int:
        return self.claim % MESSAGE

    @property
    def has_old_key(self) -> bool:
        return bool(self.times_claimed) and not self.key_seed & 1

    @property
    def idempotency_key(self) -> str:
        if (origin := origin_of(self.origin)).key and not origin.queues:
            return origin.key
        name = f"pgmq/{self.queue.lower()}/{self.id}" if self.is_message else str(self.id)
        if self.has_old_key:
            return name
        # After a restore from a backup, an id can be reused, but with another creation time.
        parts = f"{name} {self.key_seed >> 1} {round(self.created_at * 1e6)}"
        return str(UUID(bytes=hashlib.sha256(parts.encode()).digest()[:16], version=4))

    @property
    def overdue(self) -> bool:
        """Whether the job was claimed after its deadline."""
        return self.deadline is not None and self.deadline <= (self.started_at or 0)
