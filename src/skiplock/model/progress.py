"""A running job's progress reports and checkpoints."""

import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import msgspec

from skiplock.model import validation

LONGEST_MESSAGE = 1_000


class Report(msgspec.Struct, gc=False):
    done: float
    total: float | None
    message: str | None
    # When the report was written to the database. None until then.
    written_at: float | None = None
    # Its place among the job's updates.
    offset: int = 0


class Checkpoint(msgspec.Struct, gc=False):
    text: str
    written: bool = False


class Progress:
    """A job's latest progress report, as `job.progress` gives it.

    The job's handler calls this object to make a new report. The object is false before the first
    report, and `dict(progress)` gives its four members.
    """

    __slots__ = ("_report", "_send")

    def __init__(self, report: Report | None, send: Callable[[Report], None]) -> None:
        self._report = report
        self._send = send

    def __call__(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Report the job's progress.

        This does no I/O. The worker writes the latest report twice a second.

        Args:
            done: How much work is done, in any unit.
            total: How much work there is in all, if known.
            message: Text for people to read. About 1,000 characters of it are stored.

        Raises:
            InvalidOption: An amount is not a finite number of zero or more, or `message` is not a
                string.
            UsageError: The job was not given to a handler.
        """
        done = _amount("done", done)
        report = Report(done, None if total is None else _amount("total", total), message)
        if not (message is None or isinstance(message, str)):
            raise validation.refuse("progress: message", "a string", message)
        self._send(report)
        self._report = report

    def __iter__(self) -> Iterator[tuple[str, object]]:
        """For `dict(progress)`."""
        return ((name, getattr(self, name)) for name in ("done", "total", "message", "written_at"))

    def __bool__(self) -> bool:
        return self._report is not None

    def __repr__(self) -> str:
        return f"<Progress {self.done} of {self.total}: {self.message!r}>" if self else "<Progress>"

    @property
    def done(self) -> float | None:
        """How much work is done, or None before the first report."""
        return _int_if_whole(self._report.done) if self._report else None

    @property
    def total(self) -> float | None:
        """How much work there is in all, or None if that was not reported."""
        return _int_if_whole(self._report.total) if self._report else None

    @property
    def message(self) -> str | None:
        """The report's message, or None if it has no message."""
        return self._report.message if self._report else None

    @property
    def written_at(self) -> datetime | None:
        """When the report was written to the database, in UTC, or None until then."""
        at = self._report.written_at if self._report else None
        return None if at is None else datetime.fromtimestamp(at, UTC)


def _amount(name: str, value: float) -> float:
    if not (isinstance(value, (int, float)) and 0 <= value <= sys.float_info.max):
        raise validation.refuse(f"progress: {name}", "a number that is zero or more", value)
    return float(value)


def _int_if_whole(amount: float | None) -> float | None:
    return int(amount) if amount is not None and amount == int(amount) else amount
