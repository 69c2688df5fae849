"""`skiplock limiters`."""

from dataclasses import fields
from datetime import datetime
from typing import Any

import click
from rich.text import Text

from skiplock import LimiterKeyStats, LimiterStats
from skiplock.cli.admin import arguments, words
from skiplock.cli.admin.output import (
    ListingGroup,
    answer,
    json_option,
    line,
    remark,
    show,
    show_json,
    show_json_array,
)
from skiplock.cli.admin.pausing import duration_option, operator_for, pause_json
from skiplock.cli.admin.table import Column, optional_number, show_table
from skiplock.cli.connecting import with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.limiters import LimiterStatus
from skiplock.monitor.words import cost, counted, pause_end, per, setting

_force_option = click.option("--force", is_flag=True, help="Even if no such limiter is known yet.")
_key_option = click.option("--key", type=arguments.some_text, metavar="KEY", help="Only this key.")


@click.group(cls=ListingGroup)
def limiters() -> None:
    """List, show, pause and resume limiters. By default, `list`."""


@limiters.command("list")
@json_option
@with_monitor
def list_limiters(monitor: Monitor, as_json: bool) -> None:
    """List limiters, with their limits and how much of them is in use."""
    found = monitor.limiters()
    if as_json:
        show_json_array(map(_json, found))
    elif found:
        _show_limiters(found, monitor.now())
    else:
        remark("There are no limiters. One declared in code is stored when a worker starts.")


@limiters.command("show")
@click.argument("name")
@json_option
@with_monitor
def show_limiter(monitor: Monitor, name: str, as_json: bool) -> None:
    """Show a limiter, with its paused keys and its busiest keys."""
    monitor.check_limiter(name)
    [status] = monitor.limiters(name)
    stats, now = status.stats, monitor.now()
    if as_json:
        show_json(_json(status))
        return
    _show_limiters([status], now)
    if stats.keys:
        show([Text()])
        show_table(_key_columns(now), stats.keys)
    if more := stats.key_count - len(stats.keys):
        remark(f"And {counted(more, 'more key')}.")


@limiters.command()
@click.argument("name")
@duration_option
@_key_option
@_force_option
@json_option
@with_monitor
def pause(
    monitor: Monitor, name: str, seconds: float | None, key: str | None, force: bool, as_json: bool
) -> None:
    """Have no worker start the jobs that use a limiter, or one of its keys."""
    message, until = operator_for(monitor, monitor.check_limiter, name, force).pause_limiter(
        name, key, seconds
    )
    answer(as_json, message, {"name": name, "key": key} | pause_json(until))


@limiters.command()
@click.argument("name")
@_key_option
@_force_option
@json_option
@with_monitor
def resume(monitor: Monitor, name: str, key: str | None, force: bool, as_json: bool) -> None:
    """End the pause of one key, or of a limiter and all of its keys."""
    message, until = operator_for(monitor, monitor.check_limiter, name, force).resume_limiter(
        name, key
    )
    answer(as_json, message, {"name": name, "key": key} | pause_json(until))


def _json(status: LimiterStatus) -> dict[str, Any]:
    keys = [_fields(each) for each in status.stats.keys]
    return _fields(status.stats) | {"keys": keys, "problem": status.problem}


def _fields(stats: LimiterStats | LimiterKeyStats) -> dict[str, Any]:
    plain = {each.name: getattr(stats, each.name) for each in fields(stats)}
    return plain | {"utilization": stats.utilization}


def _show_limiters(found: list[LimiterStatus], now: float) -> None:
    columns: list[Column[LimiterStats]] = [
        Column("LIMITER", lambda s: s.name),
        Column("RUNNING", lambda s: words.figure(s.running, "cyan"), right=True),
        optional_number("RATE USED", lambda s: s.used and cost(s.used)),
        Column("USE", _use, right=True),
        optional_number("KEYS", lambda s: words.figure(s.key_count)),
        Column("PAUSED", lambda s: _pause(s.paused, s.paused_until, now) or _paused_keys(s)),
        Column("LIMITS", _limits, least=24, otherwise="under"),
    ]
    show_table(columns, [each.stats for each in found])
    if problems := [line(each.problem_text, "red") for each in found if each.problem]:
        show([Text(), *problems])


def _key_columns(now: float) -> list[Column[LimiterKeyStats]]:
    return [
        Column("KEY", lambda k: k.key or Text("(no key)", "dim"), least=24),
        Column("RUNNING", lambda k: words.figure(k.running, "cyan"), right=True),
        optional_number("CONCURRENCY", lambda k: k.concurrency and f"{k.concurrency:,}"),
        Column("RATE USED", lambda k: k.used and cost(k.used), right=True),
        optional_number("RATE", lambda k: k.rate and per(k.rate)),
        Column("USE", _use, right=True),
        Column("PAUSED", lambda k: _pause(k.paused, k.paused_until, now)),
    ]


def _use(stats: LimiterStats | LimiterKeyStats) -> Text:
    share = stats.utilization
    return Text(f"{share:.0%}", "yellow" if share >= 1 else "" if share else "dim")


def _pause(paused: bool, until: datetime | None, now: float) -> Text | None:
    return Text(pause_end(until, now), "yellow") if paused else None


def _paused_keys(stats: LimiterStats) -> Text | None:
    count = sum(each.paused for each in stats.keys)
    # Paused keys are listed first, so a list that has no others may have been cut short.
    more = " or more" * (count == len(stats.keys) < stats.key_count)
    return Text(counted(count, "key") + more, "yellow") if count else None


def _limits(stats: LimiterStats) -> str:
    limits = {"concurrency": stats.concurrency, "rate": stats.rate}
    given = [f"{name} {setting(value)}" for name, value in limits.items() if value]
    return ", ".join(given) + " (override)" * stats.overridden
