"""Loading a job's progress and inputs, which are stored outside its row."""

from collections.abc import Sequence

from skiplock.db.connection import StoreConnection
from skiplock.model.record import Record
from skiplock.model.workflows.inputs import LARGEST_INPUTS
from skiplock.store import progress
from skiplock.store.source import Source
from skiplock.store.workflows import step_inputs


async def attach(db: StoreConnection, source: Source, found: Sequence[Record]) -> None:
    await progress.attach(db, source, found)
    steps = [each for each in found if each.state != "blocked" and step_inputs.has_inputs(each)]
    if steps:
        await step_inputs.attach(db, steps, LARGEST_INPUTS)
