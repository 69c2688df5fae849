"""MySQL and MariaDB.

InnoDB locks what it scans, so every statement names its index, and a list is always the outer
side of a join on the primary key. A long IN list could be planned as a scan of the whole table.
"""

from base64 import b64encode
from collections.abc import Mapping, Sequence

import msgspec

from skiplock.db.dialects.dialect import Columns, Dialect, Reach, Type, insert_select

_TYPES = {"int": "BIGINT", "float": "DOUBLE", "text": "LONGTEXT CHARACTER SET utf8mb4"}
# MySQL has no partial indexes, so every index slows every job. Some therefore serve two purposes.
_SHARED_INDEXES = {
    "job_running": "job_ready",
    "job_deadline": "job_scheduled",
    "history_failed": "history_expiring",
    "history_cancelled": "history_expiring",
    "record_job": "PRIMARY",
    "wait_job": "PRIMARY",
}
_EPOCH = "TIMESTAMP '1970-01-01 00:00:00'"


class MySQL(Dialect):
    kind = "mysql"
    title = "MySQL"
    now = "UTC_TIMESTAMP(6)"
    # Without OF, MySQL tries to lock the list too, and fails. MariaDB has no OF, and ignores the
    # comment.
    lock = "FOR UPDATE /*!80000 OF j */"
    skip_locked = f"{lock} SKIP LOCKED"
    scheduled = "due_at IS NOT NULL"
    due_at = "due_at"
    may_expire = "due_at IS NULL"
    isolation = "SHOW VARIABLES WHERE Variable_name IN ('tx_isolation', 'transaction_isolation')"
    expired = "state IN ('completed', 'failed', 'cancelled') AND expires_at <= {now}"
    # The second part needs a sort, but it has failed jobs only if they have a retention.
    history_parts = ("expires_at IS NULL", "expires_at IS NOT NULL")
    by_id = "FORCE INDEX (PRIMARY)"

    def after(self, seconds: str) -> str:
        return f"TIMESTAMPADD(MICROSECOND, ROUND({seconds} * 1e6), {self.now})"

    def instant(self, epoch: str) -> str:
        # Not FROM_UNIXTIME, which answers in the session's time zone and ends in 2038.
        return f"TIMESTAMPADD(MICROSECOND, ROUND({epoch} * 1e6), {_EPOCH})"

    def epoch(self, time: str) -> str:
        return f"{self.micros(time)} / 1e6"

    def micros(self, time: str) -> str:
        return f"TIMESTAMPDIFF(MICROSECOND, {_EPOCH}, {time})"

    def raw(self, column: str) -> str:
        return f"CAST({column} AS BINARY)"

    def text(self, parameter: str) -> str:
        return _unpacked(parameter)

    def pack_text(self, text: str) -> str:
        return b64encode(text.encode()).decode()

    def using(self, index: str) -> str:
        return f"FORCE INDEX ({_SHARED_INDEXES.get(index, index)})"

    def pack(self, rows: Sequence[object]) -> str:
        # Base64 is safe from the connection's character set. It also grows less than escaping
        # can, which keeps the largest payload inside MariaDB's 16 MB packet.
        return b64encode(msgspec.json.encode(rows)).decode()

    def rows(self, columns: Columns) -> str:
        declared = (f"{name} {_TYPES[kind]} PATH '$.{name}'" for name, kind in columns.items())
        return _json_table("rows", ", ".join(declared))

    def list_of(self, column: str, kind: Type) -> str:
        return _json_table("rows", f"{column} {_TYPES[kind]} PATH '$'")

    def jobs_beside(self, table: str, condition: str, lock: str = "") -> str:
        return f"FROM {_join(table, self.job)} WHERE j.id = r.id AND {condition} {lock}"

    def update_each(self, columns: Columns, assignments: Mapping[str, str], table: str = "") -> str:
        sets = ", ".join(f"j.{column} = {value}" for column, value in assignments.items())
        return f"UPDATE {_join(self.rows(columns), table or self.job)} SET {sets} WHERE j.id = r.id"

    def by_ids(self, table: str) -> Reach:
        return Reach(_join(_json_table("ids", "wanted BIGINT PATH '$'"), table), "j.id = r.wanted")

    def by_column(self, table: str, column: str, index: str) -> Reach:
        rows = _json_table("ids", "wanted BIGINT PATH '$'")
        index = _SHARED_INDEXES.get(index, index)
        return Reach(_join(rows, table, index), f"j.{column} = r.wanted")

    def by_keys(self, table: str, column: str) -> Reach:
        wanted = "wanted VARCHAR(128) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$'"
        return Reach(_join(_json_table("keys", wanted), table), f"j.{column} = r.wanted")

    def delete(self, source: str, condition: str) -> str:
        return f"DELETE j FROM {source} WHERE {condition}"

    def first_blocked(self, keys: Sequence[str], depth: int) -> tuple[str, dict[str, object]]:
        # MariaDB has no LATERAL.
        params: dict[str, object] = {f"key{n}": key for n, key in enumerate(keys)}
        select = f"SELECT waits_for, id, limiters FROM {self.job} {self.using('job_blocked')}"
        parts = (f"({select} WHERE waits_for = :{key} ORDER BY id LIMIT {depth})" for key in params)
        return " UNION ALL ".join(parts), params

    def upsert(
        self, table: str, key: str, values: Mapping[str, str], source: str, *, add: bool = False
    ) -> str:
        others = [column for column in values if column not in key.split(", ")]
        sets = ", ".join(
            f"{table}.{column} = {f'{table}.{column} + ' * add}{values[column]}"
            for column in others or values
        )
        return insert_select(table, values, f"FROM {source} ON DUPLICATE KEY UPDATE {sets}")

    def on_duplicate(self, key: str, assignments: str) -> str:
        return f"ON DUPLICATE KEY UPDATE {assignments}"

    def has_table(self, name: str) -> str:
        return f"""
            SELECT 1 FROM information_schema.tables
            WHERE table_schema = DATABASE() AND table_name = '{self.table(name)}'"""

    def column_names(self, table: str) -> str:
        return f"""
            SELECT column_name FROM information_schema.columns
            WHERE table_schema = DATABASE() AND table_name = '{self.table(table)}'"""


def _unpacked(parameter: str) -> str:
    return f"CONVERT(FROM_BASE64({parameter}) USING utf8mb4)"


def _json_table(parameter: str, columns: str) -> str:
    return f"JSON_TABLE({_unpacked(f':{parameter}')}, '$[*]' COLUMNS ({columns})) AS r"


def _join(rows: str, table: str, index: str = "PRIMARY") -> str:
    return f"{rows} STRAIGHT_JOIN {table} AS j FORCE INDEX ({index})"
