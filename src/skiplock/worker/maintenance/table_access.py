"""Noticing that row-level security hides a worker's jobs, which would look like idle queues."""

from contextlib import suppress

from skiplock.errors import DatabaseBusy
from skiplock.store import row_security
from skiplock.worker import log
from skiplock.worker.shared import Shared


class TableAccess:
    """Checked as the worker starts, and from then on by the maintenance thread."""

    def __init__(self, shared: Shared) -> None:
        self._database, self._serves = shared.database, shared.settings.serves
        self._sources = shared.client.sources
        self._own = row_security.own_tables(shared.client.dialect)
        self._applies = shared.client.dialect.kind == "postgresql"
        self._hidden = row_security.Hidden([], [])

    @property
    def is_blocked(self) -> bool:
        return bool(self._hidden.wholly)

    def check(self, *, is_starting: bool = False) -> None:
        if self._applies:
            queues = filter(self._serves, list(self._sources.external))
            needs = {**self._own, **row_security.pgmq_tables(queues)}
            with suppress(DatabaseBusy):  # Reading a policy needs a lock on its table.
                self._report(self._database.run_once(row_security.find, needs), is_starting)

    def _report(self, hidden: row_security.Hidden, is_starting: bool) -> None:
        # A pgmq queue has its own privileges, so it must not keep the other queues from running.
        if is_starting and self._own.keys() & hidden.wholly:
            raise row_security.error(hidden.wholly)
        before, self._hidden = self._hidden, hidden
        if hidden.wholly and hidden.wholly != before.wholly:
            log.error("This worker is not ready", row_security.error(hidden.wholly))
        elif before.wholly and not hidden.wholly:
            log.info("Row-level security no longer blocks this worker.")
        if hidden.partly and hidden.partly != before.partly:
            log.warning(
                "Row-level security filters %s for this role. A job that it hides is never run.",
                ", ".join(hidden.partly),
            )
