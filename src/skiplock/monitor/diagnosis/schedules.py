"""Schedules that are late, or whose jobs do not run."""

from collections.abc import Sequence

from skiplock.db.connection import StoreConnection
from skiplock.monitor.diagnosis import reasons
from skiplock.monitor.diagnosis.concern import GRACE, LONG_WAIT, Concern, Severity
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.words import span
from skiplock.store import records, schedules
from skiplock.store.schedules import ScheduleRow


def lateness(row: ScheduleRow, now: float) -> float:
    """Seconds since a tick was due that no worker has fired. A paused schedule has no tick."""
    return 0 if row.next_tick is None else max(0, now - row.next_tick)


async def concerns(
    db: StoreConnection, deployment: Deployment, of_queues: Sequence[Concern]
) -> list[Concern]:
    now, rows = await records.now(db), await schedules.read_all(db, None)
    troubled = {each.queue for each in of_queues if each.severity != "notice"}
    found = (_of(row, deployment, now, row.queue in troubled) for row in rows if not row.paused)
    return [each for each in found if each]


def _of(row: ScheduleRow, deployment: Deployment, now: float, is_troubled: bool) -> Concern | None:
    late, alive = lateness(row, now), {each.id for each in deployment.workers}
    severity: Severity = "problem" if late > GRACE else "warning"
    text = f"Its tick is {span(late)} late." if late > LONG_WAIT else ""
    stop = reasons.unserved(row.queue, None, deployment)
    # Another program may read a queue that has no handler.
    is_expected = alive and row.queue in deployment.declared_queues and row.next_tick
    if text and alive and row.declared_by and row.declared_by not in alive:
        # A schedule that was removed from the code is kept for a while, in case of a rollback.
        remedy = "Start a worker that declares it, or call schedules.delete() if it is retired."
        text += " No running worker declares the schedule."
        return Concern("warning", "schedule", row.name, text, remedy)
    if stop and (text or is_troubled or (is_expected and stop.cause != "paused")):
        remedy = "Resume the queue." if stop.cause == "paused" else "Start or resume a worker."
        text = f"{text or 'Its jobs do not run.'} {stop.text}"
        return Concern(severity, "schedule", row.name, text, remedy)
    remedy = "Read the workers' logs for why it does not fire."
    return Concern(severity, "schedule", row.name, text, remedy) if text else None
