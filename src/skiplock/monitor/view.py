"""A monitor's copy of an app, which has its own connections and knows every external queue."""

import os
from dataclasses import replace
from time import monotonic

from skiplock.app import Skiplock
from skiplock.client.client import Client
from skiplock.client.connector import Connector
from skiplock.client.schedules import Schedules
from skiplock.errors import DatabaseUnavailable, SchemaError
from skiplock.store import migrate
from skiplock.store.sources import stored_external

POOL_SIZE = 6
# Seconds between checks for external queues that were added or removed.
LOOK_EVERY = 2


class MonitorClient(Client):
    """Creates no table and declares no queue, since the workers may be running other code."""

    def __init__(self, app: Client) -> None:
        # Django resolves its address only when it is asked for connections.
        target = app.connector.database(size=1, deadline=1).target
        connector = Connector(replace(target, impatient=True, lock_wait=2), POOL_SIZE)
        connector.pool.on_connect = None  # A monitor repairs nothing.
        super().__init__(connector, app.code, auto_migrate=False, notify=app.notifies)
        self._app = app
        self.pipeline.hooks = app.pipeline.hooks
        self._check_at = 0.0
        # The external queues that are declared, but have no tables.
        self.dropped: set[str] = set()

    def prepare(self, *, to_write: bool = True) -> None:
        connector = self.connector
        with self._preparing:
            if connector.prepared and monotonic() < self._check_at:
                return
            address = connector.target.address
            if address.kind == "sqlite" and not os.path.exists(address.params["path"]):
                raise DatabaseUnavailable(f"There is no file {address.params['path']}.")
            if not connector.prepared and connector.run(migrate.pending):
                raise SchemaError(
                    f"Skiplock's tables in {address.display} are missing or out of date. Start a "
                    "worker or run `skiplock migrate`, or name their schema and prefix."
                )
            if address.kind == "postgresql":
                self.sources.follow({*connector.run(stored_external), *self._app.sources.external})
                found = self.sources.external.items()
                self.dropped = {name for name, each in found if not connector.run(each.exists)}
            connector.prepared, self._check_at = True, monotonic() + LOOK_EVERY


class MonitorApp(Skiplock):
    _database: MonitorClient

    def __init__(self, app: Skiplock) -> None:
        self._registry = app._registry
        self._own_client = self._database = MonitorClient(app._database)
        self.schedules = Schedules(self._database)
