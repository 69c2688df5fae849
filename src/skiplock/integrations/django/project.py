"""The project's one `Skiplock`, made from its settings."""

import asyncio
from contextvars import ContextVar
from typing import Unpack, cast

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from skiplock import InvalidOption, Router, Skiplock, Worker, WorkerOptions
from skiplock.client.client import Client
from skiplock.db.dialects import DIALECTS
from skiplock.integrations.django.connector import DjangoConnector
from skiplock.integrations.django.propagation import DjangoPropagation, has_own_connection
from skiplock.middleware.propagation import Propagation
from skiplock.model import validation
from skiplock.worker.context import current_execution
from skiplock.worker.durable.step_execution import StepExecution

# Django 6 has a default for this setting. Before that, it is there only for the backport.
_HAS_TASKS = hasattr(settings, "TASKS")

_SETTINGS: dict[str, validation.Check] = {
    "DATABASE": lambda option, value: validation.one_of(*connections)(option, value),
    "SCHEMA": lambda option, value: value,
    "PREFIX": lambda option, value: value,
    "NOTIFY": validation.flag,
    "WORKER_URL": lambda option, value: value,
    "PASSWORD": lambda option, value: _password(option, value),
    "CODEC": lambda option, value: value,
    "OLD_CODECS": lambda option, value: value,
    "RUNSERVER_WORKER": lambda option, value: (
        value if isinstance(value, dict) else validation.flag(option, value)
    ),
}


def _password(option: str, value: object) -> object:
    if not (value is None or isinstance(value, str) or callable(value)):
        raise InvalidOption(f"{option} must be a string, or a function that returns one.")
    return value


class ProjectJobs(Skiplock):
    """The type of `jobs`: a `Skiplock` that is configured by the setting SKIPLOCK."""

    def __init__(self) -> None:
        Router.__init__(self)
        get = validation.check_all("SKIPLOCK", getattr(settings, "SKIPLOCK", {}), _SETTINGS).get
        alias = get("DATABASE", DEFAULT_DB_ALIAS)
        if (vendor := connections[alias].vendor) not in DIALECTS:
            raise InvalidOption(
                f"Skiplock needs PostgreSQL, MySQL or SQLite, and DATABASES[{alias!r}] is {vendor}."
            )
        dialect = DIALECTS[vendor](get("SCHEMA", "skiplock"), get("PREFIX", ""))
        first = DjangoConnector(alias, dialect, get("WORKER_URL"), get("PASSWORD"))
        notify = get("NOTIFY", True)
        self._attach(Client(first, self._registry, auto_migrate=False, notify=notify))
        self._database.event_bus.around = lambda: connector().around_blocking()
        self._registry.set_codecs(get("CODEC"), get("OLD_CODECS", ()))
        self.middleware(around_job)
        self._registry.step_middleware.append(around_step)
        if _HAS_TASKS:
            self._registry.discover = _discover

    def _propagation(self, name: object) -> type[Propagation]:
        if isinstance(name, ContextVar):  # It is the same on every thread of a job.
            return Propagation
        self._database.hooks_need_thread = True
        return DjangoPropagation

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        if _HAS_TASKS:
            from skiplock.integrations.django.declaring import subscribe_to_completions

            subscribe_to_completions()  # A task may end here without having run in this process.
        return super().worker(**options)


def connector() -> DjangoConnector:
    return cast(DjangoConnector, client.connector)


def around_job() -> object:
    in_loop = asyncio._get_running_loop()
    return connector().around_async() if in_loop else connector().around_blocking()


def around_step() -> object:
    step = cast(StepExecution, current_execution.get())
    around = (
        connector().around_async_step
        if step.definition.is_async
        else connector().around_blocking_step
    )
    return around(shares_connection=not has_own_connection(step))


def _discover(name: str) -> None:
    from skiplock.integrations.django.declaring import discover

    discover(name)


try:
    jobs: Skiplock = ProjectJobs()
    """The project's `Skiplock`, with the whole API.

    Every call is made on Django's connection, so it joins any open `atomic()` and raises Django's
    errors. With `connection=False`, a call commits at once on a new connection, except in a test.
    `Transaction()` is `atomic()` on the jobs' database. Only `manage.py migrate` creates or
    upgrades the tables.

    The setting SKIPLOCK is a dict that may have DATABASE (the alias that holds the jobs),
    WORKER_URL and PASSWORD (for a worker's own connections), and SCHEMA, PREFIX, NOTIFY, CODEC and
    OLD_CODECS, which are as for `Skiplock`. RUNSERVER_WORKER (True, or a dict of worker options)
    has `runserver` run a worker.
    """
except InvalidOption as error:
    raise ImproperlyConfigured(str(error)) from None
client = jobs._database
