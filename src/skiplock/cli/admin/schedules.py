"""`skiplock schedules`."""

from datetime import UTC, datetime
from typing import Any

import click
from rich.text import Text

from skiplock import Schedule
from skiplock.cli.admin import words
from skiplock.cli.admin.arguments import JobId, some_text
from skiplock.cli.admin.output import ListingGroup, answer, json_option, remark, show_json_array
from skiplock.cli.admin.table import Column, show_table
from skiplock.cli.connecting import with_monitor
from skiplock.client.workflow import Workflow
from skiplock.monitor import Monitor
from skiplock.monitor.words import ran_now, relative, span

# Seconds after which a tick that has not been fired is late.
OVERDUE = 5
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
    if as_json:
        show_json_array(_json(each, now) for each in found)
    elif found:
        show_table(_columns(now), found)
        if any(_is_overdue(each, now) for each in found):
            remark("Only workers fire schedules. See `skiplock workers`.")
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
            "AT", lambda s: s.next_tick and f"{s.next_tick:%b %d %H:%M %Z}", otherwise="dropped"
        ),
        Column("LAST", lambda s: s.last_tick and relative(s.last_tick, now)),
        Column("TASK", lambda s: s.task, least=12, keep_end=True, otherwise="dropped"),
        Column("QUEUE", lambda s: s.queue, least=12, otherwise="dropped"),
    ]


def _when(schedule: Schedule) -> str:
    return schedule.when if isinstance(schedule.when, str) else f"every {span(schedule.when)}"


def _is_overdue(schedule: Schedule, now: float) -> bool:
    tick = schedule.next_tick
    return not schedule.paused and tick is not None and tick.timestamp() < now - OVERDUE


def _next(schedule: Schedule, now: float) -> Text | str:
    if schedule.paused:
        return words.state("paused")
    if not schedule.next_tick:
        return "never"
    when = relative(schedule.next_tick, now)
    return Text(when.replace("ago", "late"), "red") if _is_overdue(schedule, now) else when


def _add_switch(verb: str, message: str, help: str) -> None:
    @schedules.command(verb, help=help)
    @click.argument("name")
    @json_option
    @with_monitor
    def switch(monitor: Monitor, name: str, as_json: bool) -> None:
        getattr(monitor.jobs.schedules, verb)(name)
        answer(as_json, message.format(name), {"name": name, "paused": verb == "pause"})


_add_switch("pause", "Paused {}.", "Fire no ticks until `resume`, through restarts and deploys.")
_add_switch("resume", "Resumed {}.", "Fire a paused schedule's ticks again.")


@schedules.command()
@click.argument("name")
@json_option
@with_monitor
def run_now(monitor: Monitor, name: str, as_json: bool) -> None:
    """Enqueue a schedule's job now. Its ticks stay as they are."""
    schedules = monitor.jobs.schedules
    queue, external = schedules.get(name).queue, monitor.external_queues()
    made = schedules.run_now(name)
    job = JobId.in_queue(made.id, queue, external)
    ours = {"workflow": made.id} if isinstance(made, Workflow) else job.as_json()
    created = isinstance(made, Workflow) or made.created
    answer(as_json, ran_now(name, made, job), {"name": name, "created": created} | ours)
