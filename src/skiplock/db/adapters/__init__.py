"""Adapters, which run the store's statements on the caller's connection.

We never end the caller's transaction, retry a statement, or change a setting. A library is
recognised by the names of its classes, so no library is imported here.
"""

from functools import lru_cache
from typing import Any

from skiplock.db.adapters import frameworks, libraries
from skiplock.db.adapters.adapter import Adapter
from skiplock.db.adapters.custom import Custom
from skiplock.db.dialects import DIALECTS
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import UsageError

_ADAPTERS: dict[str, type[Adapter]] = {
    "psycopg.Connection": libraries.Psycopg,
    "psycopg.AsyncConnection": libraries.AsyncPsycopg,
    "psycopg2.connection": libraries.Psycopg2,
    "asyncpg.Connection": libraries.Asyncpg,
    "asyncpg.PoolConnectionProxy": libraries.Asyncpg,
    "pymysql.Connection": libraries.MySQLAdapter,
    "MySQLdb.Connection": libraries.MySQLAdapter,
    "aiomysql.Connection": libraries.AsyncMySQLAdapter,
    "asyncmy.Connection": libraries.AsyncMySQLAdapter,
    "sqlite3.Connection": libraries.Sqlite3,
    "aiosqlite.Connection": libraries.Aiosqlite,
    "sqlalchemy.Connection": frameworks.SQLAlchemy,
    "sqlalchemy.Session": frameworks.SQLAlchemy,
    "sqlalchemy.scoped_session": frameworks.SQLAlchemy,
    "sqlalchemy.AsyncConnection": frameworks.AsyncSQLAlchemy,
    "sqlalchemy.AsyncSession": frameworks.AsyncSQLAlchemy,
    "sqlalchemy.async_scoped_session": frameworks.AsyncSQLAlchemy,
    "django.BaseDatabaseWrapper": frameworks.Django,
    "django.ConnectionProxy": frameworks.Django,
    "skiplock.Connection": libraries.Own,
    "skiplock.AsyncConnection": libraries.AsyncOwn,
}
_LIBRARIES = {name.partition(".")[0] for name in _ADAPTERS}


@lru_cache(maxsize=256)
def class_names(kind: type) -> tuple[str, ...]:
    """A class and its parents, each as "library.Name"."""
    return tuple(f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in kind.__mro__)


@lru_cache(maxsize=256)
def _adapter_for(kind: type) -> type[Adapter]:
    names = class_names(kind)
    if known := next((_ADAPTERS[name] for name in names if name in _ADAPTERS), None):
        return known
    # A pool, an engine or a cursor may have an execute() too, but is not a custom connection.
    if any(name.partition(".")[0] in _LIBRARIES for name in names) or not hasattr(kind, "execute"):
        raise UsageError(
            f"connection= takes a connection or a session, got a {names[0]}. Pass the one that "
            "holds your transaction, or an object of your own with execute(sql, params)."
        )
    return Custom


def adapt(connection: Any, dialect: Dialect) -> Adapter:
    adapter = _adapter_for(type(connection))(connection, dialect)  # type: ignore[arg-type]
    if adapter.kind != dialect.kind:
        dialect.refuse_wrong_database()
        other = DIALECTS[adapter.kind].title if adapter.kind in DIALECTS else adapter.kind
        raise UsageError(
            f"The connection is to {other}, but this app keeps its jobs in {dialect.title}. "
            "A job can only join a transaction in the database that holds it."
        )
    return adapter
