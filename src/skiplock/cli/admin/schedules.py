"""`skiplock schedules`."""

from datetime import UTC, datetime
from typing import Any

import click
from rich.text import Text

from skiplock import Schedule
from skiplock.cli.admin import backlog, words
from skiplock.cli.admin.arguments import JobId, some_text
from skiplock.cli.admin.output import (
    ListingGroup,
    answer,
    json_option,
    remark,
    show,
    show_json_array,
)
from skiplock.cli.admin.table import Column, show_table
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.client.workflow import Workflow
from skiplock.monitor import Monitor
from skiplock.monitor.diagnosis.concern import LONG_WAIT
from skiplock.monitor.words import period, relative

_PLAIN_KEYS = "name when tz queue task missed overlap declared paused next_tick last_tick last_job"


@click.group(cls=ListingGroup)
def schedules() -> None:
    """List, pause, resume and run schedules. By default, `list`."""


@schedules.command("list")
@click.option(
    "-q",
    "--queue",
    "queues",
    type=some_text,
    multiple=True,
    metavar="NAME",
    help="Only those whose jobs go to these queues.",
)
@json_option
@with_monitor
def list_schedules(monitor: Monitor, queues: tuple[str, ...], as_json: bool) -> None:
    """List schedules, with their next ticks."""
    stored, now = monitor.jobs.schedules, monitor.now()
    found = [each for queue in dict.fromkeys(queues) or [None] for each in stored.all(queue=queue)]
    names = {each.name for each in found}
    concerns = [e for e in monitor.concerns(None) if e.cause == "schedule" and e.subject in names]
    if as_json:
        why = {each.subject: each.text for each in concerns}
        show_json_array(_json(each, now) | {"why": why.get(each.name)} for each in found)
    elif found:
        show_table(_columns(now), found)
        show([Text(), *backlog.explain(concerns)] if concerns else [])
    else:
        remark("There are no schedules. One declared in code is stored when a worker starts.")


def _json(schedule: Schedule, now: float) -> dict[str, Any]:
    upcoming = schedule.preview(after=datetime.fromtimestamp(now, UTC))
    return {name: getattr(schedule, name) for name in _PLAIN_KEYS.split()} | {"upcoming": upcoming}


def _columns(now: float) -> list[Column[Schedule]]:
    return [
        Column("SCHEDULE", lambda s: s.name),
        Column("WHEN", _when, least=16),
        Column("NEXT", lambda s: _next(s, now)),
        Column(
            "AT", lambda s: s.next_tick and f"{s.next_tick:%Y-%m-%d %H:%M %Z}", otherwise="dropped"
        ),
        Column("LAST", lambda s: s.last_tick and relative(s.last_tick, now)),
        Column("TASK", lambda s: s.task, least=12, keep_end=True, otherwise="dropped"),
        Column("QUEUE", lambda s: s.queue, least=12, otherwise="dropped"),
    ]


def _when(schedule: Schedule) -> str:
    return schedule.when if isinstance(schedule.when, str) else f"every {period(schedule.when)}"


def _next(schedule: Schedule, now: float) -> Text | str:
    if schedule.paused:
        return words.state("paused")
    if not schedule.next_tick:
        return "never"
    when = relative(schedule.next_tick, now)
    is_late = now - schedule.next_tick.timestamp() > LONG_WAIT
    return Text(when.replace("ago", "late"), "red") if is_late else when


def _add_switch(verb: str, help: str) -> None:
    @schedules.command(verb, help=help)
    @click.argument("name")
    @json_option
    @with_monitor
    def switch(monitor: Monitor, name: str, as_json: bool) -> None:
        message = getattr(as_operator(monitor), f"{verb}_schedule")(name)
        answer(as_json, message, {"name": name, "paused": verb == "pause"})


_add_switch("pause", "Fire no ticks until `resume`, through restarts and deploys.")
_add_switch("resume", "Fire a paused schedule's ticks again.")


@schedules.command()
@click.argument("name")
@json_option
@with_monitor
def run_now(monitor: Monitor, name: str, as_json: bool) -> None:
    """Enqueue a schedule's job now. Its ticks stay as they are."""
    message, made, source = as_operator(monitor).run_schedule(name)
    ours = {"workflow": made.id} if isinstance(made, Workflow) else JobId(made.id, source).as_json()
    created = isinstance(made, Workflow) or made.created
    answer(as_json, message, {"name": name, "created": created} | ours)
