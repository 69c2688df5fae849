"""Workers' rows, which their heartbeats update to show that they are alive."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from skiplock.db.connection import StoreConnection, decoded
from skiplock.db.dialects.postgresql import IDS
from skiplock.db.drivers.driver import Driver
from skiplock.store import polling

# Above the ids of release 0.1, which end at 2**62.
LEAST_WORKER_ID = 5 * 10**18
LONGEST_LEASE = 3600

WorkerCommand = Literal["pause", "resume", "stop"]


def new_id() -> int:
    """A random id, so that a restarted process is never mistaken for the process that died."""
    return LEAST_WORKER_ID + secrets.randbits(61)


class LastHeartbeat(NamedTuple):
    lease: float
    at: float
    # For how many seconds since `at` other workers have seen it silent, and until when.
    silent_for: float = 0
    watched_until: float = 0
    # Behind a pooler: the process ids of the sessions that its recent heartbeats ran in.
    backends: frozenset[int] = frozenset()
    # What an operator has asked of it, and it has yet to do.
    command: str | None = None


@dataclass(frozen=True, slots=True)
class RunningJob:
    """A job that a worker was running at its last heartbeat.

    Attributes:
        id: The job's id.
        queue: The name of the job's queue.
        task: The name of the job's task, or None if the job names no task.
        seconds: For how long the job had been running at that heartbeat.
        overdue: Whether the job was past its timeout, and its handler had not returned.
    """

    id: int
    queue: str
    task: str | None
    seconds: float
    overdue: bool = False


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
        jobs: Up to 100 overdue jobs, and then the ten jobs that have run for longest.
        overdue: How many of the worker's jobs are still running past their timeout.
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
    overdue: int = 0


async def beat(
    db: StoreConnection,
    worker: int,
    name: str,
    lease: float,
    status: str,
    manifest: str,
    backends: Iterable[int] = (),
) -> None:
    """Write a worker's heartbeat.

    `status` is a JSON object of the `WorkerStatus` fields that have defaults. `manifest` is a
    digest.
    """
    d = db.dialect
    # A longer lease was set by the test kit, before it moved the clock.
    kept = f"CASE WHEN {d.worker}.lease > {LONGEST_LEASE} THEN {d.worker}.lease ELSE :lease END"
    changes = f"""seen_at = {d.now}, lease = {kept}, status = :status, manifest = :manifest,
        backends = :backends"""
    params = {"id": worker, "name": name, "lease": lease, "status": status, "manifest": manifest}
    await db.execute(
        f"""INSERT INTO {d.worker}
                (id, name, lease, started_at, seen_at, status, manifest, backends)
            VALUES (:id, :name, :lease, {d.now}, {d.now}, :status, :manifest, :backends)
            {d.on_duplicate("id", changes)}""",
        params | {"backends": " ".join(map(str, backends))},
    )


async def beat_for(db: StoreConnection, worker: int) -> bool:
    """Write a heartbeat on a worker's behalf. Return whether the worker still had its row."""
    d, params = db.dialect, {"id": worker}
    await db.execute(f"UPDATE {d.worker} SET seen_at = {d.now} WHERE id = :id", params)
    return bool(await db.execute(f"SELECT 1 FROM {d.worker} WHERE id = :id", params))


async def leave(db: StoreConnection, worker: int) -> None:
    """Record that a worker has stopped or died. Any jobs that name it can be rescued at once."""
    if await polling.claims_of(db, worker):
        await db.execute(f"UPDATE {db.dialect.worker} SET lease = 0 WHERE id = :id", {"id": worker})
    else:
        await forget(db, worker)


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
        f"""SELECT clock.now, w.id, w.lease, {d.epoch("w.seen_at")},
                   COALESCE(w.silent_for, 0), COALESCE(w.watched_until, 0),
                   COALESCE(w.backends, ''), w.command
            FROM (SELECT {d.epoch(d.now)} AS now) AS clock LEFT JOIN {d.worker} AS w ON TRUE"""
    )
    return rows[0][0], {
        worker: LastHeartbeat(lease, at, silent_for if until > at else 0, until, backends, command)
        for _, worker, lease, at, silent_for, until, pids, command in rows
        if worker is not None
        for backends in [frozenset(map(int, pids.split()))]
    }


async def send_command(db: StoreConnection, worker: int, command: WorkerCommand) -> None:
    """Replace any command that the worker has yet to read, other than a stop."""
    await db.execute(
        f"""UPDATE {db.dialect.worker} SET command = :command
            WHERE id = :id AND COALESCE(command, '') <> 'stop'""",
        {"id": worker, "command": command},
    )


async def clear_command(db: StoreConnection, worker: int, command: str) -> None:
    await db.execute(
        f"UPDATE {db.dialect.worker} SET command = NULL WHERE id = :id AND command = :command",
        {"id": worker, "command": command},
    )


async def note_silence(db: StoreConnection, worker: int, seconds: float, until: float) -> None:
    """Store how long a worker has been seen silent. A later heartbeat makes that void."""
    await db.execute(
        f"""UPDATE {db.dialect.worker} SET silent_for = :seconds, watched_until = :until
            WHERE id = :id""",
        {"id": worker, "seconds": seconds, "until": until},
    )


async def pooled_backend(db: StoreConnection) -> int | None:
    """The process id of the session that a pooler gives to a statement, or None with no proxy."""
    if not (isinstance(db, Driver) and db.is_proxied):
        return None
    return int((await db.execute("SELECT pg_backend_pid()"))[0][0])


async def server_started_at(db: StoreConnection) -> float:
    """When this PostgreSQL server was last started."""
    started_at = db.dialect.epoch("pg_postmaster_start_time()")
    return float((await db.execute(f"SELECT {started_at}"))[0][0])


async def are_all_busy(db: StoreConnection, backends: Iterable[int]) -> bool | None:
    """Whether other clients are using all of these PostgreSQL sessions. None if all have ended."""
    [(busy,)] = await db.execute(
        f"""SELECT bool_and(state <> 'idle' AND pid <> pg_backend_pid()) FROM pg_stat_activity
            WHERE pid = ANY({IDS}) AND datname = current_database()""",
        {"ids": db.dialect.pack_ids(sorted(backends))},
    )
    return None if busy is None else bool(busy)


async def forget(db: StoreConnection, worker: int, seen_before: float | None = None) -> None:
    """Delete a worker's row, unless it has been seen since `seen_before`."""
    d = db.dialect
    silent = "" if seen_before is None else f"AND seen_at < {d.instant(':before')}"
    await db.execute(
        f"DELETE FROM {d.worker} WHERE id = :id {silent}", {"id": worker, "before": seen_before}
    )
