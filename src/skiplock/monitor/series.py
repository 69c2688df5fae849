"""Reads the metric rollups as a time series."""

from dataclasses import dataclass

from skiplock.db.connection import StoreConnection
from skiplock.model.histogram import JobMetrics
from skiplock.store import records
from skiplock.store.metrics import queue_counts, rollups
from skiplock.store.metrics.rollups import SHORTEST, start_of

# For each period: the seconds of a point, and how many points.
PERIODS = {"10m": (5, 120), "1h": (60, 60), "24h": (900, 96), "7d": (7200, 84)}
RECENT = 60


@dataclass(frozen=True, slots=True)
class Point:
    began: int
    # The last point may cover less time than the others.
    seconds: int
    metrics: JobMetrics
    # None if the queues were not counted in this interval.
    backlog: int | None


def _written_until(now: float) -> int:
    # Workers take a moment to write the period that has just ended.
    return start_of(SHORTEST, now - 0.5)


async def points(db: StoreConnection, period: str, queue: str | None) -> list[Point]:
    span, count = PERIODS[period]
    until = _written_until(await records.now(db))
    since = start_of(span, until - 1) - (count - 1) * span
    counted = await rollups.over_time(db, span, since, queue)
    backlogs = await queue_counts.backlogs(db, span, since, queue)
    return [
        Point(at, min(span, until - at), counted.get(at) or JobMetrics(), backlogs.get(at))
        for at in range(since, until, span)
    ]


async def recent(db: StoreConnection) -> dict[str, JobMetrics]:
    """Return each queue's metrics for the last minute."""
    until = _written_until(await records.now(db))
    return await rollups.by_queue(db, SHORTEST, until - RECENT, until)
