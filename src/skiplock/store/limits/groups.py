"""The stored state of groups. Only a transaction that has locked the queue's row writes it.

A job whose group has no room is parked: it becomes `blocked`, in the lane for its group and
priority, so that claims for other groups never read it again. A group has a row only while it has
lanes, recent admissions under a rate, or a job that holds its place in a strict order.
"""

import hashlib
from collections.abc import Collection, Sequence

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Reach, listed
from skiplock.model.limits import Window
from skiplock.model.sentinels import lane
from skiplock.store import records
from skiplock.store.lists import batches, column_types, fetch


class GroupRow(msgspec.Struct, gc=False):
    digest: str
    name: str
    # A group is open or resting. Open groups are served in order of their best lane's rank, and
    # then in turn. A resting group is not read again until it is due.
    resting: int
    precedence: int
    due_at: float
    holder: int
    away_since: float
    lanes: str
    admitted: str


_COLUMNS = column_types(GroupRow)
_SELECTED = ", ".join(f"j.{column}" for column in _COLUMNS)


class Group(msgspec.Struct, gc=False):
    digest: str
    name: str
    turn: float
    # The rank of each lane: minus the priority, so that it sorts like an id.
    lanes: set[int] = msgspec.field(default_factory=set)
    admitted: Window = []
    # In a strict order: the job that last started, and since when it has failed or waited to retry.
    holder: int = 0
    away_since: float = 0
    stored: GroupRow | None = None

    def row(self, rests_until: float | None) -> GroupRow:
        place = (0, min(self.lanes), self.turn) if rests_until is None else (1, 0, rests_until)
        lanes, admitted = (_encode(each).decode() for each in (sorted(self.lanes), self.admitted))
        return GroupRow(
            self.digest, self.name, *place, self.holder, self.away_since, lanes, admitted
        )


_encode = msgspec.json.encode
_decode_lanes = msgspec.json.Decoder(set[int]).decode
_decode_window = msgspec.json.Decoder(Window).decode


def _group(row: GroupRow) -> Group:
    lanes, admitted = _decode_lanes(row.lanes), _decode_window(row.admitted)
    return Group(row.digest, row.name, row.due_at, lanes, admitted, row.holder, row.away_since, row)


def _digest(queue: str, group: str) -> str:
    # One short key column, so that no collation can confuse two groups, and no planner can prefer
    # another index.
    return hashlib.blake2b(f"{queue} {group}".encode(), digest_size=12).hexdigest()


async def due(
    db: StoreConnection, queue: str, *, resting: bool, now: float, count: int
) -> list[Group]:
    """The open groups whose turn is next, or the resting groups that are due."""
    d = db.dialect
    is_due = "AND precedence = 0 AND due_at <= :now" if resting else ""
    rows = await fetch(
        db,
        _SELECTED,
        f"""FROM {d.group_state} AS j {d.using("group_due")}
            WHERE resting = {resting:d} AND queue = :queue {is_due}
            ORDER BY precedence, due_at LIMIT :count""",
        {"queue": queue, "now": now, "count": count},
    )
    return [_group(GroupRow(*row)) for row in rows]


async def named(
    db: StoreConnection, queue: str, names: Collection[str], turn: float
) -> list[Group]:
    """Read groups by name. A group that has no row is new, and gets `turn`."""
    d = db.dialect
    wanted = {_digest(queue, name): name for name in names}
    params = {"keys": d.pack(list(wanted))}
    rows = await fetch(db, _SELECTED, f"FROM {d.by_keys(d.group_state, 'digest')}", params)
    stored = {row[0]: _group(GroupRow(*row)) for row in rows}
    return [stored.get(digest) or Group(digest, name, turn) for digest, name in wanted.items()]


async def save(
    db: StoreConnection, queue: str, rows: Sequence[GroupRow], gone: Sequence[GroupRow]
) -> None:
    d = db.dialect
    values = {"queue": ":queue"} | listed(_COLUMNS)
    for part in batches(rows, lambda row: len(row.lanes) + len(row.admitted) + len(row.name)):
        upsert = d.upsert(d.group_state, "digest", values, d.rows(_COLUMNS))
        await db.execute(upsert, {"queue": queue, "rows": d.pack(part)})
    if gone:
        keys = d.pack([row.digest for row in gone])
        await db.execute(d.delete_by_keys(d.group_state, "digest"), {"keys": keys})


async def exist(db: StoreConnection, queue: str) -> bool:
    sql = f"SELECT 1 FROM {db.dialect.group_state} WHERE resting IN (0, 1) AND queue = :queue"
    return bool(await db.execute(f"{sql} LIMIT 1", {"queue": queue}))


async def held_up(db: StoreConnection, queue: str) -> dict[str, int]:
    """The groups that wait behind a failed or retrying job, each with that job's id."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT name, holder FROM {d.group_state} AS j {d.using("group_due")}
            WHERE resting = 1 AND queue = :queue AND away_since > 0 AND lanes <> '[]'""",
        {"queue": queue},
    )
    return dict(sorted((name, holder) for name, holder in rows))


async def next_due(db: StoreConnection, queue: str) -> float | None:
    """When the first resting group is due, in seconds from the epoch."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT due_at FROM {d.group_state} AS j {d.using("group_due")}
            WHERE resting = 1 AND queue = :queue AND precedence = 0 ORDER BY due_at LIMIT 1""",
        {"queue": queue},
    )
    return rows[0][0] if rows else None


async def wake(db: StoreConnection, queue: str, names: Collection[str] | None = None) -> None:
    """Make resting groups due now, because what they wait for may have changed."""
    d = db.dialect
    where = Reach(f"{d.group_state} AS j", "resting = 1 AND queue = :queue")
    if names is not None:
        where = d.by_keys(d.group_state, "digest")
    await db.execute(
        where.update("due_at = CASE resting WHEN 1 THEN 0 ELSE due_at END"),
        {"queue": queue, "keys": d.pack([_digest(queue, name) for name in names or ()])},
    )


async def queues_with_work(db: StoreConnection, *, or_later: bool = False) -> list[str]:
    """The queues that have an open or due group.

    With `or_later`, also the queues whose parked jobs wait only for time to pass.
    """
    d = db.dialect
    groups = f"SELECT 1 FROM {d.group_state} AS j {d.using('group_due')} WHERE j.queue = q.name"
    waiting = f"precedence = 0 AND due_at <= {d.epoch(d.now)}"
    if or_later:
        waiting = f"lanes <> '[]' AND (away_since = 0 OR due_at <= {d.epoch(d.now)})"
    rows = await db.execute(
        f"""SELECT name FROM {d.queue} AS q WHERE limited AND NOT paused AND COALESCE(
                ({groups} AND resting = 0 LIMIT 1), ({groups} AND resting = 1 AND {waiting} LIMIT 1)
            ) = 1"""
    )
    return [name for (name,) in rows]


async def parked_tasks(db: StoreConnection, queue: str) -> list[str | None]:
    """The tasks of some jobs that are first in their lanes."""
    d = db.dialect
    now = await records.now(db)
    found = await due(db, queue, resting=False, now=now, count=100)
    found += await due(db, queue, resting=True, now=now, count=100)
    keys = [lane(group.digest, min(group.lanes)) for group in found if group.lanes]
    heads = await db.execute(*d.first_blocked(keys, 1)) if keys else []
    select = f"SELECT DISTINCT j.task FROM {d.by_ids(d.job)}"
    rows = await db.execute(select, {"ids": d.pack_ids([job_id for _, job_id in heads])})
    return [task for (task,) in rows]
