"""Finds the jobs that a retry or a redrive refuses, because their earlier work was undone."""

from collections.abc import Sequence

from skiplock.db.connection import StoreConnection
from skiplock.model.record import Origin, Record
from skiplock.store.actions import Refusals

# The changes that may be refused for this reason, and that take `force`.
REVIVING = "retry", "redrive"


async def read(
    db: StoreConnection, found: Sequence[Record], change: str, force: bool
) -> dict[int, str]:
    """Return the reason for each job that is refused. For a redrive, `found` are dead letters."""
    failed_as = {job.id: (job.id, job.workflow) for job in found}
    if change == "redrive":
        origins = {job.id: Origin.load(job.origin) for job in found}
        failed_as = {id: (e.id, e.workflow) for id, e in origins.items() if e.queues}
    reasons = await Refusals(force).reasons(db, dict(failed_as.values()))
    return {id: reasons[failed] for id, (failed, _) in failed_as.items() if failed in reasons}


def reworded(refusal: object, how_to_force: str) -> str:
    """Replace the advice for a Python caller with `how_to_force`."""
    return str(refusal).replace("pass force=True", how_to_force)
