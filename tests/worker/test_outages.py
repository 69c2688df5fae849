"""Databases that restart, fill up, lock, or go quiet."""

import asyncio
import socket
import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest

from skiplock import (
    ConnectionLost,
    DatabaseError,
    DatabaseUnavailable,
    Fail,
    JobFailed,
    Transaction,
)
from tests.support.proxy import Proxy
from tests.support.servers import connect
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq

servers = pytest.mark.only("postgresql", "mysql")


def ride_out(fleet, outage, url=None):
    """One job ends during the outage and another outlasts it. Neither may start again."""
    ends, lasts = fleet.send("gated", 1, gate="one"), fleet.send("gated_thread", 2, gate="two")
    workers = [fleet.worker("--lease=2", url=url).started() for _ in range(2)]
    fleet.wait_for(2)
    time.sleep(2)  # Long enough for each worker to be entitled to rescue.
    for _ in outage:
        fleet.open("one")
        time.sleep(6)
    ends.result(30)
    time.sleep(3)
    fleet.open("two")
    lasts.result(30)
    fleet.send("quick", 3).result(30)
    assert fleet.starts() == {1: 1, 2: 1, 3: 1}
    assert [worker.poll() for worker in workers] == [None, None]
    assert not any("Traceback" in worker.log for worker in workers)


@pytest.mark.slow
@pytest.mark.parametrize("crash", [False, True], ids=["stop", "crash"])
def test_workers_ride_out_a_restart(private_server, fleet, crash):
    def outage():
        private_server.stop(crash=crash)
        yield
        private_server.start()

    ride_out(fleet, outage())


@pytest.mark.slow
@servers
def test_workers_ride_out_sockets_that_go_silent(fleet, url):
    def outage():
        proxy.blackout()
        yield
        proxy.restore()

    with Proxy(url) as proxy:
        ride_out(fleet, outage(), proxy.url)


@pytest.mark.slow
@pytest.mark.own_tables
def test_workers_ride_out_a_full_connection_limit(private_server, fleet, url):
    def outage():
        with ExitStack() as hogs:
            proxy.blackout()
            proxy.drop()
            for _ in range(3):  # Again, for the places that the workers' sessions give up.
                with suppress(Exception):
                    while True:
                        hogs.enter_context(closing(connect(url)))
                time.sleep(0.05)
            proxy.restore()
            proxy.drop()
            yield

    with Proxy(url) as proxy:
        ride_out(fleet, outage(), proxy.url)
    assert any("oo many" in worker.log for worker in fleet.processes)


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_workers_ride_out_a_locked_file(fleet, url):
    def outage():
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as hog:
            hog.execute("BEGIN IMMEDIATE")
            yield

    ride_out(fleet, outage())


@pytest.mark.slow
def test_every_enqueue_that_returned_survives_a_crash(private_server, jobs, sql, table):
    returned, done = [], threading.Event()

    def produce():
        while not done.is_set():
            try:
                returned.append(jobs.send("default", 1).id)
            except DatabaseError:
                time.sleep(0.01)

    threads = [threading.Thread(target=produce) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        until(lambda: len(returned) > 200)
        private_server.stop(crash=True)
        private_server.start()
        so_far = len(returned)
        until(lambda: len(returned) > so_far + 200)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert len(set(returned)) == len(returned)
    assert set(returned) <= {row[0] for row in sql(f"SELECT id FROM {table('job')}")}


@pytest.mark.slow
@servers
def test_connections_dropped_again_and_again_repeat_no_job(fleet, url):
    fleet.send_many("quick", range(20_000))
    with Proxy(url) as proxy:
        worker = fleet.worker("--until-idle", url=proxy.url).started()
        for done in range(1_000, 15_000, 1_000):
            fleet.wait_for(done)
            proxy.drop()
        worker.succeeded()
    assert "Lost the connection" in worker.log
    assert fleet.starts() == Counter(range(20_000))


@pytest.mark.slow
@servers
@pytest.mark.own_tables
def test_a_claim_whose_reply_is_lost_still_runs(fleet, url, kind):
    handle = fleet.send("quick", 1, "unanswered")
    with Proxy(url) as proxy:
        proxy.lose_reply(b"SKIP LOCKED" if kind == "postgresql" else b"\x03COMMIT")
        worker = fleet.worker("-qunanswered", "--lease=300", url=proxy.url)
        assert handle.result(30) == worker.pid
    assert "whose claim never arrived" in worker.log
    assert fleet.starts() == {1: 1}


@servers
def test_an_enqueue_whose_reply_is_lost_is_not_repeated(jobs, make_app, url, sql, table):
    with Proxy(url) as proxy:
        app = make_app(proxy.url)
        app.send("default", "first")
        proxy.lose_reply(b"unanswered")
        with pytest.raises(ConnectionLost):
            app.send("default", "unanswered")
        proxy.drop()
        app.send("default", "last")
    assert sql(f"SELECT COUNT(*) FROM {table('job')}") == [(3,)]


@servers
@pytest.mark.parametrize("read", ["the task", "the database's identity"])
def test_a_lost_read_before_an_enqueue_is_repeated_and_leaves_no_doubt(
    jobs, make_app, url, kind, read
):
    jobs.task(lambda: None, name="charge", expires=60)
    jobs.worker().run(until_idle=True)
    identity = b"pg_postmaster_start_time" if kind == "postgresql" else b"DATABASE(), installation"
    matching = b"GROUP BY manifest" if read == "the task" else identity
    with Proxy(url) as proxy, closing(connect(url)) as connection:
        app = make_app(proxy.url)
        proxy.lose_reply(matching, times=3)
        with pytest.raises(DatabaseUnavailable, match="Nothing was written"):
            app.send("default", {}, task="charge", connection=connection)
        app.send("default", {}, task="charge", connection=connection)
        connection.commit()
    [job] = jobs.where().find()
    assert job.expires_at is not None


@servers
def test_a_connection_that_closed_while_idle_fails_no_call(jobs, make_app, url):
    with Proxy(url) as proxy:
        app = make_app(proxy.url)
        for n in range(3):
            assert app.send("default", n).get().data == n
            proxy.drop()


@servers
def test_a_connection_that_a_nat_forgot_while_idle_fails_no_call(jobs, make_app, url):
    with Proxy(url) as proxy:
        app = make_app(proxy.url)
        app.send("default", 1)
        [idle] = app._database.connector.pool._pool._idle
        assert idle._socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        if hasattr(socket, "TCP_KEEPIDLE"):
            assert idle._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30
        proxy.swallow()
        idle.idle_since -= 30
        assert app.send("default", 2).get().data == 2


@pytest.mark.slow
def test_cancelled_async_calls_never_get_each_others_answers(jobs):
    async def main():
        handles = await jobs.aenqueue_many(jobs.prepare("default", n) for n in range(1_000))

        async def fetch(n):
            with suppress(TimeoutError):
                async with asyncio.timeout(n % 7 / 2_000):
                    await (await jobs.asend("default", n)).aget()
            return (await handles[n].aget()).data

        for first in range(0, 1_000, 20):
            wanted = range(first, first + 20)
            assert await asyncio.gather(*map(fetch, wanted)) == list(wanted)

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_listener_that_goes_silent_is_replaced(fleet, url):
    with Proxy(url) as proxy:
        worker = fleet.worker("--poll-interval=300", "--lease=2", url=proxy.url).started()
        fleet.send("quick", 1).result(20)
        proxy.swallow(b"LISTEN")
        fleet.send("quick", 3).result(20)
        until(lambda: "Listening for jobs failed" in worker.log)
        until(lambda: "Listening for jobs works again" in worker.log)
        fleet.send("quick", 4).result(20)


@pytest.mark.slow
def test_everything_works_through_pgbouncer(make_app, pooled_url, fleet, sql, table):
    sql("CREATE TABLE ledger (entry integer)")
    fleet.app = make_app(pooled_url)
    fleet.send_many("quick", range(5_000))
    workers = [fleet.worker("--poll-interval=300", url=pooled_url).started() for _ in range(2)]
    for key in range(5_000, 5_050):
        fleet.send(("ledger", "fails_once", "async_ledger")[key % 3], key).result(20)
    assert fleet.send("quick", -1, options={"delay": 3600}).cancel()
    until(lambda: sql(f"SELECT COUNT(*) FROM {table('job')}") == [(0,)])

    assert fleet.starts() == {key: 1 + (key >= 5_000 and key % 3 == 1) for key in range(5_050)}
    assert not any("will be retried" in worker.log for worker in workers)
    # Whoever gets these server connections next finds them as they were.
    with closing(connect(pooled_url)) as one, closing(connect(pooled_url)) as other:
        for connection in (one, other):
            left = connection.execute(
                """SELECT (SELECT COUNT(*) FROM pg_settings WHERE source = 'session'
                           AND name NOT IN ('application_name', 'client_encoding')),
                          (SELECT COUNT(*) FROM pg_prepared_statements),
                          (SELECT COUNT(*) FROM pg_listening_channels())"""
            )
            assert left.fetchall() == [(0, 0, 0)]


@servers
@pytest.mark.own_tables
def test_an_outcome_that_the_database_refuses_fails_alone(jobs, kind, sql, table):
    for column in ("result", "errors"):
        name = table("history")
        if kind == "postgresql":
            sql(f"ALTER TABLE {name} ALTER {column} TYPE varchar(2000)")
        else:
            sql(f"ALTER TABLE {name} MODIFY {column} VARCHAR(2000)")

    @jobs.task
    async def work(size: int, fail: bool) -> str:
        if fail:
            raise Fail("x" * size)
        return "x" * size

    cases = [(1, False)] * 25 + [(3_000, False), (3_000, True)] + [(1, False)] * 25
    handles = jobs.enqueue_many(work.prepare(*case) for case in cases)
    worker = jobs.worker()
    worker.run(until_idle=True)
    assert worker.counts == {"completed": 50, "failed": 2}
    assert "refused this attempt's result" in handles[25].get().errors[-1].message
    assert "refused this attempt's error" in handles[26].get().errors[-1].message


@pytest.mark.slow
@servers
def test_work_resumes_soon_after_every_socket_goes_silent(fleet, url, sql):
    sql("CREATE TABLE ledger (entry integer)")
    with Proxy(url) as proxy:
        worker = fleet.worker("--lease=12", url=proxy.url)
        fleet.send("ledger", 1).result(20)
        proxy.swallow()
        fleet.send("ledger", 2).result(30)
    assert "no answer in 36 s" not in worker.log
    assert sorted(sql("SELECT entry FROM ledger")) == [(1,), (2,)]


@servers
def test_a_timeout_frees_a_handler_that_waits_on_its_transaction(jobs, kind):
    forever = "SELECT pg_sleep(100)" if kind == "postgresql" else "SELECT SLEEP(100)"

    def plain(db=Transaction()) -> None:
        db.execute(forever)

    async def awaited(db=Transaction()) -> None:
        await db.execute(forever)

    tasks = [jobs.task(each, timeout=0.3, on_timeout="fail") for each in (plain, awaited)]
    with jobs.worker():
        for handle in [task.enqueue() for task in tasks]:
            with pytest.raises(JobFailed, match="JobTimeout"):
                handle.result(20)


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_worker_that_starts_while_the_file_is_locked_waits(fleet, sql):
    handle = fleet.send("quick", 1)
    hog = sql.connect()
    hog.execute("BEGIN IMMEDIATE")
    worker = fleet.worker("--lease=2").started()
    hog.rollback()
    assert handle.result(20) == worker.pid
