"""The options by which a command finds its database."""

import errno
import getpass
import inspect
import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from skiplock import Skiplock
from skiplock.cli.interrupts import interruptible
from skiplock.cli.loading import load_jobs
from skiplock.cli.terminal import Mistake

if TYPE_CHECKING:
    from skiplock.monitor import Monitor, Operator

Command = Callable[..., None]


class ProjectApp(NamedTuple):
    """As the context's object, the app of every command. Django's manage.py gives one."""

    name: str


class DatabaseOption(click.Option):
    """An option that names the database or the app, and so is not for a project's commands."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return None if ctx.find_object(ProjectApp) else super().get_help_record(ctx)

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        project = ctx.find_object(ProjectApp)
        if project and isinstance(value, str):
            raise click.UsageError(
                f"{ctx.find_root().info_name} always uses the project's own jobs, so it takes no "
                f"{self.opts[0]}. For other jobs, run `skiplock` itself.",
                ctx,
            )
        return super().type_cast_value(ctx, value)


_option = partial(click.option, cls=DatabaseOption)


class AppCommand(click.Command):
    """A command whose APP argument may also be given as --app, as for the other commands."""

    _named = DatabaseOption(["--app", "named"], metavar="APP", help="The same as APP.")

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        params = super().get_params(ctx)
        if ctx.find_object(ProjectApp):
            params = [each for each in params if each.name != "app"]
        # Not in `params`, which Django's command offers as its own.
        return [self._named, *params]

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if not ctx.find_object(ProjectApp):
            return super().format_help_text(ctx, formatter)
        summary, *details = inspect.cleandoc(self.help or "").split("\n\n")
        kept = [summary.replace("APP", "the project"), *(p for p in details if "APP" not in p)]
        return click.Command(None, help="\n\n".join(kept)).format_help_text(ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        named = ctx.params.pop("named")
        if project := ctx.find_object(ProjectApp):
            ctx.params["app"] = project.name
        elif named is not None:
            if ctx.params["app"] is not None:
                raise click.UsageError("Give APP or --app, not both.", ctx)
            ctx.params["app"] = named
        return super().invoke(ctx)


def _find_app(app: str | None, database: dict[str, Any]) -> Skiplock:
    if project := click.get_current_context().find_object(ProjectApp):
        return load_jobs(project.name)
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

    @_option("--url", metavar="URL", help="The database. Without it or --app, SKIPLOCK_URL.")
    @_option("--schema", metavar="NAME", help="The schema, as given to Skiplock().")
    @_option("--prefix", metavar="TEXT", help="The tables' prefix, as given to Skiplock().")
    @wraps(command)
    def run(app: str | None, **options: Any) -> None:
        database = {name: options.pop(name) for name in ("url", "schema", "prefix")}
        with closing(_find_app(app, database)) as jobs:
            command(jobs, **options)

    return run


def with_app(command: Command) -> Command:
    option = _option("--app", metavar="APP", help="Use the database and the code of this app.")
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

        # Django's call_command may be on another thread, which cannot handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        try:
            with interruptible() if is_main else nullcontext(), closing(Monitor(jobs)) as monitor:
                command(monitor, **options)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise Mistake(f"{error.strerror}.") from None

    return run
