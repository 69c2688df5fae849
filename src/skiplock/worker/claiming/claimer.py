"""Claiming as many jobs as the worker has room for, from the queue that has had the least."""

import math
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from skiplock.client.client import Client
from skiplock.client.notifications import Hint
from skiplock.db.database import Database
from skiplock.model.job import WorkerContext
from skiplock.model.outcome import Change
from skiplock.store import polling
from skiplock.store.settle import settle
from skiplock.store.source import STORE
from skiplock.tasks.registry import Catalogue
from skiplock.worker import log
from skiplock.worker.claiming import prefetch
from skiplock.worker.claiming.discovery import Scout
from skiplock.worker.claiming.dispatch import sort_out
from skiplock.worker.claiming.in_flight import Holdings
from skiplock.worker.claiming.queue_state import Line
from skiplock.worker.execution.execution import Lot, Run
from skiplock.worker.execution.slots import Slots
from skiplock.worker.heartbeat import Heartbeat
from skiplock.worker.settings import Settings
from skiplock.worker.threads import Repeater

# How many horizons a claimed job may wait for a slot before it is handed back.
PATIENCE = 3


class Claimer:
    def __init__(
        self,
        database: Database,
        worker: tuple[int, WorkerContext],
        catalogue: Catalogue,
        client: Client,
        scout: Scout,
        settings: Settings,
        holdings: Holdings,
        slots: Slots,
        heartbeat: Heartbeat,
        settle_run: Callable[[Run], None],
        announce: Callable[[str], None],
        *,
        refused: Callable[[], int],
        caught_up: Callable[[], bool],
        stop_if_idle: Callable[[], bool] | None,
    ) -> None:
        """`stop_if_idle` is asked each time that the worker is found idle."""
        self._database = database
        self._id, self._worker = worker
        self._catalogue = catalogue
        self._client = client
        self._settings = settings
        self._holdings = holdings
        self._slots = slots
        self._heartbeat = heartbeat
        self._settle_run = settle_run
        self._announce = announce
        self._scout = scout
        # Other threads only post here: a hint, a time when a job is due, or None for "look again".
        self._inbox: SimpleQueue[Hint | float | None] = SimpleQueue()
        self.post = self._inbox.put
        self._wake_at = 0.0
        self._strays_at = monotonic() + settings.lease
        self._refused = refused
        self._caught_up = caught_up
        self._stop_if_idle = stop_if_idle
        self._idle_check_at = 0.0 if stop_if_idle else math.inf
        self.repeater = Repeater("claiming", self._step)

    def stop(self) -> None:
        self.repeater.stopped.set()
        self.post(None)

    def _step(self) -> None:
        self._read_inbox()
        self._wake_at = 0
        if self.repeater.stopped.is_set():
            return
        if monotonic() >= self._strays_at:
            self._hand_back_strays()
        wake_at = min(self._scout.look(monotonic()), self._strays_at)
        now = monotonic()
        if not (due := self._scout.due_lines(now)):
            self._wake_at = min(wake_at, self._next_due(now), self._check_idle(now))
        elif now > self._heartbeat.tenure.until or self._slots.alone or self._slots.paused:
            self._wake_at = wake_at  # A beat, the end of a run or a resume will post.
        elif (retry_at := self._claim_from(due, now)) is not None:
            self._wake_at = min(wake_at, retry_at, self._next_due(now))

    def _read_inbox(self) -> None:
        inbox = self._inbox
        messages = set()
        with suppress(Empty):
            messages.add(inbox.get(timeout=max(0, self._wake_at - monotonic())))
        messages.update([inbox.get() for _ in range(inbox.qsize())])
        now = monotonic()
        for message in messages:
            if isinstance(message, Hint):
                self._scout.hint(message, now)
            elif message is not None:
                self._scout.expect(message)

    def _next_due(self, now: float) -> float:
        times = (max(line.due.at, line.rests_until) for line in self._scout.all_lines())
        return min((at for at in times if at > now), default=math.inf)

    def _claim_from(self, due: list[Line], now: float) -> float | None:
        """Claim if there is room. If not, return when to try again unprompted."""
        holdings, concurrency = self._holdings, self._settings.concurrency
        size = prefetch.MOST_BYTES - holdings.size
        ahead = holdings.pace.ahead(now) if size > 0 else 0
        # A run whose outcome the database refuses counts only against its own queue.
        room = concurrency + ahead - len(holdings) + self._refused()
        if room <= 0:
            return math.inf
        if self._slots.crowded():
            return now + 0.01
        if room < ahead / 3:
            return now + 0.005  # A small claim costs nearly as much as a large one.
        if not (due := [line for line in due if line.rests_until <= now]):
            return math.inf
        share = math.ceil(concurrency / len(due))
        horizon = holdings.pace.horizon
        for line in sorted(due, key=lambda line: (line.held, line.served_at)):
            runs = min(room, prefetch.allowance(share, line.duration, horizon) - line.held)
            if line.has_rate:
                # What a rate admits must start at once, so none of it is claimed ahead.
                runs = min(runs, share - line.held, self._slots.soon_free())
            if runs > 0:
                # Locking rows that the limit on bytes would then leave out is wasted work.
                rows = min(prefetch.MOST_ROWS, max(size, 0) // line.job_size)
                runs = min(runs, max(1, rows // line.batch_size))
                self._claim(line, runs * line.batch_size, max(size, prefetch.MOST_BYTES // 4))
                return None
        return math.inf

    def _claim(self, line: Line, count: int, size: int) -> None:
        # Read first: if this process is frozen from here on, what it claims may be rescued.
        tenure = self._heartbeat.tenure
        began = monotonic()
        try:
            records, characters = line.claim(self._database, self._id, count, size)
        except Exception:
            self._strays_at = 0  # It may have been committed, with only the reply lost.
            raise
        now = monotonic()
        self._holdings.pace.claim_took(now - began)
        if not records:
            return
        line.job_size = characters // len(records) + 1
        start_by = min(now + PATIENCE * self._holdings.pace.horizon, tenure.until)
        client = self._client
        lot = Lot(self._worker, client.borrower, client.outgoing, line, now, start_by, tenure)
        runs, decided = sort_out(records, lot, self._catalogue)
        self._holdings.add(line, runs + decided, characters)
        self._slots.feed(runs, first=line.has_rate)
        for run in decided:
            self._settle_run(run)

    def _hand_back_strays(self) -> None:
        """Free the jobs that name this worker, but whose claim never reached it."""
        # Taken first, and on the only thread that claims, so that it misses nothing we hold.
        runs = [run for run in self._holdings.runs() if run.lot.line.source is STORE]
        held = {(record.id, record.claim) for run in runs for record in run.records}
        strays = [
            Change(job_id, number, "ready", open_starts)
            for job_id, number, open_starts in self._database.run(polling.claims_of, self._id)
            if (job_id, number) not in held
        ]
        if strays:
            self._database.run(settle, strays)
            log.warning("Handed back %d job(s) whose claim never arrived.", len(strays))
            self.post(Hint())
            self._announce("")
        self._strays_at = monotonic() + self._settings.lease

    def _check_idle(self, now: float) -> float:
        if self._holdings:
            return math.inf
        if now >= self._idle_check_at:
            idle = self._caught_up() and self._scout.all_quiet()
            if idle and self._stop_if_idle and self._stop_if_idle():
                self._worker.stop()
                self.repeater.stopped.set()
            self._idle_check_at = monotonic() + 0.05
            return now
        return self._idle_check_at
