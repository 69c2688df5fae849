"""How the databases differ."""

from skiplock.db.dialects.dialect import Dialect
from skiplock.db.dialects.mysql import MySQL
from skiplock.db.dialects.postgresql import PostgreSQL
from skiplock.db.dialects.sqlite import SQLite

DIALECTS: dict[str, type[Dialect]] = {"postgresql": PostgreSQL, "mysql": MySQL, "sqlite": SQLite}
