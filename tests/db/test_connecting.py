"""Password functions, libpq's environment variables, and telling a proxy from a pooler."""

import asyncio
import multiprocessing
import socket
import struct
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from skiplock import DatabaseUnavailable, InvalidURL, Skiplock, Transaction, events
from skiplock.db.drivers import libpq, neon
from skiplock.db.drivers.postgresql import PostgreSQLDriver
from tests.cli.test_doctor import report, says
from tests.support.proxy import Proxy
from tests.support.waiting import until

servers, postgresql = pytest.mark.only("postgresql", "mysql"), pytest.mark.only("postgresql")


def target_of(url="postgresql://127.0.0.1/shop", **options):
    return Skiplock(url, **options)._database.connector.target


@servers
def test_an_async_password_function_serves_every_caller_from_one_loop(jobs, make_app, url):
    loops = []

    async def token():
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())
        return urlsplit(url).password or ""

    app = make_app(password=token)

    async def inside_a_loop():
        await app.asend("inbox", 2)
        app.close()
        app.send("inbox", 3)  # This blocks the caller's loop.

    app.send("inbox", 1)
    app.close()
    asyncio.run(inside_a_loop())
    assert [job.data for job in app.where(queue="inbox")] == [1, 2, 3]
    assert len(loops) >= 3
    assert len(set(loops)) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_async_password_function_works_after_a_fork():
    async def token():
        return "token"

    target = target_of(password=token)

    def check():
        assert target.params(5)["password"] == "token"

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_an_async_password_function_that_hangs_is_cancelled():
    started, cancelled = threading.Event(), threading.Event()

    async def hang():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(DatabaseUnavailable, match=r"no answer in 0\.1 s"):
        target_of(password=hang).params(0.1)
    assert not started.is_set() or cancelled.wait(10)


def fail():
    raise KeyError("TOKEN")


async def fail_later():
    raise TimeoutError("the token service")


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fail, "password function raised KeyError: 'TOKEN'"),
        (fail_later, "password function raised TimeoutError: the token service"),
        (lambda: None, "must return a string, got NoneType"),
        (lambda: {"token": "hunter2"}, r"must return a string, got dict\.$"),
    ],
)
def test_a_password_function_that_fails_is_a_failure_to_connect(scheme, function, message):
    with closing(Skiplock(f"{scheme}://app@127.0.0.1:1/shop", password=function)) as app:
        for use in (lambda: app.send("q", 1), lambda: asyncio.run(app.asend("q", 1)), app.migrate):
            with pytest.raises(DatabaseUnavailable, match=message) as caught:
                use()
            assert (caught.value.__cause__ is not None) == ("raised" in message)


@servers
@pytest.mark.slow
def test_a_worker_outlasts_a_failure_of_its_password_function(jobs, make_app, url):
    is_down, errors, attempts = threading.Event(), [], []
    started, release = threading.Event(), threading.Event()

    async def token():
        if is_down.is_set():
            raise OSError("no token service")
        return urlsplit(url).password or ""

    with Proxy(url) as proxy:
        app = make_app(proxy.url, password=token)
        app.on(events.Error, lambda event: errors.append(event.message))

        @app.task(name="slow")
        def slow() -> str:
            attempts.append("slow")
            started.set()
            release.wait(30)
            return "done"

        @app.task(name="joined")
        def joined(connection=Transaction()) -> None:
            attempts.append("joined")

        first = jobs.handle(slow.enqueue().id)
        with app.worker():
            assert started.wait(30)
            is_down.set()
            proxy.drop()
            until(lambda: any("no token service" in each for each in errors))
            release.set()
            second = jobs.send("default", {}, task="joined")
            is_down.clear()
            assert (first.result(30), second.result(30)) == ("done", None)
        app.close()
    assert attempts == ["slow", "joined"]
    assert not first.get().errors
    assert not second.get().errors


def settings_of(url):
    with closing(PostgreSQLDriver(target_of(url), 30)) as db:
        [(name,)] = db.run("SHOW application_name", {})
        return db.connection.info.get_parameters() | {"name": name}


@postgresql
def test_the_url_wins_over_a_variable_which_wins_over_the_default(url, monkeypatch):
    usual = settings_of(url)
    assert (usual["name"], usual["connect_timeout"]) == ("skiplock", "10")

    monkeypatch.setenv("PGAPPNAME", "billing")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "42")
    monkeypatch.setenv("PGCLIENTENCODING", "LATIN1")
    found = settings_of(url)
    assert (found["name"], found["connect_timeout"]) == ("billing", "42")
    assert found["client_encoding"] == "UTF8"

    found = settings_of(f"{url}{'&' if '?' in url else '?'}application_name=web&connect_timeout=7")
    assert (found["name"], found["connect_timeout"]) == ("web", "7")

    monkeypatch.setenv("PGCONNECT_TIMEOUT", "soon")
    with pytest.raises(InvalidURL, match=r"PG\* variable.*connect_timeout: 'soon'"):
        settings_of(url)


def test_of_several_hosts_the_primary_is_chosen_unless_a_variable_says_otherwise(monkeypatch):
    monkeypatch.setenv("PGHOST", "a,b")
    assert libpq.arguments({}, 10)["target_session_attrs"] == "read-write"
    assert "target_session_attrs" not in libpq.arguments({"host": "a"}, 10)
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "standby")
    assert "target_session_attrs" not in libpq.arguments({"host": "a,b"}, 10)


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [
        ("ep-cool-darkness-a1b2c3d4.us-east-2.aws.neon.tech", True),
        ("EP-cool-darkness-a1b2c3d4.c-2.eastus2.azure.neon.tech.", True),
        ("ep-cool-darkness-a1b2c3d4-pooler.us-east-2.aws.neon.tech", False),
        ("ep-cool-darkness-a1b2c3d4-POOLER.c-2.us-east-2.aws.neon.tech", False),
        ("ep-cool-darkness-a1b2c3d4.us-east-2.aws.neon.tech.example.com", False),
        ("pg.neon.tech", False),
        ("127.0.0.1", False),
    ],
)
def test_neons_direct_endpoints_are_known_by_name(host, is_direct):
    assert neon.is_direct_host(host) == is_direct


class ProxyWithOwnIds(Proxy):
    """Like Neon's: each client has a session to itself, and is told an invented process id."""

    def _pump(self, link, source, destination, passes):
        if source is link.server:
            kind = None
            while kind != b"K" and (header := source.recv(5, socket.MSG_WAITALL)):
                kind, length = struct.unpack("!cI", header)
                body = source.recv(length - 4, socket.MSG_WAITALL)
                destination.sendall(header + (b"\x7f\0\0\1" + body[4:] if kind == b"K" else body))
        super()._pump(link, source, destination, passes)


@pytest.fixture
def named_as_direct(monkeypatch):
    monkeypatch.setattr(neon, "is_direct_host", lambda host: host == "127.0.0.1")


def is_pooled(url):
    with closing(PostgreSQLDriver(target_of(url), 30)) as db:
        assert db.is_proxied
        assert db.listen(["news"]) != db.is_pooled
        return db.is_pooled


@postgresql
def test_an_unknown_proxy_counts_as_a_pooler(url):
    with ProxyWithOwnIds(url) as proxy:
        assert is_pooled(proxy.url)


@postgresql
def test_a_pooler_is_noticed_whatever_its_name(pooled_url, named_as_direct):
    with ProxyWithOwnIds(pooled_url) as proxy:
        assert [is_pooled(each) for each in (pooled_url, proxy.url, pooled_url)] == [True] * 3


@postgresql
def test_a_worker_listens_on_neons_direct_endpoint(jobs, make_app, url, sql, named_as_direct):
    with ProxyWithOwnIds(url) as proxy, closing(make_app(proxy.url)) as app:
        assert not is_pooled(proxy.url)
        says(report(proxy.url)["pooler"], "ok")

        @app.task(name="double")
        async def double(n: int) -> int:
            return 2 * n

        listening = """SELECT 1 FROM pg_stat_activity
            WHERE datname = current_database() AND query ~ '^LISTEN' AND query !~ 'news|doctor'"""
        with app.worker(poll_interval=300):
            until(lambda: sql(listening))
            assert jobs.send("default", {"n": 4}, task="double").result(30) == 8
            # The proxy may still delay a heartbeat, which other workers must allow for.
            assert sql("SELECT backends IS NOT NULL FROM skiplock.worker") == [(True,)]
