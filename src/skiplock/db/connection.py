"""What the store needs from a connection.

Each store operation is an `async def` that awaits nothing but its connection. On a blocking
connection it never suspends, so `finish_now` runs it without an event loop.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from skiplock.db.dialects.dialect import Dialect

P = ParamSpec("P")
T = TypeVar("T")
Params = Mapping[str, object]
NO_PARAMS: Params = MappingProxyType({})
Rows = Sequence[Sequence[Any]]


class StoreConnection(Protocol):
    dialect: Dialect
    # Whether this is the caller's connection, whose transaction may keep locks for any time.
    is_callers: bool

    async def execute(self, sql: str, params: Params = NO_PARAMS) -> Rows:
        """Run a statement with `:name` parameters.

        On MySQL, which has no RETURNING, an INSERT returns one row: the first id that it made,
        and how many rows it wrote, or None if the library cannot tell.
        """

    def transaction(self) -> AbstractAsyncContextManager[None]:
        """Make the statements inside atomic, by joining the open transaction if there is one."""


Operation = Callable[Concatenate[StoreConnection, P], Coroutine[Any, Any, T]]


def decoded(raw: str | bytes) -> str:
    """The text of a column that was read with `Dialect.raw`."""
    return raw if isinstance(raw, str) else raw.decode(errors="replace")
