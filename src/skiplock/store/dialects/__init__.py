"""How the databases differ."""

from skiplock.store.dialects.dialect import Dialect
from skiplock.store.dialects.mysql import MySQL
from skiplock.store.dialects.postgresql import PostgreSQL
from skiplock.store.dialects.sqlite import SQLite

DIALECTS: dict[str, type[Dialect]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}
