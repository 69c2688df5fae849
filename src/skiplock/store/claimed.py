"""Loading what other tables store for claimed jobs, for both workers and `Queue.fetch`."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from skiplock.db.connection import StoreConnection
from skiplock.model.record import Record
from skiplock.store import progress, unique_keys
from skiplock.store.workflows import step_inputs

if TYPE_CHECKING:
    from skiplock.store.source import Source


async def load(
    db: StoreConnection, source: "Source", records: Sequence[Record], size: int
) -> Sequence[Record]:
    """Attach each job's last checkpoint and, for a workflow step, the outputs of its parents.

    Once those outputs pass `size` bytes, the remaining steps are handed back and left out.
    """
    # Only a job that has run before, or a message that represents such a job, has a checkpoint.
    if again := [r for r in records if r.claim > 1 and (r.times_claimed > 1 or r.origin)]:
        await progress.attach(db, source, again, checkpoints=True)
    if any(map(attrgetter("origin"), records)) and any(map(step_inputs.has_inputs, records)):
        return await step_inputs.attach_within(db, records, size)
    return records


async def load_new(
    db: StoreConnection, source: "Source", records: Sequence[Record], size: int
) -> Sequence[Record]:
    """`load`, directly after the claim. This also marks superseded jobs as cancelled."""
    if again := [each for each in records if each.claim > 1]:
        await unique_keys.cancel_superseded(db, again)
    return await load(db, source, records, size)
