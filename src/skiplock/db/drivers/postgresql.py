"""PostgreSQL through psycopg's libpq layer, which lets each wait have a deadline."""

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult

from skiplock.db.connection import Params, Rows
from skiplock.db.drivers import libpq, neon
from skiplock.db.drivers.driver import AccessDenied, Driver, Target, missing_schema, probes, ready
from skiplock.db.placeholders import positional
from skiplock.errors import (
    ConnectionLost,
    DatabaseBusy,
    DatabaseError,
    DataRejected,
    InvalidURL,
)

# A prepared statement keeps the plan that it was given while the table was empty. These settings
# leave the planner no choice but the index that the statement was written for.
_ONE_PLAN = """
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan"""
# Behind a pooler, a setting can last for only one transaction.
ONE_PLAN_LOCALLY = _ONE_PLAN.replace("SET", "SET LOCAL")
_PROBES = """
    SET tcp_keepalives_idle = {}; SET tcp_keepalives_interval = {}; SET tcp_keepalives_count = {};
    SET tcp_user_timeout = {}"""


class PostgreSQLDriver(Driver):
    def __init__(self, target: Target, deadline: float) -> None:
        super().__init__(target, deadline)
        params = target.params(deadline)
        try:
            self.connection = psycopg.connect(
                psycopg.conninfo.make_conninfo(**libpq.arguments(params, deadline)),
                autocommit=True,
                prepare_threshold=None,
            )
        except psycopg.ProgrammingError as error:
            problem = f"the database URL or a PG* variable is wrong: {str(error).strip()}"
            raise InvalidURL(target.address.redact(problem)) from None
        except psycopg.Error as error:
            raise target.unreachable(error, params.get("password")) from None
        finally:
            del params  # Error trackers record each frame's variables, and this has the password.
        self._pq = self.connection.pgconn
        self.watch_socket(self._pq.socket)
        self._rows = Transformer(self.connection)
        self._prepared: dict[str, bytes | None] = {}
        self._direct = False
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _set_up(self) -> None:
        # A pooler invents the process id in the handshake. Behind a pooler, the next statement may
        # run in another session, so we cannot use SET, prepared statements or LISTEN.
        self.is_proxied = self.run("SELECT pg_backend_pid()", {})[0][0] != self._pq.backend_pid
        self.is_pooled = self.is_proxied and not neon.is_direct(self, self._pq.host.decode())
        direct = not self.is_pooled
        self._direct = direct and not self.target.for_handler
        if direct and self.target.for_handler:
            # A handler is allowed to be idle, but must lose its locks if its host is gone.
            self._script(_PROBES.format(*probes(self.deadline)))
        elif direct:
            self._script(
                f"""{_ONE_PLAN}; SET default_transaction_isolation = 'read committed';
                    SET lock_timeout = {round((self.target.lock_wait or self.deadline / 2) * 1000)};
                    SET tcp_user_timeout = {self.idle_deadline * 1000}"""
            )
            if self.target.impatient:
                self._script(f"SET statement_timeout = {round(self.deadline * 900)}")

    def run(self, sql: str, params: Params) -> Rows:
        sql, names = positional(sql, "$1")
        values = [
            None if (value := params[name]) is None else str(value).encode() for name in names
        ]
        try:
            if name := self._prepared.get(sql) or self._prepare(sql):
                self._pq.send_query_prepared(name, values, result_format=Format.BINARY)
            else:
                self._pq.send_query_params(sql.encode(), values, result_format=Format.BINARY)
            result = self._result()
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        if not result.ntuples:
            return []
        self._rows.set_pgresult(result)
        rows = self._rows.load_rows(0, result.ntuples, tuple)
        self._rows.set_pgresult(None)
        return rows

    def _prepare(self, sql: str) -> bytes | None:
        """Prepare a statement at its second use."""
        if not self._direct or sql not in self._prepared:
            self._prepared[sql] = None
            return None
        name = b"skiplock_%d" % list(self._prepared).index(sql)
        self._pq.send_prepare(name, sql.encode())
        self._result()
        self._prepared[sql] = name
        return name

    def _script(self, sql: str) -> None:
        try:
            self._pq.send_query(sql.encode())
            self._result()
        except psycopg.OperationalError as error:
            raise self._lost(error) from None

    def _result(self) -> PGresult:
        pq = self._pq
        while pq.flush():
            self._wait(or_writable=True)
        # Read to the end: only then has a statement in autocommit been committed.
        results: list[PGresult] = []
        while True:
            while pq.is_busy():
                self._wait()
            if (result := pq.get_result()) is None:
                break
            results.append(result)
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise self._translate(result)
        return results[-1]

    def _wait(self, *, or_writable: bool = False) -> None:
        if not ready(self._pq.socket, self.deadline, or_writable=or_writable):
            raise self._lost(f"no answer in {self.deadline:g} s")
        self._pq.consume_input()

    def _lost(self, reason: object) -> ConnectionLost:
        reason = " ".join(str(reason).split())
        return ConnectionLost(f"Lost the connection to {self.target.address.display}: {reason}")

    def _translate(self, result: PGresult) -> DatabaseError:
        code = (result.error_field(DiagnosticField.SQLSTATE) or b"08").decode()
        # Only the first line: the details may quote a job's arguments.
        text = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        message = text.decode(errors="replace")
        if code.startswith(("08", "57P", "25P03")) or self._pq.status != ConnStatus.OK:
            return self._lost(message)
        if code in ("40001", "40P01", "55P03"):
            return DatabaseBusy(message)
        if code in ("42P01", "3F000", "42703"):
            return missing_schema(message)
        if code == "25006":
            return self.target.read_only(message)
        if code == "42501":
            return AccessDenied(message)
        return (DataRejected if code.startswith(("22", "54")) else DatabaseError)(message)

    def begin(self) -> None:
        if self.target.for_handler:
            self._script("BEGIN")
        else:
            plans = "" if self._direct else ONE_PLAN_LOCALLY
            self._script(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._idle_limit()}; {plans}")

    def limit_idling(self) -> None:
        self._script(self._idle_limit())

    def _idle_limit(self) -> str:
        return f"SET LOCAL idle_in_transaction_session_timeout = {self.idle_deadline * 1000}"

    def end(self, statement: str) -> None:
        self._script(statement)

    def listen(self, channels: list[str]) -> bool:
        if self._direct:
            self._script("; ".join(f'LISTEN "{channel}"' for channel in channels))
        return self._direct

    def notifications(self, timeout: float) -> list[tuple[str, str]]:
        try:
            first = self._pq.notifies()
            if first is None and ready(self._pq.socket, timeout):
                self._pq.consume_input()
            found = [first, *iter(self._pq.notifies, None)]
        except psycopg.OperationalError as error:
            raise self._lost(error) from None
        return [(note.relname.decode(), note.extra.decode()) for note in found if note]


DRIVER = PostgreSQLDriver
