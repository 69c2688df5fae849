"""PostgreSQL.

No statement joins the job table: statistics taken while a queue was empty would make the planner
start from that table and read all of it. Rows are found by `= ANY`, or by a LATERAL subquery whose
OFFSET 0 stops the planner from turning it into a join.
"""

from collections.abc import Mapping, Sequence

from skiplock.db.dialects.dialect import Columns, Dialect, Reach, Type

# With the subquery, the list is parsed once instead of once for each row.
IDS = "CAST((SELECT CAST(CAST(:ids AS text) AS bigint[])) AS bigint[])"
_TYPES = {"int": "bigint", "float": "float8", "text": "text"}


class PostgreSQL(Dialect):
    kind = "postgresql"
    title = "PostgreSQL"
    # Not now(), which is when a caller's transaction began.
    now = "statement_timestamp()"
    # All ascending, so that a claim can resume from a row comparison.
    claim_order = "-priority, id"
    less_urgent = "-priority > -CAST(:priority AS smallint)"
    own_id = "OVERRIDING SYSTEM VALUE"

    def table(self, name: str) -> str:
        return f'"{self.schema}".{self.prefix}{name}'

    def after(self, seconds: str) -> str:
        return f"{self.now} + make_interval(secs => {seconds})"

    def instant(self, epoch: str) -> str:
        return f"to_timestamp({epoch})"

    def epoch(self, time: str) -> str:
        return f"date_part('epoch', {time})"

    def pack_ids(self, ids: Sequence[int]) -> str:
        return "{" + self.pack(ids)[1:-1] + "}"

    def rows(self, columns: Columns) -> str:
        # Cast through text, which no driver and no JSON codec of the caller's will rewrite.
        return f"json_to_recordset(CAST(CAST(:rows AS text) AS json)) AS r({_declare(columns)})"

    def list_of(self, column: str, kind: Type) -> str:
        if kind == "int":
            return f"unnest(CAST(CAST(:rows AS text) AS bigint[])) AS r({column})"
        return f"json_array_elements_text(CAST(CAST(:rows AS text) AS json)) AS r({column})"

    def typed(self, parameter: str, kind: Type) -> str:
        return f"CAST({parameter} AS {_TYPES[kind]})"

    def jobs_beside(self, table: str, condition: str, lock: str = "") -> str:
        return f"""
            FROM {table}, LATERAL (
                SELECT ctid, * FROM {self.job} AS j WHERE j.id = r.id AND {condition}
                OFFSET 0 {lock}
            ) AS j"""

    def update_each(self, columns: Columns, assignments: Mapping[str, str], table: str = "") -> str:
        return f"""
            WITH given AS MATERIALIZED (
                SELECT jsonb_object_agg(item ->> 'id', item) AS by_id,
                       array_agg(CAST(item ->> 'id' AS bigint)) AS ids
                FROM jsonb_array_elements(CAST(CAST(:rows AS text) AS jsonb)) AS item
            )
            UPDATE {table or self.job} AS j SET ({", ".join(assignments)}) = (
                SELECT {", ".join(assignments.values())}
                FROM jsonb_to_record((SELECT by_id FROM given) -> CAST(j.id AS text))
                    AS r({_declare(columns)})
            )
            WHERE j.id = ANY(CAST((SELECT ids FROM given) AS bigint[]))"""

    def block_each(self, ids: Sequence[int], keys: Sequence[str]) -> tuple[str, dict[str, object]]:
        # width_bucket finds an id's place by binary search, which is cheaper than `update_each`.
        key = f"(SELECT CAST(CAST(:keys AS text) AS jsonb)) ->> (width_bucket(j.id, {IDS}) - 1)"
        update = self.by_ids(self.job).update(f"state = 'blocked', waits_for = {key}")
        return update, {"keys": self.pack(keys), "ids": self.pack_ids(ids)}

    def by_ids(self, table: str) -> Reach:
        return Reach(f"{table} AS j", f"j.id = ANY({IDS})")

    def by_column(self, table: str, column: str, index: str) -> Reach:
        return Reach(f"{table} AS j", f"j.{column} = ANY({IDS}) AND j.{column} IS NOT NULL")

    def by_keys(self, table: str, column: str) -> Reach:
        keys = "ARRAY(SELECT json_array_elements_text(CAST(CAST(:keys AS text) AS json)))"
        return Reach(f"{table} AS j", f"j.{column} = ANY({keys})")

    def first_blocked(self, keys: Sequence[str], depth: int) -> tuple[str, dict[str, object]]:
        # As a range, or the planner may walk the primary key, which is in order of id too.
        sql = f"""
            SELECT r.wanted, j.id, j.limiters FROM {self.list_of("wanted", "text")}, LATERAL (
                SELECT id, limiters FROM {self.job} WHERE waits_for BETWEEN r.wanted AND r.wanted
                ORDER BY waits_for, id LIMIT :depth
            ) AS j"""
        return sql, {"rows": self.pack(keys), "depth": depth}

    def has_table(self, name: str) -> str:
        # Read from pg_catalog, because to_regclass may answer from a stale cache.
        return f"""
            SELECT 1 FROM pg_catalog.pg_tables
            WHERE schemaname = '{self.schema}' AND tablename = '{self.prefix}{name}'"""

    def column_names(self, table: str) -> str:
        return f"""
            SELECT CAST(column_name AS text) FROM information_schema.columns
            WHERE table_schema = '{self.schema}' AND table_name = '{self.prefix}{table}'"""


def _declare(columns: Columns) -> str:
    return ", ".join(f"{name} {_TYPES[kind]}" for name, kind in columns.items())
