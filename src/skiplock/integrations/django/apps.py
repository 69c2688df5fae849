"""What happens when Django starts, checks the project, migrates it or flushes a test's data."""

import traceback
from importlib import import_module
from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.core import checks
from django.db import connections
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules

from skiplock.store import migrate
from skiplock.store.source import STORE


class SkiplockConfig(AppConfig):
    name = "skiplock.integrations.django"
    label = "skiplock"

    def ready(self) -> None:
        _ = import_module(self.name).jobs  # Now, before a test runner renames the database.
        checks.register(_check_sqlite)
        post_migrate.connect(_after_migrate, sender=self)
        pre_migrate.connect(_connect_last, sender=self)
        _connect_last()
        autodiscover_modules("tasks")
        if getattr(settings, "SKIPLOCK", {}).get("RUNSERVER_WORKER", False) is not False:
            import_module(f"{self.name}.runserver.server").install()


def _after_migrate(using: str, **details: Any) -> None:
    from skiplock.integrations.django.project import connector, jobs

    if using == connector().alias and "plan" in details:
        # Our migrations may be turned off, or have been applied under other settings.
        applied = MigrationRecorder(connections[using]).applied_migrations()
        turned_off = MigrationLoader.migrations_module("skiplock")[0] is None
        if turned_off or any(app == "skiplock" for app, _ in applied):
            jobs.migrate()


def _connect_last(**_: object) -> None:
    """Other receivers of `post_migrate` may enqueue, as when they create initial rows."""
    post_migrate.disconnect(_remove_jobs_from_tests)
    post_migrate.connect(_remove_jobs_from_tests)


def _remove_jobs_from_tests(sender: AppConfig, using: str, **details: Any) -> None:
    """Let each test begin with no jobs."""
    from skiplock.integrations.django.project import client, connector, jobs

    *_, last = (each for each in apps.get_app_configs() if each.models_module)
    if sender is not last or not connector().is_test_database():
        return
    if "plan" not in details:
        if using == connector().alias:  # A flush, which skips tables without models.
            for source in (STORE, *client.sources.declared.values()):
                client.run(source.clear)
    elif _is_creating_test_database() and not client.run(migrate.pending):
        jobs.where().delete()


def _is_creating_test_database() -> bool:
    """Django has no signal for this, and a test that migrates must keep its own jobs."""
    return any(frame.f_code.co_name == "create_test_db" for frame, _ in traceback.walk_stack(None))


def _check_sqlite(**_: object) -> list[checks.CheckMessage]:
    from skiplock.integrations.django.project import connector

    alias, dialect = connector().alias, connector().dialect
    mode = connections.settings[alias]["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if dialect.kind != "sqlite" or mode.upper() != "DEFERRED":
        return []
    return [
        checks.Warning(
            "While a worker runs, an atomic() block that reads and then writes can fail at once "
            "with 'database is locked'.",
            hint=f"Add 'transaction_mode': 'IMMEDIATE' to DATABASES[{alias!r}]['OPTIONS'].",
            id="skiplock.W001",
        )
    ]
