"""`skiplock jobs signal` and `skiplock jobs resolve`, which let a parked durable job go on."""

import sys
from collections.abc import Sequence

import click

from skiplock import JobNotFound, UsageError
from skiplock.cli.admin.arguments import JobId, job_id, some_text
from skiplock.cli.admin.output import answer, json_option, line, show
from skiplock.cli.admin.signal import report_sent
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.words import counted


def _own_id(job: JobId) -> int:
    if job.source:
        raise UsageError(f"Job {job} is a pgmq message, so it is not a durable function.")
    return job.id


@click.command("signal")
@click.argument("job", metavar="ID", type=job_id)
@click.argument("value", metavar="[JSON]", default="null")
@click.option("--name", type=some_text, metavar="NAME", help="The signal, if it waits for several.")
@json_option
@with_monitor
def signal_job(monitor: Monitor, job: JobId, value: str, name: str | None, as_json: bool) -> None:
    """Send the signal that a job waits for, with the key that it waits for."""
    report_sent(*as_operator(monitor).signal_job(_own_id(job), value, name=name), as_json)


@click.command()
@click.argument("ids", metavar="ID...", type=job_id, nargs=-1, required=True)
@click.option(
    "--use",
    type=click.Choice(["recorded", "new"]),
    required=True,
    help="recorded: the new call takes the record, and does not run. new: the new call runs.",
)
@json_option
@with_monitor
def resolve(monitor: Monitor, ids: Sequence[JobId], use: str, as_json: bool) -> None:
    """Let durable jobs go on after a replay has diverged from their records."""
    named, refused = dict.fromkeys(ids), {}
    for job in named:
        try:
            as_operator(monitor).resolve(_own_id(job), use)
        except (JobNotFound, UsageError) as error:
            refused[job] = str(error)
    changed = len(named) - len(refused)
    left = [job.as_json() | {"reason": reason} for job, reason in refused.items()]
    answer(as_json, f"Resolved {counted(changed, 'job')}.", {"changed": changed, "unchanged": left})
    if refused:
        show(map(line, refused.values()), stderr=True)
        sys.exit(1)


COMMANDS = [signal_job, resolve]
