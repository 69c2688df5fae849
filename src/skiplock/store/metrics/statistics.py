"""Counting each queue's jobs."""

from collections import Counter, defaultdict
from dataclasses import astuple, dataclass, replace
from operator import add

from skiplock.db.connection import StoreConnection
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
        parked: How many of the blocked jobs are durable functions that wait for a signal or a join.
        diverged: How many of the blocked jobs are durable functions whose replay has differed.
        oldest_wait: Seconds since the oldest ready or blocked job was due. A job is not due while
            it waits for its parents, is parked or has diverged.
    """

    name: str
    paused: bool = False
    scheduled: int = 0
    blocked: int = 0
    ready: int = 0
    running: int = 0
    failed: int = 0
    dead_letters: int = 0
    parked: int = 0
    diverged: int = 0
    oldest_wait: float = 0

    @property
    def waiting(self) -> int:
        """How many jobs are scheduled, blocked or ready."""
        return self.scheduled + self.blocked + self.ready

    @property
    def is_behind(self) -> bool:
        """Whether a due job has waited for over five minutes.

        It is False for a paused queue, and for a queue whose only due jobs are dead letters.
        """
        return self._backlog > self.dead_letters and not self.paused and self.oldest_wait > 300

    @property
    def _backlog(self) -> int:
        return self.ready + self.blocked - self.parked - self.diverged

    def _plus(self, other: "QueueStats") -> "QueueStats":
        counts = map(add, astuple(self)[2:-1], astuple(other)[2:-1])
        wait = max(self.oldest_wait, other.oldest_wait)
        return replace(QueueStats(self.name, self.paused, *counts), oldest_wait=wait)


async def read(db: StoreConnection, queue: str | None) -> list[QueueStats]:
    """Count the jobs of one queue, or of each queue that has settings, live jobs or failed jobs."""
    d = db.dialect
    only = "IS NOT NULL" if queue is None else "= :queue"
    not_due = f"waits_for IN ('{PARENTS}', '{PARKED}', '{DIVERGED}')"
    due = f"CASE WHEN {not_due} THEN NULL ELSE run_at END"
    rows = await db.execute(
        f"""SELECT queue, {records.live_state(d)}, COUNT(*),
                   {d.epoch(d.now)} - {d.epoch(f"MIN({due})")},
                   COUNT(CASE WHEN origin LIKE :letter THEN 1 END),
                   COUNT(CASE WHEN waits_for = '{PARKED}' THEN 1 END),
                   COUNT(CASE WHEN waits_for = '{DIVERGED}' THEN 1 END)
            FROM {d.job} AS j WHERE queue {only} GROUP BY 1, 2
            UNION ALL
            SELECT queue, 'failed', COUNT(*), 0, 0, 0, 0
            FROM {d.history} AS j {d.using("history_failed")}
            WHERE state = 'failed' AND queue {only} GROUP BY 1
            UNION ALL
            SELECT name, 'paused', CASE WHEN {d.paused} THEN 1 ELSE 0 END, 0, 0, 0, 0
            FROM {d.queue} WHERE name {only}""",
        {"queue": queue, "letter": LETTER},
    )
    counts: dict[str, Counter[str]] = defaultdict(Counter, {queue: Counter()} if queue else {})
    waits: dict[str, float] = defaultdict(float)
    for name, state, count, wait, letters, parked, diverged in rows:
        counts[name].update({state: int(count), "parked": int(parked), "diverged": int(diverged)})
        counts[name]["dead_letters"] += int(letters) * (state != "running")
        if state in ("ready", "blocked"):
            waits[name] = max(waits[name], float(wait or 0))
    return [
        QueueStats(name, bool(each.pop("paused", 0)), **each, oldest_wait=waits[name])
        for name, each in sorted(counts.items())
    ]
