"""The tasks API that a test has chosen: Django's own, or the backport."""

from importlib import import_module

from django.conf import settings

package = import_module(settings.TASKS_API)
exceptions = import_module(f"{settings.TASKS_API}.exceptions")
signals = import_module(f"{settings.TASKS_API}.signals")
task, task_backends = package.task, package.task_backends
default_task_backend, TaskResultStatus = package.default_task_backend, package.TaskResultStatus
InvalidTask = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError
TaskResultDoesNotExist = exceptions.TaskResultDoesNotExist
TaskResultMismatch = exceptions.TaskResultMismatch
