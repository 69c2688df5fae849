"""Workflow steps that run as pgmq messages.

A step stays a job in Skiplock's own tables. When the step is ready it is sent as a message, and it
counts as running until the message ends. Both end in the same transaction.
"""

from collections.abc import Sequence

from skiplock.db.connection import StoreConnection
from skiplock.model.outcome import Ending
from skiplock.model.record import NewJob, Origin, Record
from skiplock.model.sentinels import FORWARDED, step_queue
from skiplock.store import records, settle
from skiplock.store.history import CLAIM, lock_held
from skiplock.store.lists import PackedRows
from skiplock.store.pgmq.send import send
from skiplock.store.pgmq.tables import PgmqTables
from skiplock.store.workflows import rows


async def forward(
    db: StoreConnection, t: PgmqTables, steps: Sequence[tuple[Record, NewJob]]
) -> None:
    """Send these claimed steps as messages."""
    d = db.dialect
    claims = [Ending(record.id, record.claim, None) for record, _ in steps]
    async with db.transaction():
        held = await lock_held(db, claims, PackedRows(d, claims, CLAIM), d.lock)
        if steps := [(record, job) for record, job in steps if (record.id, record.claim) in held]:
            ids = [record.id for record, _ in steps]
            sent = await send(db, t, [job for _, job in steps], None)
            await rows.write(db, d.by_ids(d.job).update(f"worker = {FORWARDED}"), ids)
            await db.execute(
                d.update_each({"id": "int", "message": "int"}, {"message": "r.message"}, d.step),
                {"rows": d.pack([{"id": a, "message": b} for a, b in zip(ids, sent, strict=True)])},
            )


async def free(db: StoreConnection, endings: Sequence[Ending]) -> list[Ending]:
    """Lock the steps of these messages, and leave out those that someone else has locked."""
    ids = [each.step[0] for each in endings if each.step]
    locked = {record.id for record in await records.lock(db, ids, db.dialect.skip_locked)}
    busy = await records.live_among(db, [id for id in ids if id not in locked])
    return [each for each in endings if each.step and each.step[0] not in busy]


async def end_steps(db: StoreConnection, ended: Sequence[Ending]) -> None:
    """End the steps of messages that this transaction has ended."""
    ids = [each.step[0] for each in ended if each.step]
    sent = {step.id for step in await records.lock(db, ids, "", f"j.worker = {FORWARDED}")}
    steps = [
        (
            each,
            Ending(*each.step, None, each.state, each.result, each.errors, workflow=each.workflow),
        )
        for each in ended
        if each.step and each.step[0] in sent
    ]
    await settle.finish(db, [step for _, step in steps], db.dialect.lock)
    for message, step in steps:
        message.woke = step.woke


async def ended_steps(db: StoreConnection, messages: Sequence[Record]) -> dict[int, Record]:
    """By message id: the step that ended with the message, and has not been retried since."""
    d = db.dialect
    wanted = {step: each.id for each in messages if (step := Origin.load(each.origin).step)}
    ids = [id for id, _ in wanted]
    steps = await records.lock(db, ids, d.lock, "j.state <> 'completed'", table=d.history)
    return {wanted[key]: step for step in steps if (key := (step.id, step.claim)) in wanted}


async def away(db: StoreConnection, queue: str) -> list[tuple[Record, int]]:
    """The queue's steps that are running as messages, each with its message's id."""
    d = db.dialect
    found = await db.execute(
        f"""SELECT j.id, (SELECT message FROM {d.step} AS s WHERE s.id = j.id) FROM {d.job} AS j
            WHERE state = 'running' AND worker = {FORWARDED} AND (queue = :queue) IS TRUE""",
        {"queue": step_queue(queue)},
    )
    messages = {row[0]: row[1] for row in found}
    steps = await records.lock(db, list(messages), "", f"j.worker = {FORWARDED}") if found else []
    return [(record, messages[record.id]) for record in steps]
