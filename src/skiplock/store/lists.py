"""Sending lists of rows to the database in statements of a safe size, and fetching them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter, countOf
from typing import Any, TypeVar, get_args

import msgspec

from skiplock.db.connection import Params, Rows, StoreConnection
from skiplock.db.dialects.dialect import Columns, Dialect, Type

T = TypeVar("T")

MOST_ROWS = 5_000
MOST_CHARACTERS = 1024 * 1024


def batches(rows: Sequence[T], size: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Split `rows`, in order. A row larger than the bound goes alone."""
    if 0 < len(rows) <= MOST_ROWS and sum(map(size, rows)) <= MOST_CHARACTERS:
        yield rows
        return
    start = total = 0
    for index, characters in enumerate(map(size, rows)):
        total += characters
        if index > start and (total > MOST_CHARACTERS or index - start == MOST_ROWS):
            yield rows[start:index]
            start, total = index, characters
    if rows:
        yield rows[start:]


async def write_rows(
    db: StoreConnection, sql: str, rows: Sequence[T], size: Callable[[T], int] = lambda row: 0
) -> None:
    """Run a statement for each batch of `rows`, which it gets as the `:rows` parameter."""
    for part in batches(rows, size):
        await db.execute(sql, {"rows": db.dialect.pack(part)})


class PackedRows:
    """Rows as a table `r`, where `packed[column]` is the SQL for a column.

    Rows mostly differ only in their first column, and parsing JSON objects is a third of a
    statement's work. So a column that is the same in all rows is sent once, and if only the first
    column is left, it is sent as a plain list.
    """

    def __init__(self, d: Dialect, rows: Sequence[object], columns: Columns) -> None:
        key, *others = columns
        shared = {}
        for column in others if rows and others[1:] else ():
            value_of = attrgetter(column)
            value = value_of(rows[0])
            # The last row shows most differences, so the others are seldom compared in vain.
            may_be_shared = value == value_of(rows[-1]) and is_plain(value)
            if may_be_shared and countOf(map(value_of, rows), value) == len(rows):
                shared[column] = value
        self._values = {column: f"r.{column}" for column in columns}
        for column, value in shared.items():
            # A literal NULL lets the planner drop whatever is computed from it.
            sql = "NULL" if value is None else f":{column}"
            self._values[column] = d.typed(sql, columns[column])
        self._dialect = d
        self.length = len(rows)
        self.params: dict[str, object] = shared
        # Whether there is only one row, and all of its values are in parameters.
        self.is_lone = False
        if len(shared) == len(others):
            keys = list(map(attrgetter(key), rows))
            self.is_lone, self.params["first"] = len(keys) == 1, keys[0]
            self.table = d.list_of(key, columns[key])
            self.params["rows"] = d.pack_ids(keys) if columns[key] == "int" else d.pack(keys)
        else:
            self.table = d.rows({name: columns[name] for name in columns if name not in shared})
            self.params["rows"] = d.pack(rows)

    def __getitem__(self, column: str) -> str:
        return self._values[column]

    def jobs(self, condition: str, lock: str = "") -> str:
        """FROM and WHERE that give, as `j`, the job whose id each row has."""
        d = self._dialect
        if self.is_lone:  # Unpacking a list would be most of the statement's work.
            job_id = d.typed(":first", "int")
            return f"FROM {d.job} AS j WHERE j.id = {job_id} AND {condition} {lock}"
        return d.jobs_beside(self.table, condition, lock)


def is_plain(value: object) -> bool:
    """Whether it may be a parameter. Other text must be encoded, as `MySQL.pack` explains."""
    return not isinstance(value, str) or (value.isascii() and len(value) < 10_000)


async def fetch(db: StoreConnection, columns: str, rest: str, params: Params) -> Rows:
    """`SELECT columns rest`, for many rows of numbers and text."""
    if db.dialect.kind == "postgresql":
        return await db.execute(f"SELECT {columns} {rest}", params)
    return await fetch_items(db, f"SELECT JSON_ARRAY({columns}) AS item {rest}", params)


async def fetch_items(
    db: StoreConnection, select: str, params: Params, kind: Any = list[list[Any]]
) -> list[Any]:
    """Read one JSON `item` a row, which MySQL's and SQLite's drivers fetch several times faster."""
    rows = await db.execute(db.dialect.gather(select), params)
    items = [item.encode() if isinstance(item, str) else item for (item,) in rows if item]
    document = b"[" + b",".join(items) + b"]"
    try:
        return _decoder(kind).decode(document)
    except (msgspec.DecodeError, UnicodeDecodeError):
        import json

        # SQLite stores any bytes as text. Kept as surrogates, bad bytes fail only their own job.
        values = json.loads(document.decode(errors="surrogateescape"))
        return msgspec.convert(values, kind)  # type: ignore[no-any-return]


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[list[Any]]:
    return msgspec.json.Decoder(kind)


def column_types(row: type, *, without: str = "") -> Columns:
    """The columns that a struct is sent as: its fields, with the SQL types of their annotations."""
    numbers: dict[object, Type] = {int: "int", float: "float"}
    return {
        name: numbers.get(next(iter(get_args(annotation)), annotation), "text")
        for name, annotation in row.__annotations__.items()
        if name != without
    }
