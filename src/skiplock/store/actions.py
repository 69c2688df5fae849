"""What can be done to stored jobs in any source: cancelling, editing, deleting and retrying."""

from collections.abc import Mapping, Sequence
from typing import Any

from skiplock.db.connection import StoreConnection
from skiplock.errors import UsageError
from skiplock.model.record import ENDED, STATES, WAITING, Origin, Record, State
from skiplock.store import bulk, logs, queues, records
from skiplock.store.bulk import Action
from skiplock.store.durable.endings import compensated, discard_jobs, refusal_after_compensation
from skiplock.store.edit import updating
from skiplock.store.queues import TaskPolicies
from skiplock.store.source import Source
from skiplock.store.workflows import read, repair, rows


async def cancel_one(
    db: StoreConnection, source: Source, job_id: int, declared: TaskPolicies
) -> bool:
    """End a waiting job, or ask a running one to stop. Return whether it was live."""
    async with db.transaction():
        found = await records.lock(db, [job_id], db.dialect.lock)
        await source.cancel(db, found, declared)
    await queues.wake_groups(db, found)
    return bool(found)


def cancelling(source: Source, declared: TaskPolicies) -> Action:
    return Action(STATES - ENDED, lambda db, found: source.cancel(db, found, declared))


def editing(source: Source, changes: Mapping[str, Any]) -> Action:
    async def update(db: StoreConnection, found: Sequence[Record]) -> None:
        now = await records.now(db)
        await source.edit(db, [updating(record, changes, now) for record in found])

    return Action(WAITING, update)


def deleting(source: Source) -> Action:
    async def unneeded(db: StoreConnection, found: list[Record]) -> list[Record]:
        # A workflow that has not completed may still need the results of its steps.
        needy = await read.among(db, {each.workflow for each in found} - {0}, "<> 'completed'")
        return [each for each in found if each.workflow not in needy or each.state != "completed"]

    async def delete(db: StoreConnection, found: Sequence[Record]) -> None:
        await source.delete(db, found)
        await logs.delete(db, source.place, found)
        await discard_jobs(db, found)

    # A running job is not deleted: its slot under a limit would be freed while its handler still
    # runs.
    return Action(STATES - {"running"}, delete, unneeded, frees_key=True)


class Refusals:
    """Leaves out the jobs whose earlier work has been undone, during one bulk action."""

    def __init__(self, force: bool) -> None:
        self._force = force
        self._of_workflow: dict[int, dict[int, str]] = {}
        self._first: str | None = None
        self._any_allowed = False

    async def reasons(self, db: StoreConnection, workflow_of: Mapping[int, int]) -> dict[int, str]:
        """Why each refused job is refused. `workflow_of` has each ended job's workflow, or 0."""
        for workflow in set(workflow_of.values()) - {0, *self._of_workflow}:
            self._of_workflow[workflow] = await repair.cleaned_up(db, workflow, force=self._force)
        undone = await compensated(db, [id for id, flow in workflow_of.items() if not flow])
        self._of_workflow[0] = {id: refusal_after_compensation(id) for id in undone}
        found = self._of_workflow
        return {id: found[flow][id] for id, flow in workflow_of.items() if id in found[flow]}

    async def allowed(self, db: StoreConnection, workflow_of: Mapping[int, int]) -> set[int]:
        reasons = await self.reasons(db, workflow_of)
        self._first = self._first or next(iter(reasons.values()), None)
        self._any_allowed |= len(reasons) < len(workflow_of)
        return workflow_of.keys() - reasons.keys()

    async def raise_if_all_refused(self, db: StoreConnection) -> None:
        if self._first and not self._any_allowed:
            raise UsageError(f"Nothing was changed. {self._first}")


def retrying(source: Source, *, cancelled: bool, force: bool = False) -> Action:
    """The action that retries failed jobs and, with `cancelled`, cancelled jobs too."""
    refusals = Refusals(force)

    async def own_cause(db: StoreConnection, found: list[Record]) -> list[Record]:
        steps = await rows.read_steps(db, [each.id for each in found if each.workflow])
        # A skipped step is retried together with the step that caused the skip.
        left = {step.id for step in steps if step.skipped}
        # A dead letter replaces its job. If both were brought back, the work would be done twice.
        left |= {each.id for each in found if each.dead_letter}
        left |= await source.outdated(db, found)
        allowed = await refusals.allowed(db, {e.id: e.workflow for e in found if e.id not in left})
        return [each for each in found if each.id in allowed]

    # Retrying a step reads its whole workflow, so the steps of all pages are retried together.
    steps: set[tuple[int, int]] = set()

    async def retry(db: StoreConnection, found: Sequence[Record]) -> None:
        steps.update((each.id, each.workflow) for each in found if each.workflow)
        await source.retry(db, [each for each in found if not each.workflow])

    async def last(db: StoreConnection) -> None:
        await bulk.retry_steps(db, steps, force=force)
        await refusals.raise_if_all_refused(db)

    states: set[State] = {"failed", "cancelled"} if cancelled else {"failed"}
    return Action(frozenset(states), retry, own_cause, last=last)


def redriving(source: Source, to: str | None, *, force: bool = False) -> Action:
    refusals = Refusals(force)

    async def letters(db: StoreConnection, found: list[Record]) -> list[Record]:
        origins = {each.id: Origin.load(each.origin) for each in found}
        failed = {origin.id: origin.workflow for origin in origins.values() if origin.queues}
        allowed = await refusals.allowed(db, failed)
        return [e for e in found if origins[e.id].queues and origins[e.id].id in allowed]

    async def redrive(db: StoreConnection, found: Sequence[Record]) -> None:
        await source.redrive(db, found, to)

    return Action(WAITING, redrive, letters, last=refusals.raise_if_all_refused)
