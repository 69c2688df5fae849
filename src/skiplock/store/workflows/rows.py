"""Reading and writing the rows of workflows, steps and step events."""

from collections.abc import Collection, Sequence
from itertools import starmap
from typing import Any

import msgspec

from skiplock.db.connection import Rows, StoreConnection
from skiplock.db.dialects.dialect import Columns, Reach, insert_select, listed
from skiplock.store.durable.signals import announce_endings
from skiplock.store.lists import MOST_ROWS, column_types, fetch, write_rows

# Seconds until a workflow is first checked against its jobs.
FIRST_AUDIT = 60

PLAIN, ON_FAILURE, CONTINUED = range(3)
# The values of a workflow's `cancelling`, other than 0.
EVERY_STEP, ALL_BUT_CLEANUP = 1, 2


class WorkflowRow(msgspec.Struct, gc=False):
    id: int
    unfinished: int
    failed: int
    # Steps that were skipped because of another step's ending are not counted here.
    cancelled: int
    cancelling: int
    version: int
    retention: float | None
    failed_retention: float | None
    # Whether a durable function waits for it.
    joined: int
    has_events: bool = False


class Step(msgspec.Struct, gc=False):
    id: int
    workflow: int
    # How many parents have not ended yet. The value is not written when it reaches zero.
    waiting: int
    kind: int
    # Whether an optional parent has ended without completing.
    troubled: int
    skipped: int
    delay: float | None
    expires: float | None
    # Whether it runs only after a failure, or needs a step that does. Release 0.1 does not set it.
    cleans_up: int

    @property
    def is_cleanup(self) -> bool:
        return bool(self.cleans_up) or self.kind == ON_FAILURE


class StepEvent(msgspec.Struct, gc=False):
    """A change to a step that its workflow has yet to count.

    A positive `id` is a step that has ended in `state`. A negative `id` means that the step `-id`
    has not ended, but has continued as `added` new steps. The sign gives the two events of one step
    different primary keys.
    """

    id: int
    workflow: int
    state: str
    added: int = 0


_EVENT = column_types(StepEvent)

# A step reference is a step's id with a sign. It is positive if the child requires the parent to
# complete, and negative if the child can run without that. This holds for a step's `children`,
# which refer to the child, and for its `inputs`, which refer to the parent (see `Refs`).
decode_edges = msgspec.json.Decoder(list[int]).decode


def dump(value: object) -> str:
    return msgspec.json.encode(value).decode()


def columns_of(kind: Any) -> str:
    return ", ".join(f"j.{name}" for name in kind.__struct_fields__ if name != "has_events")


async def select(
    db: StoreConnection, columns: str, where: Reach, ids: Collection[int], rest: str = ""
) -> Rows:
    """Read columns with short values from the rows that `Dialect.by_ids` or `by_column` finds."""
    found: list[Sequence[Any]] = []
    ordered = sorted(ids)
    for start in range(0, len(ordered), 4 * MOST_ROWS):
        params = {"ids": db.dialect.pack_ids(ordered[start : start + 4 * MOST_ROWS])}
        found += await fetch(db, columns, f"FROM {where} {rest}", params)
    return found


async def write(db: StoreConnection, statement: str, ids: Collection[int]) -> None:
    ordered = sorted(ids)
    for start in range(0, len(ordered), 4 * MOST_ROWS):
        await db.execute(statement, {"ids": db.dialect.pack_ids(ordered[start:][: 4 * MOST_ROWS])})


async def lock_workflows(
    db: StoreConnection, ids: Collection[int], lock: str
) -> dict[int, WorkflowRow]:
    d = db.dialect
    has_events = f"(SELECT 1 FROM {d.step_news} AS n WHERE n.workflow = j.id LIMIT 1)"
    rest = f"AND j.state <> 'deleted' {lock}"
    statement = f"SELECT {columns_of(WorkflowRow)}, {has_events} FROM {d.by_ids(d.workflow)} {rest}"
    rows = await db.execute(statement, {"ids": d.pack_ids(sorted(ids))})
    return {flow.id: flow for flow in starmap(WorkflowRow, rows)}


async def save_workflows(db: StoreConnection, flows: Sequence[WorkflowRow]) -> None:
    """Write workflows' counts, and the state and times that follow from the counts."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    rows = []
    for flow in flows:
        state = "failed" if flow.failed else "cancelled" if flow.cancelled else "completed"
        row = msgspec.structs.asdict(flow)
        row["state"] = "running" if flow.unfinished else state
        row["keep"] = flow.failed_retention if flow.failed else flow.retention
        rows.append(row)
    counts = ("unfinished", "failed", "cancelled", "cancelling")
    columns: Columns = {**dict.fromkeys(("id", *counts), "int"), "state": "text", "keep": "float"}
    assignments = listed((*counts, "state")) | {
        "version": "j.version + 1",
        "finished_at": f"CASE WHEN r.unfinished = 0 THEN {now} END",
        # For a running workflow, `due_at` is its next audit. While it is unchanged, the update
        # touches no index.
        "due_at": f"""CASE WHEN r.unfinished = 0 THEN {now} + r.keep
            ELSE COALESCE(j.due_at, {now} + {FIRST_AUDIT}) END""",
    }
    await write_rows(db, d.update_each(columns, assignments, d.workflow), rows)
    await announce_endings(db, [flow.id for flow in flows if flow.joined and not flow.unfinished])


async def read_steps(db: StoreConnection, ids: Collection[int]) -> list[Step]:
    d = db.dialect
    return list(starmap(Step, await select(db, columns_of(Step), d.by_ids(d.step), ids)))


async def save_steps(db: StoreConnection, steps: Sequence[Step]) -> None:
    d = db.dialect
    columns: Columns = dict.fromkeys(("id", "waiting", "troubled", "skipped"), "int")
    await write_rows(db, d.update_each(columns, listed(list(columns)[1:]), d.step), steps)


async def read_events(db: StoreConnection, workflows: Collection[int]) -> list[StepEvent]:
    d = db.dialect
    where = d.by_column(d.step_news, "workflow", "news_workflow")
    return list(starmap(StepEvent, await select(db, columns_of(StepEvent), where, workflows)))


async def save_events(db: StoreConnection, step_events: Sequence[StepEvent]) -> None:
    d = db.dialect
    insert = insert_select(d.step_news, listed(_EVENT), f"FROM {d.rows(_EVENT)}")
    await write_rows(db, insert, step_events)
