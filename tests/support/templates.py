"""Cloning a migrated database, which is much cheaper than migrating a new one for each test."""

from contextlib import closing, contextmanager

from skiplock import Skiplock
from skiplock.db.url import parse_url
from tests.support.servers import connect, database_name, drop_database, execute, url_of


class Template:
    """A database with Skiplock's tables and no jobs. `with_pgmq` installs pgmq, without queues."""

    def __init__(self, server_url, *, with_pgmq=False):
        self._server_url = server_url
        self._is_mysql = parse_url(server_url).kind == "mysql"
        self._name = database_name()
        url = url_of(server_url, self._name)
        self._admin = connect(server_url, autocommit=True)
        self._admin.cursor().execute(f"CREATE DATABASE {self._name}")
        with closing(Skiplock(url)) as app, closing(connect(url, autocommit=True)) as db:
            cursor = db.cursor()
            for statement in app.migration_sql():
                cursor.execute(statement)
            if with_pgmq:
                from pgmq.install import get_embedded_install_sql  # Slow to import.

                cursor.execute(get_embedded_install_sql())
        self._tables = [name for (name,) in execute(url, "SHOW TABLES")] if self._is_mysql else []

    def close(self):
        with closing(self._admin):
            drop_database(self._admin, self._name)

    @contextmanager
    def clone(self):
        """Yield the URL of a new copy, and drop the copy afterwards."""
        name = database_name()
        try:
            for statement in self._statements_to_copy(name):
                self._admin.cursor().execute(statement)
            yield url_of(self._server_url, name)
        finally:
            drop_database(self._admin, name)

    def _statements_to_copy(self, name):
        if not self._is_mysql:
            return [f"CREATE DATABASE {name} TEMPLATE {self._name}"]
        return [
            f"CREATE DATABASE {name}",
            *(f"CREATE TABLE {name}.{table} LIKE {self._name}.{table}" for table in self._tables),
            f"INSERT INTO {name}.skiplock_migration SELECT * FROM {self._name}.skiplock_migration",
            # Each copy is an installation of its own, as if it had been migrated.
            f"""UPDATE {name}.skiplock_migration SET installation = UUID()
                WHERE installation IS NOT NULL""",
        ]
