"""Runs a worker as the whole process, and ends or restarts the process when the worker stops."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable

from skiplock.cli.runnable import Runnable
from skiplock.cli.signals import stop_on_signals
from skiplock.cli.supervisor import RETIRED
from skiplock.worker.hosting import hosting

# Seconds after the worker stops until the process is forced to exit, unless it has begun to.
EXIT_TIMEOUT = 2

log = logging.getLogger("skiplock")

# As they were before the application was imported.
_FOLDER, _ENVIRONMENT = os.getcwd(), dict(os.environ)
_last_steps: list[Callable[[], None]] = []


# Registered on import, so that it runs after the application's exit handlers.
@atexit.register
def _take_last_steps() -> None:
    for step in _last_steps:
        step()


def run_until_exit(worker: Runnable, *, until_idle: bool) -> int:
    """Run the worker on the main thread, make sure that the process ends, and return its status."""
    exiting, failed = threading.Event(), threading.Event()
    pid, may_restart = os.getpid(), hosting.get() == "standalone"

    def stop(hurry: bool) -> None:
        nonlocal may_restart
        may_restart = False
        worker.stop(hurry=hurry)

    def status() -> int:
        return RETIRED if worker.retired else int(failed.is_set())

    def restart_if_hung() -> None:
        if os.getpid() == pid and worker.needs_new_process:
            if may_restart and sys.platform == "win32":
                log.error(
                    "Exiting with status %d, since a process cannot replace itself on Windows. "
                    "Start the worker again, or run it as a service that restarts.",
                    RETIRED,
                )
            _give_up_jobs(worker)
            if may_restart and sys.platform != "win32":
                os.chdir(_FOLDER)
                os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], _ENVIRONMENT)

    def guard() -> None:
        worker.wait()
        if not exiting.wait(EXIT_TIMEOUT):
            try:
                log.warning(
                    "Exiting by force: a job or a thread is still running after the worker stopped."
                )
                restart_if_hung()
                _give_up_jobs(worker)
            finally:
                os._exit(status())

    stop_on_signals(stop)
    threading.Thread(target=guard, name="skiplock exit", daemon=True).start()
    _last_steps.append(restart_if_hung)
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


def _give_up_jobs(worker: Runnable) -> None:
    worker.abandon()
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
