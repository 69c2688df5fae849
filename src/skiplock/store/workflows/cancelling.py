"""Cancelling a workflow."""

from msgspec.structs import replace

from skiplock.codecs.codebook import Codebook
from skiplock.db.connection import StoreConnection
from skiplock.model.record import Record
from skiplock.model.sentinels import PARENTS
from skiplock.store import bulk
from skiplock.store.actions import cancelling
from skiplock.store.queries.filters import JobQuery
from skiplock.store.queues import TaskPolicies
from skiplock.store.source import STORE
from skiplock.store.workflows import rows
from skiplock.store.workflows.rows import ALL_BUT_CLEANUP, EVERY_STEP, ON_FAILURE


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
    spares = cleanup and await _has_cleanup(db, workflow)
    action = replace(cancelling(STORE, declared), suits=_released_work if spares else None)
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


async def _has_cleanup(db: StoreConnection, workflow: int) -> bool:
    d = db.dialect
    select = f"""SELECT 1 FROM {d.step} AS s {d.using("step_workflow")}
        WHERE workflow = :id AND (cleans_up = 1 OR kind = {ON_FAILURE}) LIMIT 1"""
    return bool(await db.execute(select, {"id": workflow}))


async def _released_work(db: StoreConnection, found: list[Record]) -> list[Record]:
    """A step that waits for its parents ends after them, so that no refund starts too early."""
    d, ids = db.dialect, [each.id for each in found]
    held = await rows.select(db, "j.id", d.by_ids(d.job), ids, f"AND j.waits_for = '{PARENTS}'")
    spared = {step.id for step in await rows.read_steps(db, ids) if step.is_cleanup}
    spared.update(row[0] for row in held)
    return [each for each in found if each.id not in spared]
