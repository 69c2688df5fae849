"""Counts of every queue's jobs. Counting reads every job, so all processes share one count."""

from collections import Counter
from contextlib import suppress
from time import monotonic

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, listed
from skiplock.errors import DatabaseBusy, SchemaError
from skiplock.store import records
from skiplock.store.lists import write_rows
from skiplock.store.metrics import rollups, statistics
from skiplock.store.metrics.rollups import SHORTEST
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.sources import stored_external

# Between counts, workers wait this many times as long as the last count took.
REST = 50
# Seconds after which an unfinished count is assumed to have failed.
LONGEST = 120

_ROW: Columns = {"span": "int", "began": "int", "counts": "text"}
# The keys of two special rows in the backlog's history: the latest count, and the time of the next
# count.
_LATEST, _NEXT = (0, 0), (0, 1)
# In place of a queue's name. Its value is negative if queues had their peaks at different times.
_EXCESS = ""
_decode_backlog = msgspec.json.Decoder(dict[str, int]).decode


class QueueCounts(msgspec.Struct, frozen=True):
    # In seconds from the epoch, by the database's clock. None if nobody has counted yet.
    at: float | None = None
    took: float = 0
    queues: list[QueueStats] = []


async def take(db: StoreConnection) -> QueueCounts:
    began, at = monotonic(), await records.now(db)
    found = {each.name: each for each in await statistics.read(db, None)}
    for name, source in (await stored_external(db)).items():
        with suppress(SchemaError, DatabaseBusy):  # The external source was dropped, or is locked.
            [messages] = await source.viewed(statistics.read)(db, name)
            found[name] = messages._plus(found.get(name, QueueStats(name)))
    return QueueCounts(at, monotonic() - began, list(found.values()))


async def save(db: StoreConnection, counted: QueueCounts) -> None:
    at = counted.at or 0
    backlog = {each.name: each.backlog for each in counted.queues if each.backlog}
    due = max(at + REST * counted.took, rollups.start_of(SHORTEST, at) + SHORTEST)
    rows: dict[tuple[int, int], object] = {_LATEST: counted, _NEXT: due}
    before = await latest(db)
    for span in rollups.SPANS:
        key = span, rollups.start_of(span, at)
        rows[key] = _peaks(_decode_backlog(await _read(db, key) or "{}"), backlog)
    await _write(db, rows)
    if at // 60 > (before.at or 0) // 60:
        await rollups.prune(db, at)


def _peaks(stored: dict[str, int], backlog: dict[str, int]) -> dict[str, int]:
    """Each queue's highest backlog. The values add up to the highest backlog of all together."""
    total = max(sum(stored.values()), sum(backlog.values()))
    peaks = Counter(backlog) | Counter({name: n for name, n in stored.items() if name != _EXCESS})
    return {**peaks, _EXCESS: total - peaks.total()}


async def claim_turn(db: StoreConnection) -> bool:
    """Whether this worker is to count: no other has counted recently, or is counting now."""
    now = await records.now(db)
    if is_due := now >= float(await _read(db, _NEXT) or 0):
        await _write(db, {_NEXT: now + LONGEST})
    return is_due


async def latest(db: StoreConnection) -> QueueCounts:
    return msgspec.json.decode(await _read(db, _LATEST) or "{}", type=QueueCounts)


async def backlogs(db: StoreConnection, span: int, since: int, queue: str | None) -> dict[int, int]:
    """The highest backlog that was counted, in each period that has a count."""
    select = f"SELECT began, counts FROM {db.dialect.census} WHERE span = :span AND began >= :since"
    rows = await db.execute(select, {"span": span, "since": since})
    counts = {began: _decode_backlog(text) for began, text in rows}
    return {at: each.get(queue, 0) if queue else sum(each.values()) for at, each in counts.items()}


async def _read(db: StoreConnection, key: tuple[int, int]) -> str | None:
    select = f"SELECT counts FROM {db.dialect.census} WHERE span = {key[0]} AND began = {key[1]}"
    return next((text for (text,) in await db.execute(select)), None)


async def _write(db: StoreConnection, counts: dict[tuple[int, int], object]) -> None:
    d = db.dialect
    rows = [
        {"span": span, "began": began, "counts": msgspec.json.encode(each).decode()}
        for (span, began), each in counts.items()
    ]
    await write_rows(db, d.upsert(d.census, "span, began", listed(_ROW), d.rows(_ROW)), rows)
