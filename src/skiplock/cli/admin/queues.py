"""`skiplock queues`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click
from rich.text import Text

from skiplock.cli.admin import arguments, backlog
from skiplock.cli.admin.arguments import JobId
from skiplock.cli.admin.output import (
    ListingGroup,
    answer,
    json_option,
    remark,
    show,
    show_json_array,
)
from skiplock.cli.admin.pausing import duration_option, operator_for, pause_json
from skiplock.cli.admin.table import show_table
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.model.histogram import OUTCOMES, quantile
from skiplock.model.job import to_datetime
from skiplock.monitor import Monitor
from skiplock.monitor.diagnosis import Concern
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
    concerns = monitor.concerns(timeout=None)
    if as_json:
        show_json_array(_json(queue, concerns) for queue in found)
        return
    if found:
        show_table(_COLUMNS, found)
    else:
        remark("No queue has jobs, settings or a worker.")
    show([Text(), *backlog.explain(concerns)] if concerns else [])


def _json(queue: QueueStatus, concerns: Sequence[Concern]) -> dict[str, Any]:
    minute, own = queue.last_minute, [each for each in concerns if each.queue == queue.stats.name]
    return {
        **asdict(queue.stats),
        "paused_until": to_datetime(queue.settings.paused_until or None),
        "is_pgmq": queue.is_external,
        "workers": queue.workers,
        "overdue": queue.overdue,
        **_limits_json(queue.settings),
        "last_minute": {name: getattr(minute, name) for name in OUTCOMES}
        | {"wait_p95": quantile(minute.waits, 0.95), "run_p95": quantile(minute.runs, 0.95)},
        "why": next((_why(each) for each in own if each.job), None),
        "concerns": [each._asdict() for each in own],
    }


def _why(concern: Concern) -> dict[str, Any]:
    kind = "overdue" if concern.cause == "overdue" else "stuck" if concern.is_stuck else "waiting"
    behind = concern.job if concern.cause == "order" else None
    said = {"kind": kind, "text": concern.text, "behind": behind, "limiter": concern.limiter}
    return JobId(concern.job or 0, concern.source).as_json() | said


def _limits_json(settings: StoredSettings) -> dict[str, Any]:
    return {"limits": backlog.limits_of(settings), "overridden": backlog.overridden(settings)}


@queues.command()
@click.argument("name")
@duration_option
@force_option
@json_option
@with_monitor
def pause(monitor: Monitor, name: str, seconds: float | None, force: bool, as_json: bool) -> None:
    """Have no worker start a queue's jobs."""
    message, until = operator_for(monitor, monitor.check_queue, name, force).pause_queue(
        name, seconds
    )
    answer(as_json, message, {"name": name} | pause_json(until))


@queues.command()
@click.argument("name")
@force_option
@json_option
@with_monitor
def resume(monitor: Monitor, name: str, force: bool, as_json: bool) -> None:
    """Let a paused queue's jobs start again."""
    message = operator_for(monitor, monitor.check_queue, name, force).resume_queue(name)
    answer(as_json, message, {"name": name} | pause_json(0))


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
@click.option("--clear", is_flag=True, help="Drop every override: back to the declaration.")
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
    operator = operator_for(monitor, monitor.check_queue, name, force)
    if clear:
        operator.clear_overrides(name)
    elif limits:
        operator.override_queue(name, limits)
    stored = {each.stats.name: each.settings for each in monitor.queues(QueueCounts())}
    settings = stored.get(name, StoredSettings())
    words = f"{name}: {backlog.describe_limits(settings) or 'no limits'}."
    answer(as_json, words, {"name": name} | _limits_json(settings))
    if clear and settings.declared and not monitor.deployment().fleet.declarations("queues", name):
        remark(
            f"No running worker declares its stored options, which still apply: {settings.declared}"
            f". To remove them: skiplock queues forget {name}"
        )


@queues.command()
@click.argument("name")
@json_option
@with_monitor
def forget(monitor: Monitor, name: str, as_json: bool) -> None:
    """Remove a queue's stored declaration, after it was removed from the code.

    Overrides stay. This is refused while a running worker declares the queue.
    """
    monitor.check_queue(name)
    answer(as_json, as_operator(monitor).clear_declaration(name), {"name": name})
