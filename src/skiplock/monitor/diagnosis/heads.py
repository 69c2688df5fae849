"""Finds the jobs at the front of a queue, whose reasons for waiting are those of the queue."""

from skiplock.db.connection import StoreConnection
from skiplock.model.record import Origin
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.diagnosis.reasons import Reason, why_due_job_waits
from skiplock.monitor.listing import LARGEST_LISTED
from skiplock.monitor.shown import KEYLESS, Censor
from skiplock.store import polling, records
from skiplock.store.limits import groups
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.queries import pagination
from skiplock.store.queries.filters import JobQuery
from skiplock.store.source import STORE, Source

MOST_GROUPS = 3
# Dead letters may come before the first job of the backlog.
MOST_READY = 10
SEARCH_SECONDS = 0.02


async def explain(
    db: StoreConnection, source: Source, stats: QueueStats, deployment: Deployment, censor: Censor
) -> list[tuple[int, Reason]]:
    """The first ready job and the first jobs of a few blocked groups, each with its reason."""
    ready: list[int] = []
    blocked: list[int] = []
    if stats.ready:
        wanted = JobQuery(KEYLESS, frozenset(["ready"]), queue=stats.name)
        asked = wanted, MOST_READY, SEARCH_SECONDS, source is STORE
        ready = (await source.viewed(pagination.next_up)(db, *asked)).ids
    if stats.blocked and source is STORE:
        # A group that waits behind a failed job may be one among many that go on.
        for names in (list(await groups.held_up(db, stats.name)), None):
            blocked += await groups.first_blocked(db, stats.name, names, MOST_GROUPS)
    if not (ready or blocked):
        return []
    found = await source.viewed(records.get_many)(db, [*{*ready, *blocked}], LARGEST_LISTED)
    due = {
        job.id: job
        for job in found
        if job.state in ("ready", "blocked") and not Origin.load(job.origin).queues
    }
    explained = []
    for id in dict.fromkeys([id for id in ready if id in due][:1] + blocked):
        if job := due.get(id):
            waits_for, _ = await source.viewed(polling.standing_of)(db, id)
            if waits_for or job.state == "ready":  # Otherwise it has just been released.
                uses = censor.show(job).limiters
                explained.append(
                    (id, await why_due_job_waits(db, job, waits_for, deployment, uses))
                )
    return explained
