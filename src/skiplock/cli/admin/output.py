"""Prints text for people and JSON for scripts. Nothing that is printed is ever read as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec
from click.shell_completion import CompletionItem
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from skiplock.cli.admin.repeats import refuse_repeats
from skiplock.cli.terminal import escaped

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class ListingGroup(click.Group):
    """A group whose subcommand, if none is named, is `list`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and ctx.resilient_parsing:
            return super().parse_args(ctx, args)  # The shell is completing the subcommand.
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        if command := self.get_command(ctx, args[0]):
            refuse_repeats(command, args[1:], ctx)
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if not incomplete.startswith("-"):
            return super().shell_complete(ctx, incomplete)
        listing = self.commands["list"]
        return listing.shell_complete(click.Context(listing, resilient_parsing=True), incomplete)


def line(text: object, style: str = "") -> Text:
    """Return any text as a single line, with control characters escaped."""
    return Text(escaped(str(text)).replace("\n", " ").replace("\t", " "), style)


def show(lines: Iterable[Text], *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    for each in lines:
        if console.is_terminal:
            with console.capture() as captured:
                console.print(each, end="")
        text = captured.get() if console.is_terminal else each.plain
        fitting = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
        click.echo(fitting, err=stderr, color=True)


def remark(text: str) -> None:
    """Print on stderr, so that a pipe gets only the answer."""
    show([line(text, "dim")], stderr=True)


def _json(value: Any) -> str:
    # The output is ASCII, so every kind of control character is escaped.
    return json.dumps(value, default=msgspec.to_builtins)


def show_json(value: dict[str, Any]) -> None:
    click.echo(_json(value))


def show_json_array(items: Iterable[Any]) -> None:
    """Print each item on its own line, as soon as it is available."""
    before = "["
    for item in items:
        print(before + _json(item), end="")  # click would flush each.
        before = ",\n "
    click.echo("[]" if before == "[" else "]")


def answer(as_json: bool, words: str, value: dict[str, Any]) -> None:
    if as_json:
        show_json(value)
    else:
        show([line(words)])


@contextmanager
def progress(
    doing: str, count: Callable[[], int], share: Callable[[], float | None]
) -> Iterator[None]:
    """Show a bar on stderr, if that is a terminal. Another thread calls `count` and `share`."""

    def bar() -> Table:
        row, done = Table.grid(padding=(0, 2)), share()
        drawn = ProgressBar(None if done is None else 1, done or 0, width=36)
        row.add_row(doing, drawn, "" if done is None else f"{done:.0%}", f"{count():,}")
        return row

    if not sys.stderr.isatty():
        yield
        return
    with Live(get_renderable=bar, console=Console(stderr=True), transient=True):
        yield
