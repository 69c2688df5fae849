"""Skiplock in a Django project: an app to install, the project's `jobs`, and a tasks backend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.apps import apps as _apps

if TYPE_CHECKING:
    from skiplock.integrations.django.backend import Backend
    from skiplock.integrations.django.declaring import handle, options, prepare
    from skiplock.integrations.django.project import jobs

__all__ = ["Backend", "handle", "jobs", "options", "prepare"]

_MODULES = {
    "Backend": "backend",
    "jobs": "project",
    **dict.fromkeys(("handle", "options", "prepare"), "declaring"),
}


# Django imports this package before its apps are ready, and a project may have no tasks API.
def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A worker's child process, and the `skiplock` command, begin here. The apps must be loaded
    # first, since a database engine may import models.
    if not (_apps.ready or _apps.loading):
        django.setup()
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]
