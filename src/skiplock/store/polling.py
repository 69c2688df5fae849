"""Cheap reads that tell a worker where there is work."""

from collections.abc import Collection
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.model.record import Record
from skiplock.model.sentinels import LAST_LANE, MissingHandler
from skiplock.store.records import HAS_LIMITERS


def rest_after(took: float) -> float:
    """Seconds to wait before repeating a read, so that a slow read takes 5% of the time at most."""
    return min(20 * took, 1)


class FirstJob(NamedTuple):
    task: str | None
    has_limiters: bool


async def ready_queues(db: StoreConnection, among: Collection[str] | None) -> dict[str, FirstJob]:
    """The queues that have ready jobs, each with its first job.

    This skips from queue to queue in the claim index, so it takes one read when nothing is ready.
    """
    d = db.dialect
    found: dict[str, FirstJob] = {}
    start = None if among is None else min(among)
    compare = ">="
    while rows := await db.execute(
        f"""SELECT queue, task, {HAS_LIMITERS} FROM {d.job} AS j {d.using("job_ready")}
            WHERE state = 'ready' AND queue {compare} :start
            ORDER BY queue, {d.claim_order} LIMIT 1""",
        {"start": start or ""},
    ):
        [(queue, task, has_limiters)] = rows
        if queue in found:  # A name that did not read back as it is stored.
            break
        found[queue] = FirstJob(task, bool(has_limiters))
        if among is None:
            start, compare = queue, ">"
        elif (start := min((name for name in among if name > queue), default=None)) is None:
            break
    return found


async def ready_tasks(db: StoreConnection, queue: str) -> list[str | None]:
    """The tasks among a queue's first thousand ready jobs."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT DISTINCT task FROM (
                SELECT task FROM {d.job} AS j {d.using("job_ready")}
                WHERE state = 'ready' AND queue = :queue ORDER BY {d.claim_order} LIMIT 1000
            ) AS head""",
        {"queue": queue},
    )
    return [task for (task,) in rows]


async def next_due(db: StoreConnection) -> float | None:
    """Seconds until the first scheduled job is due: zero or less if it already is."""
    d = db.dialect
    # MySQL's zero date converts to NULL, and sorts first.
    rows = await db.execute(
        f"""SELECT COALESCE({d.epoch(d.due_at)}, 0) - {d.epoch(d.now)}
            FROM {d.job} AS j {d.using("job_scheduled")}
            WHERE {d.scheduled} ORDER BY {d.due_at} LIMIT 1"""
    )
    return rows[0][0] if rows else None


async def blocked_on(db: StoreConnection) -> dict[str, MissingHandler]:
    """What the jobs that were set aside need, by their `waits_for`."""
    d = db.dialect
    found = [LAST_LANE]
    while rows := await db.execute(
        f"""SELECT waits_for FROM {d.job} AS j {d.using("job_blocked")}
            WHERE waits_for > :last ORDER BY waits_for LIMIT 1""",
        {"last": found[-1]},
    ):
        found.append(rows[0][0])
    return {key: MissingHandler.load(key) for key in found[1:]}


async def running_kinds(db: StoreConnection) -> list[tuple[int, str, str | None]]:
    """Each (worker, queue, task) that has a job running."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT DISTINCT worker, queue, task FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running'"""
    )
    return [(worker, queue, task) for worker, queue, task in rows]


async def standing_of(db: StoreConnection, job_id: int) -> tuple[str | None, int]:
    """What a live job waits for, and which worker has claimed it."""
    select = f"SELECT waits_for, worker FROM {db.dialect.job} AS j WHERE id = :id"
    return next(((row[0], row[1]) for row in await db.execute(select, {"id": job_id})), (None, 0))


async def ahead_of(db: StoreConnection, job: Record, most: int) -> int:
    """How many ready jobs come before this one, up to `most`."""
    d = db.dialect
    [(count,)] = await db.execute(
        f"""SELECT COUNT(*) FROM (
                SELECT id, priority FROM {d.job} AS j {d.using("job_ready")}
                WHERE state = 'ready' AND queue = :queue ORDER BY {d.claim_order} LIMIT {most}
            ) AS head WHERE priority > :priority OR (priority = :priority AND id < :id)""",
        {"queue": job.queue, "priority": job.priority, "id": job.id},
    )
    return int(count)


async def claims_of(db: StoreConnection, worker: int) -> list[tuple[int, int, int]]:
    """The (id, claim, open_starts) of each job that names this worker."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT id, claim, open_starts FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND worker = :worker""",
        {"worker": worker},
    )
    return [(job_id, claim, open_starts) for job_id, claim, open_starts in rows]
