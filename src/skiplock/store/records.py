"""Reading jobs."""

from collections.abc import Sequence

from skiplock.job import Record
from skiplock.store.connection import Connection
from skiplock.store.dialects.dialect import Dialect

# On MySQL the column has a value from the start.
STARTED_AT = "CASE WHEN j.claim > 0 THEN j.started_at END"


def _shared_columns(d: Dialect, payload: str, started_at: str, claim: str) -> str:
    return f"""
        j.id, j.task, {payload}, j.priority, j.options, j.headers, j.errors, j.failures,
        {d.epoch("j.created_at")}, COALESCE({d.epoch("j.run_at")}, 0), {d.epoch(started_at)},
        j.queue, {claim}"""


def live_columns(d: Dialect, payload: str, started_at: str, claim: str) -> str:
    """The leading fields of a `Record`, in order."""
    return (
        f"{_shared_columns(d, payload, started_at, claim)}, j.rescues, j.open_starts, j.cancelling"
    )


async def get(db: Connection, job_id: int) -> Record | None:
    d = db.dialect
    stored = (d.raw("j.payload"), STARTED_AT, "j.claim")
    # One statement, so that a job moving between the tables is seen in exactly one of them.
    rows = await db.execute(
        f"""SELECT {live_columns(d, *stored)},
                   CASE WHEN j.state = 'scheduled' AND j.run_at <= {d.now} THEN 'ready'
                        ELSE j.state END,
                   NULL, NULL
            FROM {d.job} AS j WHERE j.id = :id
            UNION ALL
            SELECT {_shared_columns(d, *stored)}, 0, 0, FALSE,
                   j.state, j.result, {d.epoch("j.finished_at")}
            FROM {d.history} AS j WHERE j.id = :id""",
        {"id": job_id},
    )
    return Record(*rows[0]) if rows else None


async def is_live(db: Connection, job_id: int) -> bool:
    return bool(await db.execute(f"SELECT 1 FROM {db.dialect.job} WHERE id = :id", {"id": job_id}))


async def standing_claims(db: Connection, ids: Sequence[int]) -> dict[tuple[int, int], bool]:
    """For each of these jobs that is running: (id, claim), and whether to cancel it."""
    d = db.dialect
    source, condition = d.by_ids(d.job)
    rows = await db.execute(
        f"""SELECT j.id, j.claim, j.cancelling FROM {source}
            WHERE {condition} AND j.worker <> 0""",
        {"ids": d.pack_ids(ids)},
    )
    return {(job_id, claim): bool(cancelling) for job_id, claim, cancelling in rows}


async def completed_claims(db: Connection, ids: Sequence[int]) -> set[tuple[int, int]]:
    """The (id, claim) that completed each of these jobs, where history has one."""
    d = db.dialect
    source, condition = d.by_ids(d.history)
    rows = await db.execute(
        f"SELECT j.id, j.claim FROM {source} WHERE {condition} AND j.state = 'completed'",
        {"ids": d.pack_ids(ids)},
    )
    return {(job_id, claim) for job_id, claim in rows}
