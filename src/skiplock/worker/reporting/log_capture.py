"""Keeping the lines that are logged while a job runs, for its page on the board.

While any worker captures, `logging.Logger.callHandlers` is wrapped. A handler would not do: one on
the root logger would turn off `basicConfig` and the last resort, and would miss loggers that do
not propagate. The wrapper also comes after the loggers' filters.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from skiplock.model.encryption import is_concealed
from skiplock.model.job_log import LONGEST_LINE, LogLine
from skiplock.model.redaction import CUT
from skiplock.worker.context import current_execution

# A worker's jobs all start from a context in which this is set.
least_level: ContextVar[int | None] = ContextVar("skiplock_capture", default=None)

_formatter = logging.Formatter()


class _Patch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers = 0
        # The function that is wrapped, and its wrapper, for as long as that may be called.
        self._installed: tuple[Callable[..., None], Callable[..., None]] | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._workers += 1
            if not self._installed:
                self._installed = logging.Logger.callHandlers, _wrap(logging.Logger.callHandlers)
                logging.Logger.callHandlers = self._installed[1]  # type: ignore[method-assign]
            original, wrapper = self._installed
        try:
            yield
        finally:
            with self._lock:
                self._workers -= 1
                # If another library has wrapped it since, removing ours would remove theirs too.
                if not self._workers and logging.Logger.callHandlers is wrapper:
                    logging.Logger.callHandlers = original  # type: ignore[method-assign]
                    self._installed = None


capturing = _Patch()


def _wrap(call_handlers: Callable[..., None]) -> Callable[..., None]:
    def call_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)
        least = least_level.get()
        if least is not None and (execution := current_execution.get(None)):
            try:
                wanted = record.levelno >= least and execution.phase != "ended"
                # What an encrypted job logs must not be stored in the clear beside it.
                if wanted and (execution.bare or not any(map(is_concealed, execution.records))):
                    execution.add_log_line(_line(record))
            except Exception:  # Such as a bad format, which the handlers have reported.
                return

    return call_and_keep


def _line(record: logging.LogRecord) -> LogLine:
    text = record.getMessage()
    if record.exc_info or record.exc_text:
        text += "\n" + (record.exc_text or _formatter.formatException(record.exc_info))  # type: ignore[arg-type]
    text = text if len(text) <= LONGEST_LINE else text[:LONGEST_LINE] + CUT
    return LogLine(record.created, record.levelname[:20], record.name[:200], text)
