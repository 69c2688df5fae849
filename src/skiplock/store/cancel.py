"""Cancelling a job from outside its worker."""

from skiplock.job import State
from skiplock.options import Policy, load_policy
from skiplock.outcome import Ending
from skiplock.store import queues
from skiplock.store.connection import Connection
from skiplock.store.settle import finish


async def cancel(db: Connection, job_id: int) -> State | None:
    """End a waiting job, or ask a running one to stop. Return the state that it was in."""
    d = db.dialect
    params = {"id": job_id}
    async with db.transaction():
        rows = await db.execute(
            f"SELECT state, claim, queue, options FROM {d.job} WHERE id = :id {d.lock}", params
        )
        if not rows:
            return None
        state: State = rows[0][0]
        claim, queue, options = rows[0][1:]
        if state == "running":
            await db.execute(f"UPDATE {d.job} SET cancelling = TRUE WHERE id = :id", params)
            return state
        settings = (await queues.read(db, [queue]))[queue]
        policy = Policy(**settings.options() | load_policy(options))
        # Give it a worker, so that it ends by the same fenced write as any other job.
        await db.execute(f"UPDATE {d.job} SET worker = -1 WHERE id = :id", params)
        await finish(db, [Ending(job_id, claim, policy.retention, "cancelled")], d.lock)
    return state
