"""What the `pause` and `resume` commands of queues and limiters share."""

import math
from typing import Any

import click

from skiplock.cli.admin import arguments
from skiplock.model.job import to_datetime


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
