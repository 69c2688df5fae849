"""Checks of a MySQL or MariaDB server."""

import re

from skiplock.db.connection import Rows
from skiplock.db.dialects.dialect import TABLES
from skiplock.monitor.doctor.exam import LONG_TRANSACTION, Exam, Verdict, Verdicts, headroom
from skiplock.monitor.words import counted, listed, size, span

LONG_HISTORY = 1_000_000
LEAST_PACKET = 16 * 2**20
# Host prefixes, in the process list, of connections from the server's own machine.
LOCAL = ("localhost", "127.", "::1:", "[::1]")


def _global(exam: Exam, name: str, of: str = "VARIABLES") -> str:
    """Return the global value, which our session may override, or "" if there is none."""
    rows = exam.rows(f"SHOW GLOBAL {of} WHERE Variable_name = :name", name=name)
    return str(rows[0][1]) if rows else ""


def _of_tables(exam: Exam, view: str, column: str) -> Rows:
    """Return the distinct (table, value) pairs for our tables in an information_schema view."""
    names = ", ".join(f"'{exam.dialect.table(name)}'" for name in TABLES)
    return exam.rows(
        f"""SELECT DISTINCT table_name, {column} FROM information_schema.{view}
            WHERE table_schema = DATABASE() AND table_name IN ({names}) ORDER BY 1"""
    )


def _unseen(rows: Rows) -> Verdicts:
    if unseen := len(TABLES) - len({row[0] for row in rows}):
        yield Verdict("unchecked", f"{counted(unseen, 'table')} missing, or hidden from this user.")


def version(exam: Exam) -> Verdicts:
    yield judge_version(exam.value("SELECT VERSION()"))


def judge_version(text: str) -> Verdict:
    product, oldest = ("MariaDB", "10.11") if "MariaDB" in text else ("MySQL", "8.0.28")
    found, needed = ([int(n) for n in re.findall(r"\d+", each)[:3]] for each in (text, oldest))
    name = f"{product} {'.'.join(map(str, found))}"
    if found < needed:
        return Verdict("problem", f"{name} is not supported.", f"Upgrade to {oldest} or newer.")
    return Verdict("ok", f"{name}.")


def writable(exam: Exam) -> Verdicts:
    for name in ("read_only", "innodb_read_only", "transaction_read_only", "tx_read_only"):
        if _global(exam, name) not in ("", "OFF"):
            yield Verdict("problem", f"{name} is on.", "Connect to the primary, or turn it off.")
    yield Verdict("ok", "The server takes writes.")


def encoding(exam: Exam) -> Verdicts:
    rows = _of_tables(exam, "columns", "collation_name")
    if other := [f"{table} ({name})" for table, name in rows if name not in (None, "utf8mb4_bin")]:
        yield Verdict(
            "problem",
            f"Text may be refused, or different names taken as equal, in {listed(other)}.",
            "Run ALTER TABLE ... CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_bin.",
        )
    yield from _unseen(rows)
    yield Verdict("ok", "utf8mb4_bin.")


def connections(exam: Exam) -> Verdicts:
    used, limit = _global(exam, "Threads_connected", "STATUS"), _global(exam, "max_connections")
    yield headroom(int(used), int(limit), "max_connections")


def durability(exam: Exam) -> Verdicts:
    # MariaDB's 3 flushes more often than 1.
    if (flush := _global(exam, "innodb_flush_log_at_trx_commit")) not in ("1", "3"):
        found = f"innodb_flush_log_at_trx_commit is {flush}: a power cut can lose the latest jobs."
        yield Verdict("problem", found, "Set innodb_flush_log_at_trx_commit = 1.")
    if _global(exam, "log_bin") == "ON" and (sync := _global(exam, "sync_binlog")) != "1":
        found = f"sync_binlog is {sync}: a power cut can lose jobs, here or on replicas."
        yield Verdict("problem", found, "Set sync_binlog = 1.")
    rows = _of_tables(exam, "tables", "engine")
    if other := [f"{table} ({engine})" for table, engine in rows if engine != "InnoDB"]:
        found = f"Claims and commits rely on InnoDB, which is not the engine of {listed(other)}."
        yield Verdict("problem", found, "Run ALTER TABLE ... ENGINE = InnoDB.")
    yield from _unseen(rows)
    yield Verdict("ok", "Commits are flushed to disk, and every table is InnoDB.")


def binlog(exam: Exam) -> Verdicts:
    if _global(exam, "log_bin") != "ON":
        yield Verdict("ok", "There is no binary log.")
    elif (form := _global(exam, "binlog_format")) == "STATEMENT":
        found = "binlog_format is STATEMENT, which refuses writes at READ COMMITTED."
        yield Verdict("problem", found, "Set binlog_format = ROW.")
    else:
        yield Verdict("ok", f"binlog_format is {form}.")


def packet(exam: Exam) -> Verdicts:
    largest = int(_global(exam, "max_allowed_packet"))
    found = f"max_allowed_packet is {size(largest)}"
    if largest < LEAST_PACKET:
        yield Verdict("warning", f"{found}, so large jobs are refused.", "Raise it to 16M or more.")
    yield Verdict("ok", f"{found}.")


def transactions(exam: Exam) -> Verdicts:
    # InnoDB gives the start in the system's time zone, whatever the session's is.
    rows = exam.rows(
        """SELECT trx_mysql_thread_id, TIMESTAMPDIFF(
               SECOND, trx_started, CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', 'SYSTEM')
           ) FROM information_schema.innodb_trx ORDER BY trx_started"""
    )
    if old := [
        f"{f'connection {thread}' if thread else 'a detached transaction'} (open {span(seconds)})"
        for thread, seconds in rows
        if seconds > LONG_TRANSACTION
    ]:
        remedy = "End it, if necessary with KILL, or with XA ROLLBACK if XA RECOVER lists it."
        yield Verdict("warning", f"Purge may be held back by {listed(old)}.", remedy)
    yield Verdict("ok", f"None has been open for over {span(LONG_TRANSACTION)}.")


def idling(exam: Exam) -> Verdicts:
    # When a process on the server's own host dies, the operating system closes its connections.
    hosts = exam.rows(
        """SELECT host FROM information_schema.processlist
           WHERE db = DATABASE() AND host <> ''"""
    )
    limits = [_global(exam, f"idle_{kind}transaction_timeout") for kind in ("", "write_")]
    if limits == [""] * 2:
        yield Verdict("ok", "MySQL ends an idle transaction only at wait_timeout.")
    elif limit := min(filter(None, map(int, limits)), default=0):
        yield Verdict("ok", f"An idle transaction is ended after {span(limit)}.")
    elif all(host.startswith(LOCAL) for (host,) in hosts):
        yield Verdict("ok", "No client that this user can see is on another host.")
    else:
        yield Verdict(
            "warning",
            "idle_transaction_timeout is 0: if a host is lost, its transactions keep their locks "
            "for hours, and the jobs that need those rows wait.",
            "Set it above the longest pause that your code makes inside a transaction.",
        )


def purge(exam: Exam) -> Verdicts:
    # MariaDB shows this to any user. MySQL has only the metric, which needs the PROCESS privilege.
    length = int(
        _global(exam, "Innodb_history_list_length", "STATUS")
        or exam.value(
            """SELECT `count` FROM information_schema.innodb_metrics
               WHERE name = 'trx_rseg_history_len'"""
        )
    )
    found = f"InnoDB's history list has {counted(length, 'transaction')}"
    if length > LONG_HISTORY:
        remedy = "End the oldest transaction. If there is none, raise innodb_purge_threads."
        yield Verdict("warning", f"{found}, whose dead rows slow claims.", remedy)
    yield Verdict("ok", f"{found}.")


CHECKS = (
    *(version, writable, encoding, connections, durability, binlog, packet),
    *(transactions, idling, purge),
)
