"""Cleaning up after durable jobs: stopping their joins, starting their compensations, pruning."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.model.durable.records import COMPENSATING, COMPENSATION, JOIN, DurableRecord
from skiplock.model.record import NewJob
from skiplock.model.workflows.graph import Graph, NewStep
from skiplock.store import bulk
from skiplock.store import records as jobs
from skiplock.store.durable import endings, records
from skiplock.store.maintenance import BATCH_SIZE, next_check
from skiplock.store.queues import TaskPolicies
from skiplock.store.source import Source
from skiplock.store.workflows import create, read, rows
from skiplock.store.workflows.cancelling import cancel

# Seconds between checks of whether a job's cancelled joins have stopped.
STOPPING_PAUSE = 0.25
# Seconds until a clean-up is tried again after an error or a crash.
RETRY_AFTER = 10


async def clean_up_one(db: StoreConnection, declared: TaskPolicies) -> bool | None:
    """Work on the clean-up that is due first. Return whether it is done, or None if none is due."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    postpone = f"UPDATE {d.job_cleanup} SET check_at = {now} + {{}} WHERE id = :id"
    async with db.transaction():
        due = await db.execute(
            f"""SELECT id, job, skiplock_tag, discards
                FROM {d.job_cleanup} AS j {d.using("cleanup_due")}
                WHERE check_at <= {now} ORDER BY check_at LIMIT 1 {d.skip_locked}"""
        )
        if not due:
            return None
        [(id, job, tag, discards)] = due
        # Committed first, so that a clean-up which always fails holds up no other.
        await db.execute(postpone.format(RETRY_AFTER), by_id := {"id": id})
    async with db.transaction():
        lock = f"SELECT 1 FROM {d.job_cleanup} AS j WHERE id = :id {d.lock}"
        if not await db.execute(lock, by_id):
            return True
        is_done = await _clean_up(db, job, tag, declared, discards=bool(discards))
        done = f"DELETE FROM {d.job_cleanup} WHERE id = :id"
        await db.execute(done if is_done else postpone.format(STOPPING_PAUSE), by_id)
    return is_done


async def make_all_due(db: StoreConnection) -> None:
    d = db.dialect
    waiting = await db.execute(f"SELECT id FROM {d.job_cleanup} WHERE check_at > 0")
    await rows.write(db, d.by_ids(d.job_cleanup).update("check_at = 0"), [id for (id,) in waiting])


async def _clean_up(
    db: StoreConnection, job: int, tag: str, declared: TaskPolicies, *, discards: bool
) -> bool:
    d = db.dialect
    if not discards and await jobs.is_live(db, job):
        return True  # It has been retried.
    kinds = JOIN + COMPENSATION + COMPENSATING
    found = [r for r in await records.of_kinds(db, [job], kinds, whole=True) if r.tag == tag]
    joined = [int(record.value or 0) for record in found if record.kind == JOIN]
    for workflow in sorted(await read.running_among(db, joined)):
        await cancel(db, workflow, declared, bulk.Position(), cleanup=True)
    # What is being undone must have stopped first.
    if await read.running_among(db, joined) or await _has_work_left(db, job, joined):
        return False
    if discards:
        earlier = f"SELECT 1 FROM {d.job_cleanup} WHERE job = :job AND discards = 0"
        if await db.execute(earlier, {"job": job}):
            return False
        expired = "retention = 0, failed_retention = 0, due_at = 0"
        await rows.write(db, d.by_ids(d.workflow).update(expired), joined)
        await records.delete(db, [(job, tag)])
    elif not any(record.kind == COMPENSATING for record in found):
        await _compensate(db, [record for record in found if record.kind == COMPENSATION])
    return True


async def _has_work_left(db: StoreConnection, job: int, joined: Sequence[int]) -> bool:
    """Whether a job that this one has joined or continued as is live, or is being undone."""
    d, continued, owners = db.dialect, [], [job]
    by_owner = d.by_column(d.step, "owner", "step_owner")
    while owners := [row[0] for row in await rows.select(db, "j.id", by_owner, owners)]:
        continued += owners
    by_workflow = d.by_column(d.step, "workflow", "step_workflow")
    ids = continued + [row[0] for row in await rows.select(db, "j.id", by_workflow, joined)]
    cleanups = d.by_column(d.job_cleanup, "job", "cleanup_job")
    # In this order, since a job's ending adds its clean-up, which then starts its compensations.
    if await jobs.live_among(db, sorted(continued)) or await rows.select(db, "j.id", cleanups, ids):
        return True
    undoing = await records.of_kinds(db, ids, COMPENSATING, whole=True)
    return bool(await read.running_among(db, [int(record.value or 0) for record in undoing]))


async def _compensate(db: StoreConnection, calls: Sequence[DurableRecord]) -> None:
    if not calls:
        return
    last_first = sorted(calls, key=attrgetter("claim", "began"), reverse=True)
    # Each runs once the one before it has ended, even if that one has failed.
    steps = [
        NewStep(msgspec.json.decode(call.value or "", type=NewJob), [-place] if place else [])
        for place, call in enumerate(last_first)
    ]
    last = last_first[0]
    workflow = await create.start(db, Graph(steps, [], f"on_failure of job {last.id}"), None)
    name, now = COMPENSATING + last.tag, await jobs.now(db)
    await records.insert(
        db, [DurableRecord(last.id, last.claim, name, now, value=str(workflow.id))]
    )


async def prune(db: StoreConnection, sources: Mapping[str, Source]) -> int:
    """Discard the records of jobs that are gone, and count the jobs that were checked."""
    d = db.dialect
    select = f"""SELECT job, {records.TAG}, COALESCE(place, '')
        FROM {d.job_record} AS j {d.using("record_due")}
        WHERE check_at <= {d.epoch(d.now)} ORDER BY check_at"""
    if not await db.execute(f"{select} LIMIT 1"):
        return 0
    async with db.transaction():
        due = await db.execute(f"{select} LIMIT {BATCH_SIZE} {d.skip_locked}")
        by_place: dict[str, set[tuple[int, str]]] = defaultdict(set)
        for job, tag, place in due:
            by_place[place].add((job, tag))
        for place in by_place.keys() & sources.keys():
            ids = [job for job, _ in by_place[place]]
            kept = await sources[place].viewed(jobs.kept_among)(db, ids)
            await endings.discard(db, [each for each in by_place[place] if each[0] not in kept])
        later = records.of_jobs(d).update(f"check_at = {next_check(d)}")
        await rows.write(db, f"{later} AND j.check_at IS NOT NULL", {row[0] for row in due})
    return len(due)
