"""`LogContext`: middleware that adds the running job's identity to every log record."""

import logging
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from skiplock.model import validation
from skiplock.model.job import Job
from skiplock.worker.context import running
from skiplock.worker.reporting.outcome_log import log_fields

_fields: ContextVar[Mapping[str, object]] = ContextVar("skiplock_log_fields")
# Every record has each field, so that a format that names one never fails.
_blank: dict[str, object] = {}


class LogContext:
    """Middleware that adds the running job's identity to every log record.

    Records get `skiplock_id`, `skiplock_task`, `skiplock_queue` and `skiplock_attempt`. These are
    None outside a job, and a batch has only a queue and a task.

    Args:
        **headers: Job headers to add too. With `trace="traceparent"`, records have that header as
            `skiplock_trace`.

    Raises:
        InvalidOption: A header's name is invalid.
    """

    def __init__(self, **headers: str) -> None:
        self._headers = {
            f"skiplock_{field}": validation.name(f"LogContext: {field}", header)
            for field, header in headers.items()
        }
        if not _blank:
            _install()
        own = [f"skiplock_{field}" for field in ("id", "task", "queue", "attempt")]
        _blank.update(dict.fromkeys([*own, *self._headers]))

    def __call__(self) -> Iterator[None]:
        execution = running("LogContext")
        fields = log_fields(execution)
        if self._headers and not execution.definition.batch_size:
            headers = Job(execution.records[0], execution.codebook).headers
            fields |= {field: headers.get(header) for field, header in self._headers.items()}
        token = _fields.set({**_fields.get({}), **fields})
        try:
            yield
        finally:
            _fields.reset(token)


def _install() -> None:
    make = logging.getLogRecordFactory()

    def make_with_job(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        vars(record).update(_blank | vars(record), **_fields.get({}))
        return record

    logging.setLogRecordFactory(make_with_job)
