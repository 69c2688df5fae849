"""Changing messages from outside a worker's claim. The caller has locked them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.postgresql import IDS
from skiplock.errors import InvalidOption
from skiplock.model import outcome
from skiplock.model.record import ENDED, MESSAGE, Origin, Record
from skiplock.store import queues
from skiplock.store.edit import Edit
from skiplock.store.maintenance import BATCH_SIZE
from skiplock.store.pgmq import messages, settle
from skiplock.store.pgmq.messages import CLAIM, HEADERS, PREFIX, mark, marks_named
from skiplock.store.pgmq.settle import Patch
from skiplock.store.pgmq.tables import PgmqTables
from skiplock.store.queues import TaskPolicies


async def cancel(
    db: StoreConnection, t: PgmqTables, found: Sequence[Record], declared: TaskPolicies
) -> None:
    asked = messages.dump(cancel="true")
    running = [Patch(each.id, each.claim, asked) for each in found if each.state == "running"]
    await settle.rewrite(db, t, running)
    waiting = [record for record in found if record.state != "running"]
    policies = await queues.policies(db, waiting, declared)
    await settle.finish(db, t, list(map(outcome.cancelled, waiting, policies)), "", "TRUE")


async def edit(db: StoreConnection, t: PgmqTables, edits: Sequence[Edit]) -> None:
    patches = []
    for each in edits:
        body, codec = messages.body(each.payload) if each.payload else (None, None)
        marks = messages.dump(
            group=each.group_key,
            options=each.options or "",
            deadline=each.deadline or "",
            codec=body and (codec or ""),
        )
        patches.append(Patch(each.id, 0, marks, None, each.run_at, body, each.headers))
    await settle.rewrite(db, t, patches)
    if ungrouped := [each.id for each in edits if each.group_key == ""]:
        await db.execute(
            f"UPDATE {t.live} SET headers = headers - '{messages.GROUP}' WHERE msg_id = ANY({IDS})",
            {"ids": db.dialect.pack_ids(ungrouped)},
        )


async def delete(db: StoreConnection, t: PgmqTables, found: Sequence[Record]) -> None:
    await settle.delete(db, t.live, [each.id for each in found if each.state not in ENDED])
    await settle.delete(db, t.archive, [each.id for each in found if each.state in ENDED])


async def retry(db: StoreConnection, t: PgmqTables, found: Sequence[Record]) -> None:
    d = db.dialect
    columns = ", ".join(await t.kept_columns(db))
    spent = marks_named("state", "failures", "starts", "rescued", "cancel", "deadline", "waits")
    await db.execute(
        f"""WITH m AS (DELETE FROM {t.archive} WHERE msg_id = ANY({IDS}) RETURNING *)
            INSERT INTO {t.live} ({columns}, vt, headers) {d.own_id}
            SELECT {columns}, {d.now}, ({HEADERS}) - {spent}
                   || jsonb_build_object('{PREFIX}settled', CAST(m.read_ct AS text))
            FROM m RETURNING 1""",
        {"ids": d.pack_ids([record.id for record in found])},
    )


async def redrive(
    db: StoreConnection,
    t: PgmqTables,
    letters: Sequence[Record],
    destination: str | None,
    known: Mapping[str, PgmqTables],
) -> None:
    d = db.dialect
    by_home: dict[str, list[tuple[Record, Origin]]] = defaultdict(list)
    for letter in letters:
        origin = Origin.load(letter.origin)
        by_home[origin.queues[0]].append((letter, origin))
    for name, alike in by_home.items():
        for needed in {name, destination or name} - known.keys():
            raise InvalidOption(f"redrive: declare the queue {needed!r} with source='pgmq' first.")
        home = known[name]
        # An id is known to be free, and to belong to the same job, only while its failed message is
        # in the archive.
        select = f"SELECT m.msg_id, {CLAIM} FROM {home.archive} AS m WHERE m.msg_id = ANY({IDS})"
        found = await db.execute(select, {"ids": d.pack_ids([origin.id for _, origin in alike])})
        failed = {(msg_id, claim) for msg_id, claim in found}
        back: list[object] = []
        anew: list[object] = []
        for letter, origin in alike:
            keeps_id = destination in (None, name) and (origin.id, origin.claim) in failed
            reads = origin.claim % MESSAGE
            marks = messages.dump(
                task=origin.task,
                options=origin.options,
                origin=origin.before_failing(),
                errors=letter.errors,
                settled=reads if keeps_id else None,
            )
            row = {"id": letter.id, "original": origin.id, "reads": reads, "marks": marks}
            (back if keeps_id else anew).append(row)
        # The message gets its old id back, so that handles and its place in a strict order still
        # refer to it.
        packed = d.rows({"id": "int", "original": "int", "reads": "int", "marks": "text"})
        await db.execute(
            f"""INSERT INTO {home.live} (msg_id, read_ct, enqueued_at, vt, message, headers)
                {d.own_id}
                SELECT r.original, r.reads, {d.now}, {d.now}, m.message, {settle.remarked()}
                {t.beside(packed, "TRUE", "")}""",
            {"rows": d.pack(back)},
        )
        await settle.copy(db, t, known[destination or name], anew)
        ended = [origin.id for _, origin in alike if (origin.id, origin.claim) in failed]
        await settle.delete(db, home.archive, ended)
    await delete(db, t, letters)


async def prune(
    db: StoreConnection, t: PgmqTables, retention: float | None, failed: float | None
) -> int:
    """Delete archived messages whose retention has expired, and return how many."""
    d = db.dialect
    is_failed = f"{mark('state')} IS NOT DISTINCT FROM 'failed'"
    # As in Skiplock's own tables, a failed message with a dead letter need not be kept for ever.
    awaited = f"{is_failed} AND {mark('letter')} IS NULL" if failed is None else is_failed
    deleted = 0
    for seconds, kind in ((retention, f"NOT ({awaited})"), (failed, is_failed)):
        # With a retention of 0, an archived message was put there by another program, or kept on
        # purpose.
        if seconds:
            rows = await db.execute(
                f"""DELETE FROM {t.archive} WHERE msg_id = ANY(ARRAY(
                        SELECT msg_id FROM {t.archive} AS m
                        WHERE archived_at <= {d.after(":age")} AND {kind}
                        ORDER BY archived_at LIMIT {BATCH_SIZE} {d.skip_locked}
                    ))
                    RETURNING 1""",
                {"age": -seconds},
            )
            deleted += len(rows)
    return deleted
