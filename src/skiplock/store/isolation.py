"""Finding the rows that the database refuses to write, so that they do not block other rows."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from skiplock.errors import DatabaseError, DataRejected, InvalidPayload, SchemaError

T = TypeVar("T")

# Exactly these types mean that nothing was written, and that one row may be the cause.
_REFUSALS = DatabaseError, DataRejected, SchemaError, InvalidPayload


def write_isolating(
    write: Callable[[Sequence[T]], object],
    rows: Sequence[T],
    on_refused: Callable[[T, Exception], object],
) -> None:
    """Call `write` with `rows`, in order, and with the halves of any part that it refuses.

    A row that is refused on its own goes to `on_refused`. Any other error is raised at once.
    """
    try:
        write(rows)
        return
    except Exception as error:
        if type(error) not in _REFUSALS:
            raise
        if len(rows) == 1:
            on_refused(rows[0], error)
            return
    write_isolating(write, rows[: len(rows) // 2], on_refused)
    write_isolating(write, rows[len(rows) // 2 :], on_refused)
