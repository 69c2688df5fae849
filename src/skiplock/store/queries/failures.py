"""Failed and retrying jobs, grouped by their last error."""

from collections import Counter
from typing import NamedTuple

from skiplock.db.connection import StoreConnection, decoded
from skiplock.store.metrics.statistics import is_not_parked
from skiplock.store.queries.filters import fingerprint

MOST_RECENT = 2_000


class ErrorGroup(NamedTuple):
    queue: str
    task: str | None
    fingerprint: str
    # "failed" or "scheduled".
    state: str
    # The queue that has the failed jobs' dead letters.
    dead_letter: str | None
    jobs: int
    newest: int
    first_at: float
    last_at: float


async def grouped(db: StoreConnection, most: int | None) -> list[ErrorGroup]:
    """Group jobs by error. With `most`, read only that many failed and that many retrying jobs."""
    d, limit = db.dialect, f"LIMIT {most}" if most else ""
    shared = f"j.id, j.queue, j.task, {fingerprint(d)} AS cause"
    kinds = {
        "failed": f"""SELECT {shared}, j.dead_letter AS letters, j.finished_at AS seen
            FROM {d.history} AS j {d.using("history_failed")} WHERE state = 'failed' {limit}""",
        "scheduled": f"""SELECT {shared}, NULL AS letters, j.started_at AS seen
            FROM {d.job} AS j {d.using("job_scheduled")} WHERE {d.scheduled}
              AND (j.errors IS NULL OR {is_not_parked(d)}) {limit}""",
    }
    found = []
    for state, jobs in kinds.items():
        rows = await db.execute(
            f"""SELECT queue, task, cause, letters, COUNT(*), MAX(id),
                       {d.epoch("MIN(seen)")}, {d.epoch("MAX(seen)")}
                FROM ({jobs}) AS troubled WHERE cause IS NOT NULL GROUP BY 1, 2, 3, 4"""
        )
        found += [
            ErrorGroup(
                queue, task, decoded(cause), state, letters, count, newest, first or 0, last or 0
            )
            for queue, task, cause, letters, count, newest, first, last in rows
        ]
    return found


async def recent(db: StoreConnection, cause: str, seconds: float) -> Counter[str]:
    """Count, by queue, the newest failed jobs that have lately ended with this fingerprint."""
    d, found = db.dialect, Counter[str]()
    for part in d.history_parts:
        rows = await db.execute(
            f"""SELECT queue, COUNT(*) FROM (
                    SELECT j.queue, j.finished_at, {fingerprint(d)} AS cause
                    FROM {d.history} AS j {d.using("history_failed")}
                    WHERE state = 'failed' AND {part} ORDER BY j.id DESC LIMIT {MOST_RECENT}
                ) AS newest
                WHERE cause = :cause AND finished_at > {d.after(":since")} GROUP BY queue""",
            {"cause": cause, "since": -seconds},
        )
        found.update({row[0]: row[1] for row in rows})
    return found
