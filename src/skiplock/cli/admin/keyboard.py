"""Reading keys as they are pressed, for `skiplock top`."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

if sys.platform == "win32":

    @contextmanager
    def keyboard() -> Iterator[Callable[[float], bool]]:
        """Yield a function that waits for some seconds, and returns whether q was pressed."""
        import msvcrt

        def wants_to_quit(seconds: float) -> bool:
            time.sleep(seconds)
            return msvcrt.kbhit() and msvcrt.getwch().lower() == "q"

        yield wants_to_quit

else:
    import termios
    import tty

    @contextmanager
    def keyboard() -> Iterator[Callable[[float], bool]]:
        """Yield a function that waits for some seconds, and returns whether q was pressed."""
        keys = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

        def wants_to_quit(seconds: float) -> bool:
            if not select.select(keys, [], [], seconds)[0]:
                return False
            pressed = os.read(keys[0], 64)
            return not pressed or b"q" in pressed.lower()

        with ExitStack() as undo:
            # Ctrl-Z would leave the shell on this screen, with no cursor.
            on_suspend = signal.signal(signal.SIGTSTP, signal.SIG_IGN)
            undo.callback(signal.signal, signal.SIGTSTP, on_suspend)
            for each in keys:
                undo.callback(termios.tcsetattr, each, termios.TCSAFLUSH, termios.tcgetattr(each))
                tty.setcbreak(each, termios.TCSANOW)
            yield wants_to_quit
