"""Django's tasks API, from `django.tasks` or from its backport, `django_tasks`.

The two have the same design but classes, signals and backend handlers of their own. A project may
use both, so each task is served with the classes of the package that declared it.
"""

import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.core.exceptions import ImproperlyConfigured
from django.dispatch import Signal

if TYPE_CHECKING:
    from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import TaskError

DJANGOS, BACKPORT = "django.tasks", "django_tasks"


class TasksApi:
    def __init__(self, package: str) -> None:
        base, errors, signals, backends = (
            import_module(f"{package}.{name}")
            for name in ("base", "exceptions", "signals", "backends.base")
        )
        is_backport = package == BACKPORT
        self.Task: type[Task[..., Any]] = base.Task
        self.TaskContext: type[TaskContext[..., Any]] = base.TaskContext
        self.TaskError: type[TaskError] = base.TaskError
        self.TaskResult: type[TaskResult[..., Any]] = base.TaskResult
        self.TaskResultStatus: type[TaskResultStatus] = base.TaskResultStatus
        self.BaseTaskBackend: type[BaseTaskBackend] = backends.BaseTaskBackend
        self.InvalidTask: type[Exception] = (
            errors.InvalidTaskError if is_backport else errors.InvalidTask
        )
        self.TaskResultDoesNotExist: type[Exception] = errors.TaskResultDoesNotExist
        self.task_backends: Any = sys.modules[package].task_backends
        self.task_enqueued: Signal = signals.task_enqueued
        self.task_started: Signal = signals.task_started
        self.task_finished: Signal = signals.task_finished
        self.normalize_json = base.normalize_json
        self._logger = signals.logger
        self._own_receivers = id(signals.log_task_started), id(signals.log_task_finished)

    def has_receivers(self, signal: Signal) -> bool:
        """The package's receiver repeats our log, so it counts only if its logger is set up."""
        others = [each for each in signal.receivers if each[0][0] not in self._own_receivers]
        return bool(others or self._logger.handlers or self._logger.level)


@cache
def _load(package: str) -> TasksApi:
    if package == BACKPORT and not hasattr(import_module(package), "TaskResultStatus"):
        raise ImproperlyConfigured("Skiplock needs django-tasks 0.12 or later. Upgrade it.")
    return TasksApi(package)


def usual_api() -> TasksApi:
    try:
        return _load(DJANGOS if django.VERSION >= (6,) else BACKPORT)
    except ModuleNotFoundError:
        raise ImproperlyConfigured(
            "django.tasks came with Django 6. Before that, install django-tasks or use @jobs.task."
        ) from None


def imported_apis() -> list[TasksApi]:
    """Importing the backport changes Django's classes, so that is left to the project."""
    return [_load(package) for package in (DJANGOS, BACKPORT) if f"{package}.base" in sys.modules]


def api_of(task: object) -> TasksApi | None:
    for package in (DJANGOS, BACKPORT):
        if (base := sys.modules.get(f"{package}.base")) and isinstance(task, base.Task):
            return _load(package)
    return None
