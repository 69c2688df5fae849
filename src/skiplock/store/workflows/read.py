"""Reading a workflow."""

from collections import Counter
from collections.abc import Collection
from itertools import starmap

import msgspec

from skiplock.db.connection import StoreConnection, decoded
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.sentinels import PARENTS
from skiplock.model.workflows.inputs import WHOLE
from skiplock.store import records
from skiplock.store.lists import fetch
from skiplock.store.workflows import rows
from skiplock.store.workflows.rows import CONTINUED


class Head(msgspec.Struct):
    tag: int
    state: str
    name: str | None
    created_at: float
    finished_at: float | None


class Node(msgspec.Struct, gc=False):
    id: int
    owner: int | None
    kind: int
    skipped: int
    children: str
    # The job's state, or "held" if it waits for its parents, "lettered" if it failed with a dead
    # letter, or "gone" if it was deleted.
    state: str
    title: str | None
    # Whether the workflow had pending step events when this was read.
    is_behind: int | None


async def head(db: StoreConnection, workflow: int) -> Head | None:
    d = db.dialect
    found = await db.execute(
        f"""SELECT tag, state, {d.raw("name")}, created_at, finished_at FROM {d.workflow}
            WHERE id = :id AND state <> 'deleted'""",
        {"id": workflow},
    )
    return next((Head(r[0], r[1], r[2] and decoded(r[2]), r[3], r[4]) for r in found), None)


async def newest(
    db: StoreConnection, state: str | None, name: str | None, before: int, count: int
) -> list[int]:
    d = db.dialect
    named = f"AND name = {d.text(':name')}" if name else ""
    found = await db.execute(
        f"""SELECT id FROM {d.workflow} AS j {d.by_id}
            WHERE id < :before AND state {"=" if state else "<>"} :state {named}
            ORDER BY id DESC LIMIT :count""",
        {
            "before": before,
            "state": state or "deleted",
            "name": d.pack_text(name or ""),
            "count": count,
        },
    )
    return [row[0] for row in found]


class WorkflowSummary(msgspec.Struct):
    id: int
    name: str | None
    state: str
    created_at: float
    finished_at: float | None
    unfinished: int
    failed: int


async def summaries(
    db: StoreConnection, state: str | None, before: int, count: int
) -> list[WorkflowSummary]:
    d = db.dialect
    wanted = await newest(db, state, None, before, count)
    found = await rows.select(db, rows.columns_of(WorkflowSummary), d.by_ids(d.workflow), wanted)
    return sorted(starmap(WorkflowSummary, found), key=lambda each: -each.id)


async def outputs(db: StoreConnection, workflow: int) -> str:
    select = f"SELECT outputs FROM {db.dialect.workflow} WHERE id = :id"
    return next((row[0] for row in await db.execute(select, {"id": workflow})), "[]")


def _of_job(d: Dialect, live: str, ended: str, gone: str) -> str:
    return f"""COALESCE(
        (SELECT {live} FROM {d.job} AS j WHERE j.id = s.id),
        (SELECT {ended} FROM {d.history} AS j WHERE j.id = s.id), {gone})"""


def _steps(d: Dialect) -> str:
    return f"FROM {d.step} AS s {d.using('step_workflow')} WHERE s.workflow = :id"


async def counts(db: StoreConnection, workflow: int) -> Counter[str]:
    d = db.dialect
    state = _of_job(d, records.live_state(d), "j.state", "'cancelled'")
    found = await db.execute(
        f"""SELECT state, COUNT(*) FROM (
                SELECT CASE WHEN s.skipped = 1 THEN 'skipped' ELSE {state} END AS state {_steps(d)}
            ) AS each_step GROUP BY state""",
        {"id": workflow},
    )
    return Counter({decoded(name): int(count) for name, count in found})


async def nodes(db: StoreConnection, workflow: int, *, titled: bool = False) -> list[Node]:
    """Read all of a workflow's steps in one statement, so that they are consistent."""
    d = db.dialect
    live = f"CASE WHEN j.waits_for = '{PARENTS}' THEN 'held' ELSE {records.live_state(d)} END"
    ended = "CASE WHEN j.dead_letter IS NULL THEN j.state ELSE 'lettered' END"
    title = "COALESCE(j.task, j.queue)"
    found = await fetch(
        db,
        f"""s.id, s.owner, s.kind, s.skipped, s.children, {_of_job(d, live, ended, "'gone'")},
            {_of_job(d, title, title, "NULL") if titled else "NULL"},
            (SELECT 1 FROM {d.step_news} WHERE workflow = :id LIMIT 1)""",
        f"{_steps(d)} ORDER BY s.id",
        {"id": workflow},
    )
    return list(starmap(Node, found))


async def returned_outputs(db: StoreConnection, workflow: int) -> dict[int, set[int]]:
    """For each job that has continued: references to the steps whose outputs it returned.

    Its edges do not say which of those steps it needs, since it is released however they end.
    """
    select = f"SELECT s.id, s.inputs {_steps(db.dialect)} AND s.kind = {CONTINUED}"
    found = await db.execute(select, {"id": workflow})
    returned = {id: msgspec.json.decode(inputs)[WHOLE] for id, inputs in found}
    return {id: {*refs} if isinstance(refs, list) else {refs} for id, refs in returned.items()}


async def ids(
    db: StoreConnection, workflow: int, after: int, count: int, descending: bool
) -> list[int]:
    d = db.dialect
    found = await db.execute(
        f"""SELECT s.id {_steps(d)} AND s.id {"<" if descending else ">"} :after
            ORDER BY s.id {"DESC" if descending else ""} LIMIT :count""",
        {"id": workflow, "after": after, "count": count},
    )
    return sorted(row[0] for row in found)


async def among(db: StoreConnection, workflows: Collection[int], state: str) -> set[int]:
    where = db.dialect.by_ids(db.dialect.workflow)
    found = await rows.select(db, "j.id", where, workflows, f"AND j.state {state}")
    return {row[0] for row in found}


async def running_among(db: StoreConnection, workflows: Collection[int]) -> set[int]:
    return await among(db, workflows, "= 'running'")


async def is_running(db: StoreConnection, step: int) -> bool:
    """Whether the workflow that this step belongs to is running."""
    workflows = [each.workflow for each in await rows.read_steps(db, [step])]
    return bool(await among(db, workflows, "= 'running'"))
