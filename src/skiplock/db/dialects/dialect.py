"""`Dialect`: the pieces of SQL that differ between databases.

A list is sent as one JSON parameter, so that a statement's text and its plan never depend on the
list's length. In every piece, `j` is the alias of the table and `r` is the alias of the list.
"""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

import msgspec

from skiplock.errors import UsageError
from skiplock.model import validation

Type = Literal["int", "float", "text"]
Columns = Mapping[str, Type]


class Reach(NamedTuple):
    """The FROM and WHERE clauses that find some rows. As a string, it is all that follows FROM."""

    source: str
    condition: str

    def __str__(self) -> str:
        return f"{self.source} WHERE {self.condition}"

    def update(self, assignments: str) -> str:
        return f"UPDATE {self.source} SET {assignments} WHERE {self.condition}"


def insert_select(table: str, values: Mapping[str, str], rest: str, overriding: str = "") -> str:
    """An INSERT ... SELECT. `values` has the SQL for each column, and `rest` starts at FROM."""
    return f"""INSERT INTO {table} ({", ".join(values)}) {overriding}
        SELECT {", ".join(values.values())} {rest}"""


def listed(columns: Iterable[str]) -> dict[str, str]:
    """Give each column the value of the same name in the list `r`."""
    return {column: f"r.{column}" for column in columns}


class Tables:
    """The name of each table in SQL."""

    history: str
    job: str
    queue: str
    group_state: str
    limiter: str
    limiter_key: str
    unique_key: str
    schedule: str
    subscription: str
    workflow: str
    step: str
    step_news: str
    job_record: str
    job_wait: str
    job_signal: str
    job_cleanup: str
    progress: str
    log: str
    tally: str
    census: str
    task: str
    manifest: str
    worker: str
    activity: str
    # Last, because `destroy` drops it only after all the other tables.
    migration: str


TABLES = tuple(Tables.__annotations__)


class Dialect(Tables, ABC):
    kind: ClassVar[Literal["postgresql", "mysql", "sqlite"]]
    title: ClassVar[str]
    now: str
    # The seconds by which a test has moved that clock.
    ahead = 0.0
    # These lock the table `j`.
    lock: ClassVar[str] = "FOR UPDATE"
    skip_locked: ClassVar[str] = "FOR UPDATE SKIP LOCKED"
    claim_order: ClassVar[str] = "priority DESC, id"
    less_urgent: ClassVar[str] = "priority < :priority"
    # The condition and the column that reach scheduled jobs through their index.
    scheduled: ClassVar[str] = "state = 'scheduled'"
    due_at: ClassVar[str] = "run_at"
    # The condition that a search by deadline must add, to use its index.
    may_expire: ClassVar[str] = "TRUE"
    # The condition that finds expired history through its index.
    expired: ClassVar[str] = "expires_at <= {now} ORDER BY expires_at"
    # Conditions under which the index of failed or of cancelled jobs is read in order of id.
    history_parts: ClassVar[tuple[str, ...]] = ("TRUE",)
    # An index hint, after a table's alias, that reads rows in order of id with no sort.
    by_id: ClassVar[str] = ""
    # Lets an INSERT give a job the id that it had before.
    own_id: ClassVar[str] = ""
    # A read whose last column is the isolation level.
    isolation: ClassVar[str] = "SHOW transaction_isolation"
    # Seconds between reads of `change_probe`, when notifications are not available: as a rule, and
    # while its answer has lately changed.
    probe_interval: ClassVar[float] = 0.06
    busy_probe_interval: ClassVar[float] = 0.008

    def __init__(self, schema: str, prefix: str) -> None:
        # These are the only names that are written into SQL as text.
        if not isinstance(schema, str) or not re.fullmatch(r"[a-z_][a-z0-9_]{0,23}", schema):
            raise validation.refuse(
                "schema", "1 to 24 of a-z, 0-9 and _, with no digit first", schema
            )
        if not isinstance(prefix, str) or not re.fullmatch(r"([a-z_][a-z0-9_]{0,19})?", prefix):
            raise validation.refuse(
                "prefix", "up to 20 of a-z, 0-9 and _, with no digit first", prefix
            )
        self.schema = schema
        self.prefix = prefix
        self.namespace = f"{schema}_{prefix}"
        vars(self).update({name: self.table(name) for name in TABLES})
        # The times of a new row that cannot be left to the columns' defaults.
        self.stamps: dict[str, str] = {}
        # Whether the server is a node of a Galera cluster, once that is known.
        self.galera: bool | None = None
        # Part of the idempotency key of each job that this process enqueues. See `Record.key_seed`.
        self.key_seed = secrets.randbits(30) << 1
        # Whether a worker of release 0.1 is running, which gives every job its id as its key.
        self.has_old_workers = False
        self.wrong_database: str | None = None

    def refuse_wrong_database(self) -> None:
        """Called before the usual error for a caller's connection that lacks these tables."""
        if self.wrong_database:
            raise UsageError(self.wrong_database)

    def table(self, name: str) -> str:
        return self.namespace + name

    def set_ahead(self, seconds: float) -> None:
        """Move the clock that every statement reads this many seconds ahead."""
        real, self.ahead = type(self)(self.schema, self.prefix), seconds
        self.now = f"({real.after(repr(seconds))})" if seconds else real.now
        self.stamps = dict.fromkeys(("created_at", "run_at") if seconds else (), self.now)

    @abstractmethod
    def after(self, seconds: str) -> str:
        """The time that many seconds from now."""

    @abstractmethod
    def instant(self, epoch: str) -> str:
        """The time that many seconds from the epoch."""

    @abstractmethod
    def epoch(self, time: str) -> str:
        """A time as seconds from the epoch."""

    @property
    def paused(self) -> str:
        """Whether a row of the queue table is paused now."""
        return f"(paused OR paused_until > {self.epoch(self.now)})"

    def micros(self, time: str) -> str:
        """A time as whole microseconds from the epoch."""
        return f"CAST({self.epoch(time)} * 1e6 + 0.5 AS INTEGER)"

    def size(self, column: str) -> str:
        return f"COALESCE(OCTET_LENGTH({column}), 0)"

    def tail(self, column: str, length: int) -> str:
        return f"RIGHT({column}, {length})"

    def raw(self, column: str) -> str:
        """A text column, in a form that can be fetched whatever bytes it holds."""
        return column

    def using(self, index: str) -> str:
        """An index hint, after a table's alias, that makes the statement use one index."""
        return ""

    def pack(self, rows: Sequence[object]) -> str:
        """The value of the `:rows` parameter."""
        return msgspec.json.encode(rows).decode()

    def text(self, parameter: str) -> str:
        """A parameter whose value `pack_text` made."""
        return parameter

    def pack_text(self, text: str) -> str:
        return text

    def pack_ids(self, ids: Sequence[int]) -> str:
        """The value of the `:ids` parameter."""
        return self.pack(ids)

    @abstractmethod
    def rows(self, columns: Columns) -> str:
        """The objects of `:rows` as the table `r`, in order."""

    @abstractmethod
    def list_of(self, column: str, kind: Type) -> str:
        """The plain values of `:rows` as the table `r`, in order. Integers come by `pack_ids`."""

    def among(self, column: str, parameter: str) -> str:
        """Whether a text is in the list that `pack` made for a parameter."""
        source = self.list_of("wanted", "text").replace(":rows", parameter)
        return f"{column} IN (SELECT r.wanted FROM {source})"

    def typed(self, parameter: str, kind: Type) -> str:
        return parameter

    @abstractmethod
    def jobs_beside(self, table: str, condition: str, lock: str = "") -> str:
        """FROM and WHERE that look up the job whose id each row of `table` has."""

    @abstractmethod
    def update_each(self, columns: Columns, assignments: Mapping[str, str], table: str = "") -> str:
        """Update the job, or the row of another table, with the id of each of `:rows`."""

    def block_each(self, ids: Sequence[int], keys: Sequence[str]) -> tuple[str, dict[str, object]]:
        """An update that makes each job wait for its key. The ids must be in order."""
        if len(set(keys)) == 1:
            update = self.by_ids(self.job).update("state = 'blocked', waits_for = :key")
            return update, {"key": keys[0], "ids": self.pack_ids(ids)}
        assignments = {"state": "'blocked'", "waits_for": "r.lane"}
        rows = [{"id": job_id, "lane": key} for job_id, key in zip(ids, keys, strict=True)]
        return self.update_each({"id": "int", "lane": "text"}, assignments), {
            "rows": self.pack(rows)
        }

    @abstractmethod
    def by_ids(self, table: str) -> Reach:
        """Find the rows of `:ids`, and touch no other row."""

    @abstractmethod
    def by_keys(self, table: str, column: str) -> Reach:
        """Like `by_ids`, for the texts of `:keys`. `column` is the primary key."""

    @abstractmethod
    def by_column(self, table: str, column: str, index: str) -> Reach:
        """Like `by_ids`, for rows with one of `:ids` in `column`, the first column of `index`."""

    def delete(self, source: str, condition: str) -> str:
        return f"DELETE FROM {source} WHERE {condition}"

    def delete_by_ids(self, table: str) -> str:
        return self.delete(*self.by_ids(table))

    def delete_by_keys(self, table: str, column: str) -> str:
        return self.delete(*self.by_keys(table, column))

    @abstractmethod
    def first_blocked(self, keys: Sequence[str], depth: int) -> tuple[str, dict[str, object]]:
        """A read of (waits_for, id, limiters) for the `depth` oldest jobs of each key."""

    def upsert(
        self, table: str, key: str, values: Mapping[str, str], source: str, *, add: bool = False
    ) -> str:
        """Write a row of `values` for each row of `source`. With `add`, add to the stored values.

        A row that exists is left locked, even if the key is the only column to write.
        """
        others = [column for column in values if column not in key.split(", ")]
        sets = ", ".join(
            f"{column} = {f'{table}.{column} + ' * add}excluded.{column}"
            for column in others or values
        )
        on_conflict = f"ON CONFLICT ({key}) DO UPDATE SET {sets} WHERE {bool(others)}"
        return insert_select(table, values, f"FROM {source} WHERE TRUE {on_conflict}")

    def on_duplicate(self, key: str, assignments: str) -> str:
        return f"ON CONFLICT ({key}) DO UPDATE SET {assignments}"

    def gather(self, select: str) -> str:
        """Join the results of a query of one JSON `item` a row into as few rows as is safe."""
        return select

    def change_probe(self) -> str:
        """A cheap read whose answer changes when there may be new jobs."""
        # The second column notices a late commit, whose id need not be the highest.
        return f"""
            SELECT (SELECT MAX(id) FROM {self.job}), (
                SELECT id FROM {self.job} AS j {self.using("job_ready")} WHERE state = 'ready'
                ORDER BY queue, {self.claim_order} LIMIT 1
            ), (SELECT MAX(id) FROM {self.job_signal})"""

    @abstractmethod
    def has_table(self, name: str) -> str:
        """A read that gives a row if one of our tables exists."""

    @abstractmethod
    def column_names(self, table: str) -> str:
        """A read of the names of one of our tables' columns."""
