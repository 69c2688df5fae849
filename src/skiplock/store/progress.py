"""Jobs' progress and checkpoints.

They have their own table, since a handler's transaction could not complete a job whose row had been
written meanwhile.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, listed
from skiplock.model.progress import Checkpoint, Report
from skiplock.model.record import Record, origin_of
from skiplock.store import records
from skiplock.store.lists import write_rows
from skiplock.store.maintenance import BATCH_SIZE, next_check

if TYPE_CHECKING:
    from skiplock.store.source import Source

_REPORT: Columns = {
    "job": "text",
    "done": "float",
    "total": "float",
    "message": "text",
    "report_offset": "text",
}
_CHECKPOINT: Columns = {"job": "text", "checkpoint": "text"}


def key_of(source: "Source", record: Record) -> str:
    if source.place and record.origin and (step := origin_of(record.origin).step):
        return str(step[0])
    # An external source that is dropped and created again reuses its ids.
    return f"{record.id} {source.place} {record.created_at:.0f}" if source.place else str(record.id)


async def write(
    db: StoreConnection, source: "Source", notes: Sequence[tuple[Record, Report | None, str | None]]
) -> Collection[tuple[int, int]]:
    """Write the reports and checkpoints of those jobs whose claim holds. Return those claims."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    async with db.transaction():
        # The rows are locked before the claims are checked, so that a later claim's write comes
        # after this write.
        keys = sorted({key_of(source, record) for record, _, _ in notes})
        statement = d.upsert(d.progress, "job", {"job": "r.job"}, d.list_of("job", "text"))
        await db.execute(statement, {"rows": d.pack(keys)})
        standing = await source.standing(db, [record.id for record, _, _ in notes])
        reports: list[dict[str, object]] = []
        checkpoints: list[dict[str, object]] = []
        for record, report, checkpoint in notes:
            if (record.id, record.claim) in standing:
                job = key_of(source, record)
                if report:
                    shown = {"done": report.done, "total": report.total, "message": report.message}
                    reports.append({"job": job, "report_offset": str(report.offset), **shown})
                if checkpoint:
                    checkpoints.append({"job": job, "checkpoint": checkpoint})
        for columns, rows in ((_REPORT, reports), (_CHECKPOINT, checkpoints)):
            values = listed(columns) | {"written_at": now}
            upsert = d.upsert(d.progress, "job", values, d.rows(columns))
            await write_rows(db, upsert, rows, lambda row: len(str(row.get("checkpoint", ""))))
    return standing


async def attach(
    db: StoreConnection, source: "Source", found: Sequence[Record], *, checkpoints: bool = False
) -> None:
    d = db.dialect
    if not (wanted := {key_of(source, each): each for each in found if each.times_claimed}):
        return
    rows = await db.execute(
        f"""SELECT j.job, j.done, j.total, j.message, j.written_at,
                   {"j.checkpoint" if checkpoints else "NULL"}
            FROM {d.by_keys(d.progress, "job")}""",
        {"keys": d.pack(list(wanted))},
    )
    for job, done, total, message, written_at, checkpoint in rows:
        wanted[job].report = None if done is None else Report(done, total, message, written_at)
        wanted[job].checkpoint = checkpoint and Checkpoint(checkpoint, written=True)


async def prune(db: StoreConnection, sources: Mapping[str, "Source"], table: str) -> Counter[str]:
    """Delete the "progress" or "log" rows of jobs that are gone, and count the rows checked."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    select = f"""SELECT job FROM {d.table(table)} AS j {d.using(f"{table}_due")}
        WHERE check_at <= {now} ORDER BY check_at"""
    if not await db.execute(f"{select} LIMIT 1"):
        return Counter()
    async with db.transaction():
        due: dict[str, dict[str, int]] = defaultdict(dict)
        for (key,) in await db.execute(f"{select} LIMIT {BATCH_SIZE} {d.skip_locked}"):
            id, place, *_ = f"{key} ".split(" ")
            due[place][key] = int(id)
        gone: list[str] = []
        for place in due.keys() & sources.keys():
            kept = await sources[place].viewed(records.kept_among)(db, list(due[place].values()))
            gone += [key for key, id in due[place].items() if id not in kept]
        by_keys = d.by_keys(d.table(table), "job")
        looked_at = [key for keys in due.values() for key in keys]
        await db.execute(d.delete(*by_keys), {"keys": d.pack(gone)})
        await db.execute(by_keys.update(f"check_at = {next_check(d)}"), {"keys": d.pack(looked_at)})
    return Counter({"": len(looked_at)})
