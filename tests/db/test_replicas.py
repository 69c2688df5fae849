"""An app can read where it cannot write, whatever it declares."""

import asyncio
import secrets
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from skiplock import DatabaseError, DatabaseUnavailable, Pgmq, Skiplock
from skiplock.client import preparation
from skiplock.monitor import Monitor
from tests.cluster.replicas import Standby
from tests.support.servers import execute


def declare(app):
    """Declare what is not stored yet."""
    app.queue("reports", concurrency=2)
    app.task(lambda: None, name="report", queue="reports")
    return app


def check_reads(app, sent):
    app.connect()
    assert app.get(sent.id, queue="inbox").data == 1
    assert asyncio.run(app.aget(sent.id, queue="inbox")).data == 1
    assert app.queue("inbox").stats().ready == 1
    assert app.where(queue="inbox").count() == 1
    assert (app.workers(), app.schedules.all()) == ([], [])
    with closing(Monitor(app)) as monitor:
        assert monitor._app.where(queue="inbox").count() == 1


def check_writes_fail(app, sent, error=DatabaseUnavailable, message=r"is read-only \(.*primary"):
    for write in (
        lambda: app.send("inbox", 2),
        lambda: asyncio.run(app.asend("inbox", 2)),
        lambda: app.cancel(sent.id, queue="inbox"),
        app.queue("inbox").pause,
        app.worker().run,
    ):
        with pytest.raises(error, match=message):
            write()
    check_reads(app, sent)


def declared(sql, table):
    return sql(f"SELECT declared FROM {table('queue')} WHERE name = 'reports'")


@pytest.fixture
def as_role(url, sql, kind):
    """The URL of a new role, and a function that grants it privileges on every table."""
    role, parts = f"reader_{secrets.token_hex(4)}", urlsplit(url)
    if kind == "postgresql":
        sql(f"CREATE USER {role} PASSWORD 'secret'; GRANT USAGE ON SCHEMA skiplock TO {role}")
        tables, drop = "ALL TABLES IN SCHEMA skiplock", f"DROP OWNED BY {role}; DROP ROLE {role}"
    else:
        role = f"{role}@'{parts.hostname}'"
        sql(f"CREATE USER {role} IDENTIFIED BY 'secret'")
        tables, drop = f"{parts.path[1:]}.*", f"DROP USER {role}"
    place = f"{role.partition('@')[0]}:secret@{parts.hostname}:{parts.port}"
    yield parts._replace(netloc=place).geturl(), lambda to: sql(f"GRANT {to} ON {tables} TO {role}")
    sql(drop)


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("first", ["enqueue", "workflow", "read"])
def test_a_role_that_may_only_read(jobs, make_app, as_role, sql, table, monkeypatch, first):
    sent, (address, grant) = jobs.send("inbox", 1), as_role
    grant("SELECT")
    app = declare(make_app(address))
    check_writes_fail(app, sent, DatabaseError, "denied")
    assert not declared(sql, table)

    grant("INSERT, UPDATE, DELETE")
    app._database.connector.pool.close()  # MySQL reads a database's grants at connect.
    if first == "read":
        monkeypatch.setattr(preparation, "RETRY_REFUSED_AFTER", 0)
        app.get(sent.id)
    elif first == "workflow":
        app.enqueue_workflow(app.prepare("inbox", 2))
    else:
        app.send("inbox", 2)
    assert declared(sql, table) == [('{"concurrency":2}',)]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_a_read_only_sqlite_file(jobs, make_app, url, sql, journal):
    sent = jobs.send("inbox", 1)
    jobs.close()
    sql(f"PRAGMA journal_mode = {journal}")
    check_writes_fail(declare(make_app(f"{url}?mode=ro")), sent)
    assert sql("PRAGMA journal_mode") == [(journal.lower(),)]


@pytest.mark.only("sqlite")
def test_missing_tables_are_not_made_in_a_read_only_database(make_app, url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file:
        file.execute("CREATE TABLE orders (id)")
    with pytest.raises(DatabaseUnavailable, match=r"need a migration, and .* is read-only"):
        make_app(f"{url}?mode=ro").connect()


@pytest.mark.only("postgresql")
def test_a_read_only_copy_whose_sequence_is_behind(jobs, make_app, url, sql):
    jobs.send("other", 0)
    sent = jobs.send("inbox", 1)
    sql("SELECT setval('skiplock.job_id_seq', 1)")
    sql(f"ALTER DATABASE {urlsplit(url).path[1:]} SET default_transaction_read_only = on")
    try:
        app = declare(make_app())
        check_writes_fail(app, sent)
    finally:
        with closing(sql.connect()) as admin:
            admin.execute("SET TRANSACTION READ WRITE")
            admin.execute(f"ALTER DATABASE {urlsplit(url).path[1:]} RESET ALL")
            admin.commit()
    app._database.connector.pool.close()
    assert app.send("inbox", 2).id > sent.id


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_standby_until_it_is_promoted(private_server, make_app, table):
    primary = make_app()
    primary.queue("shared", source=Pgmq(notify=True))
    sent, message = primary.send("inbox", 1), primary.send("shared", 2)
    with Standby(private_server) as standby, closing(declare(Skiplock(standby.url))) as app:
        app.queue("shared", source=Pgmq(notify=True))
        app.queue("new", source="pgmq")
        check_reads(app, sent)
        assert app.get(message.id, queue="shared").data == 2
        check_writes_fail(app, sent)

        standby.promote()
        assert app.send("new", 3).get().data == 3
        assert declared(lambda statement: execute(standby.url, statement), table)


@pytest.mark.slow
@pytest.mark.only("mysql")
def test_a_read_only_mysql_server(private_server, make_app, as_role, sql, table):
    sent, (address, grant) = make_app().send("inbox", 1), as_role
    grant("SELECT, INSERT, UPDATE, DELETE")
    sql("SET GLOBAL read_only = ON")
    app = declare(make_app(address))
    check_reads(app, sent)
    check_writes_fail(app, sent)

    sql("SET GLOBAL read_only = OFF")
    app.send("inbox", 2)
    assert declared(sql, table)
