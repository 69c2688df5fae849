"""What is wrong with the workers themselves."""

from skiplock.db.connection import StoreConnection
from skiplock.model.sentinels import FETCHED, FORWARDED
from skiplock.monitor.diagnosis.concern import Concern, Severity
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.words import counted, listed
from skiplock.store.queries import diagnosis


async def concerns(db: StoreConnection, deployment: Deployment) -> list[Concern]:
    found, workers = [], deployment.workers
    jobs, dead = await diagnosis.orphans(db, (FETCHED, FORWARDED))
    held = f"{counted(jobs, 'job')} held by {counted(dead, 'dead worker')}"
    if jobs and workers:
        remedy = "If they are still there in a minute, read the live workers' logs."
        found.append(Concern("warning", "orphans", None, f"{held}, and due to be rescued.", remedy))
    elif jobs:
        text = f"{held}, with no worker to rescue them."
        found.append(Concern("problem", "orphans", None, text, "Start any worker."))
    if paused := [each.name for each in workers if each.paused]:
        severity: Severity = "warning" if len(paused) == len(workers) else "notice"
        text = f"{len(paused):,} of {counted(len(workers), 'worker')} paused: {listed(paused)}."
        remedy = "Resume them with `skiplock workers resume`."
        found.append(Concern(severity, "workers_paused", None, text, remedy))
    if conflicts := deployment.fleet.conflicts():
        names = listed([f"{name} ({' and '.join(places)})" for name, places in conflicts.items()])
        text = f"Running workers give one name to different code: {names}."
        remedy = "Unless a deploy is moving the task, rename one, or give each app its own schema."
        found.append(Concern("warning", "name_conflict", None, text, remedy))
    return found
