"""The options that filter jobs. A repeated option matches any of its values."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from skiplock import InvalidOption
from skiplock.cli.admin.arguments import past_instant, some_text
from skiplock.cli.connecting import Command
from skiplock.model.record import STATES
from skiplock.monitor import Monitor, Query


def _text(*names: str, metavar: str = "NAME", help: str) -> Callable[[Command], Command]:
    return click.option(*names, type=some_text, multiple=True, metavar=metavar, help=help)


def _time(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, type=past_instant, metavar="TIME", help=help)


_FILTERS: dict[str, Callable[[Command], Command]] = {
    "state": click.option(
        "-s",
        "--state",
        type=click.Choice([*sorted(STATES), "waiting"], case_sensitive=False),
        multiple=True,
        metavar="STATE",
        help=f"{', '.join(sorted(STATES))}, or waiting for any that has yet to run.",
    ),
    "queue": _text("-q", "--queue", help="In this queue."),
    "task": _text("-t", "--task", help="Of this task."),
    "group": _text("--group", metavar="KEY", help="Of this group."),
    "error": _text("--error", metavar="FINGERPRINT", help="With this last error: see `failures`."),
    "search": _text("--search", metavar="TEXT", help="With this in its task, data or errors."),
    "schedule": _text("--schedule", help="Made by this schedule."),
    "workflow": click.option(
        "--workflow", type=int, multiple=True, metavar="ID", help="Steps of this workflow."
    ),
    "dead_letters": click.option("--dead-letters", is_flag=True, help="Only dead letters."),
    "failed_in": _text("--failed-in", metavar="QUEUE", help="Dead letters from this queue."),
    "header": _text("--header", metavar="NAME=VALUE", help="With this header."),
    "created_after": _time("--created-after", "A time, or how long ago: 2h."),
    "created_before": _time("--created-before", "As for --created-after."),
    "finished_after": _time("--finished-after", "Ended at or after this time."),
    "finished_before": _time("--finished-before", "Ended before this time."),
}


def with_query(command: Command) -> Command:
    """Give the command a `Query`, after the monitor."""

    @wraps(command)
    def run(monitor: Monitor, **options: Any) -> None:
        given = {name: options.pop(name) for name in _FILTERS}
        query = Query(**{name: value for name, value in given.items() if value != ()})
        try:
            monitor.where(query)
        except InvalidOption as error:
            raise click.UsageError(str(error).removeprefix("where: ")) from None
        command(monitor, query, **options)

    decorated: Command = run
    for option in reversed(_FILTERS.values()):
        decorated = option(decorated)
    return decorated
