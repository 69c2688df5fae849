"""Storing a workflow's steps: all of them or none."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import insert_select
from skiplock.model.outcome import Continuation
from skiplock.model.record import Origin
from skiplock.model.sentinels import PARENTS
from skiplock.model.workflows.graph import Graph
from skiplock.model.workflows.inputs import WHOLE, Refs
from skiplock.store.insert import insert
from skiplock.store.lists import PackedRows, batches, column_types
from skiplock.store.workflows.rows import (
    CONTINUED,
    FIRST_AUDIT,
    ON_FAILURE,
    PLAIN,
    StepEvent,
    dump,
    read_steps,
)


class _Row(msgspec.Struct, omit_defaults=True, gc=False):
    id: int
    workflow: int
    owner: int | None
    waiting: int
    kind: int
    children: str
    cleans_up: int
    inputs: str | None = None
    delay: float | None = None
    expires: float | None = None


_COLUMNS = column_types(_Row)


class CreatedWorkflow(NamedTuple):
    id: int
    # A random number. SQLite reuses the id of a workflow that was rolled back, but the tag differs.
    tag: int
    # The steps' jobs, in the graph's order.
    ids: list[int]


async def start(
    db: StoreConnection, graph: Graph, notification: str | None, origin: Origin | None = None
) -> CreatedWorkflow:
    d, tag = db.dialect, secrets.randbits(62)
    async with db.transaction():
        workflow = await _insert_workflow(db, graph, tag, len(graph.steps), "[]")
        origin = replace(origin or Origin(), workflow=workflow)
        ids = await _add(db, graph, origin, None, notification)
        if graph.outputs:
            update = f"UPDATE {d.workflow} SET outputs = :outputs WHERE id = :id"
            await db.execute(update, {"id": workflow, "outputs": dump(_as_ids(graph.outputs, ids))})
    return CreatedWorkflow(workflow, tag, ids)


async def continue_as(
    db: StoreConnection, continuation: Continuation
) -> tuple[StepEvent, set[str]]:
    """Continue a job as a graph of steps. The caller has locked the job, and holds its claim.

    Return the event for the workflow to count, and the queues that got work.
    """
    d, graph, workflow = db.dialect, continuation.graph, continuation.workflow
    if not workflow:
        workflow = await _insert_workflow(db, graph, 0, 1, dump(continuation.id))
        await _insert_rows(db, [_Row(continuation.id, workflow, None, 0, PLAIN, "[]", 0)])
    origin = replace(Origin.load(continuation.origin), workflow=workflow)
    # A dead letter that continues is a step from here on.
    origin = replace(Origin.load(origin.before_failing()), has_inputs=True)
    cleans_up = any(step.is_cleanup for step in await read_steps(db, [continuation.id]))
    ids = await _add(db, graph, Origin(workflow=workflow), continuation.id, None, cleans_up)
    waiting = len(_places(graph.outputs))
    await db.execute(
        f"""UPDATE {d.step} SET waiting = :waiting, kind = {CONTINUED}, inputs = :inputs,
                cleans_up = {int(cleans_up)}
            WHERE id = :id""",
        {
            "id": continuation.id,
            "waiting": waiting,
            "inputs": dump({WHOLE: _as_ids(graph.outputs, ids)}),
        },
    )
    await db.execute(
        f"""UPDATE {d.job} SET state = {"'blocked'" if waiting else "'ready'"},
                waits_for = {f"'{PARENTS}'" if waiting else "NULL"}, worker = 0, open_starts = 0,
                deadline = NULL, yields_key = NULL, limiters = NULL, origin = {d.text(":origin")}
            WHERE id = :id""",
        {"id": continuation.id, "origin": d.pack_text(origin.dump() or "")},
    )
    roots = [step.job for step in graph.steps if not step.parents]
    queues = {"" if job.delay or job.at else job.queue for job in roots}
    added = StepEvent(-continuation.id, workflow, "continued", len(ids))
    return added, queues if waiting else {*queues, ""}


async def _insert_workflow(
    db: StoreConnection, graph: Graph, tag: int, steps: int, outputs: str
) -> int:
    d = db.dialect
    now, due_in = d.epoch(d.now), FIRST_AUDIT if steps else graph.retention
    [(workflow, *_)] = await db.execute(
        f"""INSERT INTO {d.workflow} (tag, name, outputs, unfinished, state, retention,
                failed_retention, created_at, finished_at, due_at)
            VALUES (:tag, {d.text(":name") if graph.name else "NULL"}, :outputs, :steps,
                '{"running" if steps else "completed"}', :retention, :failed_retention, {now},
                {"NULL" if steps else now}, {now} + {d.typed(":due_in", "float")})
            {"" if d.kind == "mysql" else "RETURNING id"}""",
        {
            "tag": tag,
            "name": d.pack_text(graph.name or ""),
            "outputs": outputs,
            "steps": steps,
            "retention": graph.retention,
            "failed_retention": graph.failed_retention,
            "due_in": due_in and float(due_in),
        },
    )
    return int(workflow)


async def _add(
    db: StoreConnection,
    graph: Graph,
    origin: Origin,
    owner: int | None,
    notification: str | None,
    cleans_up: bool = False,
) -> list[int]:
    """Store a graph's steps. `owner` is the job that continues as them, and waits for them.

    `cleans_up` says that the owner is a clean-up step, so that all of these are too.
    """
    steps = graph.steps
    origins = [replace(origin, has_inputs=has_inputs).dump() for has_inputs in (False, True)]
    roots = [replace(s.job, origin=origins[bool(s.inputs)]) for s in steps if not s.parents]
    # The delay and expiry of a step with parents count from its release.
    others = [
        replace(s.job, origin=origins[bool(s.inputs)], delay=None, expires=None)
        for s in steps
        if s.parents
    ]
    first = iter(await insert(db, roots, notification) if roots else ())
    later = iter(await insert(db, others, waits_for=PARENTS) if others else ())
    ids = [next(later if step.parents else first) for step in steps]

    children: list[list[int]] = [[] for _ in steps]
    for step, step_id in zip(steps, ids, strict=True):
        for parent in step.parents:
            children[abs(parent) - 1].append(step_id if parent > 0 else -step_id)
    for place in _places(graph.outputs) if owner else ():
        children[place - 1].append(-(owner or 0))
    rows: list[_Row] = []
    for step, step_id, edges in zip(steps, ids, children, strict=True):
        kind = ON_FAILURE if step.on_failure else PLAIN
        row = _Row(step_id, origin.workflow, owner, len(step.parents), kind, dump(edges), 0)
        needs_cleanup = any(rows[parent - 1].cleans_up for parent in step.parents if parent > 0)
        row.cleans_up = int(cleans_up or step.on_failure or needs_cleanup)
        if step.inputs:
            row.inputs = dump({name: _as_ids(refs, ids) for name, refs in step.inputs.items()})
        if step.parents:
            row.delay, row.expires = step.job.delay, step.job.expires
        rows.append(row)
    await _insert_rows(db, rows)
    return ids


async def _insert_rows(db: StoreConnection, rows: Sequence[_Row]) -> None:
    d = db.dialect
    for part in batches(rows, lambda row: len(row.children) + len(row.inputs or "")):
        r = PackedRows(d, part, _COLUMNS)
        values = {column: r[column] for column in _COLUMNS}
        await db.execute(insert_select(d.step, values, f"FROM {r.table}"), r.params)


def _places(refs: Refs) -> set[int]:
    return set(map(abs, refs)) if isinstance(refs, list) else {abs(refs)}


def _as_ids(refs: Refs, ids: Sequence[int]) -> Refs:
    def as_id(ref: int) -> int:
        return ref and (ids[ref - 1] if ref > 0 else -ids[-ref - 1])

    return list(map(as_id, refs)) if isinstance(refs, list) else as_id(refs)
