"""An error's traceback as text, and its fingerprint. Errors from one place share the work."""

import hashlib
import linecache
import os
import traceback
from traceback import StackSummary, TracebackException
from types import FrameType, TracebackType
from typing import Any

MOST_STACKS = 1024
_STANDARD_LIBRARY = os.path.dirname(traceback.__file__) + os.sep
_WORKER_MODULES = "skiplock.worker.", "skiplock.db.", "skiplock.model.coroutines"


class _FormattedStack(StackSummary):
    def __init__(self, start: TracebackType | None) -> None:
        super().__init__(traceback.extract_tb(start))
        self._lines = super().format()
        self.place = _own_place(start)
        # Kept alive, so that no other code gets the ids in its key.
        self._codes = [frame.f_code for frame, _ in traceback.walk_tb(start)]

    def format(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._lines


_stacks: dict[tuple[int, ...], _FormattedStack] = {}


def format_error(error: BaseException) -> str:
    """Format as Python does, but without the worker's frames, which do not explain a failure."""
    start = without_worker(error)
    try:
        # With no frames, since reading and formatting them is nearly all of the work.
        summary = TracebackException(type(error), error, start, limit=0, compact=True)
        _add_stacks(summary, error, start)
        return "".join(summary.format())
    except BaseException:
        return "".join(_stack(start).format())


def without_worker(error: BaseException) -> TracebackType | None:
    start = error.__traceback__
    while start and start.tb_next and _is_worker_code(start.tb_frame):
        start = start.tb_next
    return start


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
    text = f"{type(error).__qualname__} {_stack(without_worker(error)).place}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _own_place(start: TracebackType | None) -> str:
    """The application's innermost line, since a library raises many errors from one line."""
    frames = list(traceback.walk_tb(start))
    own = [each for each in frames if not _is_library(each[0])]
    if not own:
        # The application may be an installed package. A nested function is taken for a decorator's.
        outer = (f for f, _ in frames if "<locals>" not in f.f_code.co_qualname)
        first = next((_package(each) for each in outer if _package(each) != "skiplock"), None)
        own = [each for each in frames if _package(each[0]) == first] or frames
    for frame, number in own[-1:]:
        code = frame.f_code
        return f"{code.co_name} {linecache.getline(code.co_filename, number or 0).strip()}"
    return ""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    file, package = frame.f_code.co_filename, _package(frame)
    is_installed = "site-packages" in file or "dist-packages" in file
    # Code with no file, such as a generated `__init__`, has no line that tells errors apart.
    return is_installed or file.startswith(("<", _STANDARD_LIBRARY)) or package == "skiplock"
