"""`Monitor`: reads that stay cheap for any number of jobs and any number of viewers."""

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from skiplock.app import Skiplock
from skiplock.client.handle import Handle, job_id
from skiplock.client.limiter import Limiter
from skiplock.db.connection import Operation
from skiplock.errors import DatabaseError, JobNotFound, UsageError
from skiplock.model import validation
from skiplock.model.histogram import JobMetrics
from skiplock.model.manifest import TaskInfo
from skiplock.model.record import ENDED, Record
from skiplock.model.sentinels import MissingHandler, home_queue
from skiplock.model.serialization import ANY
from skiplock.model.workflows.inputs import LARGEST_INPUTS
from skiplock.monitor import limiters, listing, reasons, series, words
from skiplock.monitor.durable import parked, reading, signals, timeline
from skiplock.monitor.durable.reading import USUAL_RECORDS, RecordBounds
from skiplock.monitor.durable.timeline import Timeline
from skiplock.monitor.limiters import LimiterStatus
from skiplock.monitor.listing import Failures, Listing
from skiplock.monitor.making import Maker
from skiplock.monitor.memo import FRESH_FACTOR, Memo, Pending
from skiplock.monitor.query import Matching, Query, Texts
from skiplock.monitor.reasons import Reason
from skiplock.monitor.series import Point
from skiplock.monitor.shown import Censor, Shown
from skiplock.monitor.view import MonitorApp, MonitorClient
from skiplock.store import logs, polling, queues, records, tasks
from skiplock.store.limits import limiters as stored_limiters
from skiplock.store.metrics import queue_counts
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.queries import details
from skiplock.store.queries.filters import LAST_ID, values_of
from skiplock.store.queues import StoredSettings
from skiplock.store.source import Source
from skiplock.store.workers import WorkerStatus
from skiplock.store.workflows import step_inputs
from skiplock.store.workflows.read import WorkflowSummary, summaries

T = TypeVar("T")

# Seconds that a caller waits for a full scan, before it gets an older or partial answer.
READ_TIMEOUT = 0.1


@dataclass(frozen=True, slots=True)
class QueueStatus:
    stats: QueueStats
    settings: StoredSettings
    is_external: bool
    # How many live workers serve the queue.
    workers: int
    last_minute: JobMetrics
    # The ids of the jobs that workers list as running past their timeout.
    overdue: Sequence[int]
    first_diverged: int | None

    @property
    def due(self) -> int:
        return self.stats._backlog


@dataclass(frozen=True, slots=True)
class JobStatus:
    job: Shown
    reason: Reason | None
    timeline: Timeline


class Monitor:
    """Every method blocks, and any thread may call it. Answers may be a second or two old."""

    def __init__(
        self, app: Skiplock, *, secret: Collection[str] = (), writes: bool = False
    ) -> None:
        """With `writes`, store the queue counts, so that charts have data when no worker runs."""
        self._app = app
        self._secret = secret
        self._writes = writes
        self._lock = threading.Lock()
        self._view: tuple[object, MonitorApp] | None = None
        self._memo = Memo()

    @property
    def url(self) -> str:
        return self._app.url

    @property
    def jobs(self) -> MonitorApp:
        """The app, on the monitor's connections. Call `outdate` after you make a change."""
        with self._lock:
            # The test kit points an app at another database.
            if not self._view or self._view[0] is not self._app._database.dialect:
                self.close()
                self._view = self._app._database.dialect, MonitorApp(self._app)
            view = self._view[1]
        view.connect()
        return view

    @property
    def _client(self) -> MonitorClient:
        return self.jobs._database

    def close(self) -> None:
        if self._view:
            self.outdate()
            self._view[1].close()

    def outdate(self) -> None:
        self._memo.outdate()

    def shared(self, key: Hashable, read: Callable[[], T], timeout: float | None = None) -> T:
        """Share one read among concurrent callers. After `timeout`, this may raise `Pending`."""
        return self._memo.get(key, read, timeout)

    def _run(self, operation: Operation[..., T], *args: Hashable) -> T:
        return self.shared((operation, args), lambda: self._client.run(operation, *args))

    def now(self) -> float:
        """Return the time by the database's clock."""
        return self._client.run(records.now)

    def workers(self) -> list[WorkerStatus]:
        return self.shared("workers", lambda: self.jobs.workers())

    def tasks(self) -> list[TaskInfo]:
        return self._run(tasks.known)

    def external_queues(self) -> Collection[str]:
        """Return the names of the queues that have an external source."""
        return self._client.sources.external

    def _settings(self) -> dict[str, StoredSettings]:
        return self._run(queues.read_all)

    def queue_counts(self, timeout: float | None = READ_TIMEOUT) -> QueueCounts:
        """Count each queue's jobs. Counts of large tables may be old, unless `timeout` is None."""
        if timeout is None:
            return self._client.run(queue_counts.take)
        try:
            return self.shared("counts", self._count, timeout)
        except Pending:
            return self._run(queue_counts.latest)

    def _count(self) -> QueueCounts:
        client = self._client
        last = client.run(queue_counts.latest)
        if last.took > READ_TIMEOUT and self.now() - (last.at or 0) < FRESH_FACTOR * last.took:
            return last
        counted = client.run(queue_counts.take)
        if self._writes:
            with suppress(DatabaseError):  # Such as on a standby, or for a role that only reads.
                client.run(queue_counts.save, counted)
        return counted

    def queues(self, counted: QueueCounts) -> list[QueueStatus]:
        """Return the queues that have jobs, settings, a worker or activity in the last minute."""
        settings, workers, recent = self._settings(), self.workers(), self._run(series.recent)
        stats = {each.name: each for each in counted.queues}
        served = [name for worker in workers for name in worker.queues]
        overdue = [job for worker in workers for job in worker.jobs if job.overdue]
        external, any_diverged = self.external_queues(), any(q.diverged for q in counted.queues)
        diverged = self._run(parked.first_diverged) if any_diverged else {}
        return [
            QueueStatus(
                replace(stats.get(name) or QueueStats(name), paused=stored.paused),
                stored,
                name in external,
                served.count(home_queue(name)),
                recent.get(name) or JobMetrics(),
                [job.id for job in overdue if job.queue == name],
                diverged.get(name),
            )
            for name in sorted({*stats, *settings, *served, *recent})
            for stored in [settings.get(name, StoredSettings())]
        ]

    def pause_queue(self, name: str, seconds: float | None) -> tuple[str, float]:
        """Return a report, and when the pause ends. An earlier pause may last longer."""
        self.jobs.queue(name).pause(seconds)
        until = limiters.paused_until(self._client.run(queues.read, [name])[name])
        return words.paused(name, seconds, until, self.now()), until

    def limiters(self, name: str | None = None) -> list[LimiterStatus]:
        """Return one limiter, known or not, or all that are stored. This reads every key in use."""
        return self._run(limiters.read, validation.optional(validation.name)("limiter", name))

    def limiter_settings(self) -> dict[str, StoredSettings]:
        return self._run(stored_limiters.read, None)

    def _limiter(self, name: str) -> Limiter:
        return Limiter(validation.name("limiter", name), {}, lambda: self._client)

    def pause_limiter(self, name: str, key: str | None, seconds: float | None) -> tuple[str, float]:
        """Return a report, and when the pause ends. An earlier pause may last longer."""
        key = validation.optional(validation.key)("key", key)
        self._limiter(name).pause(seconds, key=key)
        until = self._client.run(limiters.pause_of, name, key)
        subject = f"the {words.limiter_key(name, key)}"
        return words.paused(subject, seconds, until, self.now()), until

    def resume_limiter(self, name: str, key: str | None) -> tuple[str, float]:
        """Return a report, and when the whole limiter's pause ends, which outlasts a key's."""
        self._limiter(name).resume(key=key)
        message = f"Resumed the {words.limiter_key(name, key)}."
        if until := self._client.run(limiters.pause_of, name, None):
            message += f" The whole limiter is still paused {words.pause_end(until, self.now())}."
        return message, until

    def series(self, period: str, queue: str | None = None) -> list[Point]:
        validation.one_of(*series.PERIODS)("period", period)
        return self._run(series.points, period, queue)

    def _censor(self) -> Censor:
        return Censor(self._secret, self._settings(), self.tasks(), self._client.task_policies)

    def where(self, query: Query) -> Matching:
        """Return the jobs that match, to count or change them."""
        return Matching(self._client, query, self._censor())

    def page(
        self,
        query: Query,
        cursor: str | None = None,
        *,
        count: int = 50,
        seconds: float = 0.1,
        newest: bool = False,
    ) -> Listing:
        """Return as much of a page as is found in about `seconds`. The read is not shared."""
        return listing.page(self.where(query), cursor, count, seconds, newest)

    def _find(self, id: int, source: str | None) -> tuple[Record, Source, Censor]:
        client, matching = self._client, self.where(Query(ids=(job_id("id", id),), source=source))
        [store], censor = matching.places().values(), matching.censor
        if not (record := client.run(store.viewed(records.get), id)):
            raise JobNotFound(
                f"There is no job {id}{f' in {source}' if source else ''}. It was never enqueued, "
                "or it was deleted, or its retention has run out."
            )
        return record, store, censor

    def job(
        self,
        id: int,
        source: str | None = None,
        *,
        whole: bool = False,
        most_records: int = USUAL_RECORDS,
    ) -> JobStatus:
        """Return a job, why it is not running and what it has done. The read is not shared."""
        client, (record, store, censor) = self._client, self._find(id, source)
        client.run(details.attach, store, [record])
        if record.state == "blocked" and record.claim and step_inputs.has_inputs(record):
            # The records of a parked step may repeat secrets from its inputs.
            client.run(step_inputs.attach, [record], LARGEST_INPUTS)
        bounds = RecordBounds.whole(most_records) if whole else RecordBounds(most_records)
        stored = client.run(reading.read, record, bounds)
        done = timeline.show(censor, record, stored, bounds, whole=whole)
        shown = censor.show(record, source, client.run(logs.read, store.place, record), whole=whole)
        settings = censor.queues.get(home_queue(record.queue), StoredSettings())
        reason = client.run(
            reasons.explain, store, record, settings, self.workers(), shown.limiters, done
        )
        return JobStatus(shown, reason, done)

    def send_signal(self, name: str, key: str, text: str) -> bool:
        """Send JSON as a signal. Return whether it was checked against the signal's type."""
        return signals.send(self.jobs, name, key, text)

    def signal_job(
        self,
        id: int,
        text: str,
        *,
        name: str | None = None,
        slot: int | None = None,
        claim: int | None = None,
    ) -> tuple[str, bool]:
        """Send the signal that a job waits for. Return its name, and whether `text` was checked.

        A `slot` and a `claim` from a `Timeline` choose the very wait that the user saw.
        """
        record, _, _ = self._find(id, None)
        waits = self._client.run(reading.waits_of, record)
        # The job is read again, so that the waits cannot be those of a later claim.
        if claim is not None and claim != self._find(id, None)[0].claim:
            raise UsageError(
                f"Job {id} has run again since, so nothing was sent. Look at it again."
            )
        wait = signals.chosen(record, waits, name, slot)
        return signals.name_of(wait.title), signals.send_to(self.jobs, record, wait, text)

    def resolve(self, id: int, use: str, title: str | None = None) -> str:
        """Resolve a job's divergence, unless it has another `title`. Return a report."""
        record, _, _ = self._find(id, None)
        waits = self._client.run(reading.waits_of, record)
        if title and any(wait.kind == "divergence" and wait.title != title for wait in waits):
            raise UsageError(f"Job {id} has since diverged at another call. Look at it again.")
        if not Handle[Any](self._client, id, ANY).resolve(use):  # type: ignore[arg-type]
            raise UsageError(f"Job {id} is {record.state}, and has no divergence to resolve.")
        return f"Job {id} goes on with the {use} call."

    def failures(self, queue: Texts = None, timeout: float | None = READ_TIMEOUT) -> Failures:
        def read(most: int | None = None) -> Failures:
            return listing.grouped(self._client, self._censor(), values_of(queue), most)

        try:
            return self.shared(("failures", queue), read, timeout)
        except Pending:
            return self.shared(("some failures", queue), lambda: read(1_000))

    def set_aside(self) -> list[MissingHandler]:
        return list(self._run(polling.blocked_on).values())

    def workflows(self, state: Texts, before: int | None, count: int) -> list[WorkflowSummary]:
        """Return workflows, newest first. The read is not shared."""
        check = validation.one_of("running", *sorted(ENDED))
        states = {check("state", each) for each in values_of(state)}
        found = {
            summary.id: summary
            for each in states or [None]
            for summary in self._client.run(summaries, each, before or LAST_ID, count)
        }
        return [found[id] for id in sorted(found, reverse=True)[:count]]

    def maker(self, task: str | None, queue: str | None, **options: Any) -> Maker:
        """Return a function from JSON to a call. Enqueue its calls through `self.jobs`."""
        return Maker(self.jobs, self.tasks(), task, queue, options)
