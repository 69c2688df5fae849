"""What a durable function has done, and the values that any job has emitted, as stored rows.

A record is written once and never changed. Its name is its kind, its job's tag and then an id:

- A call's id is a digest, a dot, and how many identical calls came before it.
- After the id, "/" and a generation follow in a record that a `retry()` can supersede, and then
  "/" and a number in an attempt.
"""

import hashlib

import msgspec

from skiplock.model.job import AttemptError
from skiplock.model.record import Record, origin_of

# A step's or a join's result, a received signal, or the end of a sleep.
RESULT = "r"
# A step or a join that has failed for good, or a signal's timeout. Its value is a `CallFailure`.
FAILURE = "f"
# A step's attempt that did not end the step. Its value is an `Attempt`.
ATTEMPT = "a"
# The start of a sleep or of a wait for a signal. Its value is the deadline, if there is one.
WAIT = "w"
# The start of a join. Its value is the id of the workflow that has the joined jobs.
JOIN = "j"
# A call for `on_failure`. Its value is a `NewJob`.
COMPENSATION = "c"
# What `now()` or `uuid()` returned.
VALUE = "v"
# An emitted value. Its id is its offset, and its title is the id of the call that emitted it.
UPDATE = "u"
# A failure that ended the job, so that a `retry()` tries the call again. See `Replay.generation`.
UNHANDLED = "x"
# A failure or a cancel of a job that has joins or compensations. Its id is the job's claim.
ENDING = "e"
# The workflow that runs the compensations. Its value is that workflow's id.
COMPENSATING = "z"
# An operator's answer to a divergence: "recorded" or "new".
RESOLUTION = "o"
# A new call that has taken another call's records, after a resolution. Its value is that call's id.
ADOPTION = "d"
# A call that the function's own code has cancelled. Its value is the seconds since the run began.
ABANDONED = "b"
# A signal that a cancelled `receive` had taken, and that has been stored again for other jobs.
PUT_BACK = "p"
# The order in which calls returned to a function's branches. Its value is a list of `Returned`.
ORDER = "s"

TAG_LENGTH = 8
MOST_RECORDS = 100_000
LARGEST_RECORDS = 64 * 1024 * 1024
# Longer arguments are recorded in summary.
LONGEST_ARGUMENTS = 8 * 1024
# Each claim of a job has this many offsets, so that no claim has to read the offsets of another.
OFFSETS_PER_CLAIM = 10**12


class DurableRecord(msgspec.Struct, omit_defaults=True, gc=False):
    # The job's id, and the claim that wrote this.
    id: int
    claim: int
    name: str
    began: float
    # What was called, such as "step charge", "signal approved", "join pack" or "sleep".
    title: str | None = None
    # These two are in a codec's stored form, where they may hold the user's data.
    arguments: str | None = None
    value: str | None = None
    # A JSON list of the names that are secret in this record, beyond those of its job.
    secret: str | None = None
    # Set in a job's first record: when to check whether the job is gone, and in which source.
    check_in: float | None = None
    place: str | None = None
    # When the record was stored. This is known only once it is read back.
    written_at: float | None = None

    @property
    def kind(self) -> str:
        return self.name[0]

    @property
    def tag(self) -> str:
        return self.name[1 : 1 + TAG_LENGTH]

    @property
    def call(self) -> str:
        return self.name[1 + TAG_LENGTH :].partition("/")[0]

    @property
    def size(self) -> int:
        return len(self.arguments or "") + len(self.value or "")


class Attempt(msgspec.Struct, omit_defaults=True):
    """With no `due_at`, this is the start of a step that may start only once."""

    due_at: float | None = None
    # None if the step was snoozed.
    error: AttemptError | None = None


class CallFailure(msgspec.Struct, omit_defaults=True):
    reason: str
    error: AttemptError | None = None
    # In a join: the job that failed.
    job: int | None = None
    # On the same clock as the `began` of its claim's records.
    at: float = 0


class Returned(msgspec.Struct, array_like=True, gc=False):
    call: str
    generation: int
    # How many iterations of the event loop had passed since any call began or returned.
    ticks: int
    # The branch that had made the call.
    path: str


def owner_of(job: Record) -> int:
    """The id that a job's records are stored under. A message may run for a workflow's step."""
    step = job.is_message and origin_of(job.origin).step
    return step[0] if step else job.id


def tag_of(job: Record) -> str:
    """Tells a job's records from those of an earlier job, or another source's, with the same id."""
    return hashlib.blake2b(job.idempotency_key.encode(), digest_size=TAG_LENGTH // 2).hexdigest()


def first_offset(job: Record) -> int:
    """The offsets of a claim's updates come after this one."""
    step = job.is_message and origin_of(job.origin).step
    return ((step[1] * 10**6 if step else 0) + job.times_claimed) * OFFSETS_PER_CLAIM


def offset_id(offset: int) -> str:
    """An offset as text that sorts as the number does."""
    return f"{offset:030}"


def dump(value: object) -> str:
    return msgspec.json.encode(value).decode()
