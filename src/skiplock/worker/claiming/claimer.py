"""Claiming as many jobs as the worker has room for, from the queue that holds the fewest slots."""

import math
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from time import monotonic

from skiplock.client.notifications import Notification
from skiplock.model.outcome import FAIL_AT, Change
from skiplock.store import polling
from skiplock.store.settle import settle
from skiplock.store.source import STORE
from skiplock.worker import log
from skiplock.worker.claiming import prefetch
from skiplock.worker.claiming.discovery import Discovery
from skiplock.worker.claiming.dispatch import dispatch
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.companion.link import Companion
from skiplock.worker.execution.execution import ClaimBatch, NoteWriter
from skiplock.worker.execution.slots import Slots
from skiplock.worker.heartbeat import Heartbeat
from skiplock.worker.reporting.settler import Settler
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

# How many prefetch horizons a claimed job may wait for a slot before it is handed back.
HORIZONS_TO_START = 3


class Claimer:
    """Runs on a thread of its own. Other threads reach it only through `Shared.wakeups`."""

    def __init__(
        self,
        shared: Shared,
        discovery: Discovery,
        slots: Slots,
        settler: Settler,
        heartbeat: Heartbeat,
        companion: Companion,
        writer: NoteWriter,
        should_stop: Callable[[], bool] | None,
    ) -> None:
        """`should_stop` is asked, from time to time, while the worker holds no job."""
        self._shared, self._settings, self._in_flight = shared, shared.settings, shared.in_flight
        self._discovery, self._slots, self._settler = discovery, slots, settler
        self._heartbeat, self._should_stop = heartbeat, should_stop
        self._companion, self._writer = companion, writer
        # Any thread may set this. No job is claimed before then.
        self.held_until = 0.0
        self._wake_at = 0.0
        self._strays_at = monotonic() + shared.settings.lease
        self._idle_check_at = 0.0 if should_stop else math.inf
        self.repeater = Repeater("claiming", self._step)

    def stop(self) -> None:
        self.repeater.stopped.set()
        self._shared.wakeups.put(None)

    def _step(self) -> None:
        self._read_inbox()
        self._wake_at = 0
        if self.repeater.stopped.is_set():
            return
        if monotonic() >= self._strays_at:
            self._hand_back_strays()
        wake_at = min(self._discovery.look(monotonic()), self._strays_at)
        now = monotonic()
        if not (due := self._discovery.due_queues(now)):
            self._wake_at = min(wake_at, self._next_due(now), self._check_idle(now))
        elif now < self.held_until:
            self._wake_at = min(wake_at, self.held_until)
        elif now > self._heartbeat.lease.until or self._slots.is_overfull() or self._slots.paused:
            self._wake_at = wake_at  # A heartbeat, a settled job or a resume will wake it.
        elif (retry_at := self._claim_from(due, now)) is not None:
            self._wake_at = min(wake_at, retry_at, self._next_due(now))

    def _read_inbox(self) -> None:
        inbox = self._shared.wakeups
        messages = set()
        with suppress(Empty):
            messages.add(inbox.get(timeout=max(0, self._wake_at - monotonic())))
        messages.update([inbox.get() for _ in range(inbox.qsize())])
        now = monotonic()
        for message in messages:
            if isinstance(message, Notification):
                self._discovery.notify(message, now)
            elif message == "limiter":
                self._discovery.limiter_freed(now)
            elif message is not None:
                self._discovery.expect(message)

    def _next_due(self, now: float) -> float:
        times = (max(queue.due.at, queue.rests_until) for queue in self._discovery.all_queues())
        return min((at for at in times if at > now), default=math.inf)

    def _claim_from(self, due: list[QueueState], now: float) -> float | None:
        """Claim if there is room. If not, return when to try again without being woken."""
        in_flight, concurrency = self._in_flight, self._slots.count
        size = prefetch.MOST_BYTES - in_flight.size
        ahead = in_flight.prefetch.ahead(now) if size > 0 else 0
        # An execution whose outcome the database refuses counts only against its own queue.
        room = concurrency + ahead - len(in_flight) + self._settler.count_refused()
        if room <= 0:
            return math.inf
        if self._shared.client.event_bus.is_backlogged():
            return now + 0.01
        if room < ahead / 3:
            return now + 0.005  # A small claim costs nearly as much as a large one.
        if not (due := [queue for queue in due if queue.rests_until <= now]):
            return math.inf
        share = math.ceil(concurrency / len(due))
        horizon = in_flight.prefetch.horizon
        for queue in sorted(due, key=lambda queue: (queue.held, queue.served_at)):
            count = min(room, prefetch.allowance(share, queue.duration, horizon) - queue.held)
            if queue.reader.is_contended:
                count = min(count, prefetch.MOST_CONTENDED)
            at_once = max(0, min(share - queue.held, self._slots.soon_free()))
            # Jobs that are late for lack of a connection need what is left of any rate.
            at_once *= min(queue.awaiting_connection.copy().values(), default=now) >= now
            queue.reader.at_once = at_once * queue.batch_size
            if count > 0 and (at_once or not queue.reader.needs_slot):
                # Locking rows that the limit on bytes would then leave out is wasted work.
                rows = min(prefetch.MOST_ROWS, max(size, 0) // queue.job_size)
                count = min(count, max(1, rows // queue.batch_size))
                self._claim(queue, count * queue.batch_size, max(size, prefetch.MOST_BYTES // 4))
                return None
        return math.inf

    def _claim(self, queue: QueueState, count: int, size: int) -> None:
        # Read first: if this process is frozen from here on, what it claims may be rescued.
        lease = self._heartbeat.lease
        began = monotonic()
        try:
            records, characters, *_, has_rate = queue.claim(self._discovery.claimant, count, size)
        except Exception:
            self._strays_at = 0  # It may have been committed, with only the reply lost.
            raise
        now = monotonic()
        self._in_flight.prefetch.claim_took(now - began)
        if not records:
            return
        queue.job_size = characters // len(records) + 1
        start_by = min(now + HORIZONS_TO_START * self._in_flight.prefetch.horizon, lease.until)
        worker, client = self._shared.worker, self._shared.client
        claim = ClaimBatch(worker, client, queue, now, start_by, lease, self._writer)
        executions, ended, samples = dispatch(records, claim, self._shared.registry)
        self._in_flight.add(queue, executions + ended, characters)
        if any(each.records[0].open_starts >= FAIL_AT for each in ended):
            self._slots.has_found_culprit = True
        self._companion.cover(samples)
        # What a rate admits should start at once.
        first = int(queue.reader.at_once) // queue.batch_size if has_rate else 0
        self._slots.submit(executions, first=first)
        for execution in ended:
            self._settler.settle(execution)

    def _hand_back_strays(self) -> None:
        """Free the jobs that name this worker, but whose claim never reached it."""
        # Taken first, and on the only thread that claims, so that it misses no job that is held.
        held = {(record.id, record.claim) for record in self._in_flight.records(STORE)}
        run = self._discovery.claimant.database.run
        strays = [
            Change(job_id, number, "ready", open_starts)
            for job_id, number, open_starts in run(polling.claims_of, self._shared.id)
            if (job_id, number) not in held
        ]
        if strays:
            run(settle, strays)
            log.warning("Handed back %d job(s) whose claim never arrived.", len(strays))
            self._discovery.made_ready([""])
        self._strays_at = monotonic() + self._settings.lease

    def _check_idle(self, now: float) -> float:
        if self._in_flight:
            return math.inf
        if now < self._idle_check_at:
            return self._idle_check_at
        if self._should_stop and self._should_stop():
            self._shared.worker.stop()
            self.repeater.stopped.set()
        self._idle_check_at = monotonic() + 0.05
        return now
