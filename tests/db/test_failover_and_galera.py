"""What the cluster runs rely on, as far as one server can show it."""

import socket
from contextlib import closing
from itertools import pairwise

import pytest

from skiplock import ConnectionLost, DatabaseError, Skiplock, Unique
from skiplock.db.dialects import galera
from skiplock.db.drivers import driver_for


@pytest.fixture
def jobs(url):
    with closing(Skiplock(url)) as jobs:
        jobs.migrate()
        yield jobs


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_handlers_connection_gives_up_on_a_host_that_has_gone(jobs, kind):
    with closing(driver_for(kind)(jobs._client().connector.target.for_handlers(), 30)) as driver:
        if driver._socket.family == socket.AF_UNIX:
            pytest.skip("needs TCP")
        assert driver._socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert driver._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 30_000
        if kind == "postgresql":
            assert driver.run("SHOW tcp_keepalives_idle", {}) == [("6",)]
            assert driver.run("SHOW tcp_user_timeout", {}) == [("30000",)]
            assert driver.run("SHOW enable_seqscan", {}) == [("on",)]


@pytest.mark.only("mysql")
def test_an_error_during_a_commit_leaves_an_enqueue_in_doubt(jobs, sql):
    sql("""CREATE TRIGGER doubt BEFORE INSERT ON skiplock_job FOR EACH ROW
           SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1180""")
    with pytest.raises(ConnectionLost, match="cannot tell"):
        jobs.send("default", {})


@pytest.mark.only("postgresql")
def test_a_refused_commit_does_not_cost_the_connection(jobs, sql):
    sql("CREATE TABLE once (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")

    async def backend(db):
        return await db.execute("SELECT pg_backend_pid()", {})

    async def refused(db):
        async with db.transaction():
            await db.execute("INSERT INTO once VALUES (1), (1)", {})

    before = jobs._client().run(backend)
    with pytest.raises(DatabaseError, match="duplicate"):
        jobs._client().run(refused)
    assert jobs._client().run(backend) == before


@pytest.mark.only("mysql")
@pytest.mark.parametrize("clustered", [False, True])
def test_only_on_galera_an_admission_changes_its_queues_row(jobs, sql, clustered):
    jobs.queue("capped").override(concurrency=2)
    jobs.enqueue_many([jobs.prepare("capped", n) for n in range(3)])
    jobs._client().dialect.galera = clustered
    rows = [sql("SELECT admitted FROM skiplock_queue")]
    for fetched in 1, 1, 0:
        assert len(jobs.queue("capped").fetch()) == fetched
        rows.append(sql("SELECT admitted FROM skiplock_queue"))
    assert [before != after for before, after in pairwise(rows)] == [clustered, clustered, False]


@pytest.mark.only("mysql")
@pytest.mark.parametrize("clustered", [False, True])
def test_only_on_galera_an_admission_changes_its_limiters_row(jobs, sql, clustered):
    vendor = jobs.limiter("vendor", concurrency=2)
    for queue in "abc":
        jobs.send(queue, {}, limiters=[vendor])
    jobs._client().dialect.galera = clustered
    assert len(jobs.queue("a").fetch()) == 1
    before = sql("SELECT * FROM skiplock_limiter")
    assert len(jobs.queue("b").fetch()) == 1
    assert (sql("SELECT * FROM skiplock_limiter") != before) == clustered
    assert not jobs.queue("c").fetch()


@pytest.mark.only("mysql")
@pytest.mark.parametrize("clustered", [False, True])
def test_only_on_galera_a_duplicate_changes_the_job_it_waits_on(
    jobs, url, sql, monkeypatch, clustered
):
    key = Unique("key", until="started")
    jobs.send("default", {}, unique=key)
    before = sql("SELECT * FROM skiplock_job")
    if clustered and "MariaDB" not in sql("SELECT VERSION()")[0][0]:
        pytest.skip("Oracle's MySQL has none of Galera's variables")
    if clustered:
        monkeypatch.setattr(galera, "PROBE", "SELECT 1")
    db = sql.connect()
    # An app that has never had a connection of its own.
    with closing(Skiplock(url)) as other:
        assert not other.send("default", {}, unique=key, connection=db).created
    db.commit()
    assert (sql("SELECT * FROM skiplock_job") != before) == clustered
