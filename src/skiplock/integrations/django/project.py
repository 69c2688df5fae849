"""The project's one `Skiplock`, made from its settings."""

from typing import Unpack, cast

import django
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from skiplock import InvalidOption, Router, Skiplock, Worker, WorkerOptions
from skiplock.db.dialects import DIALECTS
from skiplock.integrations.django.client import DjangoClient
from skiplock.integrations.django.connections import around_job
from skiplock.model import validation

_SETTINGS: dict[str, validation.Check] = {
    "DATABASE": lambda option, value: validation.one_of(*connections)(option, value),
    "SCHEMA": lambda option, value: value,
    "PREFIX": lambda option, value: value,
    "NOTIFY": validation.flag,
    "WORKER_URL": lambda option, value: value,
    "CODEC": lambda option, value: value,
    "OLD_CODECS": lambda option, value: value,
}


class ProjectJobs(Skiplock):
    def __init__(self) -> None:
        Router.__init__(self)
        get = validation.check_all("SKIPLOCK", getattr(settings, "SKIPLOCK", {}), _SETTINGS).get
        alias = get("DATABASE", DEFAULT_DB_ALIAS)
        if (vendor := connections[alias].vendor) not in DIALECTS:
            raise InvalidOption(
                f"Skiplock needs PostgreSQL, MySQL or SQLite, and DATABASES[{alias!r}] is {vendor}."
            )
        dialect = DIALECTS[vendor](get("SCHEMA", "skiplock"), get("PREFIX", ""))
        url, notify = get("WORKER_URL"), get("NOTIFY", True)
        self._attach(DjangoClient(alias, dialect, url, self._registry, notify=notify))
        self._registry.set_codecs(get("CODEC"), get("OLD_CODECS", ()))
        self.middleware(around_job)
        if django.VERSION >= (6,):
            self._registry.discover = _discover

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        if django.VERSION >= (6,):
            from skiplock.integrations.django.declaring import hear_completions

            hear_completions()  # A task may end here without having run in this process.
        return super().worker(**options)


def _discover(name: str) -> None:
    from skiplock.integrations.django.declaring import discover

    discover(name)


try:
    jobs: Skiplock = ProjectJobs()
except InvalidOption as error:
    raise ImproperlyConfigured(str(error)) from None
client = cast(DjangoClient, jobs._database)

# A worker's child process, and the `skiplock` command, begin by importing this.
if not (apps.ready or apps.loading):
    django.setup()
