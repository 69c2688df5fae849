"""Learning of new jobs sooner than polling would."""

from time import monotonic, sleep

from skiplock.client.notifications import Notification
from skiplock.db.connection import Rows, StoreConnection
from skiplock.db.database import Database
from skiplock.db.drivers.driver import Driver
from skiplock.store.insert import channel
from skiplock.store.polling import rest_after
from skiplock.worker.shared import Shared
from skiplock.worker.threads import Repeater

# Seconds after a change for which the next one is expected soon.
BUSY_FOR = 3


class Listener:
    """Listens for NOTIFY where it can, and otherwise watches a value that is cheap to read."""

    def __init__(self, shared: Shared, database: Database) -> None:
        self._client, self._wake, self._database = shared.client, shared.wakeups.put, database
        # Seconds between checks that the connection is alive.
        self._probe = shared.settings.lease / 2
        self.is_listening = False
        self._seen: Rows | None = None
        self._busy_until = 0.0
        self._listening_on: Driver | None = None
        self.repeater = Repeater("listening for jobs", self._step)

    def stop(self) -> None:
        self.repeater.stopped.set()
        self._database.sever()

    def _step(self) -> float | None:
        try:
            return self._database.run(self._watch)
        except BaseException:
            self.is_listening = False
            raise

    async def _watch(self, db: StoreConnection) -> float | None:
        if not isinstance(db, Driver):
            return self._probe  # It shares the app's connection, whose enqueues wake it directly.
        sources = list(self._client.sources.external.items())
        others = {each.channel: queue for queue, each in sources if each.channel}
        self.is_listening = self._client.notifies and db.listen([channel(db.dialect), *others])
        if self.is_listening:
            self._relay(db, others)
            return None
        return self._poll(db)

    def _poll(self, db: Driver) -> float:
        # This loop is most of an idle worker's CPU time, so it keeps the connection for a while.
        probe, until = db.dialect.change_probe(), monotonic() + 0.5
        while True:
            began = monotonic()
            seen = db.run(probe, {})
            took = monotonic() - began
            if seen != self._seen:
                # The first answer is no sign of jobs.
                self._busy_until = 0 if self._seen is None else began + BUSY_FOR
                self._seen = seen
                self._wake(Notification())
            pause = max(db.dialect.probe_interval, rest_after(took))
            if began < self._busy_until:
                pause = max(db.dialect.busy_probe_interval, rest_after(took) / 2)
            if began + pause > until or self.repeater.stopped.is_set():
                return pause
            sleep(pause)

    def _relay(self, db: Driver, others: dict[str, str]) -> None:
        if db is not self._listening_on:
            self._listening_on = db
            self._wake(Notification())  # For what was enqueued before the listening began.
            for queue in others.values():
                self._wake(Notification(queue, throttled=True))
        # A dead socket looks like an empty queue, so LISTEN is repeated as a check.
        until = monotonic() + self._probe
        while (left := until - monotonic()) > 0 and not self.repeater.stopped.is_set():
            for name, text in set(db.notifications(left)):
                # An external source may drop the notifications that follow one closely.
                external = name in others and Notification(others[name], throttled=True)
                self._wake(external or Notification.parse(text))
