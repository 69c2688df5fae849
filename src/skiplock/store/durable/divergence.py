"""Letting a job go on after its calls have differed from its records."""

from skiplock.db.connection import StoreConnection
from skiplock.model.durable.records import RESOLUTION, DurableRecord, tag_of
from skiplock.model.sentinels import DIVERGED
from skiplock.store import records as jobs
from skiplock.store.durable import records, waits


async def resolve(db: StoreConnection, job_id: int, use: str) -> bool:
    """Store an operator's choice, and make the job ready. Return False if it has not diverged."""
    d = db.dialect
    async with db.transaction():
        found = await jobs.lock(db, [job_id], d.lock, f"j.waits_for = '{DIVERGED}'")
        if not (found and (divergences := await waits.read(db, job_id))):
            return False
        [job], now = found, await jobs.now(db)
        name = f"{RESOLUTION}{tag_of(job)}{job.claim}"
        choice = DurableRecord(job.id, job.claim, name, now, divergences[0].title, value=use)
        await records.insert(db, [choice])
        ready = f"UPDATE {d.job} SET state = 'ready', waits_for = NULL WHERE id = :id"
        await db.execute(ready, {"id": job_id})
    return True
