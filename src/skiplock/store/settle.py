"""Recording outcomes, and what follows from each, in one transaction."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect, listed
from skiplock.model.outcome import Change, Continuation, Ending, Outcome, Parking, Success
from skiplock.store import history
from skiplock.store.durable import waits
from skiplock.store.durable.endings import move
from skiplock.store.history import CLAIM, error_values, lock_held
from skiplock.store.history import Claims as Claims
from skiplock.store.lists import PackedRows, batches, column_types
from skiplock.store.workflows import advance, create
from skiplock.store.workflows.rows import StepEvent

MOST_PASSES = 10

_CHANGE = column_types(Change)
_CHANGED = _CHANGE.keys() - CLAIM.keys()


async def settle(
    db: StoreConnection, outcomes: Sequence[Outcome], *, may_pass: bool = False
) -> Claims:
    """Record outcomes, and return the (id, claim) of those that were written.

    A locked row is skipped, so that it cannot block the other outcomes. With `may_pass`, a step
    whose workflow is locked is skipped too, up to `MOST_PASSES` times.
    """
    written: Claims = set()
    successes = [outcome for outcome in outcomes if not isinstance(outcome, Change)]
    if successes:
        written = await finish(db, successes, db.dialect.skip_locked, may_pass=may_pass)
    if len(successes) < len(outcomes):
        changes = [outcome for outcome in outcomes if type(outcome) is Change]
        for part in batches(changes, lambda change: len(change.errors or "")):
            written |= await _change(db, part)
        for parked in batches([each for each in outcomes if type(each) is Parking], lambda _: 0):
            written |= await _park(db, parked)
    return written


async def finish(
    db: StoreConnection, outcomes: Sequence[Success], lock: str, *, may_pass: bool = False
) -> Claims:
    """End or continue jobs, and return the (id, claim) of those whose claim still held."""
    has_steps = any(map(attrgetter("workflow"), outcomes))
    if not has_steps and Continuation not in set(map(type, outcomes)):
        return await move(db, outcomes, lock)  # type: ignore[arg-type]
    endings = [each for each in outcomes if type(each) is Ending]
    written = await move(db, [each for each in endings if not each.workflow], lock)
    if steps := [each for each in endings if each.workflow]:
        written |= await _finish_steps(db, steps, lock, may_pass)
    for continuation in outcomes:
        if type(continuation) is Continuation:
            written |= await _continue(db, continuation, lock)
    return written


async def _finish_steps(
    db: StoreConnection, steps: list[Ending], lock: str, may_pass: bool
) -> Claims:
    async with db.transaction():
        flows = None
        if may_pass:
            flows, busy = await advance.try_lock(db, {each.workflow for each in steps})
            # Another worker releases the workflow's lock in a moment, so it is worth trying again.
            # A caller's transaction may keep the lock, which shows as step events that are still
            # pending.
            brief = {id for id, flow in busy.items() if not flow.has_events}
            for each in steps:
                each.passes += each.workflow in brief
            steps = [e for e in steps if e.workflow not in brief or e.passes > MOST_PASSES]
        written = await move(db, steps, lock)
        steps = [each for each in steps if (each.id, each.claim) in written]
        step_events = [StepEvent(each.id, each.workflow, each.state) for each in steps]
        woke = await advance.follow(db, step_events, flows)
    for each in steps:
        each.woke = woke.get(each.workflow)
    return written


async def _continue(db: StoreConnection, continuation: Continuation, lock: str) -> Claims:
    d, workflow = db.dialect, continuation.workflow
    claim = continuation.id, continuation.claim
    async with db.transaction():
        rows = await db.execute(
            f"""SELECT j.cancelling FROM {d.job} AS j
                WHERE j.id = :id AND j.claim = :claim AND j.worker <> 0 {lock}""",
            {"id": continuation.id, "claim": continuation.claim},
        )
        if rows and rows[0][0]:
            if db.is_callers:
                return set()  # The handler's writes must roll back, or a retry would repeat them.
            keep = None if workflow else continuation.graph.retention
            await finish(db, [Ending(*claim, keep, "cancelled", workflow=workflow)], lock)
        elif rows:
            added, queues = await create.continue_as(db, continuation)
            woke = await advance.follow(db, [added])
            continuation.woke = (*queues, *woke.get(added.workflow, ()))
    return {claim} if rows else set()


async def _park(db: StoreConnection, parked: Sequence[Parking]) -> Claims:
    changes = [Change(p.id, p.claim, p.state, 0, p.delay, waits_for=p.waits_for) for p in parked]
    async with db.transaction():
        held = await _change(db, changes)
        await waits.save(db, [each for each in parked if (each.id, each.claim) in held])
    return held


async def _change(db: StoreConnection, changes: Sequence[Change]) -> Claims:
    d = db.dialect
    r = PackedRows(d, changes, _CHANGE)
    # Recorded starts and hand-backs are alike, so no row has to look up its own values.
    if d.kind == "postgresql" and r.params.keys() >= _CHANGED:
        sets = ", ".join(f"{column} = {value}" for column, value in _assignments(d, r).items())
        update = f"changed AS (UPDATE {d.job} AS j SET {sets} WHERE {history.HELD})"
        return await history.write_held(db, changes, r, d.skip_locked, {}, update)
    async with db.transaction():
        if held := await lock_held(db, changes, PackedRows(d, changes, CLAIM), d.skip_locked):
            if len(held) < len(changes):
                changes = [change for change in changes if (change.id, change.claim) in held]
            update = d.update_each(_CHANGE, _assignments(d, listed(_CHANGE)))
            await db.execute(update, {"rows": d.pack(changes)})
    return held


def _assignments(d: Dialect, r: PackedRows | Mapping[str, str]) -> dict[str, str]:
    # A job whose cancel arrived too late for its handler is made ready at once, and the next claim
    # ends it.
    not_cancelled = f"NOT j.cancelling OR {r['state']} = 'running'"
    only_derives = f"{r['limiters']} IS NOT NULL AND j.claim = COALESCE(j.derived, 0) + 1"
    return {
        "state": f"CASE WHEN {not_cancelled} THEN {r['state']} ELSE 'ready' END",
        "waits_for": f"CASE WHEN {not_cancelled} THEN {r['waits_for']} END",
        "worker": f"CASE WHEN {r['state']} = 'running' THEN j.worker ELSE 0 END",
        "run_at": f"COALESCE({d.after(r['delay'])}, j.run_at)",
        "open_starts": r["open_starts"],
        "limiters": f"NULLIF(COALESCE({r['limiters']}, j.limiters), '')",
        "group_key": f"COALESCE({r['group_key']}, j.group_key)",
        "derived": f"CASE WHEN {only_derives} THEN j.claim ELSE j.derived END",
        **error_values(r["errors"]),
    }
