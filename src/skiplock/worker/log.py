"""A worker's log. Its warnings and errors are also events of the app that it works for."""

import logging
from contextvars import ContextVar

from skiplock import events
from skiplock.client.event_bus import EventBus
from skiplock.model.outcome import summarise

logger = logging.getLogger("skiplock")
info = logger.info

# A worker's threads and jobs all start from a context in which this is set.
event_bus: ContextVar[EventBus | None] = ContextVar("skiplock_audience", default=None)


def warning(message: str, *args: object) -> None:
    logger.warning(message, *args, stacklevel=2)
    if listeners := event_bus.get():
        listeners.emit(events.Warning(message % args))


def error(what: str, exception: BaseException, *, trace: bool = False) -> None:
    message, listeners = f"{what}: {summarise(exception)}", event_bus.get()
    if listeners is None or listeners.log_errors:
        logger.error("%s", message, exc_info=trace and exception, stacklevel=2)
    if listeners:
        listeners.emit(events.Error(message, exception))
