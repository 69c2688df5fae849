"""The time that a store under test takes it to be. It ticks on, from wherever it is moved to."""

from skiplock.client.client import Client
from skiplock.db.connection import StoreConnection
from skiplock.store import maintenance, polling, records, schedules
from skiplock.tasks.registry import Registry

# The id under which schedules are stored, of a worker that never lives.
_NOBODY = 1
# More than any database rounds the time by, so that what is due at a moment is due on arrival.
_MARGIN = 0.002


class Clock:
    def __init__(self, client: Client, registry: Registry) -> None:
        self._client = client
        self._plans = registry.schedules
        self._ahead = 0.0

    def now(self) -> float:
        return self._client.run(records.now)

    def start_at(self, moment: float) -> None:
        self._shift(moment - self.now())

    def jump_to(self, moment: float) -> None:
        """Go there, and do what an idle worker would on arrival, short of running jobs."""
        run = self._client.run
        self._store_schedules()
        run(_spare_workers)
        self._shift(max(0, moment - self.now()) + _MARGIN)
        if names := [row.name for row in self._schedules()]:
            run(schedules.fire, self._client.sources, names, _give_up)
        while run(maintenance.promote):
            pass
        self._client.wake_here("")

    def next_moment(self) -> float | None:
        """When a job or a tick is next due."""
        self._store_schedules()
        moments = [row.next_tick for row in self._schedules() if row.next_tick is not None]
        if (wait := self._client.run(polling.next_due)) is not None:
            moments.append(self.now() + wait)
        return min(moments, default=None)

    def reset(self) -> None:
        self._shift(-self._ahead)

    def _shift(self, seconds: float) -> None:
        self._ahead += seconds
        self._client.dialect.set_ahead(self._ahead)

    def _store_schedules(self) -> None:
        plans = self._client.pipeline.plans(self._plans)
        self._client.run(schedules.declare, self._client.sources, _NOBODY, plans, newest=False)

    def _schedules(self) -> list[schedules.ScheduleRow]:
        rows = self._client.run(schedules.read_all, None)
        return [row for row in rows if not row.declared_by or row.name in self._plans]


async def _spare_workers(db: StoreConnection) -> None:
    """Keep the jump from making the running workers look dead."""
    await db.execute(f"UPDATE {db.dialect.worker} SET lease = 4e9", {})


def _give_up(name: str, error: Exception) -> None:
    raise error
