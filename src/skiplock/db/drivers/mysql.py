"""MySQL and MariaDB through PyMySQL."""

import configparser
import math
import re
from contextlib import suppress
from typing import Any

import pymysql

from skiplock.db.connection import Params, Rows
from skiplock.db.dialects import galera
from skiplock.db.drivers.driver import AccessDenied, Driver, Target, missing_schema
from skiplock.db.drivers.mysql_tls import pymysql_arguments
from skiplock.db.placeholders import positional
from skiplock.errors import (
    ConnectionLost,
    DatabaseBusy,
    DatabaseError,
    DatabaseUnavailable,
    DataRejected,
    InvalidOption,
)

# Early releases of 8.0 read a JSON null as the text "null", which would overwrite payloads.
OLDEST_MYSQL = (8, 0, 28)

# Changed since read, lock wait timeout, deadlock, and a conflict in Group Replication.
_BUSY = {1020, 1205, 1213, 3101}
_READ_ONLY = {1290, 1792, 1836}
_NOT_READY = 1047  # A Galera node that has no quorum.
_DENIED = {1044, 1142, 1143}
_GONE = {1053, 1927, 4031}  # Shutting down, killed, idle for too long.
_BAD_VALUE = {1118, 1264, 1300, 1366, 1406}
_NO_TABLE_OR_COLUMN = {1146, 1054}
# A Galera node that loses its peers gives this error for a commit that the peers may have kept.
_COMMIT_IN_DOUBT = 1180


class MySQLDriver(Driver):
    def __init__(self, target: Target, deadline: float) -> None:
        super().__init__(target, deadline)
        params = target.params(deadline)
        password = params.get("password")
        if isinstance(password, str):
            params["password"] = password.encode()  # PyMySQL would send it as Latin-1.
        timeouts: dict[str, Any] = {
            "connect_timeout": min(deadline, 10),
            "read_timeout": deadline,
            "write_timeout": deadline,
        }
        try:
            self.connection = pymysql.connect(
                **timeouts | pymysql_arguments(params),
                charset="utf8mb4",
                autocommit=True,
                program_name="skiplock",
            )
        except (pymysql.Error, OSError, InvalidOption) as error:
            raise target.unreachable(error, password) from None
        except configparser.Error as error:  # Its message may quote a line with a password.
            reason = InvalidOption(
                f"PyMySQL cannot parse the option file ({type(error).__name__}). "
                "Start it with a [group], and name each group and option once."
            )
            raise target.unreachable(reason) from None
        finally:
            del params, password  # Error trackers record each frame's variables.
        self.watch_socket(self.connection._sock.fileno())
        self._cursor = self.connection.cursor()
        # Only MariaDB has a timeout for idle transactions. Otherwise the timeout for idle
        # connections is shortened during each transaction.
        is_mariadb = "MariaDB" in self.connection.get_server_info()
        self._has_idle_limit = is_mariadb and not target.for_handler
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _set_up(self) -> None:
        [(self._largest_packet, version)] = self.run("SELECT @@max_allowed_packet, VERSION()", {})
        # MariaDB's version numbers are higher, so it passes.
        if tuple(map(int, re.findall("[0-9]+", version)[:3])) < OLDEST_MYSQL:
            raise DatabaseUnavailable(
                f"Skiplock needs MySQL 8.0.28 or newer, and this is {version}."
            )
        # REPEATABLE READ would lock the gaps that enqueues insert into.
        self.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED", {})
        self.dialect.galera = bool(self.run(galera.PROBE, {}))
        if self.dialect.galera:
            # Catch up with the other nodes first, or reads would be stale and ids out of order.
            self.run("SET SESSION wsrep_sync_wait = @@wsrep_sync_wait | 7", {})
        if self.target.for_handler:
            return
        wait = math.ceil(self.deadline / 2)
        idle = f", idle_transaction_timeout = {self.idle_deadline}" if self._has_idle_limit else ""
        self.run(
            f"""SET SESSION sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
                innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}{idle}""",
            {},
        )
        if self.target.impatient and self._has_idle_limit:
            self.run(f"SET SESSION max_statement_time = {self.deadline * 0.9}", {})
        elif self.target.impatient:
            self.run(f"SET SESSION max_execution_time = {round(self.deadline * 900)}", {})

    def run(self, sql: str, params: Params) -> Rows:
        sql, names = positional(sql, "%s")
        cursor = self._cursor
        try:
            statement = cursor.mogrify(sql, [params[name] for name in names])
            # The server would close the connection, which looks like a fault that is worth
            # retrying.
            if names and len(statement) >= self._largest_packet:
                raise DataRejected(
                    f"A statement of {len(statement):,} bytes exceeds the server's "
                    f"max_allowed_packet ({self._largest_packet:,}). Raise that to 16M or more."
                )
            cursor.execute(statement)
        except pymysql.Error as error:
            raise self._translate(error) from None
        return cursor.fetchall() if cursor.description else [(cursor.lastrowid, cursor.rowcount)]

    def _translate(self, error: pymysql.Error) -> DatabaseError:
        code, message = error.args[0], error.args[-1]
        where = self.target.address.display
        if code in _GONE or not self.connection.open or not isinstance(code, int):
            return ConnectionLost(f"Lost the connection to {where}: {message}")
        if code == _COMMIT_IN_DOUBT:
            return ConnectionLost(f"{where} cannot tell whether it committed: {message}")
        if code in _BUSY:
            return DatabaseBusy(message)
        if code in _READ_ONLY:
            return self.target.read_only(message)
        if code in _DENIED:
            return AccessDenied(message)
        if code == _NOT_READY:
            return DatabaseUnavailable(f"{where} takes no writes: {message}")
        if code in _NO_TABLE_OR_COLUMN:
            return missing_schema(message)
        return (DataRejected if code in _BAD_VALUE else DatabaseError)(message)

    def begin(self) -> None:
        if not (self._has_idle_limit or self.target.for_handler):
            self.limit_idling()
        self.run("BEGIN", {})
        if self.target.for_handler:
            self.connection._read_timeout = None  # The handler's statements are allowed to be slow.

    def limit_idling(self) -> None:
        self.connection._read_timeout = self.deadline
        self.run(f"SET SESSION wait_timeout = {self.idle_deadline}", {})

    def end(self, statement: str) -> None:
        self.connection._read_timeout = self.deadline
        self.run(statement, {})
        if not self._has_idle_limit:
            with suppress(ConnectionLost):  # The transaction has ended, whatever happens now.
                self.run("SET SESSION wait_timeout = DEFAULT", {})

    def usable(self) -> bool:
        return self.connection.open and super().usable()

    def close(self) -> None:
        with suppress(pymysql.Error):
            super().close()


DRIVER = MySQLDriver
