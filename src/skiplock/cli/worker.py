"""`skiplock worker`."""

from typing import Any

import click

from skiplock.cli.loading import load_app
from skiplock.cli.logs import show_logs
from skiplock.cli.process import run_until_exit


@click.command()
@click.argument("app")
@click.option(
    "-q",
    "--queue",
    "queues",
    multiple=True,
    metavar="NAME",
    help="Work only on this queue. Repeat it, or separate names with commas.",
)
@click.option("-c", "--concurrency", type=int, metavar="N", help="Most jobs to run at a time.")
@click.option("--until-idle", is_flag=True, help="Exit once no job is running, ready or due.")
@click.option("--poll-interval", type=float, metavar="SECONDS", help="Time between looks for jobs.")
@click.option(
    "--lease", type=float, metavar="SECONDS", help="Silence after which its jobs go to others."
)
@click.option("--grace", type=float, metavar="SECONDS", help="Time for jobs to end at a stop.")
@click.option("--name", metavar="NAME", help="The worker's name in logs and in the database.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    help="The least severe messages to show.",
)
def worker(
    app: str, queues: tuple[str, ...], until_idle: bool, log_level: str | None, **options: Any
) -> None:
    """Run the jobs of APP.

    APP is module:name or path/to/file.py:name. Leave out :name if there is only one Skiplock.

    SIGTERM or Ctrl-C lets running jobs end and then exits. A second one interrupts them.
    """
    jobs = load_app(app)
    show_logs(log_level)
    options["queues"] = [name.strip() for listed in queues for name in listed.split(",")] or None
    given = {option: value for option, value in options.items() if value is not None}
    run_until_exit(jobs.worker(**given), until_idle=until_idle)
