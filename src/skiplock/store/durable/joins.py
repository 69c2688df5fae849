"""The jobs that a durable function joins. They are a workflow, kept as long as that job."""

from contextlib import suppress

from skiplock.db.connection import StoreConnection
from skiplock.errors import UsageError
from skiplock.model.durable.records import CallFailure
from skiplock.model.job import read_errors
from skiplock.model.serialization import LARGEST_PAYLOAD
from skiplock.model.workflows.graph import Graph
from skiplock.store import records
from skiplock.store.workflows import create, read, repair, step_inputs


async def start(db: StoreConnection, graph: Graph, notification: str | None) -> int:
    workflow = (await create.start(db, graph, notification)).id
    await db.execute(
        f"UPDATE {db.dialect.workflow} SET joined = 1 WHERE id = :id", {"id": workflow}
    )
    return workflow


async def restart(db: StoreConnection, job: int, workflow: int) -> bool:
    """After the joining job was retried, retry the joined jobs that did not complete.

    Return False if they have been cancelled, and must first stop.
    """
    # This waits for a clean-up that is cancelling them.
    stale = f"DELETE FROM {db.dialect.job_cleanup} WHERE job = :job AND discards = 0"
    await db.execute(stale, {"job": job})
    if await read.among(db, [workflow], "= 'running' AND j.cancelling <> 0"):
        return False
    with suppress(UsageError):  # Their work has been undone, so the join fails again.
        await repair.retry(db, workflow, None)
    return True


async def outcome(db: StoreConnection, workflow: int) -> str | CallFailure | None:
    """A JSON list of the jobs' stored results, or why there is none. None while any job is live."""
    if (head := await read.head(db, workflow)) is None:
        return CallFailure("its jobs have been deleted")
    if head.state == "running":
        return None
    if head.state != "completed":
        return await _failure(db, workflow, head.state)
    try:
        _, outputs = await step_inputs.outputs_of(db, workflow)
    except KeyError as missing:
        return CallFailure(f"job {missing} has been deleted")
    listed = ",".join([outputs] if isinstance(outputs, str) else map(str, outputs))
    if (size := len(listed.encode())) > LARGEST_PAYLOAD:
        return CallFailure(
            f"its results come to {size:,} bytes, and the limit is {LARGEST_PAYLOAD:,}. Have the "
            "jobs store their data and return references"
        )
    return f"[{listed}]"


async def _failure(db: StoreConnection, workflow: int, state: str) -> CallFailure:
    wanted = ("failed", "lettered") if state == "failed" else ("cancelled",)
    causes = [n.id for n in await read.nodes(db, workflow) if n.state in wanted and not n.skipped]
    if not (job := await records.get(db, causes[0]) if causes else None):
        return CallFailure("one of its jobs has been deleted")
    name = f"job {job.id} ({job.task or job.queue})"
    if state == "failed":
        return CallFailure(f"{name} failed", read_errors(job)[-1], job.id)
    return CallFailure(f"{name} was cancelled", None, job.id)
