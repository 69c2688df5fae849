"""Reads a job's waits and its latest records, within bounds. Nothing is decoded."""

from collections.abc import Collection, Sequence
from itertools import accumulate, starmap
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.model.durable import records as kinds
from skiplock.model.durable.records import DurableRecord, owner_of, tag_of
from skiplock.model.durable.waits import Wait
from skiplock.model.record import Record
from skiplock.model.serialization import LARGEST_PAYLOAD
from skiplock.store.durable import records, signals, waits

USUAL_RECORDS = 200
MOST_WAITS = 20

_OF_CALLS = (
    *(kinds.RESULT, kinds.FAILURE, kinds.ATTEMPT, kinds.WAIT),
    *(kinds.JOIN, kinds.COMPENSATION, kinds.ABANDONED, kinds.RESOLUTION),
)


class RecordBounds(NamedTuple):
    """The most that is read of a job's calls, and again of its emitted values."""

    records: int = USUAL_RECORDS
    total_bytes: int = 500_000
    # A larger value is read as an empty string.
    value_bytes: int = 100_000

    @classmethod
    def whole(cls, records: int) -> "RecordBounds":
        return cls(records, 8 * LARGEST_PAYLOAD, 2 * LARGEST_PAYLOAD)


class LatestRecords(NamedTuple):
    records: Sequence[DurableRecord] = ()
    left_out: int = 0


class StoredTimeline(NamedTuple):
    calls: LatestRecords = LatestRecords()
    updates: LatestRecords = LatestRecords()
    # The id of the workflow that runs the compensations.
    compensating: int | None = None
    waits: Sequence[Wait] = ()
    waits_left_out: int = 0
    # The addresses of the signals that have been sent, but have not yet woken the job.
    sent: Collection[int] = ()


async def read(db: StoreConnection, job: Record, bounds: RecordBounds) -> StoredTimeline:
    if not job.times_claimed:
        return StoredTimeline()
    every = await waits_of(db, job)
    first = every[:MOST_WAITS]
    waiting = first, len(every) - len(first), await sent_among(db, first)
    if not bounds.records:
        return StoredTimeline(LatestRecords(), LatestRecords(), None, *waiting)
    rows = await db.execute(
        f"""SELECT {records.KIND}, COUNT(*) FROM {db.dialect.job_record} AS j
            WHERE j.job = :job AND {records.TAG} = :tag GROUP BY 1""",
        {"job": owner_of(job), "tag": tag_of(job)},
    )
    counts = {kind: int(count) for kind, count in rows}

    async def latest(wanted: Sequence[str], order: str) -> LatestRecords:
        total = sum(counts.get(kind, 0) for kind in wanted)
        found = await _latest(db, job, wanted, order, bounds) if total else []
        return LatestRecords(found, max(0, total - len(found)))

    calls = await latest(_OF_CALLS, "j.claim DESC, j.began DESC, j.written_at DESC")
    updates = await latest([kinds.UPDATE], "j.skiplock_name DESC")
    undoing = (await latest([kinds.COMPENSATING], "j.claim")).records
    return StoredTimeline(calls, updates, int(undoing[0].value or 0) if undoing else None, *waiting)


async def waits_of(db: StoreConnection, job: Record) -> list[Wait]:
    # A scheduled job that is due is read as ready, though its waits are still stored.
    may_be_parked = job.state in ("scheduled", "blocked") and not job.is_message
    return await waits.read(db, job.id) if may_be_parked else []


async def sent_among(db: StoreConnection, found: Sequence[Wait]) -> set[int]:
    addresses = {wait.address for wait in found if wait.kind == "signal" and wait.address}
    return addresses - await signals.absent(db, addresses)


async def _latest(
    db: StoreConnection, job: Record, wanted: Sequence[str], order: str, bounds: RecordBounds
) -> list[DurableRecord]:
    d, owner = db.dialect, owner_of(job)
    fits = f"{d.size('j.value')} <= {bounds.value_bytes}"
    # The sizes come first, so that no value is read only to be left out.
    sizes = await db.execute(
        f"""SELECT j.skiplock_name,
                   {d.size("j.arguments")} + CASE WHEN {fits} THEN {d.size("j.value")} ELSE 0 END
            FROM {d.job_record} AS j
            WHERE j.job = :job AND {records.TAG} = :tag
              AND {records.KIND} IN ({", ".join(map(repr, wanted))})
            ORDER BY {order} LIMIT {bounds.records}""",
        {"job": owner, "tag": tag_of(job)},
    )
    totals = zip(sizes, accumulate(int(size) for _, size in sizes), strict=True)
    names = [name for (name, _), total in totals if total <= bounds.total_bytes]
    rows = await db.execute(
        f"""SELECT j.job, j.claim, j.skiplock_name, j.began, j.title, j.arguments,
                   CASE WHEN {fits} THEN j.value ELSE '' END, j.secret, NULL, NULL, j.written_at
            FROM {d.job_record} AS j
            WHERE j.job = :job AND {d.among("j.skiplock_name", ":names")}""",
        {"job": owner, "names": d.pack(names)},
    )
    return list(starmap(DurableRecord, rows))
