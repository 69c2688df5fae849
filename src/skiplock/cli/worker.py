"""`skiplock worker`."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import click

from skiplock.cli.connecting import AppCommand
from skiplock.cli.loading import load_worker
from skiplock.cli.logs import show_logs
from skiplock.cli.process import run_until_exit
from skiplock.cli.reloading import watch_sources
from skiplock.cli.runnable import Runnable
from skiplock.cli.signals import terminable
from skiplock.cli.supervisor import LINK, Supervisor, supervised
from skiplock.cli.terminal import Mistake
from skiplock.worker import WorkerOptions
from skiplock.worker.hosting import hosting
from skiplock.worker.reporting.health import Health
from skiplock.worker.settings import Settings

_SERVING = "Serving /healthz, /readyz and /metrics at %s"

log = logging.getLogger("skiplock")


def _address(text: str) -> tuple[str, int]:
    host, colon, port = str(text).rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16) or (colon and not host):
        raise ValueError(f"expected PORT or HOST:PORT, such as 9100 or 0.0.0.0:9100, got {text!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


@click.command(cls=AppCommand)
@click.argument("app", metavar="APP", required=False)
@click.option(
    "-q",
    "--queue",
    "queues",
    multiple=True,
    metavar="NAME",
    help="Work only on this queue. Repeat it, or separate names with commas.",
)
@click.option(
    "-x",
    "--except-queue",
    "except_queues",
    multiple=True,
    metavar="NAME",
    help="Work on every queue but this. Repeat it, or separate names with commas.",
)
@click.option("-c", "--concurrency", type=int, metavar="N", help="Most jobs to run at a time.")
@click.option("--until-idle", is_flag=True, help="Exit once no job is running, ready or due.")
@click.option("--poll-interval", type=float, metavar="SECONDS", help="Time between polls for jobs.")
@click.option(
    "--lease", type=float, metavar="SECONDS", help="Time with no heartbeat until it counts as dead."
)
@click.option("--grace", type=float, metavar="SECONDS", help="Time for jobs to end at shutdown.")
@click.option("--name", metavar="NAME", help="The worker's name in logs and in the database.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    help="The least severe messages to show.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    help="Lines for people, or one JSON object a line.",
)
@click.option(
    "--listen",
    type=_address,
    metavar="[HOST:]PORT",
    help="Serve /healthz, /readyz and /metrics. A bare port is on 127.0.0.1.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@click.option(
    "-p",
    "--processes",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Run this many workers, and restart any that dies or retires.",
)
@click.option(
    "--capture-logs",
    type=click.Choice(["debug", "info", "warning", "error", "none"], case_sensitive=False),
    help="The least severe lines to keep with their jobs. By default, info.",
)
@click.option("--max-jobs", type=int, metavar="N", help="Retire a worker after about N jobs.")
@click.option(
    "--max-memory-mb", type=int, metavar="MB", help="Retire a worker whose memory has passed this."
)
def worker(
    app: str | None,
    until_idle: bool,
    log_level: str | None,
    log_format: str | None,
    listen: tuple[str, int] | None,
    reload: bool,
    processes: int | None,
    **options: Any,
) -> None:
    """Run the jobs of APP.

    APP is module:name or path/to/file.py:name. Leave out :name if there is only one Skiplock.
    It may also be a FastAPI or Starlette application that has Skiplock installed.

    SIGTERM or Ctrl-C lets running jobs end and then exits. A second one interrupts them.
    """
    is_child = LINK in os.environ
    if app is None:
        raise click.UsageError("Name the app, as in `skiplock worker shop.jobs:jobs`.")
    if reload and until_idle:
        raise click.UsageError("--reload runs until it is stopped, so it cannot have --until-idle.")
    supervising = {
        "--processes": processes,
        "--reload": reload,
        "--max-jobs": options["max_jobs"],
        "--max-memory-mb": options["max_memory_mb"],
    }
    if not is_child and (given := [flag for flag, value in supervising.items() if value]):
        if sys.platform == "win32":
            raise Mistake(
                f"{given[0]} needs the supervisor, which does not run on Windows. Leave it out, "
                "and run `skiplock worker` once for each process that you want, or use WSL."
            )
        show_logs(log_level, log_format)
        supervisor = Supervisor(processes or 1, lease=options["lease"] or Settings().lease)
        changes = watch_sources(app) if reload else None
        if listen:
            log.info(_SERVING, _serve(listen, supervisor.health))
        sys.exit(supervisor.run(until_idle=until_idle, changes=changes))
    hosting.set("supervised" if is_child else "standalone")
    with supervised(reports=bool(listen)) if is_child else nullcontext() as attach:
        loaded: Runnable | None = None
        # Before the import, so that a slow import does not fail the liveness probe.
        url = None
        if listen and not is_child:
            url = _serve(listen, lambda: loaded.health() if loaded else Health())
        with terminable():
            loaded = load_worker(app, worker_options(options))
        show_logs(log_level, log_format)
        if url:
            log.info(_SERVING, url)
        if attach:
            attach(loaded)
        status = run_until_exit(loaded, until_idle=until_idle)
    sys.exit(status)


def _serve(address: tuple[str, int], health: Callable[[], Health]) -> str:
    from skiplock.telemetry.probes import serve  # Slow to import, and not always needed.

    try:
        return serve(address, health)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise Mistake(f"Cannot listen on port {address[1]} of {address[0]}: {why}.") from None


def worker_options(options: dict[str, Any]) -> WorkerOptions:
    """Convert the command's options to a worker's options."""
    lists = {
        option: [name.strip() for listed in options[option] for name in listed.split(",")] or None
        for option in ("queues", "except_queues")
    }
    given = {option: value for option, value in (options | lists).items() if value is not None}
    if given.get("capture_logs") == "none":
        given["capture_logs"] = None
    return cast(WorkerOptions, given)
