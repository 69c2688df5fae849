"""Waking parked jobs when their signals have come or their joins have ended.

A new signal and a new wait are each checked once, after their own commit. Whichever commits later
is sure to meet the other, so no wake-up is lost, and a sender needs no lock.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.model.durable.waits import workflow_address
from skiplock.store import records
from skiplock.store.durable import endings, signals, waits
from skiplock.store.maintenance import next_check
from skiplock.store.workflows import read, rows

AT_ONCE = 1_000
# Seconds until a signal is checked again, if a job that waits for it was locked.
LOCKED_PAUSE = 0.05


class Woken(NamedTuple):
    queues: set[str]
    # How many rows were dealt with, and whether any must be checked again because of a lock.
    count: int  # type: ignore[assignment]
    was_locked: bool


class DueWork(NamedTuple):
    signals: bool
    waits: bool
    cleanups: bool


async def due_work(db: StoreConnection) -> DueWork:
    d = db.dialect
    firsts = (
        f"""(SELECT 1 FROM {d.table(f"job_{name}")} AS j {d.using(f"{name}_due")}
            WHERE check_at <= {d.epoch(d.now)} ORDER BY check_at LIMIT 1)"""
        for name in ("signal", "wait", "cleanup")
    )
    return DueWork(*map(bool, (await db.execute(f"SELECT {', '.join(firsts)}"))[0]))


async def check_signals(db: StoreConnection) -> Woken:
    """Wake the jobs that wait for new signals, and delete the signals that have expired."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    async with db.transaction():
        due = await db.execute(
            f"""SELECT id, address, expires_at <= {now}
                FROM {d.job_signal} AS j {d.using("signal_due")}
                WHERE check_at <= {now} ORDER BY check_at LIMIT {AT_ONCE} {d.skip_locked}"""
        )
        by_address = d.by_column(d.job_wait, "address", "wait_address")
        waiting = await rows.select(db, "j.job, j.address", by_address, {row[1] for row in due})
        queues, locked = await _check(db, {job for job, _ in waiting})
        unchecked = {address for job, address in waiting if job in locked}
        done = [(id, has_expired) for id, address, has_expired in due if address not in unchecked]
        by_ids = d.by_ids(d.job_signal)
        await rows.write(db, d.delete(*by_ids), [id for id, has_expired in done if has_expired])
        kept = [id for id, has_expired in done if not has_expired]
        await rows.write(db, by_ids.update("check_at = expires_at"), kept)
        again = [id for id, address, _ in due if address in unchecked]
        await rows.write(db, by_ids.update(f"check_at = {now} + {LOCKED_PAUSE / 2}"), again)
    return Woken(queues, len(done), bool(locked))


async def check_waits(db: StoreConnection) -> Woken:
    """Check the waits that are new, or have not been checked for long."""
    d = db.dialect
    due = await db.execute(
        f"""SELECT job FROM {d.job_wait} AS j {d.using("wait_due")}
            WHERE check_at <= {d.epoch(d.now)} ORDER BY check_at LIMIT {AT_ONCE}"""
    )
    async with db.transaction():
        queues, locked = await _check(db, {job for (job,) in due})
    return Woken(queues, sum(job not in locked for (job,) in due), bool(locked))


async def _check(db: StoreConnection, ids: set[int]) -> tuple[set[str], set[int]]:
    """Wake the jobs whose wait is over. Return their queues, and the jobs that are locked."""
    d = db.dialect
    columns = f"j.id, j.claim, j.queue, CASE WHEN {waits.IS_PARKED} THEN 1 END"
    jobs = await rows.select(db, columns, d.by_ids(d.job), ids, d.skip_locked)
    parked = {(id, claim): queue for id, claim, queue, is_parked in jobs if is_parked}
    others = ids - {row[0] for row in jobs}
    locked = await records.live_among(db, sorted(others))
    found = await rows.select(db, "j.job, j.claim, j.address", waits.of_jobs(d), ids - others)
    current = [(job, claim, address) for job, claim, address in found if (job, claim) in parked]
    pending = await _pending(db, [address for _, _, address in current if address])
    woken = {(job, claim) for job, claim, address in current if address and address not in pending}
    ready = f"state = 'ready', waits_for = NULL, run_at = {d.now}"
    await rows.write(db, d.by_ids(d.job).update(ready), [job for job, _ in woken])
    waiting = {job for job, claim, _ in current if (job, claim) not in woken}
    await rows.write(db, waits.of_jobs(d).update(f"check_at = {next_check(d)}"), waiting)
    await _forget_ended(db, others - locked)
    await waits.delete(db, ids - others - waiting)
    return {parked[claim] for claim in woken}, locked


async def _pending(db: StoreConnection, addresses: Sequence[int]) -> set[int]:
    running = await read.running_among(db, [-address for address in addresses if address < 0])
    absent = await signals.absent(db, [address for address in addresses if address > 0])
    return absent | set(map(workflow_address, running))


async def _forget_ended(db: StoreConnection, ids: Collection[int]) -> None:
    """A process of release 0.1 may have cancelled these jobs, with no clean-up."""
    d = db.dialect
    # The lock keeps a job from being retried, and from parking again, until its rows are gone.
    ended = await rows.select(db, "j.id, j.claim, j.state", d.by_ids(d.history), ids, d.lock)
    await endings.note(db, {id: claim for id, claim, state in ended if state != "completed"})
    await waits.delete(db, set(ids) - await records.live_among(db, sorted(ids)))
