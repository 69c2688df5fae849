"""Counting each queue's jobs."""

from dataclasses import astuple, dataclass, replace
from operator import add
from typing import Any

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.sentinels import DIVERGED, PARENTS, PARKED
from skiplock.store import records

# A LIKE pattern that matches the origin of a dead letter.
LETTER = '%"queues":[%'


@dataclass(frozen=True, slots=True)
class QueueStats:
    """How many of a queue's jobs are in each live state, and how many failed jobs are kept.

    Attributes:
        name: The queue's name.
        paused: Whether the queue is paused.
        scheduled: Jobs that are due later, including those that wait for a retry.
        blocked: Jobs that wait for room under a limit, for their parent steps, for a worker that
            can run them, or as `parked` and `diverged` say.
        ready: Jobs that are due and wait to be claimed.
        running: Jobs that are claimed.
        failed: Failed jobs that are kept in history.
        dead_letters: How many of the waiting jobs are dead letters.
        oldest_wait: Seconds since the oldest job of the backlog was due or, with no backlog, the
            oldest dead letter.
        parked: How many of the blocked jobs are durable functions that wait for a signal or a join.
        diverged: How many of the blocked jobs are durable functions whose replay has differed.
        retrying: How many of the scheduled jobs wait for a retry.
        backlog: How many jobs are due and have not started. That is the ready and blocked jobs,
            without dead letters and those that wait for their parents, are parked or have diverged.
    """

    name: str
    paused: bool = False
    scheduled: int = 0
    blocked: int = 0
    ready: int = 0
    running: int = 0
    failed: int = 0
    dead_letters: int = 0
    oldest_wait: float = 0
    parked: int = 0
    diverged: int = 0
    retrying: int = 0
    backlog: int = 0

    @property
    def waiting(self) -> int:
        """How many jobs are scheduled, blocked or ready."""
        return self.scheduled + self.blocked + self.ready

    @property
    def is_behind(self) -> bool:
        """Whether a due job has waited for over five minutes.

        It is False for a paused queue, and for a queue whose only due jobs are dead letters.
        """
        return self.backlog > 0 and not self.paused and self.oldest_wait > 300

    def _plus(self, other: "QueueStats") -> "QueueStats":
        counts = map(add, astuple(self)[2:], astuple(other)[2:])
        wait = max((bool(each.backlog), each.oldest_wait) for each in (self, other))[1]
        return replace(
            QueueStats(self.name, self.paused or other.paused, *counts), oldest_wait=wait
        )


def is_not_parked(d: Dialect) -> str:
    """For a scheduled job `j` that has errors. A parked job has got past its earlier error."""
    return f"NOT EXISTS (SELECT 1 FROM {d.job_wait} AS w WHERE w.job = j.id AND w.claim = j.claim)"


async def read(db: StoreConnection, queue: str | None) -> list[QueueStats]:
    """Count the jobs of one queue, or of each queue that has settings, live jobs or failed jobs."""
    d = db.dialect
    only = "IS NOT NULL" if queue is None else "= :queue"
    kind = f"""CASE WHEN waits_for = '{PARENTS}' THEN 'step'
                    WHEN waits_for = '{PARKED}' THEN 'parked'
                    WHEN waits_for = '{DIVERGED}' THEN 'diverged'
                    WHEN origin LIKE :letter THEN 'dead_letters'
                    WHEN j.failures = 0 OR j.state <> 'scheduled' THEN 'plain'
                    WHEN {is_not_parked(d)} THEN 'retrying' ELSE 'plain' END"""
    rows = await db.execute(
        f"""SELECT queue, {records.live_state(d)}, {kind}, COUNT(*),
                   {d.epoch(d.now)} - {d.epoch("MIN(run_at)")}
            FROM {d.job} AS j WHERE queue {only} GROUP BY 1, 2, 3
            UNION ALL
            SELECT queue, 'failed', 'plain', COUNT(*), 0
            FROM {d.history} AS j {d.using("history_failed")}
            WHERE state = 'failed' AND queue {only} GROUP BY 1
            UNION ALL
            SELECT name, 'paused', 'plain', CASE WHEN {d.paused} THEN 1 ELSE 0 END, 0
            FROM {d.queue} WHERE name {only}""",
        {"queue": queue, "letter": LETTER},
    )
    found = {queue: QueueStats(queue)} if queue else {}
    for name, state, kind, count, wait in rows:
        part = _part(name, state, kind, int(count), float(wait or 0))
        found[name] = part._plus(found[name]) if name in found else part
    return [found[name] for name in sorted(found)]


def _part(queue: str, state: str, kind: str, count: int, wait: float) -> QueueStats:
    """The statistics of one queue's jobs that are alike in state and kind."""
    if state == "paused":
        return QueueStats(queue, paused=bool(count))
    counts: dict[str, Any] = {state: count}
    is_due = state in ("ready", "blocked")
    if is_due and kind in ("plain", "retrying"):
        counts |= {"backlog": count, "oldest_wait": wait}
    elif kind not in ("plain", "step") and state != "running":
        counts |= {kind: count, "oldest_wait": wait if is_due and kind == "dead_letters" else 0}
    return QueueStats(queue, **counts)
