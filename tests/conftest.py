"""Databases for the tests: one that asks for `url` runs on each kind."""

import gc
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import cache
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
from tests.support.templates import Template

pytest_plugins = ["tests.support.fixtures"]

KINDS = ("postgresql", "mysql", "sqlite")
SERVERS = {"postgresql": Postgres, "mysql": MariaDB}
VARIABLES = {"postgresql": "SKIPLOCK_TEST_POSTGRES_URL", "mysql": "SKIPLOCK_TEST_MYSQL_URL"}
# These make it cheaper to create and drop a database, which most tests do.
SHARED_SERVER_OPTIONS = {
    "postgresql": ["--shared_buffers=32MB"],
    "mysql": ["--innodb-file-per-table=0"],
}
RAM_DISK = "/dev/shm"
RAM_DISK_MIN_FREE_BYTES = 4 * 2**30


def pytest_configure(config):
    # A shell starts a background command with Ctrl-C ignored, and its children would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Hypothesis looks for the owner of its generator, which gc.freeze() hides on Python 3.14.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")
    config.addinivalue_line("markers", "slow: run by `make test-slow`, and not by `make test`")
    config.addinivalue_line("markers", "slow_except(*kinds): slow on every other kind, and on pgmq")
    config.addinivalue_line("markers", "first_case_fast: its other cases are slow")
    config.addinivalue_line("markers", "on_disk: the SQLite file must not be in memory")
    config.addinivalue_line("markers", "only(*kinds): run on these kinds of database only")
    config.addinivalue_line("markers", "pgmq(*queues): run again with these queues on pgmq")
    config.addinivalue_line("markers", "own_tables: do not run on pgmq, whatever its module says")


def pytest_ignore_collect(collection_path, config):
    """The fast tier does not import the modules that are wholly slow, nor the tools they need."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave a test's first case on each database in the fast tier, and move repeats to the slow.

    A later case is a repeat if SQLite runs it too, or if the test is marked `first_case_fast`.
    """
    fast = [
        (item, item.nodeid.partition("[")[0], item.callspec.params["kind"], _case(item))
        for item in items
        if "kind" in item.fixturenames and not item.get_closest_marker("slow")
    ]
    on_sqlite = {(test, case) for _, test, kind, case in fast if kind == "sqlite"}
    covered = set()
    for item, test, kind, case in fast:
        place = test, kind, isinstance(kind, OnPgmq)
        repeats = kind != "sqlite" and (test, case) in on_sqlite
        if place in covered and (repeats or item.get_closest_marker("first_case_fast")):
            item.add_marker(pytest.mark.slow)
        covered.add(place)


def _case(item):
    return tuple(id(value) for name, value in item.callspec.params.items() if name != "kind")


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
    cases = {kind: kind for kind in KINDS if kind in kinds}
    pgmq = metafunc.definition.get_closest_marker("pgmq")
    if pgmq and "postgresql" in kinds and not metafunc.definition.get_closest_marker("own_tables"):
        cases["pgmq"] = OnPgmq(["default", *pgmq.args])
    slow_except = metafunc.definition.get_closest_marker("slow_except")
    fast = slow_except.args if slow_except else cases
    params = [
        pytest.param(kind, id=name, marks=() if name in fast else pytest.mark.slow)
        for name, kind in cases.items()
    ]
    metafunc.parametrize("kind", params)


def started(stack, server):
    try:
        return stack.enter_context(server)
    except NotInstalled as error:
        missing = str(error)
    if os.environ.get("CI"):
        pytest.fail(missing, pytrace=False)
    pytest.skip(missing)


@pytest.fixture(scope="session")
def ram_disk(request):
    """The folder in memory for this run's databases, or None if they must be on disk.

    A run with slow tests uses the disk, so that faults also strike during commits that take time.
    """
    has_slow_tests = any(item.get_closest_marker("slow") for item in request.session.items)
    if has_slow_tests or not os.access(RAM_DISK, os.W_OK):
        return None
    return RAM_DISK if shutil.disk_usage(RAM_DISK).free >= RAM_DISK_MIN_FREE_BYTES else None


@pytest.fixture(scope="session")
def shared_server_url(ram_disk):
    """A function from a kind to this process's server of that kind, started on first use."""
    urls = {kind: os.environ.get(variable) for kind, variable in VARIABLES.items()}
    with ExitStack() as stack:

        def get(kind):
            if not urls[kind]:
                server = SERVERS[kind](*SHARED_SERVER_OPTIONS[kind], parent=ram_disk)
                urls[kind] = started(stack, server).url
            return urls[kind]

        yield get


@pytest.fixture(scope="session")
def template(shared_server_url):
    """A function from a kind to the migrated database that tests clone, made on first use."""
    with ExitStack() as stack:

        @cache
        def get(kind, with_pgmq):
            made = Template(shared_server_url(kind), with_pgmq=with_pgmq)
            return stack.enter_context(closing(made))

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
def url(kind, request, shared_server_url, template, ram_disk):
    """A database of the test's own. It is empty, unless the test also asks for `jobs`."""
    if kind == "sqlite":
        parent = None if request.node.get_closest_marker("on_disk") else ram_disk
        with tempfile.TemporaryDirectory(
            "", "skiplock-", parent, ignore_cleanup_errors=True
        ) as folder:
            yield f"sqlite:///{folder}/jobs.db"
    elif "private_server" in request.fixturenames:
        yield request.getfixturevalue("private_server").url
    elif "jobs" in request.fixturenames:
        with template(kind, isinstance(kind, OnPgmq)).clone() as migrated:
            yield migrated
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
