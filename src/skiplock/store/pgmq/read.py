"""Finding visible messages, reading them as pgmq would, and keeping them hidden while they run."""

import zlib
from collections.abc import Sequence
from itertools import starmap
from operator import attrgetter
from typing import NamedTuple

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.dialects.postgresql import IDS
from skiplock.model.record import Record
from skiplock.store.pgmq import messages
from skiplock.store.pgmq.messages import GROUP_KEY, HEADERS, PREFIX, UNSETTLED, mark, marks_named
from skiplock.store.pgmq.tables import PgmqTables
from skiplock.store.records import live_columns

LOOK = 1_000

_SIZE = f"{messages.size('m.message')} + {messages.size('m.headers')}"
# Unreadable headers may be too large to take another mark. These replace them, and are enough to
# fail the message.
_IN_PLACE_OF_UNREADABLE = f"""jsonb_strip_nulls(jsonb_build_object(
    '{PREFIX}task', left({mark("task")}, 1000), '{messages.GROUP}', left({GROUP_KEY}, 1000),
    '{PREFIX}codec', left({mark("codec")}, 1000), '{PREFIX}unreadable', 'headers'))"""


class ClaimFilter(NamedTuple):
    """Which messages a worker may take."""

    worker: int
    # Messages that the worker has held for so long that they might become visible.
    held: Sequence[int]
    # With None, the worker takes messages of any task, or with no task.
    tasks: Sequence[str] | None

    def params(self, d: Dialect) -> dict[str, object]:
        lists = {"held": d.pack_ids(self.held), "tasks": d.pack(self.tasks or ())}
        return {"worker": self.worker, **lists}

    def wanted(self, d: Dialect) -> str:
        return "TRUE" if self.tasks is None else d.among(mark("task"), ":tasks")


def _visible(d: Dialect) -> str:
    # A message that names this worker, but that it does not hold, was claimed in a reply that was
    # lost.
    is_held = f"(w.id <> CAST(:worker AS bigint) OR m.msg_id = ANY({IDS.replace(':ids', ':held')}))"
    # The rescuer decides whether a worker is dead, and then deletes the worker's row.
    return f"m.vt <= {d.now} AND NOT ({UNSETTLED} AND {messages.reader_has_row(d, is_held)})"


def _latest_running(d: Dialect) -> str:
    """The latest `vt` that a running message can have. Later ones are delays and retries.

    The minimum of 60 s allows for other programs, which usually hide a message for 30 s.
    """
    return d.after(f"(SELECT GREATEST(2 * max(lease), 60) FROM {d.worker})")


async def look(
    db: StoreConnection, t: PgmqTables, terms: ClaimFilter
) -> tuple[list[int], float | None]:
    """The ids of the messages visible for longest, and the seconds until the next is visible.

    This uses the index on `vt`, so messages that are due later cost nothing.
    """
    d = db.dialect
    [(ids, wait)] = await db.execute(
        f"""SELECT (
                SELECT CAST(json_agg(m.msg_id) AS text) FROM (
                    SELECT msg_id FROM {t.live} AS m
                    WHERE {_visible(d)} AND ({terms.wanted(d)}) IS TRUE ORDER BY vt LIMIT {LOOK}
                ) AS m
            ), (
                SELECT {d.epoch("vt")} - {d.epoch(d.now)} FROM {t.live}
                WHERE vt > {d.now} ORDER BY vt LIMIT 1
            )""",
        terms.params(d),
    )
    return sorted(msgspec.json.decode(ids or "[]")), wait


async def heads(
    db: StoreConnection, t: PgmqTables, terms: ClaimFilter, depth: int | None
) -> list[int]:
    """The first message of each group, if it is visible and no message of the group is running.

    Only the first `depth` messages are read, since pgmq has no index on the group.
    """
    d = db.dialect
    group = f"COALESCE({GROUP_KEY}, '_default_fifo_group')"
    # A late commit or a retry can put a message in front of a running message.
    rows = await db.execute(
        f"""SELECT min(id) FROM (
                (SELECT CASE WHEN {UNSETTLED} AND NOT ({_visible(d)}) THEN 0 ELSE msg_id END AS id,
                        {group} AS name, {_visible(d)} AND {terms.wanted(d)} AS free
                 FROM {t.live} AS m ORDER BY msg_id LIMIT :depth)
                UNION ALL
                (SELECT 0, {group}, FALSE FROM {t.live} AS m
                 WHERE vt > {d.now} AND vt < {_latest_running(d)} AND {UNSETTLED})
            ) AS each
            GROUP BY name HAVING min(id) = min(id) FILTER (WHERE free) ORDER BY 1 LIMIT {LOOK}""",
        terms.params(d) | {"depth": depth},
    )
    return [row[0] for row in rows]


async def take_turn(db: StoreConnection, t: PgmqTables) -> bool:
    """Try to lock the queue's groups until this transaction ends. Return whether that worked."""
    key = zlib.crc32(f"skiplock pgmq {t.name}".encode())
    return bool((await db.execute(f"SELECT pg_try_advisory_xact_lock({key})"))[0][0])


async def claim(
    db: StoreConnection,
    t: PgmqTables,
    terms: ClaimFilter,
    among: Sequence[int] | int,
    count: int,
    size: int,
    hide_for: float,
) -> list[Record]:
    """Read up to `count` messages, stopping once they pass `size` bytes.

    `among` is a list of the ids to choose from, or the id to start after. The lowest ids go first.
    """
    d = db.dialect
    params = terms.params(d) | {"count": count, "size": size, "hide": hide_for, "queue": t.queue}
    if isinstance(among, int):
        chosen, params["after"] = "m.msg_id > :after", among
    else:
        chosen, params["ids"] = f"m.msg_id = ANY({IDS})", d.pack_ids(among)
    last_read = f", last_read_at = {d.now}" if await t.has_last_read(db) else ""
    is_first = f"(m.read_ct = 0 OR COALESCE({mark('reader')}, {mark('settled')}) IS NULL)"
    keyed = f"({not d.has_old_workers} AND {is_first}) OR {messages.IS_KEYED}"
    ours = messages.reader("CAST(:worker AS bigint)", "m.read_ct + 1")
    old_key = f"CASE WHEN {keyed} THEN '{{}}' ELSE {messages.OLD_KEY} END"
    # The condition on `vt` is hidden from the planner, which leaves it only the primary key.
    rows = await db.execute(
        f"""WITH taken AS (
                UPDATE {t.live} AS m
                SET vt = {d.after(":hide")}, read_ct = read_ct + 1{last_read}, headers = CASE
                    WHEN {messages.unreadable("m.headers")} THEN {_IN_PLACE_OF_UNREADABLE}
                    WHEN {UNSETTLED} THEN ({HEADERS}) - {marks_named("settled", "waits")}
                        || jsonb_build_object('{PREFIX}rescued', 'true')
                    WHEN {mark("settled")} IS NULL THEN {HEADERS}
                    ELSE m.headers - {marks_named("settled", "waits", "state", "result", "letter")}
                    END || jsonb_build_object('{PREFIX}reader', {ours}) || {old_key}
                WHERE m.msg_id = ANY(ARRAY(
                    SELECT msg_id FROM (
                        SELECT msg_id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before
                        FROM (
                            SELECT msg_id, {_SIZE} AS size
                            FROM {t.live} AS m
                            WHERE {chosen} AND ({_visible(d)}) IS TRUE
                              AND (SELECT {d.paused} FROM {d.queue} WHERE name = :queue)
                                  IS NOT TRUE
                            ORDER BY msg_id LIMIT :count {d.skip_locked}
                        ) AS locked
                    ) AS sized
                    WHERE before < :size
                ))
                RETURNING m.*
            )
            SELECT {live_columns(d, "j.payload", d.now)}
            FROM {await t.as_jobs(db, "taken", messages.live_columns(d))} AS j""",
        params,
    )
    return sorted(starmap(Record, rows), key=attrgetter("id"))


async def renew(
    db: StoreConnection, t: PgmqTables, held: Sequence[Record], at_least: float, hide_for: float
) -> None:
    """Hide again those of a worker's messages that would be visible within `at_least` seconds."""
    d = db.dialect
    soon, params = t.still_held(d, held, d.skip_locked, f"(m.vt < {d.after(':least')}) IS TRUE")
    await db.execute(
        f"""UPDATE {t.live} SET vt = {d.after(":hide")}
            WHERE msg_id = ANY(ARRAY(SELECT m.msg_id {soon}))""",
        params | {"least": at_least, "hide": hide_for},
    )


async def any_running(
    db: StoreConnection, t: PgmqTables, terms: ClaimFilter, *, or_abandoned: bool
) -> bool:
    d = db.dialect
    running = UNSETTLED if or_abandoned else messages.is_running(d)
    select = f"""SELECT 1 FROM {t.live} AS m
        WHERE vt < {_latest_running(d)} AND {running} AND ({terms.wanted(d)}) IS TRUE
        ORDER BY vt DESC LIMIT 1"""
    return bool(await db.execute(select, terms.params(d)))
