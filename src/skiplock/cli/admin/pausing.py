"""What the `pause` and `resume` commands of queues and limiters share."""

import math
from collections.abc import Callable
from typing import Any

import click

from skiplock.cli.admin import arguments
from skiplock.cli.connecting import as_operator
from skiplock.cli.terminal import Mistake
from skiplock.model.job import to_datetime
from skiplock.monitor import Monitor, Operator
from skiplock.monitor.monitor import NotFound


def _length(text: str) -> float:
    if not (seconds := arguments.duration(text)):
        raise click.BadParameter(f"expected a duration of more than zero, got {text!r}.")
    return seconds


duration_option = click.option(
    "--for",
    "seconds",
    type=_length,
    metavar="DURATION",
    help="Resume by itself after this long, such as 10m.",
)


def pause_json(until: float) -> dict[str, Any]:
    """`until` is 0 without a pause, and infinite for a pause with no end."""
    end = to_datetime(until) if 0 < until < math.inf else None
    return {"paused": bool(until), "paused_until": end}


def operator_for(
    monitor: Monitor, check: Callable[[str], None], name: str, force: bool
) -> Operator:
    try:
        if not force:
            check(name)
    except NotFound as error:
        raise Mistake(f"{error} To continue anyway, add --force.") from None
    return as_operator(monitor)
