"""Databases for the tests: one that asks for `url` runs on each kind."""

import gc
import os
import signal
from contextlib import ExitStack, suppress
from unittest.mock import patch

import pymysql
import pytest

from skiplock.db.drivers.mysql import MySQLDriver
from tests.support.on_pgmq import OnPgmq
from tests.support.servers import (
    MariaDB,
    NotInstalled,
    PgBouncer,
    Postgres,
    connect,
    execute,
    fresh_database,
)

pytest_plugins = ["tests.support.fixtures"]

KINDS = ("postgresql", "mysql", "sqlite")
SERVERS = {"postgresql": Postgres, "mysql": MariaDB}
VARIABLES = {"postgresql": "SKIPLOCK_TEST_POSTGRES_URL", "mysql": "SKIPLOCK_TEST_MYSQL_URL"}


def pytest_configure(config):
    # A shell starts a background command with Ctrl-C ignored, and its children would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "only(*kinds): run on these kinds of database only")
    config.addinivalue_line("markers", "pgmq(*queues): run again with these queues on pgmq")
    config.addinivalue_line("markers", "own_tables: do not run on pgmq, whatever its module says")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk every test and library again.


def pytest_generate_tests(metafunc):
    if "kind" not in metafunc.fixturenames:
        return
    only = metafunc.definition.get_closest_marker("only")
    kinds = set(only.args if only else KINDS)
    if unknown := kinds - set(KINDS):
        pytest.fail(f"only() takes {KINDS}, got {unknown}", pytrace=False)
    if "private_server" in metafunc.fixturenames:
        kinds &= SERVERS.keys()
    if "pooled_url" in metafunc.fixturenames:
        kinds &= {"postgresql"}
    cases = [kind for kind in KINDS if kind in kinds]
    pgmq = metafunc.definition.get_closest_marker("pgmq")
    if pgmq and "postgresql" in kinds and not metafunc.definition.get_closest_marker("own_tables"):
        cases.append(pytest.param(OnPgmq(["default", *pgmq.args]), id="pgmq"))
    metafunc.parametrize("kind", cases)


def started(stack, server):
    try:
        return stack.enter_context(server)
    except NotInstalled as error:
        missing = str(error)
    if os.environ.get("CI"):
        pytest.fail(missing, pytrace=False)
    pytest.skip(missing)


@pytest.fixture(scope="session")
def shared_server_url():
    """A function from a kind to this process's server of that kind, started on first use."""
    urls = {kind: os.environ.get(variable) for kind, variable in VARIABLES.items()}
    with ExitStack() as stack:

        def get(kind):
            urls[kind] = urls[kind] or started(stack, SERVERS[kind]()).url
            return urls[kind]

        yield get


@pytest.fixture(scope="session", autouse=True)
def locks_name_their_table():
    """MySQL refuses any other lock, but MariaDB, which is the usual server here, would not."""
    run = MySQLDriver.run

    def checked(self, sql, params):
        assert "FOR UPDATE" not in sql or (" OF j " in sql and " AS j" in sql), sql
        return run(self, sql, params)

    with patch.object(MySQLDriver, "run", checked):
        yield


@pytest.fixture
def private_server(kind):
    """A server that the test may stop and start. The test's `url` and `sql` are then on it."""
    with ExitStack() as stack:
        yield started(stack, SERVERS[kind]())


@pytest.fixture
def url(kind, request, shared_server_url, tmp_path_factory):
    """An empty database of the test's own."""
    if kind == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/jobs.db"
    elif "private_server" in request.fixturenames:
        yield request.getfixturevalue("private_server").url
    else:
        with fresh_database(shared_server_url(kind)) as fresh:
            yield fresh


@pytest.fixture
def pooled_url(url):
    """The database at `url`, through PgBouncer in transaction mode."""
    with ExitStack() as stack:
        yield started(stack, PgBouncer(url)).url


class Sql:
    """The test's database, through the plain driver."""

    def __init__(self, url):
        self.url = url
        self.connections = []

    def __call__(self, statement, params=()):
        return execute(self.url, statement, params)

    def connect(self):
        connection = connect(self.url)
        self.connections.append(connection)
        return connection


@pytest.fixture
def sql(url):
    sql = Sql(url)
    yield sql
    for connection in sql.connections:
        with suppress(pymysql.Error):  # PyMySQL objects to a second close.
            connection.close()
