"""Finds the durable jobs that are parked. They are blocked or scheduled, but are no backlog."""

from collections.abc import Collection
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.model.sentinels import DIVERGED, PARKED
from skiplock.store.durable import waits
from skiplock.store.metrics.statistics import QueueStats


class BlockedFunctions(NamedTuple):
    """One queue's blocked durable jobs."""

    # How many wait for a signal or a join.
    parked: int = 0
    diverged: int = 0
    # The lowest id among the jobs that have diverged.
    first_diverged: int | None = None

    def other_blocked(self, stats: QueueStats) -> int:
        """How many of the queue's blocked jobs are not these. The counts differ in age."""
        return max(0, stats.blocked - self.parked - self.diverged)


async def by_queue(db: StoreConnection) -> dict[str, BlockedFunctions]:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT queue, COUNT(CASE WHEN waits_for = '{PARKED}' THEN 1 END),
                   COUNT(CASE WHEN waits_for = '{DIVERGED}' THEN 1 END),
                   MIN(CASE WHEN waits_for = '{DIVERGED}' THEN id END)
            FROM {d.job} AS j {d.using("job_blocked")}
            WHERE waits_for BETWEEN '{DIVERGED}' AND '{PARKED}' GROUP BY queue"""
    )
    return {queue: BlockedFunctions(*counts) for queue, *counts in rows}


async def among(db: StoreConnection, ids: Collection[int]) -> set[int]:
    """Those of these jobs that are parked. A scheduled job may instead wait for a retry."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT j.id FROM {d.by_ids(d.job)} AND {waits.IS_PARKED}
            AND j.claim = (SELECT MAX(w.claim) FROM {d.job_wait} AS w WHERE w.job = j.id)""",
        {"ids": d.pack_ids(sorted(ids))},
    )
    return {id for (id,) in rows}
