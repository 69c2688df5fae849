"""The stored state of groups. Only a transaction that has locked the queue's row writes it.

A job whose gates have no room is parked: it becomes `blocked`, in the lane for its group and
priority, so that claims for other groups never read it again. Jobs with limiters are kept apart by
the keys that they use, each set of keys as a group of its own, except in a strict order. A group
has a row only while it has lanes, recent admissions under a rate, or a job that holds its place in
a strict order.

When many groups wait for one gate, they join a line. Then only the line's row is read until that
gate has room.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import starmap

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Reach, listed
from skiplock.model.limiters import LEAST_COST, KeysAndCosts, join, split
from skiplock.model.limits import Window
from skiplock.model.record import Record
from skiplock.model.sentinels import LAST_LANE, PARENTS, lane
from skiplock.store import records
from skiplock.store.lists import batches, column_types, fetch

# The values of `resting`. Open groups are served in order of their best lane's rank, and then in
# turn. A resting group or a line is not read again until it is due.
OPEN, RESTING, LINE = 0, 1, 2
# The precedence of a group in a line. Release 0.1 knows no lines, and serves such a group last.
IN_LINE = 1_000_000


class GroupRow(msgspec.Struct, gc=False):
    digest: str
    name: str
    resting: int
    precedence: int
    due_at: float
    holder: int
    away_since: float
    lanes: str
    admitted: str
    limiters: str | None
    # The digest of its line, and then its place in that line.
    line_place: str | None


_COLUMNS = column_types(GroupRow)
_SELECTED = ", ".join(f"j.{column}" for column in _COLUMNS)


class Group(msgspec.Struct, gc=False):
    digest: str
    name: str
    # See `Gates.kind`.
    limiters: str
    turn: float
    # The rank of each lane: minus the priority, so that it sorts like an id.
    lanes: frozenset[int] = frozenset()
    admitted: Window = ()
    # In a strict order: the job that last started.
    holder: int = 0
    # Since when it has waited for somebody to act, or for its holder to be retried.
    away_since: float = 0
    stored: GroupRow | None = None

    @property
    def used(self) -> KeysAndCosts:
        return _used(self.limiters)

    @property
    def line(self) -> str | None:
        """The digest of the line that it is stored in."""
        return self.stored.line_place[:24] if self.stored and self.stored.line_place else None

    def row(self, resting: int, due_at: float, line: str | None = None) -> GroupRow:
        rank = min(self.lanes) if resting == OPEN else 0
        return GroupRow(
            self.digest,
            self.name,
            resting,
            IN_LINE if line else rank,
            due_at,
            self.holder,
            self.away_since,
            _encode_lanes(self.lanes),
            _encode(self.admitted).decode() if self.admitted else "[]",
            self.limiters or None,
            line and f"{line} {rank + 2**15:05d} {due_at:027.6f}",
        )


_encode = msgspec.json.encode
_decode_window = msgspec.json.Decoder(Window).decode


@lru_cache(maxsize=16_384)
def _used(limiters: str) -> KeysAndCosts:
    return split(limiters) or ((), [])


@lru_cache(maxsize=256)
def _encode_lanes(lanes: frozenset[int]) -> str:
    return _encode(sorted(lanes)).decode()


@lru_cache(maxsize=256)
def _decode_lanes(stored: str) -> frozenset[int]:
    return msgspec.json.decode(stored, type=frozenset[int])


def _group(row: GroupRow) -> Group:
    return Group(
        row.digest,
        row.name,
        row.limiters or "",
        row.due_at,
        _decode_lanes(row.lanes),
        () if row.admitted == "[]" else _decode_window(row.admitted),
        row.holder,
        row.away_since,
        row,
    )


@lru_cache(maxsize=16_384)
def _digest(queue: str, group: str, limiters: str = "", mark: str = "\n") -> str:
    # One short key column, so that no collation can confuse two groups, and no planner can prefer
    # another index. A queue's name has no white space, so the three forms never collide.
    text = f"{queue}{mark}{limiters}{group}" if limiters or mark != "\n" else f"{queue} {group}"
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def new_line(queue: str, group: str, limiters: str, now: float) -> Group:
    """The line for the gate of a group or, if `limiters` has one, of a limiter."""
    return Group(_digest(queue, group, limiters, "\t"), group, limiters, now, frozenset([0]))


async def _read(db: StoreConnection, rest: str, params: dict[str, object]) -> list[Group]:
    return list(map(_group, starmap(GroupRow, await fetch(db, _SELECTED, rest, params))))


async def due(db: StoreConnection, queue: str, now: float, turns: int, most: int) -> list[Group]:
    """The open groups that have the next `turns`, and the `most` due of each of the other kinds."""
    d = db.dialect
    is_due = "precedence = 0 AND due_at <= :now"
    kinds = [(OPEN, f"precedence < {IN_LINE}", ":turns"), (RESTING, is_due, ":most")]
    parts = (
        f"""SELECT * FROM (
                SELECT * FROM {d.group_state} AS j {d.using("group_due")}
                WHERE resting = {resting} AND queue = :queue AND {condition}
                ORDER BY precedence, due_at LIMIT {limit}
            ) AS part"""
        for resting, condition, limit in [*kinds, (LINE, is_due, ":most")]
    )
    params = {"queue": queue, "now": now, "turns": turns, "most": most}
    return await _read(db, f"FROM ({' UNION ALL '.join(parts)}) AS j", params)


async def in_line(db: StoreConnection, line: str, count: int) -> list[Group]:
    d = db.dialect
    rest = f"""FROM {d.group_state} AS j {d.using("group_line")}
        WHERE line_place > :line AND line_place < :end ORDER BY line_place LIMIT :count"""
    return await _read(db, rest, {"line": line, "end": f"{line}!", "count": count})


async def named(
    db: StoreConnection, queue: str, names: Iterable[tuple[str, str]], turn: float
) -> list[Group]:
    """Read groups by name and limiters. A group that has no row is new, and gets `turn`."""
    d = db.dialect
    wanted = {_digest(queue, name, limiters): (name, limiters) for name, limiters in names}
    rest = f"FROM {d.by_keys(d.group_state, 'digest')}"
    stored = {each.digest: each for each in await _read(db, rest, {"keys": d.pack(list(wanted))})}
    return [stored.get(it) or Group(it, name, uses, turn) for it, (name, uses) in wanted.items()]


async def save(
    db: StoreConnection, queue: str, rows: Sequence[GroupRow], gone: Sequence[GroupRow]
) -> None:
    d = db.dialect
    values = {"queue": ":queue"} | listed(_COLUMNS)
    for part in batches(rows, _size):
        upsert = d.upsert(d.group_state, "digest", values, d.rows(_COLUMNS))
        await db.execute(upsert, {"queue": queue, "rows": d.pack(part)})
    if gone:
        keys = d.pack([row.digest for row in gone])
        await db.execute(d.delete_by_keys(d.group_state, "digest"), {"keys": keys})


async def set_windows(db: StoreConnection, queue: str, new: Sequence[tuple[Group, Window]]) -> None:
    """Change nothing else. A group that had no row is due, so that an admission places it."""
    rows = [
        msgspec.structs.replace(
            group.stored or group.row(RESTING, 0), admitted=_encode(window).decode()
        )
        for group, window in new
        if window
    ]
    await save(db, queue, rows, [])


def _size(row: GroupRow) -> int:
    return len(row.lanes) + len(row.admitted) + len(row.name) + len(row.limiters or "")


async def exist(db: StoreConnection, queue: str) -> bool:
    sql = f"SELECT 1 FROM {db.dialect.group_state} WHERE resting IN (0, 1, 2) AND queue = :queue"
    return bool(await db.execute(f"{sql} LIMIT 1", {"queue": queue}))


async def held_up(db: StoreConnection, queue: str) -> dict[str, int]:
    """The groups that wait behind a failed or retrying job, each with that job's id."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT name, holder FROM {d.group_state} AS j {d.using("group_due")}
            WHERE resting = 1 AND queue = :queue AND away_since > 0 AND holder <> 0
              AND lanes <> '[]'""",
        {"queue": queue},
    )
    return dict(sorted((name, holder) for name, holder in rows))


async def first_blocked(
    db: StoreConnection, queue: str, names: Sequence[str] | None, most: int
) -> list[int]:
    """The first blocked job of these groups or, with None, of a few of a queue's groups."""
    d = db.dialect
    digests = [_digest(queue, name) for name in names or ()]
    for resting in (RESTING, OPEN) if names is None else ():
        rows = await db.execute(
            f"""SELECT digest FROM {d.group_state} AS j {d.using("group_due")}
                WHERE resting = {resting} AND queue = :queue AND lanes <> '[]'
                ORDER BY precedence, due_at LIMIT {most}""",
            {"queue": queue},
        )
        digests += [digest for (digest,) in rows]
    first = f"""SELECT id FROM {d.job} AS j {d.using("job_blocked")}
        WHERE waits_for > :after AND waits_for < :before ORDER BY waits_for, id LIMIT 1"""
    ranges = [{"after": f" {each} ", "before": f" {each}!"} for each in digests[:most]]
    return [id for bounds in ranges for (id,) in await db.execute(first, bounds)]


async def next_due(db: StoreConnection, queue: str, after: float) -> float | None:
    """When the next resting group or line is due, in seconds from the epoch."""
    d = db.dialect
    parts = (
        f"""(SELECT due_at FROM {d.group_state} AS j {d.using("group_due")}
             WHERE resting = {resting} AND queue = :queue AND precedence = 0 AND due_at > :after
             ORDER BY due_at LIMIT 1)"""
        for resting in (RESTING, LINE)
    )
    [times] = await db.execute(f"SELECT {', '.join(parts)}", {"queue": queue, "after": after})
    return min(filter(None, times), default=None)


async def wake(db: StoreConnection, queue: str, digests: Collection[str] | None = None) -> None:
    """Make resting groups due now, because what they wait for may have changed."""
    d = db.dialect
    where = Reach(f"{d.group_state} AS j", "resting IN (1, 2) AND queue = :queue")
    if digests is not None:
        where = d.by_keys(d.group_state, "digest")
    await db.execute(
        where.update(f"due_at = CASE resting WHEN {OPEN} THEN due_at ELSE 0 END"),
        {"queue": queue, "keys": d.pack(sorted(digests or ()))},
    )


async def wake_for(db: StoreConnection, queue: str, gone: Sequence[Record]) -> None:
    """Wake the groups that these jobs had held, or had waited in."""
    d, plain = db.dialect, {_digest(queue, job.group or "") for job in gone}
    with_limiters = {
        _digest(queue, job.group or "", join(used[0], [cost and LEAST_COST for cost in costs]))
        for job in gone
        if (used := split(job.limiters or ""))
        for costs in [map(float, used[1])]
    }
    await wake(db, queue, plain | with_limiters)
    # In a strict order, a group is in a line for the sake of its next job alone.
    leaves = f"resting = {RESTING}, precedence = 0, due_at = 0, line_place = NULL"
    update = d.by_keys(d.group_state, "digest").update(leaves)
    await db.execute(f"{update} AND j.line_place IS NOT NULL", {"keys": d.pack(sorted(plain))})


async def unpark_limited(db: StoreConnection, queue: str) -> None:
    """Make ready the parked jobs that have limiters, so that they are sorted into lanes again."""
    d = db.dialect
    await db.execute(
        f"""UPDATE {d.job} SET state = 'ready', waits_for = NULL
            WHERE waits_for > '{PARENTS}' AND waits_for < '{LAST_LANE}' AND state = 'blocked'
              AND queue = :queue AND limiters IS NOT NULL""",
        {"queue": queue},
    )


async def queues_with_work(db: StoreConnection, *, or_later: bool = False) -> list[str]:
    """The queues that have an open group, or a group or line that is due.

    With `or_later`, also the queues whose parked jobs wait only for time to pass.
    """
    d = db.dialect
    rows_of = f"FROM {d.group_state} AS j {d.using('group_due')} WHERE j.queue = q.name AND resting"
    is_due = f"due_at <= {d.epoch(d.now)}"

    def first(resting: int, condition: str) -> str:
        # MySQL would read every row of the queue to test a range in a subquery.
        rest = f"{rows_of} = {resting} ORDER BY precedence, due_at LIMIT 1"
        return f"(SELECT CASE WHEN {condition} THEN 1 END {rest})"

    def later(resting: int) -> str:
        waits = f"lanes <> '[]' AND (away_since = 0 OR {is_due})"
        return f"(SELECT 1 {rows_of} = {resting} AND {waits} LIMIT 1)"

    checks = [later(each) if or_later else first(each, is_due) for each in (RESTING, LINE)]
    rows = await db.execute(
        f"""SELECT name FROM {d.queue} AS q WHERE limited AND NOT {d.paused}
            AND COALESCE({first(OPEN, f"precedence < {IN_LINE}")}, {", ".join(checks)}) = 1"""
    )
    return [name for (name,) in rows]


async def parked_tasks(db: StoreConnection, queue: str) -> list[str | None]:
    """The tasks of some jobs that are first in their lanes."""
    d = db.dialect
    found = await due(db, queue, await records.now(db), 100, 100)
    for line in [each for each in found if each.stored and each.stored.resting == LINE][:10]:
        found += await in_line(db, line.digest, 10)
    keys = [lane(group.digest, min(group.lanes)) for group in found if group.lanes]
    heads = await db.execute(*d.first_blocked(keys, 1)) if keys else []
    select = f"SELECT DISTINCT j.task FROM {d.by_ids(d.job)}"
    rows = await db.execute(select, {"ids": d.pack_ids([head[1] for head in heads])})
    return [task for (task,) in rows]
