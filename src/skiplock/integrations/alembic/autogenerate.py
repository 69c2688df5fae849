"""Hiding Skiplock's tables from Alembic, which would drop any table that has no model."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from alembic import context as environment
from alembic.autogenerate.api import AutogenContext
from sqlalchemy import Inspector

from skiplock.app import Skiplock
from skiplock.db.dialects.dialect import TABLES
from skiplock.model import validation

NameFilter = Callable[[str | None, Any, Any], bool]

_PGMQ_SCHEMA = "pgmq"


def include_name(jobs: Skiplock) -> NameFilter:
    """Make the `include_name` filter that hides an app's tables from `revision --autogenerate`.

    Pass it to `context.configure` in `env.py`. From Alembic 1.18, Skiplock's plug-in does the same
    with no set-up.

    Args:
        jobs: The app. Its `schema` and `prefix` give the names. It makes no connection.

    Returns:
        A function of `name`, `type_` and `parent_names`. It returns False for Skiplock's tables,
        and for pgmq's schema if the app has a pgmq queue. It returns True for every other name.

    Raises:
        InvalidOption: `jobs` is not an app.
    """
    if not isinstance(jobs, Skiplock):
        raise validation.refuse("include_name: jobs", "a Skiplock", jobs)

    def is_included(name: str | None, type_: str, parent_names: Mapping[str, str | None]) -> bool:
        d = jobs._database.dialect
        if type_ == "schema":
            return not (name == _PGMQ_SCHEMA and jobs._database.sources.declared)
        if type_ != "table":
            return True
        if d.kind != "postgresql":
            return name not in set(map(d.table, TABLES))
        is_ours = name in {d.prefix + table for table in TABLES}
        return not (is_ours and (parent_names.get("schema_name") or _default_schema()) == d.schema)

    return is_included


def _default_schema() -> str | None:
    """Alembic gives no name for the first schema of the search path, which may well be ours."""
    try:
        return environment.get_context().dialect.default_schema_name
    except NameError:  # `compare_metadata` was called without an `env.py`.
        return "public"


def hide_found_tables(context: AutogenContext) -> None:
    """Hide the tables of every app in the database, without knowing the apps."""
    is_included, default = context.run_name_filters, context.dialect.default_schema_name
    # A table that has a model stays, or Alembic would want to create it.
    modelled = {(table.schema or default, table.name) for table in context.sorted_tables}

    @cache
    def ours(schema: str | None) -> set[str]:
        return _find_tables(context.inspector, schema)

    def run_name_filters(name: str | None, type_: Any, parent_names: Any) -> bool:
        if not is_included(name, type_, parent_names):
            return False
        if (
            type_ != "table"
            or ((schema := parent_names["schema_name"]) or default, name) in modelled
        ):
            return True
        if schema == _PGMQ_SCHEMA:
            return not any(map(ours, context.inspector.get_schema_names()))
        return name not in ours(schema)

    context.run_name_filters = run_name_filters  # type: ignore[method-assign]


def _find_tables(inspector: Inspector, schema: str | None) -> set[str]:
    """An app's version table has a `skiplock_version` column, and its name gives the prefix."""
    names = inspector.get_table_names(schema)

    def columns(table: str) -> list[str]:
        return [column["name"] for column in inspector.get_columns(table, schema)]

    prefixes = [
        name.removesuffix("migration")
        for name in names
        if name.endswith("migration") and "skiplock_version" in columns(name)
    ]
    return {prefix + table for prefix in prefixes for table in TABLES}
