"""`skiplock workers`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict

import click
from rich.text import Text

from skiplock import WorkerStatus
from skiplock.cli.admin import words
from skiplock.cli.admin.arguments import JobId
from skiplock.cli.admin.output import (
    ListingGroup,
    answer,
    json_option,
    line,
    remark,
    show,
    show_json_array,
)
from skiplock.cli.admin.table import Column, optional_number, show_table
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.words import counted, listed, span
from skiplock.store.workers import WorkerCommand


def columns(now: float, external_queues: Collection[str]) -> list[Column[WorkerStatus]]:
    def longest(worker: WorkerStatus) -> str | None:
        if not (job := max(worker.jobs, key=lambda job: job.seconds, default=None)):
            return None
        return f"{JobId.in_queue(job.id, job.queue, external_queues)} for {span(job.seconds)}"

    def count(title: str, outcome: str, style: str = "") -> Column[WorkerStatus]:
        return optional_number(title, lambda w: words.figure(w.counts.get(outcome, 0), style))

    return [
        Column("WORKER", lambda w: w.name, least=16, keep_end=True),
        Column("STATE", lambda w: _state(w, now)),
        Column("SLOTS", lambda w: f"{w.running}/{w.concurrency}", right=True),
        Column("UP", lambda w: span(max(1, round(now - w.started_at.timestamp()))), right=True),
        count("DONE", "completed"),
        count("FAILED", "failed", "red"),
        Column("LONGEST JOB", longest),
        Column("QUEUES", lambda w: ", ".join(w.queues), least=20, otherwise="under"),
    ]


def _state(worker: WorkerStatus, now: float) -> Text:
    if now - worker.seen_at.timestamp() > worker.lease / 2:
        return Text("silent", "red")
    if worker.stopping or worker.paused:
        return words.state("stopping" if worker.stopping else "paused")
    if worker.overdue:
        return Text(f"{worker.overdue:,} overdue", "red")
    return words.state("running" if worker.running else "idle")


def _overdue(found: Sequence[WorkerStatus], external_queues: Collection[str]) -> Iterator[Text]:
    for worker in found:
        jobs = [job for job in worker.jobs if job.overdue]
        if ids := [str(JobId.in_queue(job.id, job.queue, external_queues)) for job in jobs]:
            text = f"{counted(worker.overdue, 'overdue job')}, running past the timeout"
            yield line(f"{worker.name}: ", "red") + line(f"{text}: {listed(ids)}.")


@click.group(cls=ListingGroup)
def workers() -> None:
    """List, pause, resume and stop workers. By default, `list`."""


@workers.command("list")
@json_option
@with_monitor
def list_workers(monitor: Monitor, as_json: bool) -> None:
    """List the workers that are alive, as of their last heartbeats."""
    found = monitor.workers()
    if as_json:
        # Many readers of JSON would round an id of 63 bits.
        show_json_array(asdict(each) | {"id": str(each.id)} for each in found)
    elif found:
        external_queues = monitor.external_queues()
        show_table(columns(monitor.now(), external_queues), found)
        if overdue := list(_overdue(found, external_queues)):
            show([Text(), *overdue])
    else:
        remark("No worker is running.")


def _add_command(name: WorkerCommand, help: str) -> None:
    @workers.command(name, help=f"{help}\n\nName each worker as `list` does, or by its id.")
    @click.argument("names", metavar="[WORKER]...", nargs=-1)
    @click.option("--all", "every", is_flag=True, help="Every worker that is running now.")
    @json_option
    @with_monitor
    def command(monitor: Monitor, names: Sequence[str], every: bool, as_json: bool) -> None:
        if bool(names) == every:
            raise click.UsageError("Name one or more workers, or give --all.")
        report, asked = as_operator(monitor).command_workers(names or None, name)
        answer(as_json, report, {"workers": [{"id": str(e.id), "name": e.name} for e in asked]})


_add_command("pause", "Have workers start no more jobs, until `resume` or their restart.")
_add_command("resume", "Let paused workers start jobs again.")
_add_command("stop", "Stop workers as SIGTERM does. A supervisor then starts new ones.")
