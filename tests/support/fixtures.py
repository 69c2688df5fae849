"""Fixtures for an app on each database."""

from contextlib import closing

import pytest

from skiplock.monitor import Monitor
from tests.support.fleet import Fleet
from tests.support.on_pgmq import OnPgmq, app_for


@pytest.fixture
def make_app(url, kind, sql):
    """Make apps on the test's database, and close them afterwards."""
    apps = []

    def make(address=url, **options):
        apps.append(app_for(kind, address, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close()
    if isinstance(kind, OnPgmq):
        [(used,)] = sql("SELECT is_called FROM skiplock.job_id_seq")
        assert not used, "a job went to Skiplock's own table: name its queue in the pgmq marker"


@pytest.fixture
def jobs(make_app, kind):
    """An app that is connected to a migrated database."""
    app = make_app()
    if kind == "sqlite":
        app.migrate()  # A server's database is already migrated: it is a copy of a template.
    app.connect()
    return app


@pytest.fixture
def table(kind):
    """`table("job")` is that table's name in plain SQL, with the default prefix."""
    if isinstance(kind, OnPgmq):
        columns = """msg_id AS id, read_ct AS claim, CAST(message AS text) AS payload,
            COALESCE(headers ->> 'skiplock-state', 'completed') AS state"""
        ours = {
            name: f"(SELECT {columns} FROM pgmq.{letter}_default) AS t"
            for name, letter in (("job", "q"), ("history", "a"))
        }
        return lambda name: ours.get(name, f"skiplock.{name}")
    separator = "." if kind == "postgresql" else "_"
    return lambda name, schema="skiplock": f"{schema}{separator}{name}"


@pytest.fixture
def fleet(make_app, url, tmp_path):
    fleet = Fleet(make_app(), url, tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def store(jobs):
    """Runs store operations directly: `store(claim, ...)`."""
    return jobs._database.run


@pytest.fixture
def monitor(jobs, make_app):
    """It has none of the app's code."""
    with closing(Monitor(make_app(), writes=True)) as monitor:
        yield monitor
