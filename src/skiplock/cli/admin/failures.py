"""`skiplock jobs failures`."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import click

from skiplock.cli.admin import words
from skiplock.cli.admin.arguments import SOURCE_KEY, JobId, some_text
from skiplock.cli.admin.output import json_option, line, remark, show_json_array
from skiplock.cli.admin.table import Column, show_table
from skiplock.cli.connecting import with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.listing import Failure
from skiplock.monitor.words import counted, listed, relative

# The command that runs the jobs in each state.
_COMMANDS = {"failed": "retry", "retrying": "run-now", "dead": "redrive"}


def _state(failure: Failure) -> str:
    group = failure.group
    if group.dead_letter:
        return "no letter" if failure.letters_are_gone else "dead"
    return "retrying" if group.state == "scheduled" else "failed"


def _how_to_run(state: str, queues: Sequence[str]) -> str:
    """Jobs of other queues may have the same fingerprint, so the command keeps the filter."""
    option = "--failed-in" if state == "dead" else "--queue"
    only = "".join(f" {option} {shlex.quote(name)}" for name in queues)
    return f"To run {state} ones now: skiplock jobs {_COMMANDS[state]}{only} --error FINGERPRINT"


def columns(now: float) -> dict[str, Column[Failure]]:
    every: list[Column[Failure]] = [
        Column("FINGERPRINT", lambda f: f.group.fingerprint),
        Column("JOBS", lambda f: words.figure(f.group.jobs), right=True),
        Column("STATE", lambda f: words.state(_state(f))),
        Column("TASK", lambda f: f.group.task or f.group.queue, least=12, keep_end=True),
        Column("LAST", lambda f: relative(f.group.last_at, now)),
        Column("NEWEST", lambda f: JobId(f.group.newest, f.source), right=True),
        Column("QUEUE", lambda f: f.group.queue, least=12, otherwise="dropped"),
        Column("ERROR", lambda f: line(str(f.error)[:500], "red"), least=60, otherwise="under"),
    ]
    return {column.title: column for column in every}


def _json(failure: Failure) -> dict[str, Any]:
    group = failure.group
    times = {name: getattr(group, name) for name in ("first_at", "last_at")}
    return {
        **group._asdict(),
        **{name: datetime.fromtimestamp(at, UTC) for name, at in times.items()},
        SOURCE_KEY: failure.source,
        "error": failure.error,
    }


@click.command()
@click.option(
    "-q", "--queue", type=some_text, multiple=True, metavar="NAME", help="Only in these queues."
)
@json_option
@with_monitor
def failures(monitor: Monitor, queue: tuple[str, ...], as_json: bool) -> None:
    """Group failed and retrying jobs by their error, latest first."""
    found = monitor.failures(queue, timeout=None)
    if as_json:
        show_json_array(map(_json, found.groups))
    elif found.groups:
        show_table(list(columns(monitor.now()).values()), found.groups)
        remark("For a traceback: skiplock jobs show NEWEST")
        for state in sorted(_COMMANDS.keys() & map(_state, found.groups)):
            remark(_how_to_run(state, queue))
    else:
        remark(f"No job {f'of {listed(queue)} ' * bool(queue)}has failed or waits for a retry.")
    if found.left_out:
        remark(f"Left out {counted(found.left_out, 'older group')}. See --queue.")
