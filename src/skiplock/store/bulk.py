"""Applying an action to every job that matches a filter, with one transaction for each page."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, insert_select
from skiplock.model.record import ENDED, Origin, Record, State
from skiplock.model.sentinels import PARENTS
from skiplock.store import history, queues, records, unique_keys
from skiplock.store.history import KEPT
from skiplock.store.queries.filters import PAGE, JobQuery, last_id, scan
from skiplock.store.queries.idlist import IdList
from skiplock.store.workflows import advance, repair, rows
from skiplock.store.workflows.rows import StepEvent

_REDRIVEN: Columns = {
    "id": "int",
    "source": "int",
    "claim": "int",
    "queue": "text",
    "task": "text",
    "options": "text",
    "origin": "text",
    "limiters": "text",
    "waits_for": "text",
}


class Action(msgspec.Struct, frozen=True):
    """A bulk action. `apply` gets the locked jobs that are in `states` and that `suits` returns."""

    states: frozenset[State]
    apply: Callable[[StoreConnection, Sequence[Record]], Awaitable[None]]
    suits: Callable[[StoreConnection, list[Record]], Awaitable[list[Record]]] | None = None
    frees_key: bool = False
    # Runs after the last page.
    last: Callable[[StoreConnection], Awaitable[None]] | None = None


class Position(msgspec.Struct):
    """A bulk action's progress.

    The caller keeps it, so that a retry after `DatabaseBusy` resumes.
    """

    after: int | None = None
    last: int | None = None
    changed: int = 0
    # How many of those were running, so that a cancel could only ask them to stop.
    running: int = 0
    # The jobs of the last page, whose groups have not been woken yet.
    unwoken: Sequence[Record] = ()
    # The only jobs that may be changed, if they were chosen beforehand by the same filter.
    among: IdList | None = None


async def apply(db: StoreConnection, wanted: JobQuery, action: Action, position: Position) -> int:
    """Return how many jobs were changed. Jobs that are enqueued meanwhile are left alone."""
    d = db.dialect
    wanted = replace(wanted, states=wanted.states & action.states)
    if position.last is None:
        position.last = await last_id(db) if position.among is None else position.among.last
    while True:
        await queues.wake_groups(db, position.unwoken)
        if (position.after or 0) >= position.last:
            for digest in wanted.digests if action.frees_key and position.changed else ():
                await unique_keys.release(db, digest)
            if action.last:
                await action.last(db)
            return position.changed
        if position.among is None:
            ids, resume = await scan(db, wanted, position.after, PAGE)
        else:
            chosen = position.among.page(position.after or 0, PAGE)
            ids, resume = await scan(db, replace(wanted, ids=tuple(chosen)), position.after, PAGE)
            resume = resume or chosen[-1]
        changed: Sequence[Record] = []
        if ids := [job_id for job_id in ids if job_id <= position.last]:
            async with db.transaction():
                found: list[Record] = []
                for table in wanted.tables(d):
                    still = wanted.condition(d, table), wanted.params(d)
                    found += await records.lock(db, ids, d.lock, *still, table)
                if found and wanted.reads_jobs:
                    matching = await wanted.sift(db, [record.id for record in found])
                    found = [record for record in found if record.id in matching]
                if changed := await action.suits(db, found) if action.suits and found else found:
                    await action.apply(db, changed)
        position.after, position.unwoken = resume or position.last, changed
        position.changed += len(changed)
        position.running += sum(record.state == "running" for record in changed)


async def delete(db: StoreConnection, found: Sequence[Record]) -> None:
    await _delete(db, found)
    steps = [record for record in found if record.workflow and record.state not in ENDED]
    await advance.follow(db, [StepEvent(each.id, each.workflow, "cancelled") for each in steps])


async def _delete(db: StoreConnection, found: Sequence[Record]) -> None:
    d = db.dialect
    for table, ended in ((d.job, False), (d.history, True)):
        if ids := [record.id for record in found if (record.state in ENDED) == ended]:
            await db.execute(d.delete_by_ids(table), {"ids": d.pack_ids(ids)})


async def retry(db: StoreConnection, found: Sequence[Record]) -> None:
    if plain := [record.id for record in found if not record.workflow]:
        await history.bring_back(db, plain)
    await retry_steps(db, [(each.id, each.workflow) for each in found if each.workflow])


async def retry_steps(
    db: StoreConnection, steps: Iterable[tuple[int, int]], *, force: bool = False
) -> None:
    """Retry steps, each given as (job id, workflow id)."""
    by_workflow = defaultdict(list)
    for step, workflow in steps:
        by_workflow[workflow].append(step)
    for workflow in sorted(by_workflow):
        await repair.retry(db, workflow, by_workflow[workflow], force=force)


async def redrive(db: StoreConnection, letters: Sequence[Record], destination: str | None) -> None:
    """Turn dead letters back into the jobs that failed, in `destination` or their old queues."""
    d = db.dialect
    origins = {record.id: Origin.load(record.origin) for record in letters}
    workflows = {origin.workflow for origin in origins.values() if origin.workflow}
    kept = await rows.lock_workflows(db, workflows, d.lock) if workflows else {}
    for origin in origins.values():
        origin.workflow *= origin.workflow in kept
    listed = [
        {
            "id": letter,
            "source": origin.id,
            "claim": origin.claim,
            "queue": destination or origin.queues[0],
            "task": origin.task,
            "options": origin.options,
            "origin": origin.before_failing(),
            "limiters": origin.limiters,
            "waits_for": PARENTS if origin.workflow else None,
        }
        for letter, origin in origins.items()
    ]
    # The job gets its old id back, so that handles, unique keys and its place in a strict order
    # still refer to it.
    values = d.stamps | {column: f"j.{column}" for column in (*KEPT, "errors")}
    values |= {column: f"r.{column}" for column in _REDRIVEN if column in values}
    values |= {"id": "r.source", "waits_for": "r.waits_for", "started_at": d.now, "key_seed": "0"}
    values["state"] = "CASE WHEN r.waits_for IS NULL THEN 'ready' ELSE 'blocked' END"
    letter_rows = d.jobs_beside(d.rows(_REDRIVEN), "TRUE")
    await db.execute(insert_select(d.job, values, letter_rows, d.own_id), {"rows": d.pack(listed)})
    ids = [origin.id for origin in origins.values()]
    await _delete(db, [*letters, *await records.lock(db, ids, d.lock, table=d.history)])
    steps = [(each.id, each.workflow) for each in origins.values() if each.workflow]
    await retry_steps(db, steps, force=True)  # `redriving` has left out those that are undone.
