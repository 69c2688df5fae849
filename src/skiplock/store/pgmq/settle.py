"""Recording outcomes with fenced writes. pgmq's own delete and archive accept any reader."""

from collections.abc import Sequence
from operator import attrgetter

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.postgresql import IDS
from skiplock.db.drivers.driver import AccessDenied
from skiplock.errors import DatabaseError
from skiplock.model.job import AttemptError
from skiplock.model.outcome import Change, Ending, Outcome
from skiplock.model.record import MESSAGE
from skiplock.store.lists import PackedRows, batches, column_types
from skiplock.store.pgmq import messages
from skiplock.store.pgmq.messages import CLAIM, FENCE, GROUP, HEADERS, MARKS, mark, marks_named
from skiplock.store.pgmq.tables import PgmqTables, is_name
from skiplock.store.settle import Claims

# The most seconds for which a message is hidden after a worker found that it lacks the code.
LONGEST_ASIDE_SECONDS = 60


class _Ended(msgspec.Struct, gc=False):
    id: int
    claim: int
    keep: int
    marks: str | None


_ENDED = column_types(_Ended)


class Patch(msgspec.Struct, omit_defaults=True, gc=False):
    """Headers to add to a message. For the other fields, None keeps the stored value."""

    id: int
    claim: int
    marks: str
    delay: float | None = None
    at: float | None = None
    body: str | None = None
    # The sender's headers. They replace all headers but the marks and the group.
    theirs: str | None = None


_PATCH = column_types(Patch)


async def settle(db: StoreConnection, t: PgmqTables, outcomes: Sequence[Outcome]) -> Claims:
    """Record outcomes, and return the (id, claim) of those written. Locked messages are skipped."""
    lock = db.dialect.skip_locked
    endings = [outcome for outcome in outcomes if type(outcome) is Ending]
    written = await finish(db, t, [each for each in endings if not each.dead_letter], lock)
    for name in {each.dead_letter for each in endings} - {None}:
        letters = [each for each in endings if each.dead_letter == name]
        try:
            written |= await finish(db, t, letters, lock)
        except DatabaseError as error:
            if type(error) not in (DatabaseError, AccessDenied):
                raise
            # The dead-letter queue refuses them, as for a missing privilege, and may always do so.
            written |= await finish(db, t, list(map(_without_letter, letters)), lock)
    if len(endings) < len(outcomes):
        patches = [_patch(outcome) for outcome in outcomes if type(outcome) is Change]
        written |= await rewrite(db, t, patches, FENCE, lock)
    return written


def _without_letter(ending: Ending) -> Ending:
    """Drop the dead letter. The failed message is then the job's only copy, so it is kept."""
    return msgspec.structs.replace(ending, retention=None, dead_letter=None)


def _patch(change: Change) -> Patch:
    if change.state == "running":
        return Patch(change.id, change.claim, messages.dump(starts=change.open_starts))
    marks = messages.dump(
        settled=(reads := change.claim % MESSAGE),
        starts=change.open_starts or "",
        waits=change.waits_for,
        **_error_marks(change.errors),
    )
    # Nothing can wake a hidden message, so a blocked one becomes visible by itself, each time after
    # a longer wait.
    aside = min(reads**2, LONGEST_ASIDE_SECONDS) if change.state == "blocked" else 0
    return Patch(change.id, change.claim, marks, change.delay or aside)


def _error_marks(errors: str | None) -> dict[str, str]:
    if errors is None:
        return {}
    last = msgspec.json.decode(errors, type=list[AttemptError])[-1]
    return {"errors": errors, "failures": str(last.attempt)}


async def rewrite(
    db: StoreConnection,
    t: PgmqTables,
    patches: Sequence[Patch],
    fence: str = "TRUE",
    lock: str = "",
) -> Claims:
    d = db.dialect
    written: Claims = set()
    ours = f"key = ANY({marks_named(*MARKS)}) OR key = '{GROUP}'"
    for part in batches(patches, lambda each: len(each.marks) + len(each.body or "")):
        # Looked up by key, since a join would be planned for a table that was once empty.
        rows = await db.execute(
            f"""WITH given AS MATERIALIZED (
                    SELECT jsonb_object_agg(r.id, to_jsonb(r)) AS by_id, array_agg(r.id) AS ids
                    {t.beside(d.rows(_PATCH), fence, lock)}
                )
                UPDATE {t.live} AS m SET (vt, message, headers) = (
                    SELECT CASE WHEN r.delay IS NULL THEN COALESCE({d.instant("r.at")}, m.vt)
                                WHEN {mark("cancel")} IS NULL THEN {d.after("r.delay")}
                                ELSE {d.now} END,
                           COALESCE(CAST(r.body AS jsonb), m.message),
                           CASE WHEN r.theirs IS NULL THEN {HEADERS} ELSE (
                               SELECT COALESCE(jsonb_object_agg(key, value), '{{}}')
                               FROM jsonb_each({HEADERS}) WHERE {ours}
                           ) || CAST(r.theirs AS jsonb) END || CAST(r.marks AS jsonb)
                    FROM jsonb_to_record((SELECT by_id FROM given) -> CAST(m.msg_id AS text))
                        AS r(marks text, delay float8, at float8, body text, theirs text)
                )
                WHERE m.msg_id = ANY(CAST((SELECT ids FROM given) AS bigint[]))
                RETURNING m.msg_id, {CLAIM}""",
            {"rows": d.pack(part)},
        )
        written |= {(row[0], row[1]) for row in rows}
    return written


async def finish(
    db: StoreConnection, t: PgmqTables, endings: Sequence[Ending], lock: str, fence: str = FENCE
) -> Claims:
    """Archive or delete messages, and return the (id, claim) of those whose claim still held."""
    written: Claims = set()
    for part in batches(endings, lambda end: len(end.result or "") + len(end.errors or "")):
        if any(map(attrgetter("dead_letter"), part)):
            async with db.transaction():
                if part := await _send_dead_letters(db, t, part, lock):
                    written |= await _remove(db, t, part, lock, fence)
        else:
            written |= await _remove(db, t, part, lock, fence)
    return written


def _last_marks(ending: Ending) -> str:
    if ending.state == "completed":
        return messages.dump(result=ending.result)
    reads, errors = ending.claim % MESSAGE, _error_marks(ending.errors)
    return messages.dump(settled=reads, state=ending.state, letter=ending.dead_letter, **errors)


async def _remove(
    db: StoreConnection, t: PgmqTables, endings: Sequence[Ending], lock: str, fence: str
) -> Claims:
    d = db.dialect
    ended = [
        _Ended(e.id, e.claim, 0, None)
        if e.retention == 0
        else _Ended(
            e.id, e.claim, 1, _last_marks(e) if e.result or e.state != "completed" else None
        )
        for e in endings
    ]
    r = PackedRows(d, ended, _ENDED)
    held, kept = "m.msg_id", ""
    if any(map(attrgetter("keep"), ended)):
        columns = ", ".join(names := [*await t.kept_columns(db), "vt"])
        held = f"""{columns}, {r["keep"]} AS keep, CASE WHEN {r["marks"]} IS NULL THEN m.headers
            ELSE {HEADERS} || CAST({r["marks"]} AS jsonb) END AS headers"""
        kept = f""", kept AS (
            INSERT INTO {t.archive} ({columns}, headers, archived_at)
            SELECT {columns}, headers, {d.now} FROM held WHERE keep = 1
            {await t.on_conflict(db, [*names, "headers", "archived_at"])}
        )"""
    [(missed_some, claims)] = await db.execute(
        f"""WITH held AS MATERIALIZED (
                SELECT {held}, {CLAIM} AS claim
                {t.beside(r.table, fence.replace("r.claim", r["claim"]), lock)}
            ), gone AS (
                DELETE FROM {t.live} WHERE msg_id = ANY(ARRAY(SELECT msg_id FROM held))
            ){kept}
            SELECT count(*) < :count, CASE WHEN count(*) < :count THEN (
                SELECT CAST(json_agg(json_build_array(msg_id, claim)) AS text) FROM held
            ) END FROM held""",
        r.params | {"count": len(ended)},
    )
    if missed_some:
        return msgspec.json.decode(claims or "[]", type=Claims)
    return {(each.id, each.claim) for each in ended}


async def _send_dead_letters(
    db: StoreConnection, t: PgmqTables, endings: Sequence[Ending], lock: str
) -> list[Ending]:
    """Lock the messages and send their dead letters. Return the endings whose claims hold."""
    held, params = t.still_held(db.dialect, endings, lock)
    select = f"SELECT m.msg_id, {CLAIM}, {mark('cancel')} IS NOT NULL {held}"
    rows = await db.execute(select, params)
    cancelling = {(msg_id, claim): asked for msg_id, claim, asked in rows}
    names = {ending.dead_letter for ending in endings if ending.dead_letter}
    queues = {name: PgmqTables(name) for name in filter(is_name, names)}
    queues = {
        name: dead for name, dead in queues.items() if dead.name != t.name and await dead.exist(db)
    }

    def certain(ending: Ending) -> Ending:
        if ending.dead_letter and cancelling[ending.id, ending.claim]:
            return msgspec.structs.replace(ending, state="cancelled", dead_letter=None)
        if ending.dead_letter and ending.dead_letter not in queues:
            return _without_letter(ending)
        return ending

    endings = [certain(ending) for ending in endings if (ending.id, ending.claim) in cancelling]
    for name, dead in queues.items():
        letters = [
            {"id": each.id, "marks": messages.dump(errors=each.errors, origin=each.origin)}
            for each in endings
            if each.dead_letter == name
        ]
        await copy(db, t, dead, letters)
    return endings


async def copy(db: StoreConnection, t: PgmqTables, to: PgmqTables, rows: Sequence[object]) -> None:
    """Send each row's message to another queue, with the row's marks in place of its own."""
    d = db.dialect
    await db.execute(
        f"""INSERT INTO {to.live} (enqueued_at, vt, message, headers)
            SELECT {d.now}, {d.now}, m.message, {remarked()}
            {t.beside(d.rows({"id": "int", "marks": "text"}), "TRUE", "")}""",
        {"rows": d.pack(rows)},
    )


def remarked() -> str:
    dropped = marks_named(*(name for name in MARKS if name not in ("codec", "unreadable")))
    return f"({HEADERS}) - {dropped} || CAST(r.marks AS jsonb)"


async def delete(db: StoreConnection, table: str, ids: Sequence[int]) -> None:
    if ids:
        await db.execute(
            f"DELETE FROM {table} WHERE msg_id = ANY({IDS})", {"ids": db.dialect.pack_ids(ids)}
        )
