"""The store's clock in a test. It can be moved, and keeps running from the new time."""

from time import monotonic

from skiplock.client.client import Client
from skiplock.db.connection import StoreConnection
from skiplock.store import maintenance, polling, records, schedules
from skiplock.tasks.registry import Registry

# Schedules are stored under this id, of a worker that does not exist.
_FAKE_WORKER_ID = 1
# Larger than any database's rounding of times, so that a job is due after a jump to its time.
_MARGIN_SECONDS = 0.002


class Clock:
    def __init__(self, client: Client, registry: Registry) -> None:
        self._client = client
        self._plans = registry.schedules
        self._ahead = 0.0
        self._limit_openings: list[float] = []

    def now(self) -> float:
        return self._client.run(records.now)

    def start_at(self, moment: float) -> None:
        self._shift(moment - self.now())

    def jump_to(self, moment: float) -> None:
        """Move the clock, fire the due schedules and make due jobs ready. This runs no job."""
        run = self._client.run
        self._store_schedules()
        run(_extend_leases)
        self._shift(max(0, moment - self.now()) + _MARGIN_SECONDS)
        if names := [row.name for row in self._schedules()]:
            run(schedules.fire, self._client.sources, names, _reraise)
        while run(maintenance.promote):
            pass
        self._client.wake_here("")

    def note_limits(self, openings: list[float]) -> None:
        """Keep the times, by `monotonic()`, at which the last drain's limits next open."""
        self._limit_openings = openings

    def next_moment(self) -> float | None:
        """When a job or a tick is next due, or a rate or a pause next lets a job start."""
        self._store_schedules()
        moments = [row.next_tick for row in self._schedules() if row.next_tick is not None]
        waits = [self._client.run(polling.next_due), self._client.run(_shortest_pause)]
        waits += [at - monotonic() for at in self._limit_openings]
        now = self.now()
        return min(moments + [now + wait for wait in waits if wait is not None], default=None)

    def reset(self) -> None:
        self._shift(-self._ahead)

    def _shift(self, seconds: float) -> None:
        self._ahead += seconds
        self._client.dialect.set_ahead(self._ahead)

    def _store_schedules(self) -> None:
        plans = self._client.pipeline.plans(self._plans)
        client = self._client
        client.run(schedules.declare, client.sources, _FAKE_WORKER_ID, plans, newest=False)

    def _schedules(self) -> list[schedules.ScheduleRow]:
        rows = self._client.run(schedules.read_all, None)
        return [row for row in rows if not row.declared_by or row.name in self._plans]


async def _shortest_pause(db: StoreConnection) -> float | None:
    """Seconds until the first queue that was paused for a duration resumes."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    rows = await db.execute(
        f"SELECT MIN(paused_until) - {now} FROM {d.queue} WHERE paused_until > {now}"
    )
    return rows[0][0]  # type: ignore[no-any-return]


async def _extend_leases(db: StoreConnection) -> None:
    """Keep the jump from making the running workers look dead."""
    await db.execute(f"UPDATE {db.dialect.worker} SET lease = 4e9")


def _reraise(name: str, error: Exception) -> None:
    raise error
