"""Ends a command with KeyboardInterrupt, so that it can clean up and report its progress."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, and make sure that neither is lost."""

    def interrupt() -> None:
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)
        else:  # To that thread, so that a system call in which it waits is interrupted.
            signal.pthread_kill(thread, signal.SIGTERM)

    def repeat(ignored: "sys.UnraisableHookArgs") -> None:
        if ignored.exc_type is KeyboardInterrupt:
            # Python ignores an exception raised in a __del__ or in this hook, so signal again.
            threading.Timer(0.01, interrupt).start()
        else:
            hook(ignored)

    thread = threading.get_ident()
    hook, sys.unraisablehook = sys.unraisablehook, repeat
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        sys.unraisablehook = hook
