"""`Source`: where a queue's jobs are kept. This class is for Skiplock's own tables.

An external source is a subclass with its own writes. It shares every read, by showing its rows as
Skiplock's job and history tables.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

from skiplock.db.connection import Operation, StoreConnection
from skiplock.db.database import Database
from skiplock.db.dialects.dialect import TABLES
from skiplock.model.outcome import Outcome, Success
from skiplock.model.record import NewJob, Record
from skiplock.store import bulk, endings, migrate, records, settle, unique_keys
from skiplock.store.edit import Edit, edit
from skiplock.store.queues import StoredSettings, TaskPolicies
from skiplock.store.reader import QueueReader
from skiplock.store.settle import Claims

P = ParamSpec("P")
T = TypeVar("T")


# An external source hides a claimed job for this many leases, so that few heartbeats renew it.
HIDDEN_LEASES = 1.25


class Source:
    # An external source has the jobs of one queue, and its own sequence of ids. This is that
    # queue's name.
    name: str | None = None
    # Distinguishes this source's ids from those of other sources, in tables that all sources share.
    place = ""
    # The channel on which the source itself notifies of new jobs.
    channel: str | None = None

    def runner(self, database: Database) -> Callable[..., Any]:
        """How a worker runs operations on this source.

        Other programs may lock an external source's tables, so a worker does not retry when those
        are busy.
        """
        return database.run_once if self.name else database.run

    def reader(self, queue: str) -> QueueReader:
        return QueueReader(self, queue)

    def viewed(self, operation: Operation[P, T]) -> Operation[P, T]:
        """The operation, with this source's rows in place of the job and history tables."""
        return operation

    # In these checks, an external source raises for what it does not support.

    def check_options(self, owner: str, options: Mapping[str, Any]) -> None:
        """Check the options of a task or a job."""

    def check_payload(self, payload: str) -> None:
        """Check the stored form of a job's data."""

    def check_feature(self, feature: Literal["fetch", "blocked_groups", "graph"]) -> None:
        """Check that the source supports a method of `Queue`, or workflows that branch."""

    # Skiplock's own tables need none of the next methods: migrations create the tables, and
    # heartbeats keep claims alive.

    async def exists(self, db: StoreConnection) -> bool:
        return True

    async def needs_install(self, db: StoreConnection, *, may_change: bool) -> bool:
        """Whether `install` has work to do. Without `may_change`, raises if tables are missing."""
        return False

    async def install(self, db: StoreConnection) -> None:
        """Create whatever the source lacks."""

    async def renew(self, db: StoreConnection, held: Sequence[Record], lease: float) -> None:
        """Keep a worker's jobs hidden from other readers for at least another lease."""

    async def forward(self, db: StoreConnection, steps: Sequence[tuple[Record, NewJob]]) -> None:
        """Store these jobs in place of the claimed workflow steps that they represent."""

    async def maintain_steps(self, db: StoreConnection, declared: TaskPolicies) -> set[str]:
        """Keep forwarded steps consistent with their jobs. Return the queues that got work."""
        return set()

    async def prune(self, db: StoreConnection, settings: StoredSettings) -> int:
        """Delete a batch of ended jobs that are past the queue's retention, and count them."""
        return 0

    async def clear(self, db: StoreConnection) -> None:
        """Delete every row."""
        if await migrate.version(db):
            for name in TABLES[:-1]:  # The last table has the schema's version.
                await db.execute(f"DELETE FROM {db.dialect.table(name)}")

    async def put(
        self, db: StoreConnection, jobs: Sequence[NewJob], notification: str | None
    ) -> list[int]:
        return await unique_keys.put(db, jobs, notification)

    async def settle(self, db: StoreConnection, outcomes: Sequence[Outcome]) -> Claims:
        return await settle.settle(db, outcomes, may_pass=True)

    async def finish(self, db: StoreConnection, ended: Sequence[Success]) -> Claims:
        """End or continue jobs in a handler's transaction."""
        return await settle.finish(db, ended, db.dialect.lock)

    async def guard(self, db: StoreConnection, held: Sequence[Record]) -> None:
        """As a handler's transaction begins, keep the worker's writes from failing `finish`."""

    async def standing(
        self, db: StoreConnection, ids: Sequence[int]
    ) -> dict[tuple[int, int], bool]:
        return await records.standing_claims(db, ids)

    # The remaining methods get a connection from `viewed`, and jobs that the connection has locked.

    async def edit(self, db: StoreConnection, edits: Sequence[Edit]) -> None:
        await edit(db, edits)

    async def cancel(
        self, db: StoreConnection, found: Sequence[Record], declared: TaskPolicies
    ) -> None:
        await endings.cancel_locked(db, found, declared)

    async def delete(self, db: StoreConnection, found: Sequence[Record]) -> None:
        await bulk.delete(db, found)

    async def outdated(self, db: StoreConnection, found: Sequence[Record]) -> set[int]:
        """The ids of ended jobs that a later attempt, under another id, has replaced."""
        return set()

    async def retry(self, db: StoreConnection, found: Sequence[Record]) -> None:
        await bulk.retry(db, found)

    async def redrive(self, db: StoreConnection, letters: Sequence[Record], to: str | None) -> None:
        await bulk.redrive(db, letters, to)


STORE = Source()
