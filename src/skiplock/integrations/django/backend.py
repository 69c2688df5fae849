"""The backend for `django.tasks`."""

import re
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import django
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured("django.tasks came with Django 6. Before that, use @jobs.task.")

from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

from skiplock import InvalidOption, JobNotFound
from skiplock.integrations.django.declaring import declare, declared, discover, options
from skiplock.integrations.django.project import client
from skiplock.integrations.django.results import NONCE, handle_of, is_id_of, result_id, result_of

P = ParamSpec("P")
R = TypeVar("R")


class TaskWithOptions(Task):  # type: ignore[type-arg]
    """Takes Skiplock's options, which `@task(...)` passes on from Django 6.1."""

    __slots__ = ()

    def __init__(self, **given: Any) -> None:
        if ours := {name: given.pop(name) for name in given.keys() - Task.__dataclass_fields__}:
            options(**ours)(given["func"])
        super().__init__(**given)


class Backend(BaseTaskBackend):
    """The `django.tasks` backend that stores tasks as Skiplock jobs. It needs Django 6.

    Name it in the setting TASKS as "skiplock.integrations.django.Backend". An enqueue joins any
    open `atomic()`. Priorities, `run_after`, async tasks and results are supported. Unlike on
    Django's own backends, a task that raises is retried, with three attempts in all by default.

    Args:
        alias: The backend's key in TASKS.
        params: The backend's entry in TASKS.

    Raises:
        ImproperlyConfigured: The entry has OPTIONS. Use the setting SKIPLOCK instead.
    """

    task_class = TaskWithOptions
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if self.options:
            raise ImproperlyConfigured(
                f"TASKS[{alias!r}] takes no OPTIONS. The database goes in the setting SKIPLOCK, a "
                "queue's options in jobs.queue(...), and a task's in @options(...)."
            )

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        """Report the error skiplock.E001 if Skiplock's app is not in INSTALLED_APPS."""
        if apps.is_installed(__package__):
            return []
        return [checks.Error(f"Add {__package__!r} to INSTALLED_APPS.", id="skiplock.E001")]

    def validate_task(self, task: "Task[..., Any]") -> None:
        """Validate a task as Django does, and declare it to Skiplock.

        Args:
            task: The task.

        Raises:
            InvalidTask: Django or Skiplock does not accept the task or its options.
        """
        super().validate_task(task)
        try:
            declare(task, self.alias)
        except InvalidOption as error:
            raise InvalidTask(str(error)) from None

    def enqueue(
        self, task: "Task[P, R]", args: list[Any], kwargs: dict[str, Any]
    ) -> "TaskResult[P, R]":
        """Store a job for a task, on Django's connection.

        Args:
            task: The task.
            args: The task's positional arguments, as JSON values.
            kwargs: The task's keyword arguments, as JSON values.

        Returns:
            The new job's result. A duplicate gets the existing job's result, and sends no
                `task_enqueued` signal.

        Raises:
            InvalidPayload: The arguments do not fit the task's signature, or are too large.
            TypeError: An argument is of a type that JSON cannot hold.
            ValueError: An argument is NaN or infinite.
        """
        if task.backend != self.alias:  # A task's own backend validated it at creation.
            self.validate_task(task)
        ours = declare(task, self.alias)
        args, kwargs = ours.stored(args, kwargs)
        nonce = ours.nonce(args, kwargs) if client.dialect.kind == "sqlite" else ""
        extra = {"headers": {NONCE: nonce}} if nonce else {}
        handle = ours.enqueuer(task, **extra).enqueue(args, kwargs)
        if not handle.created:
            with suppress(JobNotFound):  # A throttle's key may outlast its job.
                return result_of(task, handle.get(), self.alias)
        result: TaskResult[P, R] = TaskResult(
            task=task,
            id=result_id(handle.id, task.queue_name, task.module_path, nonce),
            status=TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        if handle.created:
            task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> "TaskResult[..., Any]":
        """Read the current state of a job.

        Args:
            result_id: The `id` of a `TaskResult` from this backend.

        Returns:
            The job's result, in any state.

        Raises:
            TaskResultDoesNotExist: The id or its signature is invalid, the job has been deleted, or
                its task cannot be imported.
        """
        missing = TaskResultDoesNotExist(result_id)
        if not (match := re.fullmatch("[1-9][0-9]{0,17}-[0-9a-f]+(-[!-~]+)?", str(result_id))):
            raise missing
        try:
            job = handle_of(match[0]).get()
        except JobNotFound:
            raise missing from None
        if not is_id_of(job, match[0]):
            raise missing
        discover(name := job.task or "")
        if name not in declared:
            raise TaskResultDoesNotExist(f"{result_id}: its task, {name}, cannot be imported.")
        return result_of(declared[name].task, job, self.alias)
