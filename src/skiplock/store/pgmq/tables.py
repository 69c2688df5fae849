"""The two tables of one pgmq queue, and a view of them that the store's reads can use."""

import copy
import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from skiplock.db.connection import NO_PARAMS, Params, Rows, StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import SchemaError
from skiplock.model import validation
from skiplock.model.outcome import Ending
from skiplock.model.record import Record
from skiplock.store.pgmq import messages

UPGRADE = (
    "Run ALTER EXTENSION pgmq UPDATE. A hosted database may first need a newer PostgreSQL version."
)


class OutdatedPgmq(SchemaError):
    """The queue's tables have no headers."""


def is_name(name: str) -> bool:
    """Whether a queue name is safe to write into SQL. This is stricter than pgmq's own rule."""
    return bool(re.fullmatch("[A-Za-z0-9_./-]{1,47}", name)) and "--" not in name


class PgmqTables:
    def __init__(self, queue: str) -> None:
        if not is_name(queue):
            raise validation.refuse(
                "a pgmq queue's name", "1 to 47 of A-Z, a-z, 0-9, _, ., / and -, without --", queue
            )
        self.queue = queue
        self.name = queue.lower()  # As pgmq names the tables.
        self.live = f'pgmq."q_{self.name}"'
        self.archive = f'pgmq."a_{self.name}"'
        self._has_last_read: bool | None = None
        self._archive_has_key: bool | None = None
        self._viewed: tuple[Dialect, Dialect] | None = None

    async def has_last_read(self, db: StoreConnection) -> bool:
        """Whether the tables have `last_read_at`, which older releases of pgmq lack."""
        if self._has_last_read is None:
            if (count := await self._columns_named(db, "last_read_at")) == 0:
                await self.require(db)
            self._has_last_read = count == 2
        return self._has_last_read

    async def on_conflict(self, db: StoreConnection, columns: list[str]) -> str:
        """The ON CONFLICT clause for an insert into the archive.

        After a sequence is restarted, the archive may already have the id. A partitioned archive
        has no key, and so gets no clause.
        """
        if self._archive_has_key is None:
            select = f"""SELECT 1 FROM pg_catalog.pg_index WHERE indisprimary AND indnatts = 1
                AND indrelid = CAST('{self.archive}' AS regclass)"""
            self._archive_has_key = bool(await db.execute(select))
        newer = ", ".join(f"{column} = excluded.{column}" for column in columns[1:])
        return f"ON CONFLICT (msg_id) DO UPDATE SET {newer}" if self._archive_has_key else ""

    async def exist(self, db: StoreConnection) -> bool:
        return await self._columns_named(db, "msg_id") == 2

    async def require(self, db: StoreConnection) -> None:
        if not await self.exist(db):
            raise self._missing()
        await self.require_current(db)

    async def is_outdated(self, db: StoreConnection) -> bool:
        # Not by the extension's version, since pgmq can be installed without the extension.
        # Existence comes first, since another app may create the queue between the two reads.
        return await self.exist(db) and await self._columns_named(db, "headers") < 2

    async def require_current(self, db: StoreConnection) -> None:
        if await self.is_outdated(db):
            raise self._outdated()

    def outdated_cause(self) -> str:
        return f"Skiplock needs pgmq 1.5 or newer, and the queue {self.queue!r} has no headers."

    def _outdated(self) -> SchemaError:
        return OutdatedPgmq(f"{self.outdated_cause()} {UPGRADE}")

    def explain(self, error: SchemaError) -> SchemaError:
        """Say what a missing table or column means. The caller's transaction allows no query."""
        # Only the first line, since the rest may quote the statement.
        message = str(error.__cause__ or error).partition("\n")[0]
        is_outdated = isinstance(error, OutdatedPgmq) or re.search(r'[".]headers\b', message)
        return self._outdated() if is_outdated else self._missing()

    def _missing(self) -> SchemaError:
        return SchemaError(
            f"The pgmq queue {self.queue!r} does not exist. Call migrate(), run `skiplock migrate` "
            f"with your app, or run SELECT pgmq.create('{self.name}')."
        )

    async def _columns_named(self, db: StoreConnection, column: str) -> int:
        [(count,)] = await db.execute(
            """SELECT count(*) FROM pg_catalog.pg_class AS c
               JOIN pg_catalog.pg_namespace AS n ON n.oid = c.relnamespace
               JOIN pg_catalog.pg_attribute AS a ON a.attrelid = c.oid
               WHERE n.nspname = 'pgmq' AND c.relname IN (:live, :archive)
                 AND a.attname = :column""",
            {"live": f"q_{self.name}", "archive": f"a_{self.name}", "column": column},
        )
        return int(count)

    async def kept_columns(self, db: StoreConnection) -> list[str]:
        """The columns that are copied to the archive and back, other than the headers."""
        last_read = ["last_read_at"] * await self.has_last_read(db)
        return ["msg_id", "read_ct", "enqueued_at", "message", *last_read]

    async def as_jobs(self, db: StoreConnection, table: str, columns: str) -> str:
        shared = messages.job_columns(self.queue, has_last_read=await self.has_last_read(db))
        return f"(SELECT {shared}, {columns} FROM {table} AS m)"

    async def view(self, db: StoreConnection) -> StoreConnection:
        if not self._viewed or self._viewed[0] is not db.dialect:
            dialect = copy.copy(db.dialect)
            dialect.job = await self.as_jobs(db, self.live, messages.live_columns(db.dialect))
            dialect.history = await self.as_jobs(db, self.archive, messages.ENDED_COLUMNS)
            self._viewed = db.dialect, dialect
        return _View(db, self._viewed[1])

    def beside(self, rows: str, condition: str, lock: str) -> str:
        """FROM that looks up the message `m` whose id each row `r` has."""
        return f"""
            FROM {rows}, LATERAL (
                SELECT * FROM {self.live} AS m WHERE m.msg_id = r.id AND {condition}
                OFFSET 0 {lock}
            ) AS m"""

    def still_held(
        self, d: Dialect, claims: Sequence[Record | Ending], lock: str, condition: str = "TRUE"
    ) -> tuple[str, dict[str, object]]:
        """FROM for the messages of those claims that still hold, and its parameters."""
        rows = d.rows({"id": "int", "claim": "int"})
        params = d.pack([{"id": each.id, "claim": each.claim} for each in claims])
        return self.beside(rows, f"{messages.FENCE} AND {condition}", lock), {"rows": params}


def unviewed(db: StoreConnection) -> StoreConnection:
    return db._db if isinstance(db, _View) else db


class _View:
    def __init__(self, db: StoreConnection, dialect: Dialect) -> None:
        self._db = db
        self.dialect = dialect
        self.is_callers = db.is_callers

    async def execute(self, sql: str, params: Params = NO_PARAMS) -> Rows:
        return await self._db.execute(sql, params)

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return self._db.transaction()
