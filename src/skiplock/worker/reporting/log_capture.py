"""Keeping the lines that are logged while a job runs, for its page on the board."""

import logging
import threading
from contextlib import suppress
from contextvars import ContextVar

from skiplock.model.encryption import is_concealed
from skiplock.model.job_log import LONGEST_LINE, JobLog, LogLine
from skiplock.model.outcome import storable
from skiplock.model.redaction import CUT
from skiplock.worker.context import current_execution
from skiplock.worker.execution.execution import Execution

# A worker's jobs all start from a context in which this is set.
least_level: ContextVar[int | None] = ContextVar("skiplock_capture", default=None)

_once = threading.Lock()
_formatter = logging.Formatter()


def install() -> None:
    """Not as a handler: one on the root logger would turn off `basicConfig` and the last resort,
    and would miss loggers that do not propagate. Here, filters have had their say as well."""
    if not _once.acquire(blocking=False):
        return
    call_handlers = logging.Logger.callHandlers

    def call_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)
        if (execution := current_execution.get(None)) and (least := least_level.get()) is not None:
            with suppress(Exception):  # Such as a bad format, which the handlers have reported.
                wanted = record.levelno >= least and execution.took is None
                # What an encrypted job logs must not be stored in the clear beside it.
                if wanted and (execution.bare or not any(map(is_concealed, execution.records))):
                    _keep(execution, record)

    logging.Logger.callHandlers = call_and_keep  # type: ignore[method-assign]


def _keep(execution: Execution, record: logging.LogRecord) -> None:
    text = record.getMessage()
    if record.exc_info or record.exc_text:
        text += "\n" + (record.exc_text or _formatter.formatException(record.exc_info))  # type: ignore[arg-type]
    text = text if len(text) <= LONGEST_LINE else text[:LONGEST_LINE] + CUT
    job_log = execution.job_log = execution.job_log or JobLog()
    source = storable(record.levelname, 20), storable(record.name, 200)
    job_log.add(LogLine(record.created, *source, storable(text, 2 * LONGEST_LINE)))
    execution.noted = True
