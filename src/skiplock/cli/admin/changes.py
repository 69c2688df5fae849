"""`skiplock jobs retry`, `cancel`, `delete`, `redrive` and `run-now`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import click

from skiplock import JobNotFound, SkiplockError
from skiplock.cli.admin.arguments import JobId, job_id, some_text
from skiplock.cli.admin.filters import with_query
from skiplock.cli.admin.output import answer, json_option, line, progress, remark, show
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.cli.terminal import Mistake
from skiplock.monitor import Monitor, Query, refusals
from skiplock.monitor.counting import IdReader
from skiplock.monitor.query import CHANGES, Matching
from skiplock.monitor.words import counted, listed

ADD_FORCE = "add --force"
force_option = click.option(
    "--force", is_flag=True, help="Even if a workflow's clean-up step has run after the failure."
)
_UNDONE = (
    "A job is also left after its on_failure calls have run, or without --force after its "
    "workflow's clean-up step has."
)


class ChangeCommand(NamedTuple):
    # The command's name, and its key in `CHANGES`.
    name: str
    help: str
    # Which jobs the command applies to.
    rule: str
    # Why the command may skip a job that is in the right state.
    exception: str = ""


_CHANGES = [
    ChangeCommand(
        "retry",
        "Make failed jobs ready again, or cancelled ones by id or with --state cancelled.",
        "Only a failed or cancelled job can be retried, and a cancelled one only by its id or with "
        "--state cancelled. `run-now` starts a scheduled one now.",
        "A job that has a dead letter comes back by `redrive`, and a skipped step with its cause.",
    ),
    ChangeCommand(
        "cancel",
        "End jobs that wait, and interrupt those that run.",
        "Only a job that waits or runs can be cancelled.",
    ),
    ChangeCommand(
        "delete",
        "Delete jobs that wait or have ended, for good.",
        "A running job cannot be deleted. Cancel it first.",
        "A step is kept while its workflow may need its result.",
    ),
    ChangeCommand(
        "redrive",
        "Send dead letters back to the queues that they failed in.",
        "Only a waiting dead letter can be redriven. `list --dead-letters` finds them.",
        "It is not a dead letter. `list --dead-letters` finds those.",
    ),
    ChangeCommand(
        "run_now",
        "Make scheduled jobs, such as retries, due now.",
        "Only a scheduled job can be brought forward.",
    ),
]


def _why_unchanged(
    monitor: Monitor, change: ChangeCommand, job: JobId, query: Query, force: bool
) -> str:
    try:
        status = monitor.job(*job, most_records=0)
    except JobNotFound as error:
        return str(error)
    state = status.job.state
    if not (matching := monitor.where(query)).count():
        return f"Job {job} does not match the filter."
    if state not in CHANGES[change.name].states:
        return f"Job {job} is {state}. {change.rule}"
    if refusal := matching.refused(change.name, force=force).get(job.id):
        return f"Job {job} is left {state}. {refusals.reworded(refusal, ADD_FORCE)}"
    if change.name == "retry" and status.job.dead_letter and not status.letter:
        return f"Job {job} cannot run again, since its dead letter was deleted or handled."
    if IdReader([matching], change.name, force=force).count().unsuited:
        return f"Job {job} is {state}. {change.exception}"
    return f"Job {job} is {state}. It changed meanwhile."


def _confirm(change: ChangeCommand, count: int) -> None:
    question = f"{change.name} {counted(count, 'job')}"
    if not (sys.stdin and sys.stdin.isatty()):
        raise Mistake(f"This would {question}, and there is no terminal to ask on. Add --yes.")
    if not click.confirm(f"{question.capitalize()}?", err=True):
        raise Mistake("Nothing was changed.")


def _command(change: ChangeCommand) -> click.Command:
    @click.command(
        change.name.replace("_", "-"), help=f"{change.help}\n\nName them by id, or by filters."
    )
    @click.argument("ids", metavar="[ID]...", type=job_id, nargs=-1)
    @click.option("--all", "every", is_flag=True, help="Every job that this applies to.")
    @click.option("-y", "--yes", is_flag=True, help="Ask for no confirmation.")
    @json_option
    @with_monitor
    @with_query
    def command(
        monitor: Monitor,
        query: Query,
        ids: Sequence[JobId],
        every: bool,
        yes: bool,
        as_json: bool,
        to: str | None = None,
        force: bool = False,
    ) -> None:
        if every and ids:
            raise click.UsageError("Give ids or --all, not both.")
        if not (ids or every or query != Query()):
            raise click.UsageError(
                f"Say which jobs to {change.name.replace('_', ' ')}: ids, a filter, or --all."
            )
        asks = not yes and (change.name == "delete" or (change.name == "cancel" and not ids))
        named = {job: replace(query, ids=(job.id,), source=job.source) for job in ids}
        wanted = [monitor.where(each) for each in named.values() or [query]]
        count = IdReader(wanted, change.name, to, force=force).count()
        if (total := count.total) and asks:
            _confirm(change, total)
        verb = CHANGES[change.name]
        started: list[Matching] = []
        refused: dict[JobId, str] = {}

        def apply(query: Query) -> int:
            started.append(matching := monitor.where(query))
            return matching.change(change.name, count.ids, to, force=force)

        def changed() -> int:
            return sum(each.changed for each in started)

        which = listed(list(map(str, ids)), 20) or query
        try:
            with (
                as_operator(monitor).changing(
                    change.name, f"{which}{f'; to {to}' if to else ''}", started
                ),
                progress(verb.doing, changed, lambda: changed() / (total or 1)),
            ):
                # One id at a time, to know which jobs were left unchanged and why.
                for job, its_query in named.items():
                    if not apply(its_query):
                        refused[job] = _why_unchanged(monitor, change, job, its_query, force)
                if total and not ids:
                    apply(query)
        except (SkiplockError, KeyboardInterrupt) as error:
            why = refusals.reworded(error, ADD_FORCE) or "Interrupted."
            raise Mistake(verb.summary(started, why)) from None
        left = [job.as_json() | {"reason": reason} for job, reason in refused.items()]
        asked = {"asked_to_stop": sum(each.running for each in started)}
        outcome = {"changed": changed(), "unchanged": left} | (
            asked if change.name == "cancel" else {}
        )
        answer(as_json, verb.summary(started), outcome)
        if refused:
            show(map(line, refused.values()), stderr=True)
            sys.exit(1)
        if count.unsuited:
            undone = f" {_UNDONE}" * (change.name in refusals.REVIVING)
            remark(f"Skipped {counted(count.unsuited, 'job')}. {change.exception}{undone}")
        elif not total:
            is_any = every or wanted[0].count()
            remark(change.rule if is_any else "No job matches.")
        if changed() < total:
            remark(f"Skipped {counted(total - changed(), 'job')} that changed meanwhile.")

    if change.name == "redrive":
        help = "Send them to this queue instead."
        click.option("--to", type=some_text, metavar="QUEUE", help=help)(command)
    if change.name in refusals.REVIVING:
        force_option(command)
    return command


COMMANDS = [_command(change) for change in _CHANGES]
