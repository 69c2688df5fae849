"""The activity log: what operators have changed, which workers have died, and what was rescued."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from skiplock.db.connection import Params, StoreConnection, decoded
from skiplock.db.dialects.dialect import Columns
from skiplock.errors import DatabaseError
from skiplock.model.outcome import storable
from skiplock.store.lists import write_rows

MOST_ENTRIES = 10_000
KEPT_FOR = 90 * 86400
LONGEST_TEXT = 2_000

_ROW: Columns = {"id": "int", "actor": "text", "did": "text", "outcome": "text", "rescued": "text"}


class ActivityEntry(msgspec.Struct):
    actor: str
    action: str
    # None until the action has ended, and also if its process died first.
    outcome: str | None = None
    # For a rescue: the jobs' ids, with a space before and after each.
    rescued: str | None = None
    # Random, so that an entry is written without a read, and on any node of a cluster.
    id: int = msgspec.field(default_factory=lambda: secrets.randbits(62))
    at: float = 0

    @property
    def jobs(self) -> list[int]:
        return list(map(int, (self.rescued or "").split()))


async def write(db: StoreConnection, entry: ActivityEntry) -> None:
    """Add an entry, or replace the entry that has its id."""
    d = db.dialect
    texts = {"actor": entry.actor, "did": entry.action, "outcome": entry.outcome}
    row = {k: v and storable(v, LONGEST_TEXT).replace("\0", "") for k, v in texts.items()}
    values = {"id": "r.id", "written_at": d.epoch(d.now), "actor": "r.actor"}
    values |= {"skiplock_action": "r.did", "outcome": "r.outcome", "rescued": "r.rescued"}
    upsert = d.upsert(d.activity, "id", values, d.rows(_ROW))
    await write_rows(db, upsert, [{**row, "id": entry.id, "rescued": entry.rescued}])


async def delete(db: StoreConnection, entry: ActivityEntry) -> None:
    await db.execute(f"DELETE FROM {db.dialect.activity} WHERE id = :id", {"id": entry.id})


async def note_death(db: StoreConnection, worker: int, how: str) -> None:
    """Several processes may report one death, so its entry has the worker's id."""
    with suppress(DatabaseError):  # A rescue must not depend on the log.
        known = f"SELECT 1 FROM {db.dialect.activity} WHERE id = :id"
        if not await db.execute(known, {"id": worker}) and (actor := await _actor(db, worker)):
            await write(db, ActivityEntry(actor, "died", how, id=worker))


async def note_rescue(db: StoreConnection, worker: int, jobs: Sequence[int]) -> None:
    with suppress(DatabaseError):
        outcome = f"Rescued {len(jobs):,} job{'s' * (len(jobs) > 1)} that the worker had claimed."
        actor, ids = await _actor(db, worker), " ".join(map(str, sorted(jobs)))
        await write(db, ActivityEntry(actor or "a worker", "lost its claims", outcome, f" {ids} "))


async def _actor(db: StoreConnection, worker: int) -> str | None:
    d = db.dialect
    rows = await db.execute(
        f"SELECT {d.raw('name')} FROM {d.worker} WHERE id = :id", {"id": worker}
    )
    return f"worker {decoded(rows[0][0])}" if rows else None


async def read(db: StoreConnection, before: float, count: int) -> list[ActivityEntry]:
    """The newest entries that were written before a time."""
    return await _select(db, "written_at < :before", {"before": before}, count)


async def rescues_of(db: StoreConnection, job: int, since: float) -> list[ActivityEntry]:
    params = {"job": f"% {job} %", "since": since}
    return await _select(db, "written_at >= :since AND rescued LIKE :job", params, 100)


async def _select(
    db: StoreConnection, condition: str, params: Params, count: int
) -> list[ActivityEntry]:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT actor, skiplock_action, outcome, rescued, id, written_at
            FROM {d.activity} AS j {d.using("activity_time")}
            WHERE {condition} ORDER BY written_at DESC LIMIT :count""",
        {**params, "count": count},
    )
    return [ActivityEntry(*row) for row in rows]


async def prune(db: StoreConnection) -> None:
    d = db.dialect
    oldest = f"SELECT written_at FROM {d.activity} ORDER BY written_at"
    [(now, first, surplus)] = await db.execute(
        f"""SELECT {d.epoch(d.now)}, ({oldest} LIMIT 1),
                   ({oldest} DESC LIMIT 1 OFFSET {MOST_ENTRIES})"""
    )
    if first is not None and first <= (until := max(now - KEPT_FOR, surplus or 0)):
        await db.execute(f"DELETE FROM {d.activity} WHERE written_at <= :until", {"until": until})
