"""Raising `CancelledError` in a handler's thread, for when asking it to stop is not enough.

The exception comes once the thread next runs Python code, so a blocking call finishes first.
"""

import ctypes
import sys
import threading
import traceback
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from types import FrameType
from typing import ParamSpec, TypeVar

from skiplock.worker.execution.lifecycle import Lifecycle

P = ParamSpec("P")
T = TypeVar("T")

# The thread of each execution that is inside `call`. If `cancel` is the one to remove an entry, it
# raises the exception. So the usual job takes no lock.
_threads: dict[Lifecycle, int] = {}
_lock = threading.Lock()
# These take and release locks in Python code, where an exception would leave a lock held for ever.
_UNSAFE = {"threading", "queue", "logging", "contextlib", "importlib", "concurrent"}
# Except where they wait, which is where they expect a KeyboardInterrupt.
_WAITS = {"Condition.wait", "Thread.join", "Thread._wait_for_tstate_lock"}
_START = threading.Thread.start.__code__


def call(execution: Lifecycle, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function that `cancel` may cut short. The exception never comes after this returns."""
    thread = threading.get_ident()
    try:
        _threads[execution] = thread
        return function(*args, **kwargs)
    finally:
        if _threads.pop(execution, None) is None:
            _take_pending(thread)


def _take_pending(thread: int) -> None:
    # Clearing the exception instead would make Python 3.11 hang under a profiler.
    with suppress(CancelledError):
        # Until `cancel` has set it. If this took the lock, the exception could leave it held.
        while _lock.locked():
            sleep(0.001)
        while _raise_in(thread):
            pass


def cancel(execution: Lifecycle) -> None:
    """Raise the exception once, if this interrupted execution is inside `call`.

    Call this repeatedly, since it does nothing while the thread is at an unsafe place.
    """
    with _lock:
        thread = _threads.get(execution)
        if thread and should_raise(execution, sys._current_frames().get(thread)):
            _raise_in(thread)


def should_raise(execution: Lifecycle, frame: FrameType | None) -> bool:
    """True at most once: the caller must then raise the exception in the thread at `frame`."""
    if (why := execution.interruption) and _is_safe(frame) and _threads.pop(execution, None):
        execution.interrupt(why, force=True)
        return True
    return False


def _is_safe(frame: FrameType | None) -> bool:
    if frame is None:
        return False
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _UNSAFE and frame.f_code.co_qualname not in _WAITS:
        return False
    # On Python 3.11, a thread that is starting has its creator's id, and would get the exception.
    return all(each.f_code is not _START for each, _ in traceback.walk_stack(frame))


def _raise_in(thread: int) -> bool:
    """Return whether there is such a thread. Under gevent, there is none."""
    arguments = ctypes.c_ulong(thread), ctypes.py_object(CancelledError)
    return bool(ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments))
