"""The options by which a command finds its database."""

import errno
import getpass
import os
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from skiplock import Skiplock
from skiplock.cli.interrupts import interruptible
from skiplock.cli.loading import load_jobs
from skiplock.cli.terminal import Mistake

if TYPE_CHECKING:
    from skiplock.monitor import Monitor, Operator

Command = Callable[..., None]


class AppCommand(click.Command):
    """A command whose APP argument may also be given as --app, as for the other commands."""

    _option = click.Option(["--app", "named"], metavar="APP", help="The same as APP.")

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        # Not in `params`, which Django's command offers as its own.
        return [self._option, *super().get_params(ctx)]

    def invoke(self, ctx: click.Context) -> Any:
        if (named := ctx.params.pop("named")) is not None:
            if ctx.params["app"] is not None:
                raise click.UsageError("Give APP or --app, not both.", ctx)
            ctx.params["app"] = named
        return super().invoke(ctx)


def _find_app(app: str | None, database: dict[str, Any]) -> Skiplock:
    given = {name: value for name, value in database.items() if value is not None}
    if app is not None and given:
        raise Mistake(f"Give an app or --{next(iter(given))}, not both: an app has its own.")
    if app is None and "url" not in given and "SKIPLOCK_URL" not in os.environ:
        raise Mistake(
            "No database was given. Use --url, such as sqlite:///jobs.db, or --app, "
            "or set SKIPLOCK_URL."
        )
    return Skiplock(**given) if app is None else load_jobs(app)


def with_database(command: Command) -> Command:
    """Give the command a `Skiplock` in place of its `app`. Nothing has connected yet."""

    @click.option("--url", metavar="URL", help="The database. Without it or --app, SKIPLOCK_URL.")
    @click.option("--schema", metavar="NAME", help="The schema, as given to Skiplock().")
    @click.option("--prefix", metavar="TEXT", help="The tables' prefix, as given to Skiplock().")
    @wraps(command)
    def run(app: str | None, **options: Any) -> None:
        database = {name: options.pop(name) for name in ("url", "schema", "prefix")}
        with closing(_find_app(app, database)) as jobs:
            command(jobs, **options)

    return run


def with_app(command: Command) -> Command:
    option = click.option("--app", metavar="APP", help="Use the database and the code of this app.")
    return option(with_database(command))


def as_operator(monitor: "Monitor") -> "Operator":
    """The activity log names the user who ran the command, also through sudo."""
    from skiplock.monitor import Operator

    user = os.environ.get("SUDO_USER")
    with suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        user = user or getpass.getuser()
    return Operator(monitor, f"{user or 'unnamed'}@{socket.gethostname()} (command line)")


def with_monitor(command: Command) -> Command:
    """Give the command a `Monitor` as its first argument."""

    @with_app
    @wraps(command)
    def run(jobs: Skiplock, **options: Any) -> None:
        from skiplock.monitor import Monitor  # Imported late, since a worker does not need it.

        try:
            with interruptible(), closing(Monitor(jobs)) as monitor:
                command(monitor, **options)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise Mistake(f"{error.strerror}.") from None

    return run
