"""`skiplock activity`."""

from datetime import UTC, datetime
from typing import Any

import click

from skiplock.cli.admin import words
from skiplock.cli.admin.output import json_option, remark, show_json_array
from skiplock.cli.admin.table import Column, show_table
from skiplock.cli.connecting import with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.words import outcome_of
from skiplock.store.activity import MOST_ENTRIES, ActivityEntry

_COLUMNS: list[Column[ActivityEntry]] = [
    Column("WHEN", lambda each: words.stamp(datetime.fromtimestamp(each.at, UTC))),
    Column("WHO", lambda each: each.actor, least=20),
    Column("ACTION", lambda each: each.action, least=30),
    Column("OUTCOME", outcome_of, least=40, otherwise="under"),
]


@click.command()
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, MOST_ENTRIES),
    default=50,
    metavar="N",
    help="At most this many: 50 by default.",
)
@json_option
@with_monitor
def activity(monitor: Monitor, limit: int, as_json: bool) -> None:
    """List what operators have changed and which workers have died, newest first."""
    found = monitor.activity(None, limit)
    if as_json:
        show_json_array(map(as_json_object, found))
    elif found:
        show_table(_COLUMNS, found)
    else:
        remark(
            "Nothing has been changed from the board or the command line, and no worker has died."
        )


def as_json_object(entry: ActivityEntry) -> dict[str, Any]:
    said = {name: getattr(entry, name) for name in ("actor", "action", "outcome", "jobs")}
    return {"at": datetime.fromtimestamp(entry.at, UTC), **said}
