"""Reads that explain why a queue is slow or stuck."""

from collections.abc import Collection
from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.model.sentinels import LAST_LANE, MissingHandler

# The name used here for a table's primary key, whatever its index is called.
PRIMARY = "PRIMARY"


class OldSnapshot(NamedTuple):
    pid: int
    application: str
    seconds: float
    dead_rows: int


async def oldest_snapshot(db: StoreConnection) -> OldSnapshot | None:
    """On PostgreSQL, the transaction that has blocked vacuum for longest, if we may see it."""
    d = db.dialect
    if d.kind != "postgresql":
        return None
    rows = await db.execute(
        f"""SELECT pid, application_name, {d.epoch(f"{d.now} - xact_start")},
                   pg_stat_get_dead_tuples(CAST('{d.job}' AS regclass))
            FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'
              AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND xact_start IS NOT NULL
            ORDER BY xact_start LIMIT 1"""
    )
    return OldSnapshot(*rows[0]) if rows else None


async def indexes(db: StoreConnection) -> dict[tuple[str, str], bool]:
    """Whether each index can be used, by its table and its name. Some may not be Skiplock's."""
    d = db.dialect
    select = {
        "postgresql": f"""
            SELECT '"{d.schema}".' || t.relname,
                   CASE WHEN indisprimary THEN '{PRIMARY}' ELSE i.relname END, indisvalid
            FROM pg_catalog.pg_index JOIN pg_catalog.pg_class AS i ON i.oid = indexrelid
            JOIN pg_catalog.pg_class AS t ON t.oid = indrelid
            WHERE t.relnamespace = to_regnamespace('"{d.schema}"')""",
        "mysql": """
            SELECT table_name, index_name, TRUE FROM information_schema.statistics
            WHERE table_schema = DATABASE()""",
        # A table cannot lose its primary key.
        "sqlite": f"""
            SELECT tbl_name, CASE type WHEN 'table' THEN '{PRIMARY}' ELSE name END, TRUE
            FROM sqlite_master""",
    }
    rows = await db.execute(select[d.kind], {})
    return {(table, name): bool(valid) for table, name, valid in rows}


async def orphans(db: StoreConnection, not_workers: Collection[int]) -> tuple[int, int]:
    """Count the running jobs whose worker's lease has expired, and those workers."""
    d = db.dialect
    [(jobs, workers)] = await db.execute(
        f"""SELECT COUNT(*), COUNT(DISTINCT worker) FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND worker NOT IN ({", ".join(map(str, not_workers))})
              AND worker NOT IN (
                  SELECT id FROM {d.worker} WHERE {d.epoch("seen_at")} + lease > {d.epoch(d.now)}
              )"""
    )
    return jobs, workers


async def set_aside(db: StoreConnection) -> list[tuple[MissingHandler, int, int]]:
    """What the jobs that were set aside need, with how many need each, and the first one's id."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT waits_for, COUNT(*), MIN(id) FROM {d.job} AS j {d.using("job_blocked")}
            WHERE waits_for > :lanes GROUP BY waits_for ORDER BY 2 DESC, 1""",
        {"lanes": LAST_LANE},
    )
    return [(MissingHandler.load(key), count, first) for key, count, first in rows]
