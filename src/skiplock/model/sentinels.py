"""The special values of a job's `worker`, `waits_for` and `queue` columns. All are stored."""

from typing import NamedTuple

# `worker` is 0 while a job waits, and a worker's positive id while that worker has the job. Or:
# The job was waiting, and this transaction is ending it, by the same fenced write as any other.
ENDING = -1
# `Queue.fetch` has claimed the job, which then has a lease of its own.
FETCHED = -2
# The job is a workflow step that was sent to an external source, and runs as a message there.
FORWARDED = -3


def is_worker(holder: int) -> bool:
    return holder > 0


# `waits_for` says why a job is blocked. Its values sort in this order, so an index range finds
# each kind: the next three, then every `lane`, then LAST_LANE, then every `MissingHandler`.
# A durable function whose calls differ from its records, and one that waits with no timer.
DIVERGED = "  diverged"
PARKED = "  parked"
PARENTS = " !"
LAST_LANE = " ~"


def lane(group_digest: str, rank: int) -> str:
    """The `waits_for` of the jobs of one group and priority that wait for room under a limit."""
    return f" {group_digest} {rank}"


def is_lane(waits_for: str) -> bool:
    return PARENTS < waits_for < LAST_LANE


class MissingHandler(NamedTuple):
    """What a worker must have to run a job that was set aside. All but the queue may be empty."""

    queue: str
    task: str
    codec: str = ""
    # A field of the job's data, and the fingerprint of the code that does not accept the field.
    field: str = ""
    refused_by: str = ""

    @classmethod
    def load(cls, waits_for: str) -> "MissingHandler":
        queue, task, third, field = f"{waits_for}   ".split(" ")[:4]
        if third.startswith("!"):
            return cls(queue, task, "", field, third[1:])
        return cls(queue, task, third)

    def dump(self) -> str:
        # In a codec's place, so that release 0.1, which would drop the field, leaves the job alone.
        third = f"!{self.refused_by} {self.field}" if self.refused_by else self.codec
        return f"{self.queue} {self.task} {third}".removesuffix(" ")


def step_queue(queue: str) -> str:
    """Where workflow steps wait to be forwarded to an external queue.

    The name differs, so that an id and a queue never identify both a step and a message.
    """
    return f"{queue}:steps"


def home_queue(queue: str) -> str:
    """The reverse of `step_queue`. Any other name is returned unchanged."""
    return queue.removesuffix(step_queue(""))
