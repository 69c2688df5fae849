"""Workers' rows, which their heartbeats update to show that they are alive."""

import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from skiplock.db.connection import StoreConnection, decoded

# Above the ids of release 0.1, which end at 2**62.
LEAST_WORKER_ID = 5 * 10**18


def new_id() -> int:
    """A random id, so that a restarted process is never mistaken for the process that died."""
    return LEAST_WORKER_ID + secrets.randbits(61)


class LastHeartbeat(NamedTuple):
    lease: float
    at: float


@dataclass(frozen=True, slots=True)
class RunningJob:
    """A job that a worker was running at its last heartbeat.

    Attributes:
        id: The job's id.
        queue: The name of the job's queue.
        task: The name of the job's task, or None if the job names no task.
        seconds: For how long the job had been running at that heartbeat.
    """

    id: int
    queue: str
    task: str | None
    seconds: float


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker, as of its last heartbeat.

    Attributes:
        id: The random id under which the worker claims jobs.
        name: The worker's name.
        started_at: When the worker started, in UTC.
        seen_at: When the last heartbeat was written, in UTC.
        lease: Seconds without a heartbeat after which the worker counts as dead.
        queues: The names of the queues that the worker serves.
        concurrency: How many slots the worker has.
        running: How many of those slots are in use.
        paused: Whether the worker is paused.
        stopping: Whether the worker is shutting down.
        counts: How many outcomes of each kind the worker has recorded, such as "completed".
        listening: Whether the worker receives notifications, or None if it does not use them.
        jobs: Up to ten of the worker's jobs: those that have run for longest.
    """

    id: int
    name: str
    started_at: datetime
    seen_at: datetime
    lease: float
    queues: tuple[str, ...] = ()
    concurrency: int = 0
    running: int = 0
    paused: bool = False
    stopping: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    listening: bool | None = None
    jobs: tuple[RunningJob, ...] = ()


async def beat(
    db: StoreConnection, worker: int, name: str, lease: float, status: str, manifest: str
) -> None:
    """Write a worker's heartbeat.

    `status` is a JSON object of the `WorkerStatus` fields that have defaults. `manifest` is a
    digest.
    """
    d = db.dialect
    await db.execute(
        f"""INSERT INTO {d.worker} (id, name, lease, started_at, seen_at, status, manifest)
            VALUES (:id, :name, :lease, {d.now}, {d.now}, :status, :manifest)
            {d.on_duplicate("id", f"seen_at = {d.now}, status = :status, manifest = :manifest")}""",
        {"id": worker, "name": name, "lease": lease, "status": status, "manifest": manifest},
    )


async def alive(db: StoreConnection) -> list[WorkerStatus]:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT id, {d.raw("name")}, {d.epoch("started_at")}, {d.epoch("seen_at")}, lease,
                   {d.raw("status")}
            FROM {d.worker} WHERE {d.epoch("seen_at")} + lease > {d.epoch(d.now)}
            ORDER BY started_at"""
    )
    return [
        msgspec.convert(
            msgspec.json.decode(status or "{}")
            | {
                "id": worker,
                "name": decoded(name),
                "started_at": datetime.fromtimestamp(started_at, UTC),
                "seen_at": datetime.fromtimestamp(seen_at, UTC),
                "lease": lease,
            },
            WorkerStatus,
        )
        for worker, name, started_at, seen_at, lease, status in rows
    ]


async def last_heartbeats(db: StoreConnection) -> tuple[float, dict[int, LastHeartbeat]]:
    """The database's time, and when each worker had last been seen at that time."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT clock.now, w.id, w.lease, {d.epoch("w.seen_at")}
            FROM (SELECT {d.epoch(d.now)} AS now) AS clock LEFT JOIN {d.worker} AS w ON TRUE"""
    )
    return rows[0][0], {row[1]: LastHeartbeat(row[2], row[3]) for row in rows if row[1] is not None}


async def forget(db: StoreConnection, worker: int, seen_before: float | None = None) -> None:
    """Delete a worker's row, unless it has been seen since `seen_before`."""
    d = db.dialect
    silent = "" if seen_before is None else f"AND seen_at < {d.instant(':before')}"
    await db.execute(
        f"DELETE FROM {d.worker} WHERE id = :id {silent}", {"id": worker, "before": seen_before}
    )
