"""SQLite. A transaction holds the one write lock, so rows need no locks of their own."""

from collections.abc import Mapping, Sequence

from skiplock.db.dialects.dialect import Columns, Dialect, Reach, Type


class SQLite(Dialect):
    kind = "sqlite"
    title = "SQLite"
    now = "ROUND((julianday('now') - 2440587.5) * 86400.0, 3)"
    lock = ""
    skip_locked = ""
    # Heartbeats change the probe's answer too.
    probe_interval = busy_probe_interval = 0.012

    def after(self, seconds: str) -> str:
        return f"{self.now} + {seconds}"

    def instant(self, epoch: str) -> str:
        return epoch

    def epoch(self, time: str) -> str:
        return time

    def size(self, column: str) -> str:
        return f"COALESCE(LENGTH({self.raw(column)}), 0)"

    def tail(self, column: str, length: int) -> str:
        return f"SUBSTR({column}, -{length})"

    def raw(self, column: str) -> str:
        # SQLite stores invalid UTF-8 as readily as valid, and the driver would fail the fetch.
        return f"CAST({column} AS BLOB)"

    def using(self, index: str) -> str:
        return f"INDEXED BY {self.table(index)}"

    def rows(self, columns: Columns) -> str:
        picked = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in columns)
        return f"(SELECT {picked} FROM json_each(:rows)) AS r"

    def list_of(self, column: str, kind: Type) -> str:
        return f"(SELECT value AS {column} FROM json_each(:rows)) AS r"

    def jobs_beside(self, table: str, condition: str, lock: str = "") -> str:
        join = f"{table} CROSS JOIN {self.job} AS j NOT INDEXED"
        return f"FROM {join} WHERE j.id = r.id AND {condition}"

    def update_each(self, columns: Columns, assignments: Mapping[str, str], table: str = "") -> str:
        sets = ", ".join(f"{column} = {value}" for column, value in assignments.items())
        rows = self.rows(columns)
        return f"UPDATE {table or self.job} AS j SET {sets} FROM {rows} WHERE j.id = r.id"

    def by_ids(self, table: str) -> Reach:
        return Reach(f"{table} AS j NOT INDEXED", "j.id IN (SELECT value FROM json_each(:ids))")

    def by_column(self, table: str, column: str, index: str) -> Reach:
        listed = f"j.{column} IN (SELECT value FROM json_each(:ids)) AND j.{column} IS NOT NULL"
        return Reach(f"{table} AS j {self.using(index)}", listed)

    def by_keys(self, table: str, column: str) -> Reach:
        return Reach(f"{table} AS j", f"j.{column} IN (SELECT value FROM json_each(:keys))")

    def first_blocked(self, keys: Sequence[str], depth: int) -> tuple[str, dict[str, object]]:
        sql = f"""
            SELECT j.waits_for, j.id, j.limiters
            FROM json_each(:rows) AS r CROSS JOIN {self.job} AS j NOT INDEXED
            WHERE j.id IN (
                SELECT id FROM {self.job} {self.using("job_blocked")}
                WHERE waits_for = r.value ORDER BY id LIMIT :depth
            )"""
        return sql, {"rows": self.pack(keys), "depth": depth}

    def gather(self, select: str) -> str:
        # The driver releases the GIL for each row, and has to wait to get it back.
        return f"SELECT {self.raw('group_concat(item)')} FROM ({select})"

    def change_probe(self) -> str:
        return "PRAGMA data_version"

    def has_table(self, name: str) -> str:
        return f"SELECT 1 FROM sqlite_master WHERE name = '{self.table(name)}'"

    def column_names(self, table: str) -> str:
        return f"SELECT name FROM pragma_table_info('{self.table(table)}')"
