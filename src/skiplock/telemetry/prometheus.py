"""Prometheus metrics. They are computed at each scrape, from counts that are always kept."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from skiplock.app import Skiplock
from skiplock.errors import DatabaseError, MissingExtra
from skiplock.events import WorkerStarted
from skiplock.model.histogram import EDGES, OUTCOMES
from skiplock.model.sentinels import home_queue
from skiplock.monitor import Monitor
from skiplock.store.metrics.limiter_use import LimiterStats
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.workers import WorkerStatus
from skiplock.worker import Worker
from skiplock.worker.reporting.health import Health

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.registry import Collector
except ImportError:
    raise MissingExtra("Exporting metrics", "prometheus") from None

__all__ = ["register_queues", "register_workers"]

_BOUNDS = (*(str(float(edge)) for edge in EDGES), "+Inf")
_STATES = "scheduled", "blocked", "ready", "running", "failed"


def register_workers(jobs: Skiplock, registry: CollectorRegistry = REGISTRY) -> Collector:
    """Export the metrics of the workers that an app starts in this process from now on.

    Each process reports only its own work, so sum these metrics across processes.

    Args:
        jobs: The app.
        registry: The Prometheus registry. Defaults to the global registry.

    Returns:
        The collector, which `registry.unregister` takes.

    Raises:
        ValueError: The registry already has these metrics.
    """
    workers = _WorkerSet()
    collector = _Collector(lambda: _of_workers(workers.health()), _of_workers(Health()))
    registry.register(collector)
    jobs.on(WorkerStarted, workers.add)
    return collector


def register_queues(jobs: Skiplock, registry: CollectorRegistry = REGISTRY) -> Collector:
    """Export the state of every queue and limiter in an app's database.

    Every process reports the same values, so take the `max` of these metrics, not the `sum`. If the
    database cannot be read, `skiplock_database_up` is 0.

    Args:
        jobs: The app.
        registry: The Prometheus registry. Defaults to the global registry.

    Returns:
        The collector, which `registry.unregister` takes.

    Raises:
        ValueError: The registry already has these metrics.
    """
    monitor = Monitor(jobs)
    collector = _Collector(lambda: _of_database(monitor), _of_no_database())
    registry.register(collector)
    return collector


def exposition(monitor: Monitor, accept: str = "") -> tuple[bytes, str]:
    """The body and the content type of a response with the queues' metrics. It may block."""
    return _encoded(_of_database(monitor), accept)


def worker_exposition(health: Health, accept: str) -> tuple[bytes, str]:
    """For `--listen`: the worker's metrics, and the other metrics of the default registry."""
    ours = {metric.name: metric for metric in _of_workers(health)}
    theirs = [metric for metric in REGISTRY.collect() if metric.name not in ours]
    return _encoded([*ours.values(), *theirs], accept)


def _encoded(metrics: Iterable[Metric], accept: str) -> tuple[bytes, str]:
    encode, content_type = choose_encoder(accept)
    return encode(_Collector(lambda: metrics, ())), content_type


class _Collector(Collector):
    def __init__(self, read: Callable[[], Iterable[Metric]], blank: Iterable[Metric]) -> None:
        self._read = read
        self._blank = list(blank)

    def collect(self) -> Iterable[Metric]:
        return self._read()

    def describe(self) -> Iterable[Metric]:
        """Without this, registering would collect, and so connect at import."""
        return self._blank


class _WorkerSet:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._past = Health()

    def add(self, event: WorkerStarted) -> None:
        with self._lock:
            self._forget_stopped()
            self._workers.append(event.worker)

    def health(self) -> Health:
        with self._lock:
            self._forget_stopped()
            return Health.of_all([worker.health() for worker in self._workers], self._past)

    def _forget_stopped(self) -> None:
        for worker in [each for each in self._workers if each.wait(0)]:
            self._workers.remove(worker)
            self._past = Health.of_all([worker.health()], self._past)


def _of_workers(health: Health) -> Iterator[Metric]:
    for name, meaning, value in (
        ("live", "0 if a worker has stalled.", not health.stalled),
        ("ready", "1 if it is started, has a heartbeat and is not stopping.", health.ready),
        ("slots", "The most jobs or batches that can run at a time.", health.slots),
        ("slots_used", "The jobs or batches that are running.", health.slots_used),
        ("hung_handlers", "Handlers that are a lease past their timeout.", health.hung),
    ):
        yield GaugeMetricFamily(f"skiplock_worker_{name}", meaning, value)
    by = ["queue", "task"]
    attempts = CounterMetricFamily(
        "skiplock_attempts", "Attempts that have ended.", labels=[*by, "outcome"]
    )
    waits = HistogramMetricFamily(
        "skiplock_wait_seconds", "From when a job was due until it was claimed.", labels=by
    )
    runs = HistogramMetricFamily("skiplock_run_seconds", "How long a handler ran.", labels=by)
    for (queue, task), metrics in health.metrics:
        labels = [queue, task or ""]
        for outcome in OUTCOMES:
            attempts.add_metric([*labels, outcome], getattr(metrics, outcome))
        waits.add_metric(labels, _buckets(metrics.waits), metrics.wait_sum)
        runs.add_metric(labels, _buckets(metrics.runs), metrics.run_sum)
    yield from (attempts, waits, runs)


def _buckets(bins: Sequence[int]) -> list[tuple[str, float]]:
    return list(zip(_BOUNDS, accumulate(bins), strict=True))


def _of_database(monitor: Monitor) -> list[Metric]:
    try:
        queues = _of_queues(monitor.queue_counts(), monitor.workers(), up=True)
        limiters = _of_limiters([each.stats for each in monitor.limiters()])
        return [*queues, *limiters, _of_schedules(monitor.schedule_lateness())]
    except DatabaseError:  # Otherwise an outage would fail the registry's other metrics too.
        return _of_no_database()


def _of_no_database() -> list[Metric]:
    return [*_of_queues(QueueCounts(), [], up=False), *_of_limiters([]), _of_schedules({})]


def _of_schedules(lateness: Mapping[str, float]) -> Metric:
    meaning = "How long a tick has been due without being fired."
    gauge = GaugeMetricFamily("skiplock_schedule_late_seconds", meaning, labels=["schedule"])
    for name, seconds in lateness.items():
        gauge.add_metric([name], seconds)
    return gauge


def _of_limiters(limiters: Sequence[LimiterStats]) -> Iterator[Metric]:
    """There is no label for the key, since keys are users' text and have no bound."""
    for name, attribute, meaning in (
        ("running", "running", "Claimed jobs that use the limiter."),
        ("rate_used", "used", "The cost of the jobs that started within the rate's period."),
        ("utilization", "utilization", "The part of its limits that the busiest key uses."),
        ("keys", "key_count", "Keys that are in use or paused."),
        ("paused", "paused", "1 if the whole limiter is paused."),
    ):
        gauge = GaugeMetricFamily(f"skiplock_limiter_{name}", meaning, labels=["limiter"])
        for each in limiters:
            gauge.add_metric([each.name], getattr(each, attribute))
        yield gauge


def _of_queues(
    counts: QueueCounts, workers: Sequence[WorkerStatus], *, up: bool
) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"skiplock_{name}", meaning, labels=labels)

    yield GaugeMetricFamily("skiplock_database_up", "1 if the queues could be read.", up)
    counted = gauge("queue_counted_timestamp_seconds", "When the jobs were counted.")
    jobs = gauge("queue_jobs", "Jobs in each state.", "queue", "state")
    backlog = gauge("queue_backlog", "Jobs that are due and have not started.", "queue")
    dead_letters = gauge("queue_dead_letters", "The waiting jobs that are dead letters.", "queue")
    parked = gauge("queue_parked", "The blocked jobs that wait for a signal or a join.", "queue")
    diverged = gauge("queue_diverged", "The blocked jobs whose replay has differed.", "queue")
    wait = gauge("queue_oldest_wait_seconds", "The longest that a due job has waited.", "queue")
    paused = gauge("queue_paused", "1 if the queue is paused.", "queue")
    worker_count = gauge("queue_workers", "Live workers that serve the queue.", "queue")
    serving = Counter(name for worker in workers for name in worker.queues)
    queues = {}
    if counts.at is not None:
        counted.add_metric([], counts.at)
        # An emptied queue reports zero instead of disappearing.
        queues = {name: QueueStats(name) for name in serving} | {q.name: q for q in counts.queues}
    for queue in queues.values():
        for state in _STATES:
            jobs.add_metric([queue.name, state], getattr(queue, state))
        backlog.add_metric([queue.name], queue.backlog)
        dead_letters.add_metric([queue.name], queue.dead_letters)
        parked.add_metric([queue.name], queue.parked)
        diverged.add_metric([queue.name], queue.diverged)
        wait.add_metric([queue.name], queue.oldest_wait)
        paused.add_metric([queue.name], queue.paused)
    for name in {**queues, **serving}:
        worker_count.add_metric([name], serving[home_queue(name)])
    yield from (counted, jobs, backlog, dead_letters, parked, diverged, wait, paused, worker_count)
