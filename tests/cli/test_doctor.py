"""`skiplock doctor`: each check is quiet on a healthy database, and reports the real fault."""

import json
import socket
import sqlite3
import struct
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner

from skiplock import Pgmq, Retry, Skiplock, codecs
from skiplock.cli import main
from skiplock.monitor import diagnosis
from skiplock.monitor.doctor import mysql, postgresql, sqlite
from skiplock.store import migrate
from tests.monitor.overdue import overdue_job
from tests.support.proxy import Proxy
from tests.support.servers import execute, free_port
from tests.support.waiting import until

OF_THE_APP = (
    "schema",
    "indexes",
    "limits",
    "failures",
    "declarations",
    "ids",
    "queues",
    "paused",
    "orphans",
    "overdue",
    "blocked",
    "task_names",
    "schedules",
)


def doctor(url, *options):
    where = ["--url", url] if url else []
    return CliRunner().invoke(main, ["doctor", *where, *options], catch_exceptions=False)


def report(url, *options):
    """Each check's line, as "status: found remedy"."""
    ran = doctor(url, "--json", *options)
    answer = json.loads(ran.output)
    lines = {
        each["check"]: "{status}: {found} {remedy}".format(**each) for each in answer["checks"]
    }
    has_problem = any(line.startswith("problem") for line in lines.values())
    assert (ran.exit_code, answer["healthy"]) == (int(has_problem), not has_problem)
    return lines


def faults(url, *options):
    """The lines that are not ok, but for the version of whatever is installed."""
    lines = report(url, *options).items()
    return {name: line for name, line in lines if not line.startswith("ok") and name != "version"}


def says(line, status, *words):
    assert line.startswith(status), line
    assert all(word in line for word in words), line


def quiet(lines, *checks):
    for check in checks:
        says(lines[check], "ok")


@contextmanager
def threshold(module, **values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setattr(module, name, value)
        yield


def test_work_that_nobody_will_get_to_is_reported(jobs, url, sql, table):
    jobs.queue("billing", dead_letter="dead")

    @jobs.task(queue="billing", retry=Retry(attempts=1))
    def bill():
        raise ValueError

    bill.enqueue()
    jobs.worker().run(until_idle=True)
    jobs.send("later", 1, delay=3600)
    jobs.send("by-hand", 1)
    jobs.send("by-hand", 2)
    jobs.queue("by-hand").fetch()
    jobs.queue("held").pause()
    jobs.schedules.set("nightly", "@daily", bill.prepare())
    assert jobs.queue("dead").stats().ready == 1
    quiet(report(url), *OF_THE_APP)

    for queue in ("email", "email", "held", "lost"):
        jobs.send(queue, 1)
    sql(f"UPDATE {table('job')} SET state = 'running', worker = 7 WHERE queue = 'lost'")
    sql(f"UPDATE {table('schedule')} SET next_tick = next_tick - 3 * 86400")
    lines = report(url)
    says(lines["queues"], "warning", "email: 2 jobs waiting", "No worker is running")
    assert "held" not in lines["queues"]
    says(lines["paused"], "warning", "held: 1 job waiting")
    says(lines["orphans"], "problem", "1 job held by 1 dead worker", "Start any worker")
    says(lines["schedules"], "problem", "nightly: Its tick is", "days late", "Start or resume")
    with threshold(diagnosis.queues, GRACE=0):
        says(report(url)["queues"], "problem", "email")

    @jobs.task(queue="email")
    def mail(): ...

    # A long lease keeps this worker from rescuing, and another's schedule is not its to fire.
    sql(f"UPDATE {table('schedule')} SET declared_by = 7")
    with jobs.worker(queues=["email"], lease=3600):
        until(lambda: jobs.queue("email").stats().blocked == 2)
        lines = report(url)
    quiet(lines, "queues")
    says(lines["blocked"], "problem", "email: 2 jobs set aside", "lack a handler")
    says(lines["orphans"], "warning", "due to be rescued")
    says(lines["schedules"], "warning", "nightly: ", "No running worker declares")


@pytest.mark.only("sqlite")
def test_a_job_that_runs_past_its_timeout_is_a_warning(jobs, url):
    with overdue_job(jobs) as handle:
        line = report(url)["overdue"]
    says(line, "warning", "default: 1 overdue", f"sync on the worker ann. See job {handle.id}")
    quiet(report(url), "overdue")


@pytest.mark.only("sqlite")
def test_an_unknown_task_and_an_unknown_codec_are_named(jobs, make_app, url):
    newer = make_app(codec=codecs.Encrypted(keys=[bytes(32)]))
    jobs.task(name="known")(lambda: None)
    newer.task(name="known")(lambda: None).enqueue()
    make_app().task(name="new")(lambda: None).enqueue()
    with jobs.worker():
        until(lambda: jobs.queue("default").stats().blocked == 2)
    says(
        report(url)["blocked"],
        "problem",
        "default: 1 job set aside",
        "the task new",
        "codec or key",
    )


@pytest.mark.on_disk
def test_tables_that_are_missing_damaged_or_of_another_version(
    make_app, url, kind, sql, table, monkeypatch
):
    sql("CREATE TABLE theirs (id integer)")
    lines = report(url)
    says(lines["schema"], "problem", "have not been made", "skiplock migrate")
    assert all(lines[check].startswith("unchecked") for check in OF_THE_APP[1:])
    quiet(lines, "connection", "disk" if kind == "sqlite" else "writable")

    make_app(prefix="app_").migrate()
    quiet(report(url, "--prefix=app_"), *OF_THE_APP)
    on = f"job_blocked ON {table('app_job')}" if kind == "mysql" else table("app_job_blocked")
    sql(f"DROP INDEX {on}")
    sql(f"DROP TABLE {table('app_log')}")
    scripts, later = migrate.scripts, migrate.Script(99, True, [], ["SELECT 1"])
    with monkeypatch.context() as patch:
        patch.setattr(migrate, "scripts", lambda d: [*scripts(d), later])
        lines = report(url, "--prefix=app_")
    says(lines["schema"], "problem", "Run `skiplock migrate`")
    says(lines["indexes"], "problem", "job_blocked on", "the table", "app_log")

    sql(f"INSERT INTO {table('app_migration')} (skiplock_version) VALUES (-998)")
    quiet(report(url, "--prefix=app_"), "schema")
    sql(f"INSERT INTO {table('app_migration')} (skiplock_version) VALUES (999)")
    lines = report(url, "--prefix=app_")
    says(lines["schema"], "problem", "version 999", "Upgrade")
    says(lines["indexes"], "unchecked")
    quiet(lines, "ids")


@pytest.mark.only("sqlite")
def test_one_line_for_each_check_and_the_exit_status(jobs, url, sql, table, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 3))
    monkeypatch.setattr(sqlite, "MOUNTS", Path(url.removeprefix("sqlite:///") + ".mounts"))
    says(report(url)["disk"], "unchecked")
    assert (doctor(url).exit_code, doctor(url, "--strict").exit_code) == (0, 1)
    sqlite.MOUNTS.write_text("/dev/sda1 / ext4 rw 0 0\n")
    assert doctor(url, "--strict").exit_code == 0

    jobs.send("email", 1)
    sql(f"UPDATE {table('job')} SET queue = %s", ["a\x1b[2J\nok\u202e"])
    ran = doctor(url)
    assert (ran.exit_code, doctor(url, "--strict").exit_code) == (0, 1)
    assert [line.split()[1] for line in ran.output.splitlines()] == list(report(url))
    assert r"warning   queues        a\x1b[2J ok\u202e: 1 job waiting" in ran.output
    assert "--timeout must be" in doctor(url, "--timeout=nan").output


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_an_unreachable_server_is_one_line_with_no_password(scheme):
    url = f"{scheme}://ann:hunter2@127.0.0.1:{free_port()}/shop?sslmode=disable"
    ran = doctor(url)
    [line] = ran.output.splitlines()
    assert ran.exit_code == 1
    says(line, "problem", "Cannot connect", "127.0.0.1")
    assert "hunter2" not in line + doctor(url, "--json").output


def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://ann@127.0.0.1:{silent.getsockname()[1]}/shop"
        [line] = report(url, "--timeout=0.1").values()
    says(line, "problem", "No answer", "0.1 s")


@pytest.mark.only("sqlite")
def test_a_check_that_hangs_leaves_the_others_reported(jobs, url, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(sqlite, "_path", lambda exam: released.wait())  # As on a dead mount.
    lines = report(url, "--timeout=1")
    released.set()
    quiet(lines, "connection", "encoding")
    says(lines["disk"], "problem", "Unfinished after 1 s")
    says(lines["schedules"], "unchecked", "Not reached")


@pytest.mark.parametrize(
    ("judge", "statuses"),
    [
        (
            lambda text: postgresql.judge_version(*map(int, text.split("."))),
            {"problem": "13.23", "warning": "14.3 15.15 18.1", "ok": "14.21 15.16 18.2 19.0"},
        ),
        (
            mysql.judge_version,
            {"problem": "5.7.44-log 8.0.27 10.6.2-MariaDB", "ok": "8.0.28 9.1.0 10.11.0-MariaDB-1"},
        ),
        (
            lambda text: sqlite.judge_version(*map(int, text.split("."))),
            {"problem": "3.36.0", "warning": "3.44.5 3.45.0 3.51.2", "ok": "3.44.6 3.50.7 3.51.3"},
        ),
    ],
    ids=["postgresql", "mysql", "sqlite"],
)
def test_versions_that_are_too_old_or_faulty(judge, statuses):
    for status, versions in statuses.items():
        assert {judge(each).status for each in versions.split()} == {status}


@pytest.mark.only("sqlite")
def test_sqlites_wal_bug_is_a_warning_only_in_a_file_that_others_write(jobs, url, sql, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
    jobs.connect()
    says(report(url)["version"], "ok", "Skiplock's own connections avoid")
    sql("CREATE TABLE theirs (id)")
    says(report(url)["version"], "warning", "The file has other tables")


def test_a_sqlite_file_is_neither_made_nor_changed(tmp_path):
    path = tmp_path / "what?.db"
    url = f"sqlite:///{tmp_path}/what%3F.db"
    says(report(url)["connection"], "problem", "There is no file")
    assert not path.exists()

    execute(url, "CREATE TABLE theirs (id)")
    before = path.read_bytes()
    quiet(report(url), "encoding", "wal")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)

    path.write_text("This is no database, although it is long enough to be taken for one." * 9)
    says(report(url)["connection"], "problem", "not a database")

    path.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA encoding = 'UTF-16le'; CREATE TABLE theirs (id)")
    says(report(url)["encoding"], "problem", "UTF-16le")


def test_the_filesystem_under_a_sqlite_file(tmp_path, monkeypatch):
    (folder := tmp_path.resolve() / "my data").mkdir()
    (tmp_path / "link").symlink_to(folder)
    execute(url := f"sqlite:///{tmp_path}/link/jobs.db", "CREATE TABLE theirs (id)")
    monkeypatch.setattr(sqlite, "MOUNTS", tmp_path / "mounts")

    def on(kind, options="rw"):
        point = str(folder).replace(" ", r"\040")
        mounts = ["/ ext4 rw", f"{point} xfs rw", f"{point} {kind} {options}", f"{point}2 nfs rw"]
        sqlite.MOUNTS.write_text("".join(f"device {each} 0 0\n" for each in mounts))
        return report(url)["disk"]

    says(on("btrfs", "rw,errors=remount-ro"), "ok", "btrfs")
    says(on("nfs4"), "problem", "nfs4, a network filesystem")
    says(on("tmpfs"), "warning", "gone after a restart")
    says(on("btrfs", "ro,noatime"), "problem", "read-only")


@pytest.mark.only("sqlite")
def test_a_log_that_a_reader_keeps_from_being_checkpointed(jobs, url, sql, table, monkeypatch):
    monkeypatch.setattr(sqlite, "MUCH_WAL", 2**20)
    reader = sql.connect()
    reader.execute("BEGIN")
    reader.execute(f"SELECT COUNT(*) FROM {table('job')}")
    sql("CREATE TABLE theirs AS SELECT zeroblob(6000000)")
    [(_, written, copied)] = sql("PRAGMA wal_checkpoint")
    says(report(url)["wal"], "warning", f"{(written - copied) * 4096 / 2**20:.1f} MiB of the log")

    reader.rollback()
    sql("PRAGMA wal_checkpoint")
    says(report(url)["wal"], "ok", "takes 5.")


class DropsNotifications(Proxy):
    def _on_reply(self, link, data):
        return not data.startswith(b"A") and super()._on_reply(link, data)


@pytest.mark.only("postgresql")
def test_a_notification_that_never_arrives_and_a_connection_that_breaks(jobs, url):
    with DropsNotifications(url) as proxy:
        proxy.lose_reply(b"pg_replication_slots")
        lines = report(proxy.url, "--timeout=3")
    says(lines["notify"], "problem", "did not arrive")
    says(lines["slots"], "problem", "Lost the connection")
    says(lines["schema"], "unchecked", "Not reached")


def test_a_pooler_and_the_workers_that_cannot_listen_behind_it(jobs, make_app, url, pooled_url):
    pooled = make_app(pooled_url)
    for app in (jobs, pooled):
        app.task(name="ping")(lambda: None)
    with jobs.worker(name="near", lease=1), pooled.worker(name="far", lease=1):
        until(lambda: [w.listening for w in jobs.workers() if w.seen_at > w.started_at] == [1, 0])
        lines, behind = report(url), report(pooled_url)
    quiet(lines, "pooler", "notify")
    says(lines["listeners"], "warning", "listening: far.")
    says(behind["pooler"], "warning", "polls every 60 ms")
    says(behind["notify"], "unchecked")
    quiet(behind, *OF_THE_APP)


@pytest.mark.only("postgresql")
def test_pgmq_queues_and_their_triggers(make_app, url, sql, monkeypatch):
    jobs = make_app()
    for name in ("crashed", "disabled", "dropped"):
        jobs.queue(name, source=Pgmq(notify=True))
    jobs.queue("polled", source="pgmq")
    jobs.migrate()
    says(report(url)["pgmq"], "ok", "4 queues")

    sql("DELETE FROM pgmq.notify_insert_throttle WHERE queue_name = 'crashed'")
    sql("ALTER TABLE pgmq.q_disabled DISABLE TRIGGER USER")
    sql("SELECT pgmq.disable_notify_insert('dropped')")
    sql("SELECT pgmq.send('polled', '1')")
    sql("ALTER TABLE pgmq.q_polled SET UNLOGGED")
    lines = report(url)
    says(lines["pgmq"], "warning", "of crashed", "of disabled")
    says(lines["queues"], "warning", "polled: 1 job waiting")
    says(lines["durability"], "problem", "pgmq.q_polled")
    # Only the code says that a queue without a trigger should have one.
    assert "dropped" not in lines["pgmq"]
    sql("SELECT pgmq.drop_queue('polled')")
    monkeypatch.setattr("skiplock.cli.connecting.load_jobs", lambda name: jobs)
    says(report(None, "--app=shop")["pgmq"], "problem", "of dropped", "polled is declared")


@pytest.mark.only("postgresql")
def test_an_index_that_a_backlog_left_empty(jobs, url, sql, monkeypatch):
    monkeypatch.setattr(postgresql, "LARGE_INDEX", 2**16)
    sql("INSERT INTO skiplock.job (queue, payload) SELECT 'q', '' FROM generate_series(1, 5000)")
    quiet(report(url), "index_bloat")  # Its entries have not been counted yet.
    sql("ANALYZE skiplock.job")
    quiet(report(url), "index_bloat")
    sql("DELETE FROM skiplock.job WHERE id > 10")
    sql("ANALYZE skiplock.job")
    says(report(url)["index_bloat"], "warning", "skiplock.job_pkey (0.1 MiB for 10 rows)")
    sql("REINDEX TABLE skiplock.job")
    quiet(report(url), "index_bloat")


def read_from_replica(url, slot, xmin):
    """Tell a slot that its replica still reads at `xmin`, as hot_standby_feedback does."""
    with psycopg.connect(url, replication="true", autocommit=True) as replica:
        [(position,)] = execute(url, "SELECT CAST(pg_current_wal_flush_lsn() AS text)")
        replica.pgconn.exec_(f"START_REPLICATION SLOT {slot} PHYSICAL {position}".encode())
        replica.pgconn.put_copy_data(struct.pack("!cqIIII", b"h", 0, xmin, 0, 0, 0))
        replica.pgconn.flush()
        until(lambda: execute(url, "SELECT 1 FROM pg_replication_slots WHERE xmin IS NOT NULL"))
        replica.close()


@pytest.mark.only("postgresql")
def test_a_postgresql_server(private_server, jobs, url, sql):
    few = url.replace("postgres@", "few@")
    jobs.close()
    sql("CREATE ROLE few LOGIN")
    until(lambda: faults(url) == {})

    # A role with no rights is told what it could not check, and never that all is well.
    lines = faults(few)
    for check in (*OF_THE_APP, "listeners"):
        says(lines.pop(check), "unchecked", "permission denied")
    assert lines.keys() <= {"transactions"}
    sql("GRANT USAGE ON SCHEMA skiplock TO few")
    sql("GRANT SELECT ON ALL TABLES IN SCHEMA skiplock TO few")
    sql("ALTER ROLE few SET default_transaction_read_only = on")
    until(lambda: faults(few).keys() == {"writable"})

    for name, status in (("latin1", "problem"), ("sql_ascii", "warning")):
        sql(f"CREATE DATABASE {name} ENCODING '{name}' TEMPLATE template0")
        says(report(f"{url.rpartition('/')[0]}/{name}")["encoding"], status, name.upper())

    # A listener that sits in a transaction holds back both vacuum and notifications.
    idle = sql.connect()
    idle.execute("LISTEN news; SET application_name = 'report'")
    idle.commit()
    [(xid,)] = idle.execute("SELECT txid_current()")
    sql("SELECT pg_notify('news', n || repeat('.', 7000)) FROM generate_series(1, 9) AS n")
    sql("SELECT pg_create_physical_replication_slot('gone', true)")
    read_from_replica(url, "gone", xid)
    sql(
        """ALTER TABLE skiplock.job SET (autovacuum_enabled = 'No');
           INSERT INTO skiplock.job (queue, payload) SELECT 'q', '' FROM generate_series(1, 50);
           DELETE FROM skiplock.job"""
    )
    until(lambda: sql("SELECT pg_stat_get_dead_tuples('skiplock.job'::regclass)") == [(50,)])
    lines = faults(url)
    says(lines.pop("autovacuum"), "problem", "off for skiplock.job.")
    assert lines == {}
    says(faults(few)["transactions"], "unchecked", "pg_read_all_stats")
    low = dict.fromkeys(("LONG_TRANSACTION", "OLD_HORIZON", "MUCH_WAL", "FULL_NOTIFY_QUEUE"), 0)
    with threshold(postgresql, **low, MANY_DEAD_ROWS=49):
        lines = faults(url)
        says(lines["transactions"], "warning", f"backend {idle.info.backend_pid} (report, open ")
        says(faults(few)["transactions"], "warning", "(report, ", "transactions behind")
        says(lines["notify"], "problem", "queue is")
        says(lines["slots"], "warning", "gone holds vacuum back", "gone keeps")
        says(lines["bloat"], "warning", "skiplock.job (50 dead rows, 0 live)")
        sql("VACUUM skiplock.job")
        # Up to PostgreSQL 14, statistics arrive a moment later.
        until(lambda: "bloat" not in faults(url))
        quiet(report(url), "bloat")

    # An index build that is given up leaves its index invalid.
    sql("DROP INDEX skiplock.job_deadline")
    idle.execute("LOCK skiplock.job IN ROW EXCLUSIVE MODE")
    with pytest.raises(psycopg.errors.LockNotAvailable):
        execute(
            f"{url}?options=-clock_timeout%3D1",
            "CREATE INDEX CONCURRENTLY job_deadline ON skiplock.job (deadline)",
        )
    sql("ALTER TABLE skiplock.worker DROP CONSTRAINT worker_pkey, SET UNLOGGED")
    sql("CREATE ROLE app; GRANT INSERT ON skiplock.job TO app")
    sql("ALTER ROLE app SET synchronous_commit = off; ALTER ROLE few SET synchronous_commit = off")
    idle.execute("LOCK skiplock.schedule")
    lines = faults(url, "--timeout=3")
    says(lines["indexes"], "problem", "Invalid: job_deadline", "Missing: PRIMARY on")
    says(lines["durability"], "problem", "off for the role app:", "crash: skiplock.worker")
    says(lines["schedules"], "problem", "Held up by a lock")

    private_server.stop(crash=True)
    off = ("fsync", "full_page_writes", "synchronous_commit", "autovacuum", "track_counts")
    private_server.options += [f"--{name}=off" for name in off]
    private_server.options += ["--max_prepared_transactions=1", "--max_connections=8"]
    private_server.start()
    sql("BEGIN; SELECT txid_current(); PREPARE TRANSACTION 'forgotten'")
    sql("ALTER ROLE few CONNECTION LIMIT 1; ALTER DATABASE postgres CONNECTION LIMIT 2")
    until(lambda: sql("SELECT count(*) FROM pg_stat_activity WHERE datid > 0") == [(1,)])
    sql.connect()
    says(faults(few)["connections"], "warning", "1 that the role's", "2 that the database's")
    sql("ALTER DATABASE postgres SET default_transaction_read_only = on")
    for _ in range(3):
        sql.connect()
    with threshold(postgresql, LONG_TRANSACTION=0):
        lines = faults(url)
    says(lines["durability"], "problem", *(f"{name} is off" for name in off[:3]), "this connection")
    says(lines["autovacuum"], "problem", "autovacuum is off", "track_counts is off")
    says(lines["bloat"], "unchecked")
    says(lines["transactions"], "warning", "forgotten (", "ROLLBACK PREPARED")
    says(lines["connections"], "warning", "of the 5 that max_connections")
    says(lines["writable"], "problem", "set by the database")

    private_server.stop()
    (private_server.data / "standby.signal").touch(0o666)
    private_server.start()
    lines = report(url)
    says(lines["writable"], "problem", "standby")
    says(lines["notify"], "unchecked", "standby")
    quiet(lines, "schema", "slots")


@pytest.mark.only("mysql")
def test_a_mysql_server(private_server, url, sql):
    private_server.stop()
    private_server.options += ["--log-bin=binlog", "--sync-binlog=1", "--default-time-zone=+05:00"]
    private_server.start()
    with closing(Skiplock(url)) as jobs:
        jobs.migrate()
    assert faults(url) == {}

    with threshold(mysql, LOCAL=()):
        if not private_server.oracle:
            says(report(url)["idling"], "warning", "idle_transaction_timeout is 0")
            sql("SET GLOBAL idle_write_transaction_timeout = 600")
        quiet(report(url), "idling")

    # To this user, a table that it may not read looks like one that is missing.
    sql("CREATE USER few@'127.0.0.1'")
    sql("GRANT SELECT ON skiplock_migration TO few@'127.0.0.1'")
    lines = faults(url.replace("root@", "few@"))
    assert {line.partition(":")[0] for line in lines.values()} == {"unchecked"}
    assert lines.keys() >= {*OF_THE_APP[1:], "encoding", "durability", "transactions"}
    says(lines["transactions"], "unchecked", "PROCESS")

    idle = sql.connect()
    idle.cursor().execute("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    sql("ALTER TABLE skiplock_queue CONVERT TO CHARACTER SET latin1")
    sql("ALTER TABLE skiplock_worker ENGINE = MyISAM")
    sql("INSERT INTO skiplock_task VALUES ('a', '')")
    sql("DELETE FROM skiplock_task")
    sql(
        """SET GLOBAL innodb_flush_log_at_trx_commit = 2, GLOBAL sync_binlog = 0,
           GLOBAL binlog_format = STATEMENT, GLOBAL max_allowed_packet = 1048576,
           GLOBAL read_only = ON, GLOBAL max_connections = 10"""
    )
    for _ in range(7):
        sql.connect()
    time.sleep(0.11)  # InnoDB lists transactions anew only once nobody has asked for 0.1 s.
    with threshold(mysql, LONG_TRANSACTION=-1, LONG_HISTORY=0):
        lines = faults(url)
    says(lines["transactions"], "warning", f"connection {idle.thread_id()} (open ")
    says(lines["purge"], "warning", "history list")
    says(lines["encoding"], "problem", "skiplock_queue (latin1_")
    says(lines["durability"], "problem", "commit is 2", "sync_binlog is 0", "worker (MyISAM)")
    says(lines["binlog"], "problem", "STATEMENT")
    says(lines["packet"], "warning", "1.0 MiB")
    says(lines["writable"], "problem", "read_only is on")
    says(lines["connections"], "warning", "of the 10 that")
    quiet(report(url), "transactions", "purge")
