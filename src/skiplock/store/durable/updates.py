"""Writing the records that workers have buffered, and reading a job's updates in order."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, listed
from skiplock.model.durable.records import UPDATE, DurableRecord, offset_id, owner_of, tag_of
from skiplock.model.outcome import Ending
from skiplock.model.progress import Report
from skiplock.model.record import Record
from skiplock.store import progress
from skiplock.store import records as jobs
from skiplock.store.durable import records
from skiplock.store.history import CLAIM, Claims, lock_held
from skiplock.store.lists import PackedRows, write_rows

if TYPE_CHECKING:
    from skiplock.store.source import Source

PAGE = 200
_LAST_VALUE: Columns = {"job": "text", "value_offset": "text"}


# A job, and its records that have yet to be written.
Buffered = tuple[Record, Sequence[DurableRecord]]


async def write(
    db: StoreConnection, source: "Source", buffered: Sequence[Buffered], *, may_exist: bool = False
) -> tuple[Claims, Claims]:
    """Return the claims whose records are stored, and those that are lost. Others are locked."""
    every = [record for _, own in buffered for record in own]
    claims = {(job.id, job.claim) for job, _ in buffered}
    if not (may_exist or UPDATE in [record.name[0] for record in every]):
        if await records.insert_at_once(db, every):
            return claims, set()
        may_exist = True
    d, claimed = db.dialect, [Ending(job.id, job.claim, None) for job, _ in buffered]
    async with db.transaction():
        if source.place:
            held = claims & (await source.standing(db, [job.id for job in claimed])).keys()
        else:
            held = await lock_held(db, claimed, PackedRows(d, claimed, CLAIM), d.skip_locked)
        others = [job_id for job_id, _ in claims - held]
        lost = claims - held - (await source.standing(db, others) if others else {}).keys()
        buffered = [(job, own) for job, own in buffered if (job.id, job.claim) in held]
        owners = {owner_of(job) for job, _ in buffered} if may_exist else ()
        stored = {(r.id, r.name): r.claim for r in await records.of_kinds(db, owners)}
        for job, own in buffered:
            # Another claim has made the same call. Only a lock that a cluster ignores allows that.
            if any(stored.get((each.id, each.name), job.claim) != job.claim for each in own):
                lost.add((job.id, job.claim))
        buffered = [(job, own) for job, own in buffered if (job.id, job.claim) not in lost]
        new = [r for _, own in buffered for r in own if (r.id, r.name) not in stored]
        await records.insert(db, new)
        await _note_last_values(db, source, buffered)
    return held - lost, lost


async def _note_last_values(
    db: StoreConnection, source: "Source", buffered: Sequence[Buffered]
) -> None:
    """Keep each job's last offset in one row, which is all that watchers have to poll."""
    d = db.dialect
    last = {
        progress.key_of(source, job): record.call
        for job, own in buffered
        for record in own
        if record.kind == UPDATE
    }
    values = listed(_LAST_VALUE) | {"written_at": d.epoch(d.now)}
    rows = [{"job": key, "value_offset": offset} for key, offset in sorted(last.items())]
    await write_rows(db, d.upsert(d.progress, "job", values, d.rows(_LAST_VALUE)), rows)


class UpdatePage(NamedTuple):
    # Stored values and at most one report, each with its offset, in order.
    updates: list[tuple[int, str | Report]]
    # The highest offset that the job has so far.
    last: int
    has_more: bool


async def read(db: StoreConnection, source: "Source", job: Record, after: int) -> UpdatePage:
    d = db.dialect
    if not job.times_claimed:
        return UpdatePage([], 0, False)
    # This row is read first, and bounds the values. So none can pass an earlier report.
    rows = await db.execute(
        f"""SELECT j.value_offset, j.report_offset, j.done, j.total, j.message, j.written_at
            FROM {d.by_keys(d.progress, "job")}""",
        {"keys": d.pack([progress.key_of(source, job)])},
    )
    last_value, last_report = (int(offset or 0) for offset in (rows[0][:2] if rows else (0, 0)))
    prefix, found = UPDATE + tag_of(job), []
    if last_value > after:
        ends = prefix + offset_id(after), prefix + offset_id(last_value + 1)
        found = await records.read_range(db, owner_of(job), *ends, PAGE)
    updates: list[tuple[int, str | Report]] = [(int(r.call), r.value or "null") for r in found]
    has_more = len(found) == PAGE
    if last_report > after and not (has_more and last_report > updates[-1][0]):
        updates.append((last_report, Report(*rows[0][2:])))
    updates.sort(key=lambda update: update[0])
    return UpdatePage(updates, max(last_value, last_report), has_more)


class Watched(NamedTuple):
    id: int
    # The key of the job's progress row, and the highest offset that was in that row.
    key: str
    last: int


async def unchanged(db: StoreConnection, watched: Collection[Watched]) -> set[Watched]:
    """Those jobs that are live, and have no later update."""
    d = db.dialect
    live = await jobs.live_among(db, sorted({each.id for each in watched}))
    rows = await db.execute(
        f"SELECT j.job, j.value_offset, j.report_offset FROM {d.by_keys(d.progress, 'job')}",
        {"keys": d.pack(sorted({each.key for each in watched}))},
    )
    last = {key: max(int(value or 0), int(report or 0)) for key, value, report in rows}
    return {each for each in watched if each.id in live and last.get(each.key, 0) <= each.last}


def channel(db: StoreConnection) -> str:
    return f"{db.dialect.namespace}updates"


async def notify(db: StoreConnection, ids: Collection[int]) -> None:
    """Tell watchers that these jobs have changed. An empty notification is for all watchers."""
    listed_ids = " ".join(map(str, ids)) if len(ids) <= 300 else ""
    await db.execute(f"SELECT CAST(pg_notify('{channel(db)}', :ids) AS text)", {"ids": listed_ids})
