"""A worker's log. Its warnings and errors are also events of the app that it works for."""

import logging
from contextvars import ContextVar
from dataclasses import replace

from skiplock import events
from skiplock.client.event_bus import EventBus
from skiplock.codecs.codebook import Codebook
from skiplock.model.encryption import ENCRYPTED, frames_only
from skiplock.model.job import AttemptError, decrypt_error
from skiplock.model.outcome import summarise
from skiplock.model.rebuilt_errors import rebuild
from skiplock.model.tracebacks import format_error
from skiplock.worker.context import current_execution

logger = logging.getLogger("skiplock")
info = logger.info

# A worker's threads and jobs all start from a context in which this is set.
event_bus: ContextVar[EventBus | None] = ContextVar("skiplock_audience", default=None)


def warning(message: str, *args: object) -> None:
    logger.warning(message, *args, stacklevel=2)
    if listeners := event_bus.get():
        listeners.emit(events.Warning(message % args))


def error(what: str, exception: BaseException, *, trace: bool = False) -> None:
    execution, listeners = current_execution.get(None), event_bus.get()
    summary = summarise(exception, execution.mask_for_log if execution else str)
    message, shown = f"{what}: {summary}", exception
    if trace and execution:  # The exception may quote the job's secrets.
        kind, text = type(exception), execution.mask_for_log(format_error(exception))
        shown = rebuild(kind.__module__, kind.__qualname__, summary, text)
    if listeners is None or listeners.log_errors:
        logger.error("%s", message, exc_info=shown if trace else None, stacklevel=2)
    if listeners:
        listeners.emit(events.Error(message, exception))


def loggable(stored: AttemptError, codebook: Codebook) -> AttemptError:
    """A job's error as a log may show it. An encrypted job's has only its type and its frames."""
    if stored.message != ENCRYPTED:
        return stored
    frames = frames_only(decrypt_error(stored, codebook).traceback)
    return replace(stored, traceback=frames.replace(ENCRYPTED, str(stored)))


def exception_of(stored: AttemptError) -> BaseException:
    return rebuild(stored.module, stored.type, stored.message, stored.traceback)
