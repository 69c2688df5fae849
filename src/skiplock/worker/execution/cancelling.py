"""Raising `CancelledError` in a handler's thread, for when asking it to stop is not enough.

The exception comes once the thread next runs Python code, so a blocking call finishes first.
"""

import ctypes
import threading
from asyncio import CancelledError
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from skiplock.worker.execution.lifecycle import Lifecycle

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.Lock()


def call(execution: Lifecycle, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function that `cancel` may cut short. The exception never comes after this returns."""
    thread = threading.get_ident()
    try:
        execution.cancellable = thread
        return function(*args, **kwargs)
    finally:
        with _lock:
            if execution.cancellable is None:  # It may not have been raised yet.
                _set_exception(thread, None)
            execution.cancellable = None


def cancel(execution: Lifecycle) -> None:
    """Raise the exception once, if this interrupted execution is inside `call`."""
    with _lock:
        if (thread := execution.cancellable) and (why := execution.interruption):
            execution.cancellable = None
            execution.interrupt(why, force=True)
            _set_exception(thread, ctypes.py_object(CancelledError))


def _set_exception(thread: int, kind: object) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), kind)
