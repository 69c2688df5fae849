"""`Monitor`: reads that stay cheap for any number of jobs and any number of viewers."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from skiplock.app import Skiplock
from skiplock.client.handle import job_id
from skiplock.db.connection import Operation
from skiplock.errors import DatabaseError, JobNotFound, SkiplockError
from skiplock.model import validation
from skiplock.model.durable.waits import Wait
from skiplock.model.histogram import JobMetrics
from skiplock.model.manifest import TaskInfo
from skiplock.model.record import ENDED, Record
from skiplock.model.redaction import Secrets
from skiplock.model.sentinels import home_queue
from skiplock.model.workflows.inputs import LARGEST_INPUTS
from skiplock.monitor import limiters, listing, series
from skiplock.monitor.diagnosis import Concern, deployment, diagnose, reasons
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.diagnosis.reasons import Reason
from skiplock.monitor.diagnosis.schedules import lateness
from skiplock.monitor.durable import reading, timeline
from skiplock.monitor.durable.reading import USUAL_RECORDS, RecordBounds
from skiplock.monitor.durable.timeline import Timeline
from skiplock.monitor.limiters import LimiterStatus
from skiplock.monitor.listing import Failure, Failures, Listing
from skiplock.monitor.making import Maker
from skiplock.monitor.memo import FRESH_FACTOR, Memo, Pending
from skiplock.monitor.query import Matching, Query, Texts
from skiplock.monitor.series import Point
from skiplock.monitor.shown import Censor, Shown
from skiplock.monitor.view import MonitorApp, MonitorClient
from skiplock.store import activity, logs, records, schedules
from skiplock.store.activity import ActivityEntry
from skiplock.store.limits import limiters as stored_limiters
from skiplock.store.metrics import queue_counts
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.queries import details, letters
from skiplock.store.queries.filters import LAST_ID, values_of
from skiplock.store.queues import StoredSettings
from skiplock.store.source import STORE, Source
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
    # How many jobs workers list as running past their timeout.
    overdue: int


@dataclass(frozen=True, slots=True)
class JobStatus:
    job: Shown
    reason: Reason | None
    timeline: Timeline
    # The id of its dead letter, if that is still there.
    letter: int | None
    rescues: Sequence[ActivityEntry]


class NotFound(SkiplockError, LookupError):
    """A user has named a queue, a limiter or a worker that does not exist."""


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

    def wait_for_reads(self) -> None:
        """A read that continues in the background after `close` would open a new connection."""
        self._memo.wait()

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

    def deployment(self) -> Deployment:
        return self._run(deployment.read)

    def workers(self) -> Sequence[WorkerStatus]:
        return self.deployment().workers

    def tasks(self) -> Sequence[TaskInfo]:
        return self.deployment().published

    def external_queues(self) -> Collection[str]:
        """Return the names of the queues that have an external source."""
        return self._client.sources.external

    def _settings(self) -> Mapping[str, StoredSettings]:
        return self.deployment().settings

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
        """Return the queues that are declared, or have jobs, settings, workers or activity."""
        settings, workers, recent = self._settings(), self.workers(), self._run(series.recent)
        stats = {each.name: each for each in counted.queues}
        served = [name for worker in workers for name in worker.queues]
        overdue = [job for worker in workers for job in worker.jobs if job.overdue]
        external, declared = self.external_queues(), self.deployment().declared_queues
        return [
            QueueStatus(
                replace(stats.get(name) or QueueStats(name), paused=stored.paused),
                stored,
                name in external,
                served.count(home_queue(name)),
                recent.get(name) or JobMetrics(),
                sum(job.queue == name for job in overdue),
            )
            for name in sorted({*stats, *settings, *served, *recent, *declared})
            for stored in [settings.get(name, StoredSettings())]
        ]

    def concerns(self, timeout: float | None = READ_TIMEOUT) -> list[Concern]:
        """Return what needs attention. After `timeout`, this may raise `Pending`."""

        def read() -> list[Concern]:
            counts = self.queue_counts(timeout and READ_TIMEOUT / 2)
            if counts.at is None:
                counts = self.shared("counts", self._count)
            return self._client.run(diagnose, self.deployment(), self._censor(), counts)

        return self.shared("concerns", read, timeout)

    def check_queue(self, name: str) -> None:
        """Refuse an unknown name, since a typo would change an unused queue and seem to succeed."""
        known = {each.stats.name for each in self.queues(QueueCounts())}
        if name not in known:  # Only now is it worth reading the jobs.
            known |= {each.name for each in self.queue_counts().queues}
        if name not in known and not self.page(Query(queue=name), count=1).jobs:
            raise NotFound(f"There is no queue {name!r}.{validation.did_you_mean(name, known)}")

    def check_limiter(self, name: str) -> None:
        known = {*self.limiter_settings(), *(n for task in self.tasks() for n in task.limiters)}
        if name not in known:
            raise NotFound(f"There is no limiter {name!r}.{validation.did_you_mean(name, known)}")

    def limiters(self, name: str | None = None) -> list[LimiterStatus]:
        """Return one limiter, known or not, or all that are stored. This reads every key in use."""
        return self._run(limiters.read, validation.optional(validation.name)("limiter", name))

    def limiter_settings(self) -> dict[str, StoredSettings]:
        return self._run(stored_limiters.read, None)

    def schedule_lateness(self) -> dict[str, float]:
        now = self.now()
        return {row.name: lateness(row, now) for row in self._run(schedules.read_all, None)}

    def activity(self, before: float | None, count: int) -> list[ActivityEntry]:
        """Return the newest entries of the activity log. The read is not shared."""
        return self._client.run(activity.read, before or 1e18, count)

    def series(self, period: str, queue: str | None = None) -> list[Point]:
        validation.one_of(*series.PERIODS)("period", period)
        return self._run(series.points, period, queue)

    def _censor(self) -> Censor:
        return Censor(self._secret, self._settings(), self.tasks(), self._client.task_policies)

    def secrets_for(self, queue: str, task: str | None) -> Secrets:
        """Return what masks text about a job that is not stored yet."""
        return Secrets({*self._secret, *self._censor().marks(queue, task, None)})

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
        reason = client.run(reasons.explain, store, record, self.deployment(), shown.limiters, done)
        may_be_rescued = record.claim and not record.is_message
        rescues = client.run(activity.rescues_of, id, record.created_at) if may_be_rescued else []
        return JobStatus(shown, reason, done, self.letter_of(shown), rescues)

    def waits_of(self, id: int) -> tuple[Record, list[Wait]]:
        record, _, _ = self._find(id, None)
        return record, self._client.run(reading.waits_of, record)

    def letter_of(self, job: Shown) -> int | None:
        """Return the id of a failed job's dead letter, if the letter is still there."""
        if not (queue := job.dead_letter):
            return None
        first, (source, only_ready) = job.original or job, self._holder(queue)
        return self._client.run(
            source.viewed(letters.find), queue, first.queue, first.id, only_ready
        )

    def letter_origins(self, queue: str, timeout: float | None = None) -> dict[str, int]:
        """Count a queue's dead letters by the queue that they failed in."""
        source, only_ready = self._holder(queue)
        read = partial(self._client.run, source.viewed(letters.by_origin), queue, only_ready)
        return self.shared(("letters", queue), read, timeout)

    def _holder(self, queue: str) -> tuple[Source, bool]:
        """The source of a queue of dead letters, and whether all of its jobs are ready."""
        counts = self.queue_counts(READ_TIMEOUT / 3).queues
        others = [e.scheduled + e.blocked + e.running for e in counts if e.name == queue]
        source = self._client.sources.of(queue)
        return source, source is STORE and not any(others)

    def failures(self, queue: Texts = None, timeout: float | None = READ_TIMEOUT) -> Failures:
        def grouped(most: int | None) -> Failures:
            return listing.grouped(self._client, self._censor(), values_of(queue), most)

        def read() -> Failures:
            found = grouped(None)
            groups = [replace(e, letters_are_gone=self._are_letters_gone(e)) for e in found.groups]
            return replace(found, groups=groups)

        try:
            return self.shared(("failures", queue), read, timeout)
        except Pending:
            return self.shared(("some failures", queue), lambda: grouped(1_000))

    def _are_letters_gone(self, failure: Failure) -> bool:
        """False if a short search cannot tell."""
        group = failure.group
        if not (holder := group.dead_letter):
            return False
        if group.queue not in self.letter_origins(holder):
            return True
        if not self._holder(holder)[1]:
            return False  # A handler of the letters may have given them other errors.
        alike = Query("ready", holder, failed_in=group.queue, error=group.fingerprint)
        found = self.page(alike, count=1, seconds=READ_TIMEOUT / 5)
        return not (found.jobs or found.cursor)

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
