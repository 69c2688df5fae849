"""Jobs' captured logs.

The log of a job's last claim is usually in its history row. Any other has a row of its own, so a
write needs no fence.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.model.job_log import StoredLog
from skiplock.model.record import Record
from skiplock.store import records
from skiplock.store.lists import column_types, write_rows

# A job keeps the logs of this many claims. A later claim overwrites the oldest log.
MOST_CLAIMS = 10
# The most seconds before pruning first checks whether a log's job is gone.
LONGEST_WAIT = 7 * 86400


def _key(place: str, record: Record, claim: int) -> str:
    # The creation time separates a job in an external source from an earlier job with the same id.
    return f"{record.id} {place} {record.created_at if place else 0:.0f} {claim % MOST_CLAIMS}"


class LogRow(msgspec.Struct, gc=False):
    job: str
    wait: float
    journal: str


_ROW = column_types(LogRow)


def first_check(retention: float | None) -> float:
    """Seconds until pruning first checks whether a job with this retention is gone."""
    return 60.0 + min(LONGEST_WAIT, LONGEST_WAIT if retention is None else retention)


def row(place: str, record: Record, log: str, retention: float | None) -> LogRow:
    return LogRow(_key(place, record, record.times_claimed), first_check(retention), log)


async def write(db: StoreConnection, rows: Sequence[LogRow]) -> None:
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    values = {"job": "r.job", "journal": "r.journal"}
    values |= {"written_at": now, "check_at": f"{now} + r.wait"}
    upsert = d.upsert(d.log, "job", values, d.rows(_ROW))
    await write_rows(db, upsert, rows, lambda row: len(row.journal))


def _keys(place: str, found: Sequence[Record]) -> list[str]:
    return [
        _key(place, record, claim)
        for record in found
        for claim in range(1, min(record.times_claimed, MOST_CLAIMS) + 1)
    ]


async def read(db: StoreConnection, place: str, record: Record) -> list[StoredLog]:
    """The logs of a job's claims, oldest first."""
    d = db.dialect
    select = f"SELECT j.journal FROM {d.by_keys(d.log, 'job')}"
    rows = await db.execute(select, {"keys": d.pack(_keys(place, [record]))})
    texts = [text for (text,) in rows]
    if not place:  # Last, since a row of the same claim has only the earlier lines.
        texts += (await _in_history(db, [record.id])).values()
    logs = {}
    for text in texts:
        with suppress(msgspec.DecodeError):
            log = msgspec.json.decode(text, type=StoredLog)
            logs[log.claim] = log
    return [logs[claim] for claim in sorted(logs)[-MOST_CLAIMS:]]


async def _in_history(db: StoreConnection, ids: Sequence[int]) -> dict[int, str]:
    d = db.dialect
    select = f"SELECT j.id, j.log FROM {d.by_ids(d.history)} AND j.log IS NOT NULL"
    return {row[0]: row[1] for row in await db.execute(select, {"ids": d.pack_ids(ids)})}


async def copy_from_history(db: StoreConnection, ids: Sequence[int]) -> None:
    """Give the logs in these jobs' history rows, which are about to be deleted, their own rows."""
    if found := await _in_history(db, ids):
        ended = await records.lock(db, list(found), "", table=db.dialect.history)
        await write(db, [row("", job, found[job.id], None) for job in ended])


async def delete(db: StoreConnection, place: str, found: Sequence[Record]) -> None:
    d = db.dialect
    # Read first, since on MySQL deleting a key that is not there would lock the gap around it.
    select = f"SELECT j.job FROM {d.by_keys(d.log, 'job')}"
    if rows := await db.execute(select, {"keys": d.pack(_keys(place, found))}):
        await db.execute(d.delete_by_keys(d.log, "job"), {"keys": d.pack([key for (key,) in rows])})
