"""Checks of a PostgreSQL server."""

from contextlib import closing
from secrets import token_hex
from time import monotonic

from skiplock.db.connection import Rows
from skiplock.db.dialects.dialect import TABLES
from skiplock.errors import SchemaError
from skiplock.monitor.doctor import access, pgmq
from skiplock.monitor.doctor.exam import LONG_TRANSACTION, Exam, Verdict, Verdicts, headroom
from skiplock.monitor.words import counted, listed, size, span

# The age, in transactions, at which a snapshot counts as old if we cannot read its start time.
OLD_HORIZON = 100_000
MUCH_WAL = 2**30
MANY_DEAD_ROWS = 50_000
# A busy queue makes that many between vacuums, so warn only this many seconds after the last.
VACUUM_OVERDUE = 600
FULL_NOTIFY_QUEUE = 0.1
# A drained backlog leaves empty index pages, which the next reuses. Small indexes do no harm.
LARGE_INDEX = 128 * 2**20
# Bytes for each entry. A new index takes under 100, with names of a usual length.
SPARSE_INDEX = 1024

# The first release of each series in which vacuum cannot break LISTEN.
_LISTEN_FIXED = {14: 21, 15: 16, 16: 12, 17: 8, 18: 2}


def _setting(exam: Exam, name: str) -> str:
    return str(exam.value("SELECT current_setting(:name)", name=name))


def _is_standby(exam: Exam) -> bool:
    return bool(exam.value("SELECT pg_is_in_recovery()"))


def _of_tables(exam: Exam, columns: str) -> Rows:
    """Select the name and `columns` of each table `c` of Skiplock or of an external queue."""
    d = exam.dialect
    names = [f"{d.schema}.{d.prefix}{name}" for name in TABLES]
    names += pgmq.table_names(exam)
    rows = exam.rows(
        f"""SELECT n.nspname || '.' || c.relname, {columns}
            FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
            WHERE {d.among("n.nspname || '.' || c.relname", ":names")} ORDER BY 1""",
        names=d.pack(names),
    )
    if not rows:
        raise SchemaError("no table")
    return rows


def version(exam: Exam) -> Verdicts:
    yield judge_version(*divmod(int(_setting(exam, "server_version_num")), 10_000))


def judge_version(major: int, minor: int) -> Verdict:
    name = f"PostgreSQL {major}.{minor}"
    if major < 14:
        return Verdict("problem", f"{name} is not supported.", "Upgrade to 14 or newer.")
    if minor >= (fixed := _LISTEN_FIXED.get(major, 0)):
        return Verdict("ok", f"{name}.")
    fault = "LISTEN can fail after a vacuum"
    if (major, minor) < (14, 4):
        fault += ", and a concurrent index build can miss rows"
    return Verdict("warning", f"On {name}, {fault}.", f"Upgrade to {major}.{fixed} or newer.")


def writable(exam: Exam) -> Verdicts:
    [(setting, source)] = exam.rows(
        "SELECT setting, source FROM pg_settings WHERE name = 'default_transaction_read_only'"
    )
    if _is_standby(exam):
        yield Verdict("problem", "The server is a standby.", "Connect to the primary.")
    elif setting == "off":
        yield Verdict("ok", "The server takes writes.")
    elif source in ("user", "database user", "client"):
        found = "This role or URL is read-only, which hides the server's own setting."
        yield Verdict("unchecked", found, "Run this with the workers' URL.")
    else:
        found = f"default_transaction_read_only is on, set by the {source}."
        yield Verdict("problem", found, "Turn it off.")


def encoding(exam: Exam) -> Verdicts:
    name, remedy = _setting(exam, "server_encoding"), "Move to a database whose encoding is UTF8."
    if name == "UTF8":
        yield Verdict("ok", "UTF8.")
    elif name == "SQL_ASCII":
        yield Verdict("warning", "SQL_ASCII lets other clients store text that is invalid.", remedy)
    else:
        yield Verdict("problem", f"{name} refuses a job with a character that it lacks.", remedy)


def durability(exam: Exam) -> Verdicts:
    if _setting(exam, "fsync") == "off":
        yield Verdict("problem", "fsync is off: a power cut can corrupt data.", "Turn fsync on.")
    if _setting(exam, "full_page_writes") == "off":
        yield Verdict(
            "warning",
            "full_page_writes is off: a power cut can leave a page half written.",
            "Turn full_page_writes on, unless the storage writes pages whole.",
        )
    # The application may connect with a different role.
    roles = exam.rows(
        """SELECT DISTINCT 'the role ' || r.rolname
           FROM pg_db_role_setting AS s JOIN pg_roles AS r ON r.oid = s.setrole,
                unnest(s.setconfig) AS setting, pg_database AS d, pg_class AS c
           WHERE setting ~* '^synchronous_commit=(off|false|no|0)$'
             AND d.datname = current_database() AND s.setdatabase IN (0, d.oid)
             AND c.relname = :job AND c.relnamespace = to_regnamespace(:schema)
             AND has_table_privilege(r.oid, c.oid, 'INSERT') ORDER BY 1""",
        job=f"{exam.dialect.prefix}job",
        schema=f'"{exam.dialect.schema}"',
    )
    here = ["this connection"] * (_setting(exam, "synchronous_commit") == "off")
    if unsafe := here + [role for (role,) in roles]:
        yield Verdict(
            "problem",
            f"synchronous_commit is off for {listed(unsafe)}: a crash can lose the latest jobs.",
            "Turn synchronous_commit on.",
        )
    if unlogged := [name for name, has in _of_tables(exam, "c.relpersistence = 'u'") if has]:
        found = f"Unlogged, and so emptied by a crash: {listed(unlogged)}."
        yield Verdict("problem", found, "Run ALTER TABLE ... SET LOGGED.")
    yield Verdict("ok", "Commits are flushed to disk, and every table is logged.")


def connections(exam: Exam) -> Verdicts:
    # Any role may see which database and role a session has. Background processes lack either.
    [(everyone, here, ours, for_database, for_role, reserved)] = exam.rows(
        """SELECT count(*), count(*) FILTER (WHERE datname = current_database()),
                  count(*) FILTER (WHERE usename = session_user),
                  (SELECT datconnlimit FROM pg_database WHERE datname = current_database()),
                  (SELECT rolconnlimit FROM pg_roles WHERE rolname = session_user),
                  (SELECT sum(CAST(setting AS int)) FROM pg_settings
                   WHERE name IN ('superuser_reserved_connections', 'reserved_connections'))
           FROM pg_stat_activity WHERE datname IS NOT NULL AND usename IS NOT NULL"""
    )
    yield headroom(everyone, int(_setting(exam, "max_connections")) - reserved, "max_connections")
    if for_database >= 0:
        yield headroom(here, for_database, "the database's CONNECTION LIMIT")
    if for_role >= 0:
        yield headroom(ours, for_role, "the role's CONNECTION LIMIT")


def pooler(exam: Exam) -> Verdicts:
    if exam.db.is_pooled:
        yield Verdict(
            "warning",
            "A pooler is in between. That is safe, but a worker behind it polls every "
            f"{span(exam.dialect.probe_interval)} since it cannot LISTEN, "
            "and prepares no statement.",
            "Give workers the server's own address.",
        )
    yield Verdict("ok", "None: the connection is direct.")


def notify(exam: Exam) -> Verdicts:
    if (used := exam.value("SELECT pg_notification_queue_usage()")) > FULL_NOTIFY_QUEUE:
        yield Verdict(
            "problem",
            f"The notification queue is {used:.0%} full. When it fills, enqueues fail.",
            "End the session that listens inside an open transaction.",
        )
    if _is_standby(exam) or exam.db.is_pooled:
        yield Verdict("unchecked", "Skiplock does not listen on a standby or behind a pooler.")
        return
    channel = f"skiplock_doctor_{token_hex(8)}"
    with closing(exam.connect()) as listener:
        listener.listen([channel])
        began = monotonic()
        exam.rows(f"NOTIFY {channel}")
        while (left := began + exam.deadline - monotonic()) > 0:
            if listener.notifications(left):
                took = span(monotonic() - began)
                yield Verdict("ok", f"A round trip took {took}. The queue is {used:.0%} full.")
                return
    yield Verdict(
        "problem",
        f"A notification did not arrive in {span(exam.deadline)}, so jobs wait for a poll.",
        "Bypass what is between workers and the server, or pass notify=False.",
    )


def listeners(exam: Exam) -> Verdicts:
    # A worker's first heartbeat comes before it listens.
    settled = [each for each in exam.workers if each.seen_at > each.started_at]
    if polling := [each.name for each in settled if each.listening is False and not each.stopping]:
        yield Verdict(
            "warning",
            f"Polling instead of listening: {listed(polling)}.",
            "Connect each directly, or see its log for a lost connection.",
        )
    listening = sum(bool(each.listening) for each in exam.workers)
    yield Verdict("ok", f"{listening:,} of {counted(len(exam.workers), 'worker')} listening.")


def transactions(exam: Exam) -> Verdicts:
    # A writer in another database counts too, since it holds back every snapshot taken in ours.
    sessions = exam.rows(
        f"""SELECT pid, application_name, backend_type IS NULL,
                   {exam.dialect.epoch("now() - xact_start")},
                   GREATEST(age(backend_xid), age(backend_xmin))
            FROM pg_stat_activity
            WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
              AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL
                   AND COALESCE(datname = current_database(), TRUE))
            ORDER BY 5 DESC, 4 DESC NULLS LAST"""
    )
    if old := [
        f"backend {pid} ({name or 'unnamed'}, "
        + (f"{counted(age, 'transaction')} behind)" if took is None else f"open {span(took)})")
        for pid, name, _, took, age in sessions
        if (age > OLD_HORIZON if took is None else took > LONG_TRANSACTION)
    ]:
        remedy = "End it, if necessary with pg_terminate_backend(pid)."
        yield Verdict("warning", f"Vacuum is held back by {listed(old)}.", remedy)
    elif hidden := sum(is_hidden for _, _, is_hidden, _, _ in sessions):
        found = f"This role may not see the age of {counted(hidden, 'open transaction')}."
        yield Verdict("unchecked", found, "Grant it pg_read_all_stats.")
    prepared = exam.rows(
        f"""SELECT gid, {exam.dialect.epoch("now() - prepared")} FROM pg_prepared_xacts
            ORDER BY prepared"""
    )
    if old := [f"{gid} ({span(took)})" for gid, took in prepared if took > LONG_TRANSACTION]:
        found = f"Old prepared transactions hold vacuum back: {listed(old)}."
        yield Verdict("warning", found, "Run COMMIT PREPARED or ROLLBACK PREPARED.")
    yield Verdict("ok", f"None has been open for over {span(LONG_TRANSACTION)}.")


def slots(exam: Exam) -> Verdicts:
    # Not catalog_xmin, which keeps only rows of the system catalogs.
    rows = exam.rows(
        """SELECT slot_name, COALESCE(age(xmin), 0), COALESCE(CAST(CASE
                      WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                      ELSE pg_current_wal_lsn() END - restart_lsn AS bigint), 0)
           FROM pg_replication_slots ORDER BY 1"""
    )
    remedy = "Let its replica catch up, or drop it with pg_drop_replication_slot(name)."
    for name, age, kept in rows:
        if age > OLD_HORIZON:
            found = f"{name} holds vacuum back by {counted(age, 'transaction')}."
            yield Verdict("warning", found, remedy)
        if kept > MUCH_WAL:
            yield Verdict("warning", f"{name} keeps {size(kept)} of WAL on disk.", remedy)
    yield Verdict("ok", f"{counted(len(rows), 'replication slot')}, none far behind.")


def autovacuum(exam: Exam) -> Verdicts:
    for name in ("autovacuum", "track_counts"):
        if _setting(exam, name) == "off":
            yield Verdict("problem", f"{name} is off, so dead rows pile up.", f"Turn {name} on.")
    enabled = """(SELECT CAST(option_value AS boolean) FROM pg_options_to_table(c.reloptions)
                  WHERE option_name = 'autovacuum_enabled')"""
    if off := [name for name, is_on in _of_tables(exam, enabled) if is_on is False]:
        remedy = "Run ALTER TABLE ... RESET (autovacuum_enabled)."
        yield Verdict("problem", f"It is turned off for {listed(off)}.", remedy)
    yield Verdict("ok", "It is on for every table.")


def bloat(exam: Exam) -> Verdicts:
    if _is_standby(exam) or _setting(exam, "track_counts") == "off":
        yield Verdict("unchecked", "This server keeps no count of dead rows.")
        return
    last = "GREATEST(pg_stat_get_last_vacuum_time(c.oid), pg_stat_get_last_autovacuum_time(c.oid))"
    rows = _of_tables(
        exam,
        f"""pg_stat_get_dead_tuples(c.oid), pg_stat_get_live_tuples(c.oid),
            {exam.dialect.epoch(f"now() - {last}")}""",
    )
    if bloated := [
        f"{name} ({dead:,} dead rows, {live:,} live)"
        for name, dead, live, since in rows
        if dead > max(MANY_DEAD_ROWS, live) and (since is None or since > VACUUM_OVERDUE)
    ]:
        yield Verdict(
            "warning",
            f"Mostly dead, and not vacuumed in {span(VACUUM_OVERDUE)}: {listed(bloated)}.",
            "Run VACUUM. If it recurs, raise autovacuum_max_workers.",
        )
    yield Verdict("ok", f"{counted(sum(row[1] for row in rows), 'dead row')}.")


def index_bloat(exam: Exam) -> Verdicts:
    tables = ", ".join(str(oid) for _, oid in _of_tables(exam, "c.oid"))
    # Not pg_relation_size: reltuples matches only the relpages that was measured with it.
    rows = exam.rows(
        f"""SELECT CAST(CAST(i.oid AS regclass) AS text),
                   relpages * CAST(current_setting('block_size') AS bigint),
                   CAST(GREATEST(reltuples, 0) AS bigint)
            FROM pg_index JOIN pg_class AS i ON i.oid = indexrelid JOIN pg_am AS a ON a.oid = relam
            WHERE indrelid IN ({tables}) AND amname = 'btree' ORDER BY 2 DESC, 1"""
    )
    if sparse := [
        f"{name} ({size(length)} for {counted(entries, 'row')})"
        for name, length, entries in rows
        if length > max(LARGE_INDEX, SPARSE_INDEX * entries)
    ]:
        yield Verdict(
            "warning",
            f"Mostly empty, and read whole by each vacuum: {listed(sparse)}.",
            "Run REINDEX INDEX CONCURRENTLY, unless as large a backlog will come again.",
        )
    yield Verdict("ok", f"The indexes take {size(sum(row[1] for row in rows))}.")


CHECKS = (
    *(version, writable, encoding, connections, pooler, notify, transactions, slots),
    *(durability, autovacuum, bloat, index_bloat, listeners, *access.CHECKS, *pgmq.CHECKS),
)
