"""Why jobs are not running. The board, the commands and the doctor all show these answers."""

from skiplock.db.connection import StoreConnection
from skiplock.monitor.diagnosis import queues, schedules, workers
from skiplock.monitor.diagnosis.concern import SEVERITIES, Concern
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.shown import Censor
from skiplock.store.metrics.queue_counts import QueueCounts

__all__ = ["Concern", "diagnose"]


async def diagnose(
    db: StoreConnection, deployment: Deployment, censor: Censor, counts: QueueCounts
) -> list[Concern]:
    """Return the most serious concerns first. This only reads, and scans no table of jobs."""
    found = await queues.concerns(db, deployment, censor, counts.queues)
    found += await workers.concerns(db, deployment)
    found += await schedules.concerns(db, deployment, found)
    return sorted(found, key=lambda each: SEVERITIES.index(each.severity))
