"""One queue, as one worker sees it."""

import math
from collections.abc import Container
from time import monotonic

from skiplock.errors import InvalidOption
from skiplock.model.limiters import load_uses
from skiplock.model.limits import Limits
from skiplock.model.record import Record
from skiplock.model.sentinels import home_queue
from skiplock.store.limits.candidates import group_name
from skiplock.store.queues import StoredSettings
from skiplock.store.reader import Claimant, Claimed
from skiplock.store.source import Source
from skiplock.worker.claiming.prefetch import Due


class QueueState:
    def __init__(self, name: str, source: Source, batch_size: int = 1) -> None:
        self.name = name
        # The queue whose code runs its jobs.
        self.home = home_queue(name)
        self.source = source
        self.batch_size = batch_size

        # Written by the claimer's thread alone.
        self.reader = source.reader(name)
        self.settings = StoredSettings()
        # Task names that another app has too. Their jobs here may be that app's.
        self.contested: Container[str | None] = ()
        self.due = Due()
        # When it was last asked for jobs, and when it last had any.
        self.served_at = self.claimed_at = 0.0
        self.job_size = 1
        # Its one task or handler, if it has no other.
        self.sole: object = None
        # The codecs that the worker has logged as missing.
        self.lacking: set[str] = set()

        # Written under the lock of `InFlight`: how many of its executions are in flight, and the
        # seconds that recent ones took.
        self.held = 0
        self.duration = math.inf

        # Each execution adds and removes itself, with the time by which it should start.
        self.awaiting_connection: dict[object, float] = {}

        # No job is claimed before this time. Any thread may set it, and the last value stands.
        self.rests_until = 0.0

    @property
    def options(self) -> StoredSettings:
        """The settings that its jobs' policies come from."""
        return self.settings

    def limits(self) -> Limits:
        return self.settings.with_own(self.reader.declared).limits()

    def caps(self, record: Record) -> bool:
        """Whether an order or a concurrency limit applies to a job."""
        try:
            limits = self.limits()
        except InvalidOption:  # A newer release has stored them, and they may be either.
            return True
        limiters = self.reader.limiters
        slots = [limits.concurrency or math.inf, limits.slots(group_name(record.group))]
        uses = load_uses(record.limiters).uses
        slots += [limiters[name].slots(key) for name, key, _ in uses if name in limiters]
        return min(slots) < math.inf

    def claim(self, worker: Claimant, count: int, size: int) -> Claimed:
        claimed = self.reader.claim(worker, self.settings, count, size)
        self.served_at = now = monotonic()
        if claimed.records:
            self.claimed_at = now
        self.due.looked(now, again_at=claimed.again_at)
        if claimed.rest_until:
            self.rests_until = claimed.rest_until
        return claimed

    def note_duration(self, mean: float) -> None:
        # A rise counts at once, and a fall by halves.
        if math.isinf(self.duration):
            self.duration = mean
        self.duration = max(mean, (self.duration + mean) / 2)
