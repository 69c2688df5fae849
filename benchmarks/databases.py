"""The servers of a run, and a fresh database on one of them for each measurement."""

import sqlite3
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg

from tests.support import servers


class Servers(ExitStack):
    """Uses the URLs given, and starts a throwaway server for any other kind that is needed."""

    def __init__(self, **urls):
        super().__init__()
        self._urls = urls

    def url(self, kind):
        if not self._urls[kind]:
            server = {"postgresql": servers.Postgres, "mysql": servers.MariaDB}[kind]
            self._urls[kind] = self.enter_context(server()).url
        return self._urls[kind]

    def version(self, kind):
        if kind == "sqlite":
            return f"SQLite {sqlite3.sqlite_version}"
        [(text,)] = servers.execute(self.url(kind), "SELECT version()")
        if kind == "postgresql":
            return " ".join(text.split()[:2])
        return f"{'MariaDB' if 'MariaDB' in text else 'MySQL'} {text.split('-')[0]}"

    @contextmanager
    def fresh(self, kind):
        with ExitStack() as stack:
            if kind == "sqlite":
                url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/jobs.db"
            else:
                url = stack.enter_context(servers.fresh_database(self.url(kind)))
            yield stack.enter_context(closing(Database(kind, url)))


class Database:
    """The harness's own view of the database that a system works on."""

    def __init__(self, kind, url):
        self.kind = kind
        self.url = url
        self._connection = servers.connect(url, autocommit=True)
        if kind == "postgresql":
            # Counting must take as little as it can from the system that is being timed.
            self.execute("SET max_parallel_workers_per_gather = 0; SET jit = off")

    def close(self):
        self._connection.close()

    def execute(self, statement):
        if self.kind != "postgresql":
            statement = statement.replace("skiplock.", "skiplock_")
        cursor = self._connection.cursor()
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else []

    def value(self, statement):
        return self.execute(statement)[0][0]

    def settle(self):
        """Do now what loading has left to do, so that it does not fall in the timed part."""
        if self.kind == "postgresql":
            self.execute("VACUUM ANALYZE")
            self.checkpoint()
        elif self.kind == "mysql":
            for (table,) in self.execute("SHOW TABLES"):
                self.execute(f"ANALYZE TABLE {table}")

    def checkpoint(self):
        with suppress(psycopg.errors.InsufficientPrivilege):
            self.execute("CHECKPOINT")
