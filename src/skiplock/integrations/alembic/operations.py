"""Creating, upgrading and dropping Skiplock's tables in an Alembic revision."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress

from alembic import op

from skiplock.app import Skiplock
from skiplock.db.adapters.frameworks import SQLAlchemy
from skiplock.db.connection import Rows
from skiplock.db.dialects.dialect import TABLES, Dialect
from skiplock.errors import UsageError
from skiplock.model import validation
from skiplock.store import migrate


def upgrade_tables(jobs: Skiplock, *, after: int, to: int) -> None:
    """In a revision's `upgrade`, bring Skiplock's tables to one version of their schema.

    The statements run on Alembic's connection, in its transaction. With `--sql` they are printed.
    The revision does the same under every later release of Skiplock.

    Args:
        jobs: The app. Its `schema` and `prefix` give the names. It makes no connection.
        after: The version that the earlier revisions leave, or 0 if they make no tables. Only
            `--sql` needs it: with a connection, the migrations that the database has are skipped.
        to: The version to reach.

    Raises:
        InvalidOption: This release has no version `to`, or `after` is above it.
        SchemaError: A table of the application's has the name of one of Skiplock's.
        UsageError: Alembic's database is of another kind than the app's.
    """
    d = _dialect(jobs)
    statements = jobs.migration_sql(after, to=validation.integer(1, 10**6)("to", to))
    if op.get_context().as_sql:
        _print(statements)
    else:
        _RevisionConnection(op.get_bind(), d).run(migrate.migrate, lambda event: None, to)


def drop_tables(jobs: Skiplock) -> None:
    """In the `downgrade` of the revision that created them, drop the tables with all their jobs.

    On PostgreSQL the emptied schema stays.

    Args:
        jobs: The app. Its `schema` and `prefix` give the names. It makes no connection.

    Raises:
        UsageError: Alembic's database is of another kind than the app's.
    """
    d = _dialect(jobs)
    if op.get_context().as_sql:
        _print(f"DROP TABLE IF EXISTS {d.table(name)}" for name in TABLES)
    else:
        _RevisionConnection(op.get_bind(), d).run(migrate.destroy)


def _dialect(jobs: Skiplock) -> Dialect:
    if not isinstance(jobs, Skiplock):
        raise validation.refuse("jobs", "a Skiplock", jobs)
    d, theirs = jobs._database.dialect, op.get_context().dialect.name
    if theirs.replace("mariadb", "mysql") != d.kind:
        raise UsageError(
            f"Alembic is migrating a {theirs} database, but this app keeps its jobs in {d.title}. "
            "Give the app and Alembic the same URL."
        )
    return d


def _print(statements: Iterable[str]) -> None:
    # `op.execute` would take a colon for a parameter, and double each percent sign.
    for statement in statements:
        op.get_context().impl.static_output(f"{statement};")


class _RevisionConnection(SQLAlchemy):
    async def fetch(self, sql: str, values: Sequence[object]) -> Rows:
        # With parameters, even none, some drivers take a percent sign for a placeholder.
        options = {"no_parameters": not values}
        result = self.connection.exec_driver_sql(sql, tuple(values), execution_options=options)
        return result.fetchall() if result.returns_rows else []

    def transaction(self) -> AbstractAsyncContextManager[None]:
        # Python's sqlite3 begins no transaction for DDL, and would commit half of a migration.
        driver = self.connection.connection.driver_connection
        return self._own() if self.kind == "sqlite" and not driver.in_transaction else nullcontext()

    @asynccontextmanager
    async def _own(self) -> AsyncIterator[None]:
        await self.execute("BEGIN IMMEDIATE")
        try:
            yield
        except BaseException:
            with suppress(Exception):
                await self.execute("ROLLBACK")
            raise
        await self.execute("COMMIT")
