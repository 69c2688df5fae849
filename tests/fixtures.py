"""Fixtures for an app on each database."""

import pytest

from skiplock import Skiplock
from tests.fleet import Fleet


@pytest.fixture
def make_app(url):
    """Make apps on the test's database, and close them afterwards."""
    apps = []

    def make(address=url, **options):
        apps.append(Skiplock(address, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def jobs(make_app):
    app = make_app()
    app.migrate()
    return app


@pytest.fixture
def table(kind):
    """`table("job")` is that table's name in plain SQL, with the default schema and prefix."""
    return lambda name: f"skiplock.{name}" if kind == "postgresql" else f"skiplock_{name}"


@pytest.fixture
def fleet(make_app, url, tmp_path):
    fleet = Fleet(make_app(), url, tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def store(jobs):
    """Runs store operations directly: `store(claim, ...)`."""
    return jobs._database.run
