"""`install`: checking the plugin's options, and joining the application's lifespan."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar

from starlette.applications import Starlette

from skiplock import Router, UsageError, events
from skiplock.integrations.fastapi.definitions import (
    QueueDefinition,
    ScheduleDefinition,
    WorkerDefinition,
    check_embedded,
)
from skiplock.integrations.fastapi.plugin import Plugin, Setup, Source
from skiplock.model import validation
from skiplock.model.validation import Duration
from skiplock.worker import WorkerOptions

App = TypeVar("App", bound=Starlette)
T = TypeVar("T")


class EventHandlers(TypedDict, Generic[App], total=False):
    """The `events` of `install`: plain or async functions of the application and an event.

    Attributes:
        error: For `events.Error`, when a worker's own work has failed.
        warning: For `events.Warning`.
        work_in_progress: For `events.WorkInProgress`, every 2 s while a worker has work.
        migration: For `events.Migration`.
        stopped: For `events.Closed`, once the workers have stopped and the connections are closed.
        worker: For every `events.WorkerEvent`.
        job: For every `events.JobEvent`.
    """

    error: Callable[[App, events.Error], object]
    warning: Callable[[App, events.Warning], object]
    work_in_progress: Callable[[App, events.WorkInProgress], object]
    migration: Callable[[App, events.Migration], object]
    stopped: Callable[[App, events.Closed], object]
    worker: Callable[[App, events.WorkerEvent], object]
    job: Callable[[App, events.JobEvent], object]


_EVENTS: dict[str, type[events.Event]] = {
    "error": events.Error,
    "warning": events.Warning,
    "work_in_progress": events.WorkInProgress,
    "migration": events.Migration,
    "stopped": events.Closed,
    "worker": events.WorkerEvent,
    "job": events.JobEvent,
}


class StopOptions(TypedDict, total=False):
    """The `stop_options` of `install`: how the workers stop at shutdown.

    Attributes:
        grace: The time that running jobs get to end, as seconds or a timedelta. The default is 25
            s.
        hurry: Whether to interrupt running jobs at once. The default is False.
    """

    grace: Duration
    hurry: bool


def install(
    app: App,
    jobs: Source | Callable[[App], Source | Awaitable[Source]] = None,
    *,
    routers: Iterable[Router] = (),
    queues: Iterable[str | QueueDefinition] = (),
    schedules: Iterable[ScheduleDefinition] = (),
    workers: Iterable[
        WorkerDefinition | Callable[[App], WorkerDefinition | Awaitable[WorkerDefinition]]
    ] = (),
    worker_options: WorkerOptions | None = None,
    events: EventHandlers[App] | None = None,
    log_errors: bool | None = None,
    enabled: bool = True,
    start: bool = True,
    work: bool = True,
    stop_on_close: bool = True,
    stop_options: StopOptions | None = None,
) -> Plugin:
    """Give an application a `Skiplock`, and run its workers during the application's lifespan.

    Workers start after the application's own startup, and stop before its shutdown. Call this on
    the outermost application, since a mounted application has no lifespan.

    Args:
        app: The FastAPI or Starlette application.
        jobs: A `Skiplock`, a URL or a dict of `Skiplock`'s arguments. It may also be a plain or
            async function of the application that returns one of these, which is called after the
            application's startup. By default the URL is SKIPLOCK_URL.
        routers: Routers to include.
        queues: Queues to declare, as names or definitions.
        schedules: Schedules to declare.
        workers: Worker definitions, or plain or async functions of the application that return one.
        worker_options: Options for every worker. See `WorkerOptions`.
        events: Event handlers. See `EventHandlers`.
        log_errors: Whether workers' errors are logged as well as sent to `events`. None keeps the
            setting of the `Skiplock`.
        enabled: If False, nothing is created or started, and `app.state.skiplock` is None.
        start: If False, nothing connects or runs until `await plugin.start()`.
        work: If False, this process connects and enqueues, but runs no jobs.
        stop_on_close: If False, workers keep running after the lifespan, until `await
            plugin.stop()`.
        stop_options: How the workers stop. See `StopOptions`.

    Returns:
        The plugin.

    Raises:
        InvalidOption: An argument is invalid.
        UsageError: Skiplock is already installed, or the application has already started.
    """
    if not isinstance(app, Starlette):
        raise validation.refuse("install: app", "a FastAPI or Starlette application", app)
    if hasattr(app.state, "skiplock_plugin"):
        raise UsageError("Skiplock is already installed in this application.")
    if app.middleware_stack is not None:
        raise UsageError("This application has already started. Call install where it is made.")
    stopping = validation.check_all("install: stop_options", stop_options or {}, _STOP_CHECKS)
    handlers = validation.check_all("install: events", events or {}, _EVENT_CHECKS)
    defaults = check_embedded("install: worker_options", worker_options or {})
    setup = Setup(
        source=jobs,
        routers=_all_of("routers", routers, Router),
        queues=[
            QueueDefinition(each) if isinstance(each, str) else each
            for each in _all_of("queues", queues, QueueDefinition, str)
        ],
        schedules=_all_of("schedules", schedules, ScheduleDefinition),
        workers=_all_of("workers", workers, WorkerDefinition, Callable),
        worker_options=defaults | {"grace": stopping["grace"]} if "grace" in stopping else defaults,
        handlers={_EVENTS[name]: partial(handler, app) for name, handler in handlers.items()},
        log_errors=validation.optional(validation.flag)("install: log_errors", log_errors),
        enabled=validation.flag("install: enabled", enabled),
        start=validation.flag("install: start", start),
        work=validation.flag("install: work", work),
        stop_on_close=validation.flag("install: stop_on_close", stop_on_close),
        hurry=stopping.get("hurry", False),
    )
    plugin = app.state.skiplock_plugin = Plugin(app, setup)
    # A request to a mounted application can reach this application only through its router.
    app.router.skiplock_app = app  # type: ignore[attr-defined]
    return plugin


def _function(option: str, value: object) -> object:
    if not callable(value):
        raise validation.refuse(option, "a function of the app and the event", value)
    return value


_EVENT_CHECKS = dict.fromkeys(_EVENTS, _function)
_STOP_CHECKS: dict[str, validation.Check] = {"grace": validation.duration, "hurry": validation.flag}


def _all_of(option: str, given: Iterable[T], *kinds: Any) -> list[T]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if listed is None or not all(isinstance(each, kinds) for each in listed):
        raise validation.refuse(f"install: {option}", f"a list of {kinds[0].__name__}", given)
    return listed
