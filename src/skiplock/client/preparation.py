"""Prepares the database before an app's first call: checks the tables and stores its queues."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from skiplock.client.connector import BRIEF_DEADLINE, MIGRATION_DEADLINE, Connector
from skiplock.client.enqueue import Declarations
from skiplock.client.event_bus import EventBus
from skiplock.db.connection import StoreConnection
from skiplock.db.drivers.driver import AccessDenied, DatabaseReadOnly
from skiplock.errors import DatabaseError, InvalidOption
from skiplock.events import Closed, Migration
from skiplock.model.manifest import Manifest
from skiplock.model.options import STORED_CHECKS, Pgmq, load_options
from skiplock.store import job_ids, manifests, migrate
from skiplock.store.sources import Sources

# Seconds before a call that may only read tries again to make the writes that were refused.
RETRY_REFUSED_AFTER = 10


class Preparation:
    """The part of a `Client` that is concerned with the schema and the app's declarations."""

    connector: Connector

    def __init__(self, code: Declarations, *, auto_migrate: bool) -> None:
        self.code = code
        # Each declared queue's options, in their stored form.
        self.declared: dict[str, str | None] = {}
        self.sources = Sources(code.policy, code.codebook)
        self.event_bus = EventBus()
        self.closed = False
        self._auto_migrate = auto_migrate
        self._ready_for_callers = False
        self._preparing = threading.Lock()

    def declare(
        self,
        queue: str,
        options: str | None,
        source: Pgmq | None,
        tasks: Iterable[tuple[str, Mapping[str, Any]]],
    ) -> None:
        dialect = self.connector.target.dialect
        with self._preparing:
            if self.declared.get(queue, options) != options:
                raise InvalidOption(
                    f"queue {queue!r}: it is already declared, with other options. Give them all "
                    "in one place, or change them at run time with override()."
                )
            if source and dialect.kind != "postgresql" and not self.connector.is_temporary:
                raise InvalidOption(
                    f"queue {queue!r}: pgmq needs PostgreSQL, and this is {dialect.title}."
                )
            if source:
                self.sources.declare(queue, source, tasks)
            self.declared[queue] = options
            self.connector.prepared = False

    def manifest(self) -> Manifest:
        return self.code.manifest(self.declared)

    def is_prepared(self, *, to_write: bool) -> bool:
        if (refused_at := self.connector.refused_at) is None:
            return self.connector.prepared
        is_recent = monotonic() < refused_at + RETRY_REFUSED_AFTER
        return self.connector.prepared and is_recent and not to_write

    def prepare(self, *, to_write: bool = True) -> None:
        """Check or create the schema, and store the declared queues.

        Without `to_write`, a replica or a read-only role may refuse to store them.
        """
        connector = self.connector
        with self._preparing, connector.on_own_thread():
            if self.is_prepared(to_write=to_write):
                return
            # Checked here, since a dead letter queue may be declared after the queue that names it.
            for queue, options in self.declared.items():
                dead_letter = load_options(options, STORED_CHECKS).get("dead_letter")
                self.sources.check_move(f"queue {queue!r}", queue, dead_letter)
            if behind := len(connector.run(migrate.pending)):
                if not self._auto_migrate:
                    raise connector.not_migrated(behind)
                self._upgrade()
            try:
                self._store_declarations()
                connector.refused_at = None
            except (DatabaseReadOnly, AccessDenied):
                if to_write:
                    raise
                connector.refused_at = monotonic()
            # The caller's transaction may yet roll these writes back.
            connector.prepared = not connector.is_callers
            self._ready_for_callers, self.closed = True, False

    def _store_declarations(self) -> None:
        connector = self.connector
        for source in list(self.sources.external.values()):
            if connector.run(source.needs_install, may_change=self._auto_migrate):
                connector.change_schema(source.install)
        if connector.run(manifests.introduce, manifest := self.manifest()):
            # Workers store the manifest too, so a lock or a read-only role is not an error.
            with suppress(DatabaseError):
                connector.change_schema(manifests.store, manifest, deadline=1)
        connector.run(job_ids.keep_ahead)

    def migrate(self, to: int | None = None) -> int:
        dialect = self.connector.target.dialect
        is_partial = migrate.target_version(dialect, to) < len(migrate.scripts(dialect))
        try:
            applied = self._upgrade(to=to)
            if is_partial:  # This release cannot store its declarations in older tables.
                return applied
            for source in list(self.sources.external.values()):
                self.connector.change_schema(source.install)
        finally:
            self.event_bus.flush()
        self.connector.prepared = False
        self.prepare()
        return applied

    def _upgrade(self, deadline: float = MIGRATION_DEADLINE, to: int | None = None) -> int:
        reported: list[Migration] = []

        def report(event: Migration) -> None:
            if event not in reported:  # A migration restarts if it cannot get a lock.
                reported.append(event)
                self.event_bus.emit(event)

        try:
            return self.connector.change_schema(migrate.migrate, report, to, deadline=deadline)
        except BaseException as error:
            if reported and reported[-1].status == "started":
                report(Migration(reported[-1].version, "failed"))
            if isinstance(error, DatabaseReadOnly):
                raise DatabaseReadOnly(f"Skiplock's tables need a migration, and {error}") from None
            raise

    def _prepare_for_caller(self, given: object) -> list[tuple[Any, ...]]:
        """Upgrade the tables of an earlier release, and store the app's manifest if it has none.

        On SQLite the caller may hold the only write lock, so there the operations are returned,
        to be run on the caller's connection.
        """
        connector, manifest = self.connector, self.manifest()
        is_sqlite = connector.target.dialect.kind == "sqlite"
        if given is None and not is_sqlite:  # As outside a handler, create the tables.
            self.prepare()
            return []
        # If this fails, the caller's own statement reports the problem.
        with suppress(DatabaseError):
            self._ready_for_callers = is_sqlite  # A locked file is not tried again for each call.
            if self._auto_migrate and connector.read_and_close(_is_outdated):
                if is_sqlite:
                    self._ready_for_callers = False
                    return [(migrate.migrate, lambda event: None)]
                self._upgrade(BRIEF_DEADLINE)
            self._ready_for_callers = True
            if manifest.tasks and connector.read_and_close(manifests.read_fleet).lacks(manifest):
                if is_sqlite:
                    return [(manifests.store, manifest)]
                connector.change_schema(manifests.store, manifest, deadline=1)
        return []

    def destroy(self) -> None:
        self.connector.change_schema(migrate.destroy)
        self.close()

    def close(self) -> None:
        self.connector.close()
        self.closed = True
        self.event_bus.emit(Closed())
        self.event_bus.flush()


async def _is_outdated(db: StoreConnection) -> bool:
    return 0 < await migrate.version(db) < len(migrate.scripts(db.dialect))
