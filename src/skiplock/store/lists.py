"""Sending a list of rows to the database, in statements of a safe size."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TypeVar

from skiplock.store.dialects.dialect import Columns, Dialect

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


class Listing:
    """Rows as a table `r`, where `listing[column]` is the SQL for a column.

    Rows mostly differ only in their first column, and taking JSON objects apart is a third of a
    statement's work. So then that column travels as a plain list, and each of the others once.
    """

    def __init__(self, d: Dialect, rows: Sequence[object], columns: Columns) -> None:
        key, *others = columns
        alike = set(map(attrgetter(*others), rows))
        self._values = {column: f"r.{column}" for column in columns}
        self.length = len(rows)
        self.params: dict[str, object]
        if len(alike) == 1 and all(map(_is_plain, shared := alike.pop())):
            keys = list(map(attrgetter(key), rows))
            self.table = d.list_of(key, columns[key])
            self.params = dict(zip(others, shared, strict=True))
            self.params["rows"] = d.pack_ids(keys) if columns[key] == "int" else d.pack(keys)
            self._values |= {column: d.typed(f":{column}", columns[column]) for column in others}
        else:
            self.table = d.rows(columns)
            self.params = {"rows": d.pack(rows)}

    def __getitem__(self, column: str) -> str:
        return self._values[column]


def _is_plain(value: object) -> bool:
    # Other text needs what `pack` does for it: see MySQL.
    return not isinstance(value, str) or (value.isascii() and len(value) < 10_000)
