"""`skiplock doctor`."""

import json
from collections import Counter
from typing import TYPE_CHECKING

import click

from skiplock.cli.connecting import with_monitor
from skiplock.cli.terminal import escaped
from skiplock.model import validation

if TYPE_CHECKING:
    from skiplock.monitor import Monitor

_COLOURS = {"ok": "green", "unchecked": "cyan", "warning": "yellow", "problem": "red"}


@click.command()
@with_monitor
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@click.option("--strict", is_flag=True, help="Also fail for a warning, or a check not made.")
@click.option(
    "--timeout", default=30.0, metavar="SECONDS", help="Most time for all the checks. [default: 30]"
)
def doctor(monitor: "Monitor", as_json: bool, strict: bool, timeout: float) -> None:
    """Look for what can lose, stall or slow jobs.

    This only reads. It exits with 1 if it finds a problem.
    """
    from skiplock.monitor.doctor import examine

    findings = examine(monitor, validation.number(0.1, 3600)("--timeout", timeout))
    counts = Counter(each.status for each in findings)
    healthy = counts["ok"] == len(findings) if strict else not counts["problem"]
    if as_json:
        report = {"healthy": healthy, "checks": [each._asdict() for each in findings]}
        click.echo(json.dumps(report, indent=2))
    else:
        width = max(len(each.check) for each in findings)
        for check, status, found, remedy in findings:
            text = escaped(" ".join(f"{found} {remedy}".split()))
            click.echo(f"{click.style(f'{status:9}', _COLOURS[status])} {check:{width}}  {text}")
    if not healthy:
        raise SystemExit(1)
