"""Recomputing a workflow's counts from its jobs, for a retry or an audit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from skiplock.db.connection import StoreConnection
from skiplock.errors import DatabaseBusy, UsageError
from skiplock.model.sentinels import PARENTS
from skiplock.store import history, records
from skiplock.store.durable.endings import compensated, refusal_after_compensation
from skiplock.store.workflows import advance, read, rows
from skiplock.store.workflows.advance import Advance
from skiplock.store.workflows.read import Node
from skiplock.store.workflows.rows import CONTINUED, FIRST_AUDIT, PLAIN, WorkflowRow

_RETRIABLE = ("failed", "cancelled")
_RELEASED = ("scheduled", "blocked", "ready", "running")
_UNFINISHED = ("held", *_RELEASED)
_TRIES = 100


async def retry(
    db: StoreConnection, workflow: int, seeds: Collection[int] | None, *, force: bool = False
) -> int:
    """Retry the steps in `seeds`, or else all that failed or were cancelled.

    The steps that they had stopped are retried too. Return how many steps were brought back. A seed
    may already be live again, and waiting for its parents. Seeds that are `cleaned_up` are left,
    and with no seeds they are an error.
    """
    d = db.dialect
    async with db.transaction():
        # Raising would leave a caller's transaction with half of a redrive, so this tries again.
        for _ in range(_TRIES):
            if not (flow := await _caught_up(db, workflow, d.lock)):
                return 0
            if (nodes := await _nodes(db, workflow)) is None:
                continue
            everything = (n.id for n in nodes.values() if n.state in _RETRIABLE and not n.skipped)
            given = set(everything if seeds is None else seeds)
            refusals = await _cleaned_up(db, nodes, force)
            if seeds is None and (refused := given & refusals.keys()):
                raise UsageError(f"Nothing was retried. {refusals[min(refused)]}")
            wanted = _with_followers(nodes, given - refusals.keys())
            # Jobs that continued as these steps, and were about to end without them.
            owners = {nodes[id].owner or 0 for id in wanted if nodes[id].state != "completed"}
            owners = {id for id in owners if id and nodes[id].state in _RELEASED}
            if not owners or len(await records.lock(db, list(owners), d.lock)) == len(owners):
                break
        else:
            raise _changed(workflow)
        ended = [id for id in wanted if nodes[id].state in _RETRIABLE]
        back = [each.id for each in await records.lock(db, ended, d.lock, table=d.history)]
        if not (back or any(nodes[id].state == "held" for id in wanted)):
            return 0
        await history.bring_back(db, back, PARENTS)
        held = f"state = 'blocked', waits_for = '{PARENTS}', worker = 0"
        await rows.write(db, d.by_ids(d.job).update(held), owners)
        for id in (*back, *owners):
            nodes[id].state, nodes[id].skipped = "held", 0
        await _forget_released_children(db, nodes, wanted)
        flow.cancelling = 0
        await _recount(db, flow, nodes, d.lock)
        await db.execute(
            f"""UPDATE {d.workflow} SET due_at = {d.epoch(d.now)} + {FIRST_AUDIT}
                WHERE id = :id AND state = 'running'""",
            {"id": workflow},
        )
    return len(back)


async def cleaned_up(db: StoreConnection, workflow: int, *, force: bool) -> dict[int, str]:
    """Why some failed or cancelled steps must not run again: earlier work has been undone."""
    return await _cleaned_up(db, {node.id: node for node in await read.nodes(db, workflow)}, force)


async def _cleaned_up(
    db: StoreConnection, nodes: Mapping[int, Node], force: bool
) -> dict[int, str]:
    ended = [n.id for n in nodes.values() if n.state in (*_RETRIABLE, "lettered") and not n.skipped]
    undone = await compensated(db, ended)
    cleanups = set() if force else await _started_cleanups(db, nodes)

    def reason(revived: Iterable[int]) -> str | None:
        for id in revived:
            if id in undone:
                return refusal_after_compensation(id)
            for child in cleanups.intersection(map(abs, rows.decode_edges(nodes[id].children))):
                if child != nodes[id].owner:
                    return (
                        f"Job {child} has run, or is about to run, because job {id} did not "
                        "complete. If it undoes earlier work, as a refund does, enqueue a new "
                        "workflow. If it does not, pass force=True."
                    )
        return None

    owned = _owned(nodes)
    candidates = ended if cleanups or undone else []
    return {id: why for id in candidates if (why := reason(_with_followers(nodes, [id], owned)))}


async def _started_cleanups(db: StoreConnection, nodes: Mapping[int, Node]) -> set[int]:
    d = db.dialect
    released = (n for n in nodes.values() if n.state != "held" or n.kind == CONTINUED)
    steps = await rows.read_steps(db, [node.id for node in released if node.kind != PLAIN])
    ids = {step.id for step in steps if step.is_cleanup}
    unstarted = await rows.select(db, "j.id", d.by_ids(d.history), ids, "AND j.claim = 0")
    return ids - {row[0] for row in unstarted}


async def audit(db: StoreConnection, workflow: int) -> tuple[str, ...]:
    """Advance past steps that were deleted by plain SQL. Return the queues that got work."""
    async with db.transaction():
        lock = db.dialect.skip_locked
        flow = await _caught_up(db, workflow, lock)
        nodes = await _nodes(db, workflow) if flow else None
        return await _recount(db, flow, nodes, lock) if flow and nodes else ()


async def _caught_up(db: StoreConnection, workflow: int, lock: str) -> WorkflowRow | None:
    """Lock a workflow and apply its pending step events. None if it does not exist."""
    while flows := await advance.lock_current(db, [workflow], lock):
        pending = Advance(db, flows, lock)
        pending.stored = await rows.read_events(db, flows)
        if not pending.stored:
            return flows[workflow]
        await pending.run(list(pending.stored))
        if not pending.woke:
            break
    if await rows.lock_workflows(db, [workflow], ""):
        raise _changed(workflow)
    return None


async def _nodes(db: StoreConnection, workflow: int) -> dict[int, Node] | None:
    """Read a workflow's steps. Return None if a step event has arrived meanwhile."""
    nodes = await read.nodes(db, workflow)
    return None if nodes and nodes[0].is_behind else {node.id: node for node in nodes}


def _changed(workflow: int) -> DatabaseBusy:
    return DatabaseBusy(f"Workflow {workflow} changed during this transaction. Try it again.")


def _owned(nodes: Mapping[int, Node]) -> dict[int, list[int]]:
    owned = defaultdict(list)
    for node in nodes.values():
        if node.owner and node.state in _RETRIABLE and not node.skipped:
            owned[node.owner].append(node.id)
    return owned


def _with_followers(
    nodes: Mapping[int, Node], seeds: Iterable[int], owned: Mapping[int, list[int]] | None = None
) -> set[int]:
    owned = _owned(nodes) if owned is None else owned
    # A job that continued as a workflow is retried by retrying that workflow's steps.
    pending = [id for id in seeds if id in nodes]
    wanted = set(pending)
    for id in pending:
        pending += [each for each in owned.get(id, ()) if each not in wanted]
        wanted.update(owned.get(id, ()))
    for id in pending:
        owner = nodes.get(nodes[id].owner or 0)
        children = filter(None, (nodes.get(abs(e)) for e in rows.decode_edges(nodes[id].children)))
        for node in [*(child for child in children if child.skipped), *filter(None, [owner])]:
            if node.state in _RETRIABLE and node.id not in wanted:
                wanted.add(node.id)
                pending.append(node.id)
    return wanted


async def _forget_released_children(
    db: StoreConnection, nodes: Mapping[int, Node], revived: Iterable[int]
) -> None:
    """Drop edges to children that ran without their parent, so its next ending is not counted."""
    d = db.dialect

    def still_counts(parent: Node, child: Node) -> bool:
        if child.kind == CONTINUED:
            return parent.owner == child.id and child.state not in _RELEASED
        return child.state not in _RELEASED

    for parent in (nodes[id] for id in revived):
        edges = rows.decode_edges(parent.children)
        kept = [edge for edge in edges if still_counts(parent, nodes[abs(edge)])]
        if kept != edges:
            parent.children = rows.dump(kept)
            update = f"UPDATE {d.step} SET children = :children WHERE id = :id"
            await db.execute(update, {"id": parent.id, "children": parent.children})


async def _recount(
    db: StoreConnection, flow: WorkflowRow, nodes: Mapping[int, Node], lock: str
) -> tuple[str, ...]:
    recount = Advance(db, {flow.id: flow}, lock)
    held = [node.id for node in nodes.values() if node.state == "held"]
    recount.steps = steps = {step.id: step for step in await rows.read_steps(db, held)}
    before = {id: (step.waiting, step.troubled, step.skipped) for id, step in steps.items()}
    for step in steps.values():
        step.waiting = step.troubled = step.skipped = 0
    doomed = set()
    flow.unfinished = flow.failed = flow.cancelled = 0
    for node in nodes.values():
        flow.unfinished += node.state in _UNFINISHED
        flow.failed += node.state in ("failed", "lettered")
        flow.cancelled += node.state in ("cancelled", "gone") and not node.skipped
        for edge in rows.decode_edges(node.children):
            child = steps.get(abs(edge))
            if child is None or (child.kind == CONTINUED and node.owner != child.id):
                continue
            if node.state in _UNFINISHED:
                child.waiting += 1
            elif node.state != "completed":
                child.troubled = 1
                doomed |= {edge} if edge > 0 else set()
    for step in steps.values():
        recount.decide(step, doomed=step.id in doomed)
        if (step.waiting, step.troubled, step.skipped) != before[step.id]:
            recount.changed.add(step.id)
    await recount.run([], always=True)
    return recount.woke.get(flow.id, ())
