"""An error's traceback as text, and its fingerprint. Errors from one place share the work."""

import hashlib
import linecache
import traceback
from traceback import StackSummary, TracebackException
from types import FrameType, TracebackType
from typing import Any

MOST_STACKS = 1024
_WORKER_MODULES = "skiplock.worker.", "skiplock.db.", "skiplock.model.coroutines"


class _FormattedStack(StackSummary):
    def __init__(self, start: TracebackType | None) -> None:
        super().__init__(traceback.extract_tb(start))
        self._lines = super().format()
        # Kept alive, so that no other code gets the ids in its key.
        self._codes = [frame.f_code for frame, _ in traceback.walk_tb(start)]

    def format(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._lines


_stacks: dict[tuple[int, ...], _FormattedStack] = {}


def format_error(error: BaseException) -> str:
    """Format as Python does, but without the worker's frames, which do not explain a failure."""
    start = error.__traceback__
    while start and start.tb_next and _is_worker_code(start.tb_frame):
        start = start.tb_next
    try:
        # With no frames, since reading and formatting them is nearly all of the work.
        summary = TracebackException(type(error), error, start, limit=0, compact=True)
        _add_stacks(summary, error, start)
        return "".join(summary.format())
    except BaseException:
        return "".join(_stack(start).format())


def _is_worker_code(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_WORKER_MODULES)


def _add_stacks(summary: TracebackException, error: Any, start: TracebackType | None) -> None:
    pending: list[tuple[Any, Any, TracebackType | None]] = [(summary, error, start)]
    while pending:
        summary, error, start = pending.pop()
        summary.stack = _stack(start)
        linked = [(summary.__cause__, error.__cause__), (summary.__context__, error.__context__)]
        if summary.exceptions:
            linked += zip(summary.exceptions, error.exceptions, strict=True)
        pending += [(part, other, other.__traceback__) for part, other in linked if part]


def _stack(start: TracebackType | None) -> _FormattedStack:
    places: list[int] = []
    at = start
    while at:
        places += id(at.tb_frame.f_code), at.tb_lasti
        at = at.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _FormattedStack(start)
    return stack


def fingerprint(error: BaseException) -> str:
    """Hash the error's type and source line. Messages vary by job, and line numbers by deploy."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    place = ""
    if last:
        code = last.tb_frame.f_code
        place = f"{code.co_name} {linecache.getline(code.co_filename, last.tb_lineno or 0).strip()}"
    text = f"{type(error).__qualname__} {place}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
