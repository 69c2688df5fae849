"""The `skiplock` command."""

from typing import Any

import click

from skiplock import SkiplockError
from skiplock.cli import admin
from skiplock.cli.admin.repeats import refuse_repeats
from skiplock.cli.board import board
from skiplock.cli.demo import demo
from skiplock.cli.doctor import doctor
from skiplock.cli.migrate import migrate
from skiplock.cli.terminal import Mistake
from skiplock.cli.worker import worker


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if command := self.get_command(ctx, args[0]):
            refuse_repeats(command, args[1:], ctx)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SkiplockError as error:
            raise Mistake(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[*admin.COMMANDS, board, demo, doctor, migrate, worker],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="skiplock", message="skiplock %(version)s")
def main() -> None:
    """A job queue that lives in PostgreSQL, MySQL/MariaDB or SQLite."""
