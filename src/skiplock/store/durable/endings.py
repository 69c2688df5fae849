"""What follows when a durable job fails or is cancelled, or is gone: it is queued for clean-up."""

from collections.abc import Collection, Mapping, Sequence

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, insert_select, listed
from skiplock.model.durable.records import COMPENSATION, ENDING, JOIN, DurableRecord, tag_of
from skiplock.model.outcome import Ending
from skiplock.model.record import Record
from skiplock.store import history
from skiplock.store import records as jobs
from skiplock.store.durable import records
from skiplock.store.history import Claims
from skiplock.store.lists import write_rows

_CLEANUP: Columns = {"job": "int", "skiplock_tag": "text", "discards": "int"}


async def move(db: StoreConnection, endings: Sequence[Ending], lock: str) -> Claims:
    """`history.move`, and in the same transaction what must follow from each ending."""
    unsuccessful = [each.id for each in endings if each.state != "completed" and each.claim]
    # No record can come after this read: each job has ended its run, or is locked and not running.
    if not (
        found := unsuccessful and await records.of_kinds(db, unsuccessful, COMPENSATION + JOIN)
    ):
        return await history.move(db, endings, lock)
    async with db.transaction():
        live = await jobs.lock(db, list({record.id for record in found}), "")
        written = await history.move(db, endings, lock)
        await _queue(db, [job for job in live if (job.id, job.claim) in written])
    return written


async def note(db: StoreConnection, claims: Mapping[int, int]) -> None:
    """Do what `move` does for jobs that are in history, unless it has been done."""
    if found := await records.of_kinds(db, claims, COMPENSATION + JOIN):
        ids = list({record.id for record in found})
        await _queue(db, await jobs.lock(db, ids, "", table=db.dialect.history))


async def _queue(db: StoreConnection, ended: Sequence[Record]) -> None:
    found = await records.of_kinds(db, [job.id for job in ended], COMPENSATION + JOIN + ENDING)
    names = {(record.id, record.name) for record in found}
    tags = {(record.id, record.tag) for record in found}
    now = await jobs.now(db)
    marks = [
        DurableRecord(job.id, job.claim, f"{ENDING}{tag}{job.claim}", now)
        for job in ended
        if (job.id, tag := tag_of(job)) in tags
    ]
    marks = [mark for mark in marks if (mark.id, mark.name) not in names]
    await records.insert(db, marks)
    await _add_cleanups(db, [(mark.id, mark.tag) for mark in marks], discards=False)


async def discard(db: StoreConnection, tags: Collection[tuple[int, str]]) -> None:
    """Delete the records of jobs that are gone. Clean-up does that where it may still need them."""
    found = await records.of_kinds(db, {job for job, _ in tags}, COMPENSATION + JOIN)
    needed = {(record.id, record.tag) for record in found}.intersection(tags)
    await _add_cleanups(db, needed, discards=True)
    await records.delete(db, set(tags) - needed)


async def discard_jobs(db: StoreConnection, deleted: Sequence[Record]) -> None:
    # Read first, since on MySQL deleting rows that are not there would lock the gap around them.
    d, started = db.dialect, {job.id: job for job in deleted if job.claim}
    select = f"SELECT j.job FROM {records.of_jobs(d)} AND j.check_at IS NOT NULL"
    if started and (rows := await db.execute(select, {"ids": d.pack_ids(sorted(started))})):
        await discard(db, {(job, tag_of(started[job])) for (job,) in rows})


async def _add_cleanups(
    db: StoreConnection, tags: Collection[tuple[int, str]], *, discards: bool
) -> None:
    d = db.dialect
    rows = [{"job": job, "skiplock_tag": tag, "discards": int(discards)} for job, tag in tags]
    values = listed(_CLEANUP) | {"check_at": d.epoch(d.now)}
    await write_rows(db, insert_select(d.job_cleanup, values, f"FROM {d.rows(_CLEANUP)}"), rows)


async def compensated(db: StoreConnection, ended: Collection[int]) -> set[int]:
    """Those of these failed or cancelled jobs whose work has been undone, or is about to be."""
    if not (found := await records.of_kinds(db, ended, COMPENSATION)):
        return set()
    tags = {(record.id, record.tag) for record in found}
    read = await jobs.lock(db, list({id for id, _ in tags}), "", table=db.dialect.history)
    return {job.id for job in read if (job.id, tag_of(job)) in tags}


def refusal_after_compensation(job: int) -> str:
    return (
        f"Job {job} has had its on_failure calls run, so its steps are undone. Enqueue a new job."
    )
