"""The plugin for FastAPI and Starlette."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from starlette.applications import Starlette
from starlette.requests import HTTPConnection

from skiplock import Skiplock, UsageError
from skiplock.integrations.fastapi.definitions import (
    QueueDefinition,
    ScheduleDefinition,
    WorkerDefinition,
)
from skiplock.integrations.fastapi.installing import EventHandlers, StopOptions, install
from skiplock.integrations.fastapi.plugin import Plugin

__all__ = [
    "EventHandlers",
    "Plugin",
    "QueueDefinition",
    "ScheduleDefinition",
    "SkiplockDep",
    "StopOptions",
    "WorkerDefinition",
    "get_skiplock",
    "install",
    "request_skiplock",
]


def get_skiplock(app: Starlette) -> Skiplock:
    """Return the `Skiplock` that is installed in an application.

    Args:
        app: The FastAPI or Starlette application.

    Returns:
        The application's `Skiplock`.

    Raises:
        UsageError: Skiplock is not installed, is disabled, or its factory has not run yet.
    """
    plugin: Plugin | None = getattr(app.state, "skiplock_plugin", None)
    if plugin is None:
        raise UsageError("Skiplock is not installed in this application. Call install(app, ...).")
    return plugin.jobs


async def request_skiplock(connection: HTTPConnection) -> Skiplock:
    """Return the `Skiplock` for a request. `SkiplockDep` is this function in a `Depends`.

    Args:
        connection: The request or the WebSocket.

    Returns:
        The application's `Skiplock`. A mounted application that has none gets that of the outermost
            application.

    Raises:
        UsageError: Skiplock is not installed, is disabled, or its factory has not run yet.
    """
    outermost = getattr(connection.scope.get("router"), "skiplock_app", None)
    has_own = hasattr(connection.app.state, "skiplock_plugin")
    return get_skiplock(connection.app if has_own or outermost is None else outermost)


if TYPE_CHECKING or find_spec("fastapi"):
    from fastapi import Depends

    SkiplockDep = Annotated[Skiplock, Depends(request_skiplock)]
    """The annotation for a route's parameter that gets the application's `Skiplock`."""
else:
    __all__.remove("SkiplockDep")
