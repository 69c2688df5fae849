"""Log records as lines of JSON, each with the job and the span that it was made in."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from functools import cache
from typing import Any

from skiplock.worker.context import current_execution
from skiplock.worker.reporting.outcome_log import log_fields

_BUILT_IN = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}
# A QueueHandler, and so a job's child process, leaves the traceback at the end of the message.
_TRACEBACK = re.compile(r"\n(?=(?:  \+ Exception Group )?Traceback \(most recent call last\):\n)")


class JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON, in ASCII.

    Each line has `time`, `level`, `logger` and `message`. Where they apply, it also has
    `exception`, `stack`, the job's `job_id`, `task`, `queue` and `attempt`, the span's `trace_id`
    and `span_id`, and the record's `extra` fields.

    Args:
        *args: Passed to `logging.Formatter`.
        **kwargs: Passed to `logging.Formatter`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stamp_records()

    def format(self, record: logging.LogRecord) -> str:
        message, *inline = _TRACEBACK.split(record.getMessage(), maxsplit=1)
        exception = record.exc_text or "".join(inline)
        if record.exc_info and record.exc_info[1] and not record.exc_text:
            exception = self.formatException(record.exc_info)
        made_at = datetime.fromtimestamp(record.created, UTC)
        line: dict[str, object] = {
            "time": made_at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname,
            "logger": record.name,
            "message": message if exception in inline else record.getMessage(),
            "exception": exception or None,
            "stack": record.stack_info,
        }
        extra = {str(name): value for name, value in vars(record).items() if name not in _BUILT_IN}
        # Ours first, so that an `extra` cannot replace one of our fields.
        for name in sorted(extra, key=lambda name: not name.startswith("skiplock_")):
            field = "job_id" if name == "skiplock_id" else name.removeprefix("skiplock_")
            if line.get(field) is None:
                line[field] = _plain(extra[name])
        return json.dumps({k: v for k, v in line.items() if v is not None}, default=str)


def _plain(value: object) -> object:
    try:
        json.dumps(value, allow_nan=False, default=str)
    except (TypeError, ValueError):
        return repr(value)
    return value


@cache
def stamp_records() -> None:
    """Add the job and the span when a record is created, since another thread may format it."""
    make = logging.getLogRecordFactory()

    def make_stamped(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if execution := current_execution.get(None):
            vars(record).update(log_fields(execution))
        # There can be no span unless the application has imported OpenTelemetry.
        current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
        if current_span and (span := current_span().get_span_context()).is_valid:
            record.skiplock_trace_id = f"{span.trace_id:032x}"
            record.skiplock_span_id = f"{span.span_id:016x}"
        return record

    logging.setLogRecordFactory(make_stamped)
