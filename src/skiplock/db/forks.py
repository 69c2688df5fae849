"""Keeping the state of a process right across a fork."""

import os
import sys
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """Like `os.register_at_fork`. Windows cannot fork, so there it has nothing to do."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
