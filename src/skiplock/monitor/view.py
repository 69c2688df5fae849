"""An app as a monitor uses it: on a few connections of its own, and with every pgmq queue."""

import os
from dataclasses import replace
from time import monotonic

from skiplock.app import Skiplock
from skiplock.client.client import Client
from skiplock.client.enqueue import EnqueuePipeline
from skiplock.client.schedules import Schedules
from skiplock.db.connection import StoreConnection
from skiplock.errors import DatabaseUnavailable, SchemaError
from skiplock.model.options import Pgmq
from skiplock.store import migrate
from skiplock.store.metrics import queue_counts
from skiplock.store.sources import Sources

POOL_SIZE = 6
# Seconds between looks for pgmq queues that have come or gone.
LOOK_EVERY = 2


class MonitorClient(Client):
    """It makes no table and declares no queue: the code at hand may not be the code that runs."""

    def __init__(self, app: Client) -> None:
        # Django works out its address only when it is asked for connections.
        target = replace(app.database(size=1, deadline=1).target, impatient=True, lock_wait=2)
        super().__init__(
            target,
            app.code,
            pool_size=POOL_SIZE,
            auto_migrate=False,
            notify=app.notifies,
        )
        self._app = app
        self._database.on_connect = None
        self.pipeline = self._pipeline_for(self.sources)
        self._look_at = 0.0
        # The pgmq queues that are declared, but have no tables.
        self.dropped: set[str] = set()

    def _pipeline_for(self, sources: Sources) -> EnqueuePipeline:
        pipeline = EnqueuePipeline(self.code, sources, self.remote_tasks)
        pipeline.hooks = self._app.pipeline.hooks
        return pipeline

    def prepare(self) -> None:
        with self._preparing:
            if self._prepared and monotonic() < self._look_at:
                return
            address = self.target.address
            if address.kind == "sqlite" and not os.path.exists(address.params["path"]):
                raise DatabaseUnavailable(f"There is no file {address.params['path']}.")
            if not self._prepared and self._database.run(migrate.pending):
                raise SchemaError(
                    f"Skiplock's tables in {address.display} are missing or out of date. Start a "
                    "worker or run `skiplock migrate`, or name their schema and prefix."
                )
            if address.kind == "postgresql":
                names = {*self._database.run(queue_counts.pgmq_queues), *self._app.sources.pgmq}
                if names != self.sources.declared.keys():
                    # Anew, because other threads may be going through the old.
                    sources = Sources(self.task_policies, self.codebook)
                    for name in sorted(names):
                        sources.declare(name, Pgmq())
                    self.sources, self.pipeline = sources, self._pipeline_for(sources)
                there = self._database.run(_pgmq_tables) if names else set()
                self.dropped = {name for name in names if f"q_{name.lower()}" not in there}
            self._prepared, self._look_at = True, monotonic() + LOOK_EVERY


async def _pgmq_tables(db: StoreConnection) -> set[str]:
    select = "SELECT CAST(tablename AS text) FROM pg_catalog.pg_tables WHERE schemaname = 'pgmq'"
    return {name for (name,) in await db.execute(select, {})}


class MonitorApp(Skiplock):
    _database: MonitorClient

    def __init__(self, app: Skiplock) -> None:
        self._registry = app._registry
        self._own_client = self._database = MonitorClient(app._database)
        self.schedules = Schedules(self._database)
