"""The adapter for a custom connection: any object with an `execute(sql, params)` method."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from skiplock.db.adapters.adapter import Adapter
from skiplock.db.adapters.frameworks import STYLES
from skiplock.db.adapters.libraries import gives_rows
from skiplock.db.connection import Rows
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import UsageError


class Custom(Adapter):
    def __init__(self, connection: Any, dialect: Dialect) -> None:
        super().__init__(connection, dialect)
        self.kind = dialect.kind
        self.is_async = inspect.iscoroutinefunction(connection.execute)
        style = getattr(connection, "paramstyle", "qmark" if self.kind == "sqlite" else "format")
        if style not in STYLES:
            raise UsageError(f"paramstyle must be one of {', '.join(STYLES)}, got {style!r}.")
        self.style = STYLES[style]

    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        rows = self.connection.execute(sql, tuple(values))
        if self.is_async:
            rows = await rows
        if self.kind == "mysql" and sql.startswith("INSERT"):
            # ROW_COUNT() would be about any statement that the connection has run since.
            return await self.fetch("SELECT LAST_INSERT_ID(), NULL", ())
        if not gives_rows(sql):
            return []
        if not isinstance(rows, Sequence):
            raise UsageError(
                f"{type(self.connection).__name__}.execute() must return a list of rows, and be "
                f"an async def if it is async. It returned {type(rows).__name__}."
            )
        return [tuple(row.values()) if isinstance(row, Mapping) else row for row in rows]
