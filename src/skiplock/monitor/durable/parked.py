"""Finds the durable jobs that are parked. They are blocked or scheduled, but are no backlog."""

from collections.abc import Collection

from skiplock.db.connection import StoreConnection
from skiplock.model.sentinels import DIVERGED
from skiplock.store.durable import waits


async def first_diverged(db: StoreConnection) -> dict[str, int]:
    """The lowest id among each queue's diverged jobs."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT queue, MIN(id) FROM {d.job} AS j {d.using("job_blocked")}
            WHERE waits_for = '{DIVERGED}' GROUP BY queue"""
    )
    return {row[0]: row[1] for row in rows}


async def among(db: StoreConnection, ids: Collection[int]) -> set[int]:
    """Those of these jobs that are parked. A scheduled job may instead wait for a retry."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT j.id FROM {d.by_ids(d.job)} AND {waits.IS_PARKED}
            AND j.claim = (SELECT MAX(w.claim) FROM {d.job_wait} AS w WHERE w.job = j.id)""",
        {"ids": d.pack_ids(sorted(ids))},
    )
    return {id for (id,) in rows}
