"""Exceptions that are rebuilt from the text of a traceback, for log handlers and error trackers.

The text is already masked, and the rebuilt frames have no local variables. So a rebuilt exception
shows no more than the text does, and it keeps none of the job's objects alive.
"""

import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType, TracebackType
from typing import Any

from skiplock.model.redaction import Secrets

_LINK = re.compile(
    r"\n\n(?:(The above exception was the direct cause of the following exception)"
    r"|During handling of the above exception, another exception occurred):\n\n"
)
# The members of a group are indented further, so only the group's own frames match.
_FRAME = re.compile(
    r'^(?:  \| )?  File "([^"\n]*)", line (\d{1,9}), in (.+)(?:\n(?:  \| )?    (.*))?', re.MULTILINE
)
_STACK = re.compile(r"(?:(?:  \+ Exception Group )?Traceback .*\n)?(?:(?:  \|  |  (?![|+])).*\n)*")
_SUMMARY = re.compile(r"(?:([\w.]+?)\.)?([A-Z_][\w.<>]*|[\w<>]+)(?:: (.*))?", re.DOTALL)


class _Verbatim(str):
    """`KeyError` shows the repr of its argument, and the message is that repr already."""

    __slots__ = ()
    __repr__ = str.__str__


def rebuild(module: str, name: str, message: str, traceback: str) -> BaseException:
    """An exception of this class and message, with the frames and the causes in `traceback`."""
    *earlier, last = _LINK.split(traceback)
    frames, rest = _split(last)
    error = outer = _instance(module, name, message).with_traceback(frames)
    # What follows the message is the exception's notes, or the members of a group.
    notes = rest if rest.startswith("  |") else rest.partition(f"{message or name}\n")[2]
    if notes := notes.rstrip():
        error.add_note(notes)
    while earlier:
        is_cause, (frames, rest) = earlier.pop(), _split(earlier.pop())
        found = _SUMMARY.fullmatch(rest.removeprefix("  | "))
        module, name, message = found.groups("") if found else ("", "Exception", rest)
        inner = _instance(module or "builtins", name, message).with_traceback(frames)
        setattr(outer, "__cause__" if is_cause else "__context__", inner)
        outer = inner
    return error


def _split(text: str) -> tuple[TracebackType | None, str]:
    """Return the frames of one exception's traceback, and the text after them."""
    stack = _STACK.match(text)
    assert stack
    frames = None
    for file, line, function, source in reversed(_FRAME.findall(stack[0])):
        # With no instruction, a formatter takes the line from the traceback.
        frames = TracebackType(frames, _frame(file, int(line), function, source), -1, int(line))
    return frames, text[stack.end() :]


def _never_started() -> Iterator[None]:
    yield


@lru_cache(maxsize=1024)
def _frame(file: str, line: int, function: str, source: str) -> FrameType:
    # A message can imitate a traceback, and must not make a formatter read a file of its choice.
    # So a frame keeps its file only if the text has quoted the line. No file has a name in <>.
    is_module = file.endswith(".py") and os.path.isfile(file)
    real = linecache.getline(file, line).strip() if is_module else ""
    if not (real and source.strip() in (real, Secrets().mask(real))):
        file = f"<{file.strip('<>')}>"
    code = _never_started.__code__.replace(
        co_filename=file, co_name=function, co_qualname=function, co_firstlineno=line
    )
    return FunctionType(code, {})().gi_frame  # type: ignore[no-any-return]


def _instance(module: str, name: str, message: str) -> BaseException:
    """Use the real class if it can show the message, or else a subclass, or else only its name."""
    real: Any = sys.modules.get(module)
    with suppress(Exception):
        for part in name.split("."):
            real = vars(real)[part]
        if issubclass(real, BaseException):
            with suppress(Exception):
                if str(error := _with_message(real, message)) == message:
                    return error
            return _with_message(_stand_in(module, name, real), message)
    return _with_message(_stand_in(module, name, Exception), message)


def _with_message(kind: type[BaseException], message: str) -> BaseException:
    error = kind.__new__(kind)  # Its `__init__` may take any arguments.
    error.args = (_Verbatim(message) if isinstance(error, KeyError) else message,)
    if isinstance(error, SyntaxError):
        error.msg = message
    return error


@lru_cache(maxsize=256)
def _stand_in(module: str, name: str, parent: type[BaseException]) -> type[BaseException]:
    members = {
        "__module__": module,
        "__qualname__": name,
        "__str__": BaseException.__str__,
        "__repr__": BaseException.__repr__,
    }
    return type(name.rpartition(".")[2].replace("\0", ""), (parent,), members)
