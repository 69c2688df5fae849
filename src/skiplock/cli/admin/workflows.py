"""`skiplock workflows`."""

import click
from msgspec.structs import asdict

from skiplock import UsageError
from skiplock.cli.admin import words
from skiplock.cli.admin.changes import ADD_FORCE, force_option
from skiplock.cli.admin.output import ListingGroup, answer, json_option, remark, show_json_array
from skiplock.cli.admin.table import Column, show_table
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.cli.terminal import Mistake
from skiplock.model.job import to_datetime
from skiplock.monitor import Monitor, refusals
from skiplock.monitor.words import relative
from skiplock.store.workflows.read import WorkflowSummary

_id_argument = click.argument("id", type=click.IntRange(1))


@click.group(cls=ListingGroup)
def workflows() -> None:
    """List, retry and cancel workflows. By default, `list`."""


@workflows.command("list")
@click.option("-s", "--state", multiple=True, help="running, completed, failed or cancelled.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 1_000),
    default=50,
    metavar="N",
    help="At most this many: 50 by default.",
)
@json_option
@with_monitor
def list_workflows(monitor: Monitor, state: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List workflows, newest first."""
    found = monitor.workflows(state or None, None, limit)
    if as_json:
        show_json_array(
            asdict(each)
            | {name: to_datetime(getattr(each, name)) for name in ("created_at", "finished_at")}
            for each in found
        )
    elif found:
        show_table(_columns(monitor.now()), found)
    else:
        remark("No workflow matches." if state else "There are no workflows.")


def _columns(now: float) -> list[Column[WorkflowSummary]]:
    return [
        Column("ID", lambda each: each.id, right=True),
        Column("STATE", lambda each: words.state(each.state)),
        Column("NAME", lambda each: each.name, least=14),
        Column("TO GO", lambda each: words.figure(each.unfinished), right=True),
        Column("FAILED", lambda each: words.figure(each.failed, "red"), right=True),
        Column("STARTED", lambda each: relative(each.created_at, now)),
    ]


@workflows.command()
@_id_argument
@force_option
@json_option
@with_monitor
def retry(monitor: Monitor, id: int, force: bool, as_json: bool) -> None:
    """Retry the failed and cancelled steps, and those that were skipped because of them."""
    try:
        report, count = as_operator(monitor).retry_workflow(id, force=force)
    except UsageError as error:
        raise Mistake(refusals.reworded(error, ADD_FORCE)) from None
    answer(as_json, report, {"id": id, "retried": count})


@workflows.command()
@_id_argument
@click.option("--no-cleanup", is_flag=True, help='Also cancel the steps with when="failed".')
@json_option
@with_monitor
def cancel(monitor: Monitor, id: int, no_cleanup: bool, as_json: bool) -> None:
    """Cancel the waiting steps, and ask the running steps to stop. Clean-up steps still run."""
    report, was_running = as_operator(monitor).cancel_workflow(id, cleanup=not no_cleanup)
    answer(as_json, report, {"id": id, "cancelled": was_running})
