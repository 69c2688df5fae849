"""Tables that fit the terminal by cutting or dropping only the less important columns.

rich's own tables would cut any column, and a truncated id is the id of another job.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from rich.text import Text

from skiplock.cli.admin.output import line, show

T = TypeVar("T")

GAP = 2


@dataclass(frozen=True, eq=False)
class Column(Generic[T]):
    title: str
    cell: Callable[[T], object]
    right: bool = False
    # The width to which the column may be cut. None means that it is never cut.
    least: int | None = None
    # Whether a cut keeps the end, which is what tells tasks of one package apart.
    keep_end: bool = False
    # What happens to the column if it does not fit. The rightmost column is removed first.
    otherwise: Literal["dropped", "under"] | None = None


def optional_number(title: str, cell: Callable[[T], object]) -> Column[T]:
    """Return a right-aligned column that is dropped if there is no room for it."""
    return Column(title, cell, right=True, otherwise="dropped")


def room() -> int:
    """Return the width available. A pipe has no limit, unless COLUMNS is set."""
    limited = sys.stdout.isatty() or "COLUMNS" in os.environ
    return shutil.get_terminal_size().columns if limited else sys.maxsize


def show_table(columns: Sequence[Column[T]], rows: Sequence[T]) -> None:
    show(table(columns, rows, room()))


def table(columns: Sequence[Column[T]], rows: Sequence[T], width: int) -> Iterator[Text]:
    cells = {
        column: [Text(column.title, "bold"), *(_text(column.cell(row)) for row in rows)]
        for column in columns
    }
    widths = _fit({column: max(each.cell_len for each in cells[column]) for column in cells}, width)
    under = [each for each in columns if each not in widths and each.otherwise == "under"]
    for number in range(len(rows) + 1):
        row = Text(" " * GAP).join(_sized(cells[c][number], c, size) for c, size in widths.items())
        row.rstrip()
        yield row
        for column in under if number else ():
            if (cell := cells[column][number]).plain != "-":
                cell.truncate(width - GAP, overflow="ellipsis")
                yield Text(" " * GAP) + cell


def _text(value: object) -> Text:
    return value if isinstance(value, Text) else line(value) if value else Text("-", "dim")


def _fit(wanted: dict[Column[T], int], width: int) -> dict[Column[T], int]:
    widths = {column: min(size, column.least or size) for column, size in wanted.items()}

    def spare() -> int:
        return width - sum(widths.values()) - GAP * (len(widths) - 1)

    for column in reversed(wanted):
        if column.otherwise and spare() < 0:
            del widths[column]
    if sum(wanted[column] - size for column, size in widths.items()) <= spare():
        return {column: wanted[column] for column in widths}
    while spare() > 0:
        for column in [each for each in widths if widths[each] < wanted[each]][: spare()]:
            widths[column] += 1
    return widths


def _sized(cell: Text, column: Column[T], width: int) -> Text:
    if column.keep_end and cell.cell_len > width:
        cell = Text("…" + cell.plain[1 - width :], cell.style)
    if cell.cell_len > width:
        cell.truncate(width, overflow="ellipsis")
    padding = Text(" " * (width - cell.cell_len))
    return Text().join((padding, cell) if column.right else (cell, padding))
