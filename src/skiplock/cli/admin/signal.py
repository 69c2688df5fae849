"""`skiplock signal`."""

import click

from skiplock.cli.admin.arguments import some_text
from skiplock.cli.admin.output import answer, json_option, remark
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.durable.signals import UNCHECKED


@click.command()
@click.argument("name", type=some_text)
@click.argument("key", type=some_text)
@click.argument("value", metavar="[JSON]", default="null")
@json_option
@with_monitor
def signal(monitor: Monitor, name: str, key: str, value: str, as_json: bool) -> None:
    """Send a signal to the durable function that receives NAME with KEY.

    The signal is kept until it is received or expires. With --app, JSON is checked against the
    signal's type.

    \b
      skiplock signal approved 7 '{"ok": true}' --app shop.jobs
    """
    report_sent(name, as_operator(monitor).send_signal(name, key, value), as_json)


def report_sent(name: str, is_checked: bool, as_json: bool) -> None:
    answer(as_json, f"Sent the signal {name}.", {"name": name, "checked": is_checked})
    if not is_checked:
        remark(UNCHECKED)
