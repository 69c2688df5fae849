"""The worker's side: a process that runs jobs until its standard input is closed."""

import logging
import os
import signal
import sys
import threading
import time
from typing import Any

import django
from django.conf import settings
from django.db import Error, connections

from skiplock import SkiplockError, Worker
from skiplock.cli.logs import show_logs
from skiplock.cli.process import run_until_exit
from skiplock.store import migrate
from skiplock.worker.hosting import hosting

# The exit status for a mistake that only a change to the project can correct.
CANNOT_START = 78
# Seconds. A reload waits this long for running jobs, which are then handed back.
GRACE = 3
CHECK_TABLES_EVERY = 1

log = logging.getLogger("skiplock")


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # No traceback for Ctrl-C before the worker runs.
    workers: list[Worker] = []
    _stop_with_server(workers)
    hosting.set("supervised")
    try:
        django.setup()
        from skiplock.integrations.django.project import jobs

        show_logs(None)
        given = settings.SKIPLOCK["RUNSERVER_WORKER"]
        options: Any = {"grace": GRACE} | ({} if given is True else given)
        worker = jobs.worker(**options)
        _wait_for_tables()
        workers.append(worker)
        return run_until_exit(worker, until_idle=False)
    except Exception as error:
        text = "The worker could not start, and waits for a file to change. %s"
        log.error(text, error, exc_info=not isinstance(error, SkiplockError))
        return CANNOT_START


def _stop_with_server(workers: list[Worker]) -> None:
    # A job, or a program that a job runs, must not wait for input on the server's pipe.
    pipe = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(pipe, 1)
        if not workers:
            os._exit(0)  # It has no job yet.
        workers[0].stop()

    threading.Thread(target=wait, name="skiplock runserver", daemon=True).start()


def _wait_for_tables() -> None:
    """A developer often starts the server first, and then the database or `migrate`."""
    from skiplock.integrations.django.project import connector

    reported = None
    while True:
        try:
            if not (pending := connector().run(migrate.pending)):
                return
            problem = str(connector().not_migrated(len(pending)))
        except (Error, SkiplockError) as error:
            problem = str(error)
        finally:
            connections.close_all()
        if problem != reported:
            log.warning("The worker is waiting for its database. %s", reported := problem)
        time.sleep(CHECK_TABLES_EVERY)


if __name__ == "__main__":
    sys.exit(main())
