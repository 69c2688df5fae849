"""Counting outcomes, and writing what the board and the command line show of the fleet."""

import random
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby
from operator import attrgetter
from time import monotonic

from skiplock.db.connection import StoreConnection
from skiplock.db.database import Database
from skiplock.errors import ConnectionLost
from skiplock.model.histogram import OUTCOMES, JobMetrics, MetricsByTask
from skiplock.store import records
from skiplock.store.metrics import queue_counts, rollups
from skiplock.store.metrics.rollups import SHORTEST
from skiplock.store.settle import Claims
from skiplock.tasks.definition import Definition
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.outcome_log import outcome_name
from skiplock.worker.threads import Repeater

# Seconds over which workers spread their checks of whether the queues need counting.
SPREAD = 2
WARN_EVERY = 3600
SAMPLED = 32


class MetricsRecorder:
    def __init__(self, database: Database, counting: Database) -> None:
        self._database, self._counting = database, counting
        self._lock = threading.Lock()
        self._totals: MetricsByTask = defaultdict(JobMetrics)
        self._written: dict[str, JobMetrics] = defaultdict(JobMetrics)
        self._warn_at: dict[str, float] = {}
        self.repeater = Repeater("recording statistics", self._step)

    def totals(self) -> MetricsByTask:
        with self._lock:
            return {key: JobMetrics.of(metrics.row()) for key, metrics in self._totals.items()}

    def settled(self, executions: Sequence[Execution], lost: Claims, all_completed: bool) -> None:
        kinds: dict[tuple[str, Definition], list[Execution]] = defaultdict(list)
        for claim, of_claim in groupby(executions, attrgetter("claim")):
            for definition, alike in groupby(of_claim, attrgetter("definition")):
                kinds[claim.queue.home, definition] += alike
        with self._lock:
            for (queue, definition), kind in kinds.items():
                metrics = self._totals[queue, getattr(definition, "name", None)]
                plain = all_completed and not definition.batch_size
                (_count_plain if plain and len(kind) > SAMPLED else _count)(metrics, kind, lost)

    def _step(self) -> None:
        finishing = self.repeater.finishing
        if not finishing.is_set():
            # Periods are the database's, so that every worker's are the same.
            finishing.wait(SHORTEST - self._database.run_once(records.now) % SHORTEST)
        self._write(late_by=0 if finishing.is_set() else SHORTEST / 2)
        # Not all at once, or each would find that nobody has counted yet.
        if not finishing.wait(random.uniform(0.1, SPREAD)):
            self._count_queues()

    def _count_queues(self) -> None:
        if not self._database.run_once(queue_counts.claim_turn):
            return
        # This reads every job, so it must not take a connection that a claim may need.
        with closing(self._counting):
            counted = self._counting.run_once(_take_and_save)
        for stats in counted.queues:
            if stats.is_behind and monotonic() >= self._warn_at.get(stats.name, 0):
                self._warn_at[stats.name] = monotonic() + WARN_EVERY
                behind = stats.name, stats.backlog, stats.oldest_wait
                log.warning("The queue %r is behind: %d job(s) wait, one for %.0f s.", *behind)

    def _write(self, *, late_by: float) -> None:
        totals: dict[str, JobMetrics] = defaultdict(JobMetrics)
        for (queue, _), metrics in self.totals().items():
            totals[queue] += metrics
        written = self._written
        if added := {name: m - written[name] for name, m in totals.items() if m != written[name]}:
            at = self._database.run_once(records.now) - late_by
            try:
                self._database.run(rollups.add, at, added)
            except ConnectionLost:
                self._written = totals  # It may be stored, and a gap is better than a double count.
                raise
            self._written = totals


async def _take_and_save(db: StoreConnection) -> queue_counts.QueueCounts:
    counted = await queue_counts.take(db)
    await queue_counts.save(db, counted)
    return counted


def _waits(executions: list[Execution]) -> list[float]:
    return [(r.started_at or r.run_at) - r.run_at for e in executions if e.began for r in e.records]


def _count(metrics: JobMetrics, executions: list[Execution], lost: Claims) -> None:
    outcomes = [each for e in executions for each in e.outcomes]
    if lost:
        outcomes = [each for each in outcomes if (each.id, each.claim) not in lost]
    others = [outcome_name(each) for each in outcomes if each.state != "completed"]
    metrics.completed += len(outcomes) - len(others)
    for name in OUTCOMES[1:] if others else ():
        setattr(metrics, name, getattr(metrics, name) + others.count(name))
    metrics.time(_waits(executions), [e.took for e in executions if e.took])


def _count_plain(metrics: JobMetrics, executions: list[Execution], lost: Claims) -> None:
    """A faster `_count`. The jobs of one write have waited about as long, so waits are sampled."""
    metrics.completed += len(executions)
    step = len(executions) // SAMPLED
    whole = step * SAMPLED
    metrics.time(_waits(executions[:whole:step]), (), each_for=step)
    metrics.time(_waits(executions[whole:]), [e.took for e in executions if e.took])
