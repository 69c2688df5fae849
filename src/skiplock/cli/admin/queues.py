"""`skiplock queues`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click
from rich.text import Text

from skiplock import Queue
from skiplock.cli.admin import arguments, backlog
from skiplock.cli.admin.output import (
    ListingGroup,
    answer,
    json_option,
    remark,
    show,
    show_json_array,
)
from skiplock.cli.admin.pausing import duration_option, pause_json
from skiplock.cli.admin.table import show_table
from skiplock.cli.connecting import with_monitor
from skiplock.cli.terminal import Mistake
from skiplock.model import validation
from skiplock.model.histogram import OUTCOMES, quantile
from skiplock.model.job import to_datetime
from skiplock.monitor import Monitor
from skiplock.monitor.monitor import QueueStatus
from skiplock.store.metrics.queue_counts import QueueCounts
from skiplock.store.queues import StoredSettings

_COLUMNS = backlog.columns(
    "QUEUE, READY, BLOCKED, SCHEDULED, RUNNING, FAILED, OLDEST, WORKERS, DONE/MIN, LIMITS"
)

force_option = click.option("--force", is_flag=True, help="Even if no such queue is known yet.")


@click.group(cls=ListingGroup)
def queues() -> None:
    """List, pause, resume and limit queues. By default, `list`."""


@queues.command("list")
@json_option
@with_monitor
def list_queues(monitor: Monitor, as_json: bool) -> None:
    """Count each queue's jobs, and say why any are stuck."""
    found = monitor.queues(monitor.queue_counts(timeout=None))
    holdups = backlog.find_holdups(monitor, found)
    if as_json:
        show_json_array(_json(queue, holdups) for queue in found)
    elif found:
        show_table(_COLUMNS, found)
        show([Text(), *backlog.explain(holdups)] if holdups else [])
    else:
        remark("No queue has jobs, settings or a worker.")


def _json(queue: QueueStatus, holdups: backlog.Holdups) -> dict[str, Any]:
    minute, holdup = queue.last_minute, holdups.get(queue.stats.name)
    return {
        **asdict(queue.stats),
        "paused_until": to_datetime(queue.settings.paused_until or None),
        "is_pgmq": queue.is_external,
        "workers": queue.workers,
        "overdue": len(queue.overdue),
        "parked": queue.stats.parked,
        "diverged": queue.stats.diverged,
        **_limits_json(queue.settings),
        "last_minute": {name: getattr(minute, name) for name in OUTCOMES}
        | {"wait_p95": quantile(minute.waits, 0.95), "run_p95": quantile(minute.runs, 0.95)},
        "why": holdup and holdup[0].as_json() | holdup[1]._asdict(),
    }


def _limits_json(settings: StoredSettings) -> dict[str, Any]:
    return {"limits": backlog.limits_of(settings), "overridden": backlog.overridden(settings)}


def _queue(monitor: Monitor, name: str, force: bool) -> Queue:
    """Refuse an unknown name, since a typo would change an unused queue and seem to succeed."""
    known = {each.stats.name for each in monitor.queues(QueueCounts())}
    known |= {each.queue for each in monitor.tasks()}
    if not (force or name in known):  # Only now is it worth counting every job.
        known |= {each.name for each in monitor.queue_counts(timeout=None).queues}
    if not (force or name in known):
        hint = validation.did_you_mean(name, known)
        raise Mistake(f"There is no queue {name!r}.{hint} To continue anyway, add --force.")
    return monitor.jobs.queue(name)


@queues.command()
@click.argument("name")
@duration_option
@force_option
@json_option
@with_monitor
def pause(monitor: Monitor, name: str, seconds: float | None, force: bool, as_json: bool) -> None:
    """Have no worker start a queue's jobs."""
    message, until = monitor.pause_queue(_queue(monitor, name, force).name, seconds)
    answer(as_json, message, {"name": name} | pause_json(until))


@queues.command()
@click.argument("name")
@force_option
@json_option
@with_monitor
def resume(monitor: Monitor, name: str, force: bool, as_json: bool) -> None:
    """Let a paused queue's jobs start again."""
    _queue(monitor, name, force).resume()
    answer(as_json, f"Resumed {name}.", {"name": name} | pause_json(0))


@queues.command()
@click.argument("name")
@click.option("--concurrency", type=arguments.slots, metavar="N", help="Most to run at a time.")
@click.option("--rate", type=arguments.rate, help="Most to start, such as 10/s or 100/5m.")
@click.option("--group-concurrency", type=arguments.slots, metavar="N", help="For each group.")
@click.option("--group-rate", type=arguments.rate, help="For each group.")
@click.option(
    "--group",
    "groups",
    type=arguments.some_text,
    multiple=True,
    metavar="KEY",
    help="Set the group limits only for this group. A final * matches a prefix.",
)
@click.option("--clear", is_flag=True, help="Drop every override: back to what the code declares.")
@force_option
@json_option
@with_monitor
def limit(
    monitor: Monitor,
    name: str,
    groups: Sequence[str],
    clear: bool,
    force: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Show a queue's limits, or override them for all workers.

    An override outlasts restarts and deploys, until --clear. The value `none` lifts a limit.
    """
    limits: dict[str, Any] = {k: None if v == "none" else v for k, v in given.items() if v}
    if clear and limits:
        raise click.UsageError("Give limits or --clear, not both.")
    if groups:
        if not limits or limits.keys() & {"concurrency", "rate"}:
            raise click.UsageError("--group goes with --group-concurrency or --group-rate alone.")
        limits = {option: dict.fromkeys(groups, value) for option, value in limits.items()}
    queue = _queue(monitor, name, force)
    if clear:
        queue.clear_overrides()
    elif limits:
        queue.override(**limits)
    monitor.outdate()
    stored = {each.stats.name: each.settings for each in monitor.queues(QueueCounts())}
    settings = stored.get(name, StoredSettings())
    words = f"{name}: {backlog.describe_limits(settings) or 'no limits'}."
    answer(as_json, words, {"name": name} | _limits_json(settings))
