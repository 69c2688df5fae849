"""The backend for `django.tasks`, and for its backport `django_tasks`."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils import timezone

from skiplock import InvalidOption, Job, JobNotFound
from skiplock.integrations.django.declaring import api_for, declare, declared, discover, options
from skiplock.integrations.django.project import client, connector
from skiplock.integrations.django.results import (
    ENQUEUED_AT,
    NONCE,
    RUN_AFTER,
    handle_of,
    is_id_of,
    local,
    result_id,
    result_of,
)
from skiplock.integrations.django.tasks_api import TasksApi, imported_apis, usual_api

if TYPE_CHECKING:
    from django.tasks import Task, TaskResult
    from django.tasks.backends.base import BaseTaskBackend
else:
    BaseTaskBackend = usual_api().BaseTaskBackend

P = ParamSpec("P")
R = TypeVar("R")


@cache
def _with_options(api: TasksApi) -> "type[Task[..., Any]]":
    """Make a task class that takes Skiplock's options, which `@task(...)` passes on."""

    def __init__(self: "Task[..., Any]", **given: Any) -> None:
        if ours := {name: given.pop(name) for name in given.keys() - api.Task.__dataclass_fields__}:
            options(**ours)(given["func"])
        api.Task.__init__(self, **given)

    members = {"__slots__": (), "__init__": __init__, "__module__": __name__}
    return type("TaskWithOptions", (api.Task,), members)


TaskWithOptions = _with_options(usual_api())  # A pickled task names its class.


class Backend(BaseTaskBackend):
    """The backend that stores tasks of `django.tasks` or of `django_tasks` as Skiplock jobs.

    Name it in the setting TASKS as "skiplock.integrations.django.Backend". An enqueue joins any
    open `atomic()`. Priorities, `run_after`, async tasks and results are supported. Unlike on
    Django's own backends, a task that raises is retried, with three attempts in all by default.

    Args:
        alias: The backend's key in TASKS.
        params: The backend's entry in TASKS.

    Raises:
        ImproperlyConfigured: The entry has OPTIONS. Use the setting SKIPLOCK instead.
    """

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

    @cached_property
    def _api(self) -> TasksApi:
        """Both packages read the setting TASKS, and each makes backends of its own from it."""
        for api in imported_apis():
            if self in api.task_backends.all(initialized_only=True):
                return api
        return usual_api()

    @property
    def task_class(self) -> "type[Task[..., Any]]":  # type: ignore[override]
        """The class of the tasks that `@task` makes."""
        return _with_options(self._api)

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
        api = api_for(task)
        api.BaseTaskBackend.validate_task(self, task)
        try:
            declare(task, self.alias)
        except InvalidOption as error:
            raise api.InvalidTask(str(error)) from None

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
            InvalidTask: The task is not valid under the current settings.
            InvalidPayload: The arguments do not fit the task's signature, or are too large.
            TypeError: An argument is of a type that JSON cannot hold.
            ValueError: An argument is NaN or infinite.
        """
        self.validate_task(task)
        api, ours = api_for(task), declare(task, self.alias)
        args, kwargs = ours.stored(args, kwargs)
        nonce = ours.nonce(args, kwargs) if client.dialect.kind == "sqlite" else ""
        now = datetime.now(UTC) + timedelta(seconds=client.dialect.ahead)
        headers = {ENQUEUED_AT: now.isoformat()} | ({NONCE: nonce} if nonce else {})
        if at := task.run_after:
            headers[RUN_AFTER] = (
                at if timezone.is_aware(at) else timezone.make_aware(at)
            ).isoformat()
        handle = ours.enqueuer(task, headers=headers).enqueue(args, kwargs)
        if not handle.created:
            with suppress(JobNotFound):  # A throttle's key may outlast its job.
                return result_of(api, task, handle.get(), self.alias)
        result: TaskResult[Any, Any] = api.TaskResult(
            task=task,
            id=result_id(handle.id, task.queue_name, task.module_path, nonce),
            status=api.TaskResultStatus.READY,
            enqueued_at=local(now),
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
            api.task_enqueued.send(type(self), task_result=result)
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
        missing = self._api.TaskResultDoesNotExist(result_id)
        if not (match := re.fullmatch("[1-9][0-9]{0,17}-[0-9a-f]+(-[!-~]+)?", str(result_id))):
            raise missing
        try:
            job = _read(match[0])
        except JobNotFound:
            raise missing from None
        if not is_id_of(job, match[0]):
            raise missing
        discover(name := job.task or "")
        if name not in declared:
            raise type(missing)(f"{result_id}: its task, {name}, cannot be imported.")
        return result_of(declared[name].api, declared[name].task, job, self.alias)


def _read(result_id: str) -> Job[Any]:
    if not asyncio._get_running_loop():
        return handle_of(result_id).get()

    # Django's contract lets async code call `refresh()`, but allows no query on an event loop.
    def read_and_close() -> Job[Any]:
        with closing(connections[connector().alias]):
            return _read(result_id)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(read_and_close).result()
