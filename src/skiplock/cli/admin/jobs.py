"""`skiplock jobs`, with `list` and `show`."""

from collections.abc import Iterator
from datetime import datetime

import click
from rich.text import Text

from skiplock.cli.admin import changes, detail, durable, words
from skiplock.cli.admin.arguments import JobId, job_id
from skiplock.cli.admin.failures import failures
from skiplock.cli.admin.filters import with_query
from skiplock.cli.admin.output import (
    ListingGroup,
    json_option,
    line,
    remark,
    show,
    show_json,
    show_json_array,
)
from skiplock.cli.admin.sections import as_text
from skiplock.cli.admin.table import Column, show_table
from skiplock.cli.connecting import with_monitor
from skiplock.model.durable.records import MOST_RECORDS
from skiplock.monitor import Monitor, Query
from skiplock.monitor.durable.reading import USUAL_RECORDS
from skiplock.monitor.shown import Shown
from skiplock.monitor.words import relative

PAGE = 500


@click.group(cls=ListingGroup, commands=[failures, *changes.COMMANDS, *durable.COMMANDS])
def jobs() -> None:
    """Find jobs, see why they failed or wait, and act on them. By default, `list`."""


@jobs.command("list")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    default=50,
    metavar="N",
    help="At most this many: 50 by default, and 0 for all.",
)
@click.option("--newest", is_flag=True, help="Newest first, whatever the state.")
@json_option
@with_monitor
@with_query
def list_jobs(monitor: Monitor, query: Query, limit: int, newest: bool, as_json: bool) -> None:
    """List jobs, newest first.

    With a --state of ready or scheduled, and a --limit under 500, those that are next come first.
    """
    notes: list[str] = []
    found = _walk(monitor, query, limit, newest, notes)
    if as_json:
        show_json_array(map(detail.job_json, found))
    elif rows := list(found):
        show_table(_columns(monitor.now()), rows)
    else:
        remark("There are no jobs." if query == Query() else "No job matches.")
    for note in notes:
        remark(note)


def _walk(
    monitor: Monitor, query: Query, limit: int, newest: bool, notes: list[str]
) -> Iterator[Shown]:
    count = min(limit + 1, PAGE) if limit else PAGE
    cursor, given = None, 0
    newest = newest or not 0 < limit < PAGE  # Run order has only one page.
    while True:
        page = monitor.page(query, cursor, count=count, seconds=1, newest=newest)
        for job in page.jobs:
            if given == limit > 0:
                notes.append("There are more. See --limit.")
                return
            given += 1
            yield job
        if not (cursor := page.cursor):
            return


def _columns(now: float) -> list[Column[Shown]]:
    return [
        Column("ID", lambda job: JobId(job.id, job.source), right=True),
        Column("STATE", lambda job: words.state(job.state)),
        Column("QUEUE", lambda job: job.queue, least=8),
        Column("TASK", lambda job: job.task, least=14, keep_end=True),
        Column("WHEN", lambda job: relative(_moment(job), now)),
        Column("DETAIL", _summary, least=22),
    ]


def _moment(job: Shown) -> datetime:
    """Return when the job ended, started, or is due."""
    return job.finished_at or (job.started_at if job.state == "running" else None) or job.run_at


def _summary(job: Shown) -> Text:
    if job.errors and job.state not in ("completed", "running", "cancelled") and not job.is_parked:
        return line(str(job.errors[-1])[:200], "red")
    if job.state == "running" and (progress := detail.progress_of(job)):
        return line(progress[:200], "cyan")
    return line(as_text(job.data)[:200], "dim")


@jobs.command("show")
@click.argument("job", metavar="ID", type=job_id)
@click.option(
    "--records",
    type=click.IntRange(1, MOST_RECORDS),
    default=USUAL_RECORDS,
    metavar="N",
    help=f"At most this many durable records, and emitted values: {USUAL_RECORDS} by default.",
)
@json_option
@with_monitor
def show_job(monitor: Monitor, job: JobId, records: int, as_json: bool) -> None:
    """Show a job: why it waits, and its data, durable calls, errors and logs."""
    status = monitor.job(*job, whole=as_json, most_records=records)
    if as_json:
        show_json(detail.status_json(status))
    else:
        show(detail.describe(status, monitor.now()))
