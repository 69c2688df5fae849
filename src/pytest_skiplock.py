"""Skiplock's pytest plugin. It imports Skiplock only once a test asks for the kit."""

import os
import sys
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from skiplock import Skiplock
    from skiplock.testing import Kit

_DJANGO_PROJECT = "skiplock.integrations.django.project"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("skiplock_app", "The app that skiplock_kit is for, as module:name.")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Lets a module that calls Skiplock() be imported when no database is configured.
    if early_config.getini("skiplock_app") and "SKIPLOCK_URL" not in os.environ:
        # Windows cannot delete a file that the app still has open.
        folder = TemporaryDirectory(prefix="skiplock-", ignore_cleanup_errors=True)
        early_config.add_cleanup(folder.cleanup)
        patch = pytest.MonkeyPatch()
        patch.setenv("SKIPLOCK_URL", f"sqlite:///{folder.name}/jobs.db")
        early_config.add_cleanup(patch.undo)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "skiplock(now=..., url=...): options for skiplock_kit")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # pytest-django makes the test database only if it sees beforehand that a test needs it.
    for item in items if _under_pytest_django(config) else ():
        uses_kit = "skiplock_kit" in getattr(item, "fixturenames", ())
        if uses_kit and not item.get_closest_marker("django_db"):
            item.add_marker("django_db")


def _under_pytest_django(config: pytest.Config) -> bool:
    return config.pluginmanager.hasplugin("django") and _DJANGO_PROJECT in sys.modules


@pytest.fixture
def skiplock_app(request: pytest.FixtureRequest) -> "Skiplock":
    """The app for `skiplock_kit`. Override this fixture to give the app another way.

    By default it is the app that the setting `skiplock_app` names, or a Django project's `jobs`.
    """
    default = _DJANGO_PROJECT in sys.modules and f"{_DJANGO_PROJECT}:jobs"
    if not (target := request.config.getini("skiplock_app") or default):
        pytest.fail(
            "Name your app in pytest's settings, as in skiplock_app = shop.jobs:jobs, or define "
            "a fixture skiplock_app that returns it.",
            pytrace=False,
        )
    from skiplock.cli.loading import load_jobs

    return load_jobs(target)


@pytest.fixture
def skiplock_url() -> str | None:
    """The database for the kit's tables, or None for a temporary SQLite file.

    Override this fixture to keep the jobs in the same database as the test's own data.
    """
    return None


@pytest.fixture
def skiplock_kit(
    request: pytest.FixtureRequest, skiplock_app: "Skiplock", skiplock_url: str | None
) -> Iterator["Kit"]:
    """An entered `Kit`, which keeps the app's jobs in temporary tables during the test.

    `@pytest.mark.skiplock(now=..., url=...)` gives options to the kit.
    """
    from skiplock.testing import Kit

    if _under_pytest_django(request.config):
        request.getfixturevalue("db")
    marker = request.node.get_closest_marker("skiplock")
    with Kit(skiplock_app, **{"url": skiplock_url, **(marker.kwargs if marker else {})}) as kit:
        yield kit
