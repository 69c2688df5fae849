"""The roll-ups that charts are drawn from, each kept at several resolutions."""

from collections.abc import Mapping

from skiplock.db.connection import StoreConnection, decoded
from skiplock.db.dialects.dialect import Columns, listed
from skiplock.model.histogram import COLUMNS, JobMetrics
from skiplock.store.lists import write_rows

# The seconds that a row covers, and for how long such rows are kept.
SPANS = {5: 900, 60: 2 * 3600, 900: 26 * 3600, 7200: 8 * 86400}
SHORTEST = min(SPANS)

_ROW: Columns = {"span": "int", "began": "int", "queue": "text"} | {
    column: "float" if column.endswith("_sum") else "int" for column in COLUMNS
}  # type: ignore[assignment]
_SUMS = ", ".join(f"SUM({column})" for column in COLUMNS)


def start_of(span: int, at: float) -> int:
    return int(at // span * span)


async def add(db: StoreConnection, at: float, by_queue: Mapping[str, JobMetrics]) -> None:
    """Add metrics to the roll-ups of every resolution.

    There is no transaction, so a frozen worker holds no lock. Rows are always written in the same
    order, so workers cannot deadlock.
    """
    d = db.dialect
    rows = [
        dict(zip(_ROW, (span, start_of(span, at), queue, *by_queue[queue].row()), strict=True))
        for span in SPANS
        for queue in sorted(by_queue)
    ]
    upsert = d.upsert(d.tally, "span, began, queue", listed(_ROW), d.rows(_ROW), add=True)
    await write_rows(db, upsert, rows)


async def over_time(
    db: StoreConnection, span: int, since: int, queue: str | None
) -> dict[int, JobMetrics]:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT began, {_SUMS} FROM {d.tally} WHERE span = :span AND began >= :since
            {f"AND queue = {d.text(':queue')}" if queue else ""} GROUP BY began""",
        {"span": span, "since": since, "queue": d.pack_text(queue or "")},
    )
    return {row[0]: JobMetrics.of(row[1:]) for row in rows}


async def by_queue(db: StoreConnection, span: int, since: int, until: int) -> dict[str, JobMetrics]:
    rows = await db.execute(
        f"""SELECT queue, {_SUMS} FROM {db.dialect.tally}
            WHERE span = :span AND began >= :since AND began < :until GROUP BY queue""",
        {"span": span, "since": since, "until": until},
    )
    return {decoded(row[0]): JobMetrics.of(row[1:]) for row in rows}


async def prune(db: StoreConnection, now: float) -> None:
    for table in (db.dialect.tally, db.dialect.census):
        for span, kept in SPANS.items():
            delete = f"DELETE FROM {table} WHERE span = :span AND began < :before"
            await db.execute(delete, {"span": span, "before": int(now - kept)})
