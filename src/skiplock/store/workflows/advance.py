"""Advancing workflows after steps have ended: releasing the steps' children, or skipping them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects import galera
from skiplock.db.dialects.dialect import Columns
from skiplock.model.outcome import Ending
from skiplock.model.sentinels import ENDING, PARENTS
from skiplock.store import records
from skiplock.store.durable.endings import move
from skiplock.store.lists import write_rows
from skiplock.store.workflows import rows
from skiplock.store.workflows.rows import (
    CONTINUED,
    EVERY_STEP,
    ON_FAILURE,
    Step,
    StepEvent,
    WorkflowRow,
)

# How many generations of steps one transaction skips. The last generation is stored as step events.
DEEPEST = 200

# For each workflow that advanced, the queues that got work. "" means work that is due later.
Woke = dict[int, tuple[str, ...]]


async def try_lock(
    db: StoreConnection, ids: Collection[int]
) -> tuple[dict[int, WorkflowRow], dict[int, WorkflowRow]]:
    """Return the workflows that are now locked, and those that another transaction has locked."""
    flows = await rows.lock_workflows(db, ids, db.dialect.skip_locked)
    others = set(ids) - flows.keys()
    return flows, await rows.lock_workflows(db, others, "") if others else {}


async def follow(
    db: StoreConnection,
    step_events: Sequence[StepEvent],
    flows: dict[int, WorkflowRow] | None = None,
) -> Woke:
    """Apply each step event now if its workflow can be locked, or else store it for later."""
    if flows is None:
        ids = {each.workflow for each in step_events}
        flows = await _lock_if_current(db, ids) if ids else {}
    advance = Advance(db, flows)
    if waiting := [flow.id for flow in flows.values() if flow.has_events]:
        advance.stored = await rows.read_events(db, waiting)
    await advance.run([*advance.stored, *(each for each in step_events if each.workflow in flows)])
    await rows.save_events(db, [each for each in step_events if each.workflow not in advance.woke])
    return advance.woke


async def _lock_if_current(db: StoreConnection, ids: Collection[int]) -> dict[int, WorkflowRow]:
    """Lock the workflows that are free, unless the caller's transaction has a snapshot.

    Under a snapshot, writing a row that steps share would fail the caller's transaction.
    """
    d = db.dialect
    if not db.is_callers or d.kind == "sqlite":
        return await rows.lock_workflows(db, ids, d.skip_locked)
    # A step that ends on another node would also fail the transaction.
    if await galera.is_galera(db):
        return {}
    levels = await db.execute(d.isolation)
    if any(str(row[-1]).lower().replace("-", " ") != "read committed" for row in levels):
        return {}
    return await lock_current(db, ids, d.skip_locked)


async def lock_current(
    db: StoreConnection, ids: Collection[int], lock: str
) -> dict[int, WorkflowRow]:
    """Lock workflows, but omit any that changed after this transaction's snapshot.

    MySQL allows such rows to be locked.
    """
    flows = await rows.lock_workflows(db, ids, lock)
    if flows and db.is_callers and db.dialect.kind == "mysql":
        seen = await rows.lock_workflows(db, flows, "")
        return {id: flow for id, flow in seen.items() if flow.version == flows[id].version}
    return flows


class Advance:
    """One transaction's work on the workflows that it has locked.

    It reads and locks first, and writes last. So if another transaction has locked one of the jobs
    that it needs, that job's workflow is left unchanged.
    """

    def __init__(
        self, db: StoreConnection, flows: Mapping[int, WorkflowRow], lock: str | None = None
    ) -> None:
        self._db = db
        self._flows = flows
        self._lock = db.dialect.skip_locked if lock is None else lock
        self.stored: list[StepEvent] = []
        self.steps: dict[int, Step] = {}
        self.changed: set[int] = set()
        self._decided: set[int] = set()
        self._busy: set[int] = set()
        # Decisions about steps whose jobs are not locked yet.
        self._to_release: list[int] = []
        self._to_skip: list[int] = []
        self._to_cancel: list[int] = []
        # The decisions once the jobs are locked. A released step comes with its queue, and an ended
        # step with its claim.
        self._released: list[tuple[Step, str]] = []
        self._ended: list[tuple[Step, int]] = []
        self._cancelling: list[Step] = []
        self.woke: Woke = {}

    def decide(self, step: Step, *, doomed: bool) -> None:
        """Release, skip or cancel a step, if that can be decided yet.

        `doomed` means that a parent which the step requires has ended without completing.
        """
        if (cancelling := self._flows[step.workflow].cancelling) and not self._is_spared(step):
            if step.waiting and cancelling != EVERY_STEP:
                return  # A clean-up step after it must not start while a parent is still stopping.
            self._to_cancel.append(step.id)
        elif doomed or (step.waiting == 0 and step.kind == ON_FAILURE and not step.troubled):
            self._to_skip.append(step.id)
        elif step.waiting == 0:
            self._to_release.append(step.id)
        else:
            return
        self._decided.add(step.id)
        self.changed.discard(step.id)

    def _is_spared(self, step: Step) -> bool:
        """Whether a cancel leaves this step to run."""
        return step.is_cleanup and self._flows[step.workflow].cancelling != EVERY_STEP

    async def run(self, step_events: Sequence[StepEvent], *, always: bool = False) -> None:
        """Apply step events. With `always`, also write the workflows that had no events."""
        touched = set(self._flows) if always else {each.workflow for each in step_events}
        for _ in range(DEEPEST):
            await self._read(step_events)
            if not (step_events := await self._lock_decided()):
                break
        await self._write(touched - self._busy, step_events)

    async def _read(self, step_events: Sequence[StepEvent]) -> None:
        d, ended = self._db.dialect, {}
        for each in step_events:
            flow = self._flows[each.workflow]
            flow.unfinished += each.added - (each.id > 0)
            flow.failed += each.state == "failed"
            flow.cancelled += each.state == "cancelled"
            if each.id > 0:
                ended[each.id] = each.state
        found = await rows.select(self._db, "j.id, j.kind, j.children", d.by_ids(d.step), ended)
        # Steps of a fan-in have the same children, so those are counted together.
        alike: dict[tuple[str, bool], int] = defaultdict(int)
        for step_id, _, children in found:
            alike[children, ended[step_id] == "completed"] += 1
        edges = {children: rows.decode_edges(children) for children, _ in alike}
        await self._load({abs(edge) for each in edges.values() for edge in each})
        for (children, completed), count in alike.items():
            for edge in edges[children]:
                if (child := self.steps.get(abs(edge))) and child.id not in self._decided:
                    child.waiting -= count
                    child.troubled |= not completed
                    self.changed.add(child.id)
                    self.decide(child, doomed=edge > 0 and not completed)
        owners = [id for id, kind, _ in found if kind == CONTINUED and ended[id] == "cancelled"]
        if owners:
            where = d.by_column(d.step, "owner", "step_owner")
            owned = {row[0] for row in await rows.select(self._db, "j.id", where, owners)}
            await self._load(owned)
            await self._count_late_steps({self.steps[id].workflow for id in owned})
            if cleanup := {id for id in owned if self._is_spared(self.steps[id])}:
                # Cancelling a clean-up step itself stops the steps that it has continued as.
                plain = [
                    step.id
                    for step in await rows.read_steps(self._db, owners)
                    if not step.is_cleanup
                ]
                owned -= cleanup & {
                    row[0] for row in await rows.select(self._db, "j.id", where, plain)
                }
            self._to_release = [id for id in self._to_release if id not in owned]
            self._released = [each for each in self._released if each[0].id not in owned]
            self._to_cancel += owned - {*self._to_skip, *self._to_cancel, *self._ended_ids()}
            self._decided |= owned

    async def _count_late_steps(self, workflows: set[int]) -> None:
        """Count the steps that were added during this transaction, before they are cancelled."""
        known = {each.id for each in self.stored}
        for each in await rows.read_events(self._db, workflows):
            if each.added and each.id not in known:
                self.stored.append(each)
                self._flows[each.workflow].unfinished += each.added

    def _ended_ids(self) -> list[int]:
        return [step.id for step, _ in self._ended]

    async def _load(self, ids: set[int]) -> None:
        for step in await rows.read_steps(self._db, ids - self.steps.keys()):
            self.steps[step.id] = step

    async def _lock_decided(self) -> list[StepEvent]:
        """Lock the jobs that were decided on, and return an event for each step that this ends."""
        db, d = self._db, self._db.dialect
        release, skip, cancel = self._to_release, self._to_skip, self._to_cancel
        self._to_release, self._to_skip, self._to_cancel = [], [], []
        wanted = {*release, *skip, *cancel}
        # Locking a missing id would lock the gap around it.
        if wanted and db.is_callers and d.kind == "mysql":
            wanted = await records.live_among(db, list(wanted))
        columns = f"j.id, j.queue, j.claim, j.worker, CASE j.waits_for WHEN '{PARENTS}' THEN 1 END"
        found = await rows.select(db, columns, d.by_ids(d.job), wanted, self._lock)
        jobs = {row[0]: row for row in found}
        if len(jobs) < len(wanted):
            locked = await records.live_among(db, list(wanted - jobs.keys()))
            self._busy |= {self.steps[id].workflow for id in locked}
        for id in release:
            if (job := jobs.get(id)) and job[4]:
                step = self.steps[id]
                if job[2]:  # The step has run before, so it has already had its delay.
                    step.delay = step.expires = None
                self._released.append((step, job[1]))
        step_events = []
        for state, ids in (("skipped", skip), ("cancelled", cancel)):
            for id, _, claim, worker, is_held in filter(None, map(jobs.get, ids)):
                step = self.steps[id]
                if worker and state == "cancelled":
                    self._cancelling.append(step)
                elif is_held or state == "cancelled":
                    step.skipped = int(state == "skipped")
                    self.changed.add(id)
                    self._ended.append((step, claim))
                    step_events.append(StepEvent(id, step.workflow, state))
        return step_events

    async def _write(self, flows: set[int], left: Sequence[StepEvent]) -> None:
        db, d = self._db, self._db.dialect
        released = [each for each in self._released if each[0].workflow in flows]
        await _release(db, [step for step, _ in released])
        endings = [
            Ending(s.id, n, None, "cancelled") for s, n in self._ended if s.workflow in flows
        ]
        about_to_end = d.by_ids(d.job).update(f"worker = {ENDING}")
        await rows.write(db, about_to_end, [each.id for each in endings])
        await move(db, endings, d.lock)
        cancelling = [step.id for step in self._cancelling if step.workflow in flows]
        await rows.write(db, d.by_ids(d.job).update("cancelling = TRUE"), cancelling)
        changed = [self.steps[id] for id in sorted(self.changed)]
        await rows.save_steps(db, [step for step in changed if step.workflow in flows])
        read = [each.id for each in self.stored if each.workflow in flows]
        await rows.write(db, d.delete_by_ids(d.step_news), read)
        await rows.save_events(db, [each for each in left if each.workflow in flows])
        await rows.save_workflows(db, [self._flows[id] for id in sorted(flows)])
        queues: dict[int, set[str]] = {id: set() for id in flows}
        for step, queue in released:
            queues[step.workflow].add("" if step.delay else queue)
        self.woke = {id: tuple(names) for id, names in queues.items()}


async def _release(db: StoreConnection, steps: Sequence[Step]) -> None:
    d = db.dialect

    def due(at: str) -> dict[str, str]:
        # MySQL may assign these in any order, so each is correct whether `run_at` is old or new.
        return {
            "state": f"CASE WHEN {at} > {d.now} OR j.run_at > {d.now} "
            "THEN 'scheduled' ELSE 'ready' END",
            "run_at": f"CASE WHEN j.run_at > {at} THEN j.run_at ELSE {at} END",
            "waits_for": "NULL",
        }

    column = "j." if d.kind == "mysql" else ""
    sets = ", ".join(f"{column}{name} = {value}" for name, value in due(d.now).items())
    plain = [step.id for step in steps if not (step.delay or step.expires)]
    await rows.write(db, d.by_ids(d.job).update(sets), plain)
    columns: Columns = {"id": "int", "delay": "float", "expires": "float"}
    assignments = due(d.after("COALESCE(r.delay, 0)"))
    assignments["deadline"] = f"COALESCE({d.after('r.expires')}, j.deadline)"
    timed = [step for step in steps if step.delay or step.expires]
    await write_rows(db, d.update_each(columns, assignments), timed)
