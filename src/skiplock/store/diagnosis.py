"""Reads that explain why a queue is slow."""

from typing import NamedTuple

from skiplock.store.connection import Connection


class OldSnapshot(NamedTuple):
    pid: int
    application: str
    seconds: float
    dead_rows: int


async def oldest_snapshot(db: Connection) -> OldSnapshot | None:
    """On PostgreSQL, the transaction that has kept vacuum waiting for longest, if we may see it."""
    d = db.dialect
    if d.kind != "postgresql":
        return None
    rows = await db.execute(
        f"""SELECT pid, application_name, {d.epoch(f"{d.now} - xact_start")},
                   pg_stat_get_dead_tuples(CAST('{d.job}' AS regclass))
            FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'
              AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND xact_start IS NOT NULL
            ORDER BY xact_start LIMIT 1""",
        {},
    )
    return OldSnapshot(*rows[0]) if rows else None
