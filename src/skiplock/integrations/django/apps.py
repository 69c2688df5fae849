"""What happens when Django starts, checks the project, migrates it or flushes a test's data."""

from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from skiplock.store.source import STORE


class SkiplockConfig(AppConfig):
    name = "skiplock.integrations.django"
    label = "skiplock"

    def ready(self) -> None:
        import_module(f"{self.name}.project")  # Now, before a test runner renames the database.
        checks.register(_check_sqlite)
        post_migrate.connect(_after_migrate, sender=self)
        autodiscover_modules("tasks")


def _after_migrate(using: str, **details: Any) -> None:
    from skiplock.integrations.django.project import client, connector, jobs

    if using != connector().alias:
        return
    if "plan" not in details:
        # A flush, which skips tables without models. Other code sends this signal too, so
        # outside tests it is no reason to delete anything.
        if connector().is_test_database():
            for source in (STORE, *client.sources.declared.values()):
                client.run(source.clear)
    else:
        # Our migrations may be turned off, or have been applied under other settings.
        applied = MigrationRecorder(connections[using]).applied_migrations()
        turned_off = MigrationLoader.migrations_module("skiplock")[0] is None
        if turned_off or any(app == "skiplock" for app, _ in applied):
            jobs.migrate()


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
