"""Handing back the jobs of workers that are still running when the process exits."""

import atexit
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skiplock.worker.runtime import Runtime

at_work: set["Runtime"] = set()


# Registered on import, and so run late: a job goes on while the application's own handlers do.
@atexit.register
def _abandon_all() -> None:
    for runtime in list(at_work):
        runtime.abandon()
