"""Runs a worker as the whole process, and ends the process when the worker stops."""

import atexit
import logging
import os
import sys
import threading

from skiplock.cli.runnable import Runnable
from skiplock.cli.signals import stop_on_signals
from skiplock.cli.supervisor import RETIRED

# Seconds after the worker stops until the process is forced to exit, unless it has begun to.
EXIT_TIMEOUT = 2


def run_until_exit(worker: Runnable, *, until_idle: bool) -> int:
    """Run the worker on the main thread, make sure that the process ends, and return its status."""
    stop_on_signals(worker)
    exiting, failed = threading.Event(), threading.Event()

    def status() -> int:
        return RETIRED if worker.retired else int(failed.is_set())

    def guard() -> None:
        worker.wait()
        if not exiting.wait(EXIT_TIMEOUT):
            _force_exit(worker, status())

    threading.Thread(target=guard, name="skiplock exit", daemon=True).start()
    try:
        worker.run(until_idle=until_idle)
    except BaseException:
        failed.set()
        raise
    finally:
        # Python joins its threads and then calls the newest atexit handler first. So this runs
        # once no thread blocks the exit, and the application's handlers have no time limit.
        atexit.register(exiting.set)
    return status()


def _force_exit(worker: Runnable, status: int) -> None:
    try:
        logging.getLogger("skiplock").warning(
            "Exiting by force: a job or a thread is still running after the worker stopped."
        )
        worker.abandon()
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
