"""Waking parked jobs, and cleaning up after durable jobs. Every worker does both."""

import threading
from functools import partial
from itertools import islice
from time import monotonic

from skiplock.model.sentinels import DIVERGED
from skiplock.store import maintenance
from skiplock.store.durable import cleanup, waking
from skiplock.store.durable.waking import AT_ONCE, LOCKED_PAUSE
from skiplock.store.polling import rest_after
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

# Seconds after a worker's start at which it tries diverged jobs for the second time. The gaps then
# double. In a rolling deploy, the first try may go to a worker that has the old code.
FIRST_RECHECK = 60
MOST_DIVERGED = 1_000_000
MOST_CLEANUPS = 100


class Waker:
    def __init__(self, shared: Shared) -> None:
        self._run, self._registry = shared.database.run, shared.registry
        self._beat, self._notifier = shared.settings.beat, Notifier(shared)
        self._poked = threading.Event()
        # Held during a round, which the idle check must not overtake.
        self._lock = threading.Lock()
        self._diverged_at, self._diverged_gap = 0.0, FIRST_RECHECK
        self._pause = 0.0
        self.repeater = Repeater("waking parked jobs", self._step)

    def poke(self) -> None:
        """Say that there may be a new signal, wait or ending. Any thread may call this."""
        if self._registry.has_durable:
            self._poked.set()

    def stop(self) -> None:
        self.repeater.stopped.set()
        self._poked.set()

    def is_idle(self) -> bool:
        if not self._registry.has_durable:
            return True
        self._run(cleanup.make_all_due)  # What they wait for may have ended just now.
        return not self._round()[1]

    def _step(self) -> float:
        self._poked.wait(self._pause)
        self._poked.clear()
        if self.repeater.stopped.is_set():
            return 0
        began = monotonic()
        self._pause, _ = self._round()
        # Pokes that come meanwhile are answered together.
        return min(rest_after(monotonic() - began) / 10, self._pause)

    def _round(self) -> tuple[float, bool]:
        """Return the seconds until the next round, and whether this one may have made work."""
        with self._lock:
            queues, due = self._release_diverged(), self._run(waking.due_work)
            checks = [(due.signals, waking.check_signals), (due.waits, waking.check_waits)]
            woken = [self._run(check) for is_due, check in checks if is_due]
            clean_up = partial(self._run, cleanup.clean_up_one, self._registry.policy)
            cleaned = list(islice(iter(clean_up, None), MOST_CLEANUPS * due.cleanups))
            for queue in queues.union(*(each.queues for each in woken), [""] * any(cleaned)):
                self._notifier.made_ready(queue, behind=True)
        if len(cleaned) == MOST_CLEANUPS or any(each.count == AT_ONCE for each in woken):
            return 0, True
        if queues or woken:
            return min(LOCKED_PAUSE, self._beat), True
        pause = cleanup.STOPPING_PAUSE + LOCKED_PAUSE if cleaned else self._beat
        return min(pause, self._beat), any(cleaned)

    def _release_diverged(self) -> set[str]:
        """Replay the diverged jobs, since this worker's code may match their records."""
        if not self._registry.has_durable or monotonic() < self._diverged_at:
            return set()
        queues: set[str] = set()
        # Bounded, since other workers may block the same jobs again meanwhile.
        for _ in range(MOST_DIVERGED // maintenance.BATCH_SIZE):
            queues.update(released := self._run(maintenance.release, DIVERGED))
            if released.total() < maintenance.BATCH_SIZE:
                break
        self._diverged_at = monotonic() + self._diverged_gap
        self._diverged_gap *= 2
        return queues
