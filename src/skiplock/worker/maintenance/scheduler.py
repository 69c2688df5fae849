"""Firing schedules. Every worker does, and the first to lock a schedule's row fires the tick."""

import math
from collections.abc import Sequence
from functools import partial
from time import monotonic

from skiplock.client import notifications
from skiplock.db.database import Database
from skiplock.errors import DatabaseError, InvalidOption
from skiplock.model.record import NewJob
from skiplock.model.schedules.plan import Plan
from skiplock.store import schedules
from skiplock.store.isolation import write_isolating
from skiplock.worker import log
from skiplock.worker.claiming.notifier import Notifier
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

RETRY_BROKEN = 60
# Seconds to wait for a unique key, so that other schedules still fire on time.
KEY_TIMEOUT = 2


class Scheduler:
    def __init__(self, shared: Shared, impatient: Database) -> None:
        """`impatient` waits no longer than `KEY_TIMEOUT`."""
        self._database, self._impatient, self._worker = shared.database, impatient, shared.id
        self._declared, self._settings = shared.registry.schedules, shared.settings
        self._pipeline, self._sources = shared.client.pipeline, shared.client.sources
        self._on_ready = Notifier(shared).made_ready
        self._declare_at = self._forget_at = 0.0
        # Schedules that this worker could not fire, and when it tries each again.
        self._retry_at: dict[str, float] = {}
        # Whether every tick that was due when the worker started has been dealt with.
        self.caught_up = False
        self.repeater = Repeater("firing schedules", self._step)

    def _step(self) -> float:
        run, now = self._database.run, monotonic()
        if self._declared and now >= self._declare_at:
            plans = self._plans()
            run(schedules.declare, self._sources, self._worker, plans, newest=not self._declare_at)
            self._declare_at = now + self._settings.lease / 2
        self._retry_at = {name: at for name, at in self._retry_at.items() if at > now}
        upcoming = run(schedules.upcoming, list(self._declared), self._retry_at)
        if due := [name for name, wait in upcoming if wait <= 0]:
            # If none moved on, another worker has them locked.
            return 0 if self._fire(due) else 0.02
        self.caught_up = True
        if now >= self._forget_at:
            # Not at the start, when workers of another release may be about to fire them.
            if self._forget_at:
                run(schedules.forget_dormant, list(self._declared))
            self._forget_at = now + 3600
        return min(self._settings.beat, upcoming[0][1] + 0.001 if upcoming else math.inf)

    def _plans(self) -> dict[str, Plan]:
        plans = {}
        for name, declared in dict(self._declared).items():
            try:
                plans[name] = self._pipeline.plan(*declared)
            except InvalidOption as error:  # Another service may have changed the task it sends to.
                if name not in self._retry_at:
                    self._set_aside(name, error)
        return plans

    def _fire(self, names: list[str]) -> int:
        keyed: list[str] = []
        moved = 0

        def fire(part: Sequence[str]) -> None:
            nonlocal moved
            asked = self._sources, part, self._set_aside, self._hold, keyed.append
            moved += self._announce(*self._database.run(schedules.fire, *asked))

        write_isolating(fire, names, partial(self._set_aside, seconds=self._settings.lease))
        for name in dict.fromkeys(keyed):
            try:
                fired = self._impatient.run(schedules.fire, self._sources, [name], self._set_aside)
                moved += self._announce(*fired)
            except DatabaseError as error:  # Such as a key that an open transaction has.
                self._set_aside(name, error, KEY_TIMEOUT)
                break
        return moved

    def _announce(self, moved: int, jobs: list[NewJob]) -> int:
        if (subject := notifications.subject(jobs)) is not None:
            self._on_ready(subject)
        return moved

    def _hold(self, name: str) -> None:
        self._retry_at[name] = monotonic() + self._settings.beat

    def _set_aside(self, name: str, error: Exception, seconds: float = RETRY_BROKEN) -> None:
        log.error(f"This worker cannot fire the schedule {name!r}", error)
        self._retry_at[name] = monotonic() + seconds
