"""Cancelling a workflow."""

from msgspec.structs import replace

from skiplock.codecs.codebook import Codebook
from skiplock.db.connection import StoreConnection
from skiplock.model.record import Record
from skiplock.store import bulk
from skiplock.store.actions import cancelling
from skiplock.store.queries.filters import JobQuery
from skiplock.store.queues import TaskPolicies
from skiplock.store.source import STORE
from skiplock.store.workflows import rows
from skiplock.store.workflows.rows import ALL_BUT_CLEANUP, EVERY_STEP


async def cancel(
    db: StoreConnection,
    workflow: int,
    declared: TaskPolicies,
    position: bulk.Position,
    *,
    cleanup: bool,
) -> bool:
    """Return whether it was running. With `cleanup`, the steps that follow a failure still run."""
    if not await _stop_releasing(db, workflow, ALL_BUT_CLEANUP if cleanup else EVERY_STEP):
        return position.last is not None  # On a retry, the first try may have ended it.
    action = replace(cancelling(STORE, declared), suits=_without_cleanup if cleanup else None)
    await bulk.apply(db, JobQuery(Codebook(), workflow=workflow), action, position)
    return True


async def _stop_releasing(db: StoreConnection, workflow: int, which: int) -> bool:
    d = db.dialect
    async with db.transaction():
        rest = f"AND j.state = 'running' {d.lock}"
        if found := await rows.select(db, "j.id", d.by_ids(d.workflow), [workflow], rest):
            await db.execute(
                f"""UPDATE {d.workflow} SET cancelling = {which}, version = version + 1
                    WHERE id = :id AND cancelling <> {EVERY_STEP}""",
                {"id": workflow},
            )
    return bool(found)


async def _without_cleanup(db: StoreConnection, found: list[Record]) -> list[Record]:
    steps = await rows.read_steps(db, [each.id for each in found])
    spared = {step.id for step in steps if step.is_cleanup}
    return [each for each in found if each.id not in spared]
