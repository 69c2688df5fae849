"""Maintenance of workflows: applying pending step events, auditing and pruning."""

from collections.abc import Collection
from contextlib import suppress

from skiplock.db.connection import StoreConnection
from skiplock.errors import DatabaseBusy
from skiplock.store.maintenance import BATCH_SIZE
from skiplock.store.workflows import advance, repair, rows
from skiplock.store.workflows.rows import FIRST_AUDIT

_AT_ONCE = 200


async def maintain(db: StoreConnection) -> tuple[set[str], bool]:
    """Do one round. Return the queues that got work, and whether there may be more to do now."""
    d = db.dialect
    due = f"FROM {d.workflow} AS j {d.using('workflow_due')} WHERE due_at <= {d.epoch(d.now)}"
    step_events = f"FROM {d.step_news} AS j {d.using('news_workflow')} WHERE workflow > 0"
    [(has_events, has_due)] = await db.execute(
        f"""SELECT (SELECT 1 {step_events} ORDER BY workflow LIMIT 1),
                   (SELECT 1 {due} ORDER BY due_at LIMIT 1)"""
    )
    woke: set[str] = set()
    more = False
    if has_events:
        found = await db.execute(f"SELECT DISTINCT workflow {step_events} LIMIT {BATCH_SIZE}")
        advanced = await catch_up(db, [row[0] for row in found])
        woke, more = {name for names in advanced.values() for name in names}, bool(advanced)
    if has_due:
        found = await db.execute(
            f"SELECT id, state, version - audited {due} ORDER BY due_at LIMIT {_AT_ONCE}"
        )
        running = {id: changes for id, state, changes in found if state == "running"}
        for id in [id for id, changes in running.items() if not changes]:
            with suppress(DatabaseBusy):  # A busy workflow is not idle, so it needs no audit.
                woke.update(await repair.audit(db, id))
        postponed = await _postpone_audits(db, running)
        pruned = await prune(db, [id for id, state, _ in found if state != "running"])
        progressed = len(found) == _AT_ONCE and bool(postponed or pruned)
        more = more or pruned == BATCH_SIZE or progressed
    return woke, more


async def catch_up(db: StoreConnection, workflows: Collection[int]) -> advance.Woke:
    d = db.dialect
    async with db.transaction():
        flows, busy = await advance.try_lock(db, workflows)
        if gone := set(workflows) - flows.keys() - busy.keys():
            stale = [each.id for each in await rows.read_events(db, gone)]
            await rows.write(db, d.delete_by_ids(d.step_news), stale)
        return await advance.follow(db, [], flows)


async def _postpone_audits(db: StoreConnection, ids: Collection[int]) -> int:
    """Postpone the next audit of workflows. Audits get rarer as a workflow grows older."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    later = f"due_at = {now} + {FIRST_AUDIT} + ({now} - created_at) / 2, audited = version"
    if not ids:
        return 0
    async with db.transaction():
        free = await rows.lock_workflows(db, ids, d.skip_locked)
        await rows.write(db, f"{d.by_ids(d.workflow).update(later)} AND state = 'running'", free)
    return len(free)


async def prune(db: StoreConnection, ids: Collection[int], *, regardless: bool = False) -> int:
    """Delete a bounded number of rows of these workflows, if they have ended and are due."""
    if not ids:
        return 0
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    where = d.by_ids(d.workflow)
    due_and_lock = d.lock if regardless else f"AND j.due_at <= {now} {d.skip_locked}"
    rest = f"AND j.state <> 'running' {due_and_lock}"
    async with db.transaction():
        ids = [row[0] for row in await rows.select(db, "j.id", where, ids, rest)]
        steps = d.by_column(d.step, "workflow", "step_workflow")
        found = [row[0] for row in await rows.select(db, "j.id", steps, ids, f"LIMIT {BATCH_SIZE}")]
        for table in (d.history, d.step):
            await rows.write(db, d.delete_by_ids(table), found)
        # A partly deleted workflow must not be retried or read.
        hide = where.update("state = 'deleted', due_at = 0")
        await rows.write(db, hide if len(found) == BATCH_SIZE else d.delete_by_ids(d.workflow), ids)
    return BATCH_SIZE if len(found) == BATCH_SIZE else min(len(ids), BATCH_SIZE - 1)
