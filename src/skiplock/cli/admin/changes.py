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
from skiplock.cli.connecting import with_monitor
from skiplock.cli.terminal import Mistake
from skiplock.monitor import Monitor, Query
from skiplock.monitor.counting import Count, IdReader
from skiplock.monitor.query import CHANGES, Matching
from skiplock.monitor.words import counted


class ChangeCommand(NamedTuple):
    # That of the command, and its key in `CHANGES`.
    name: str
    help: str
    # Which jobs it is for.
    rule: str
    # Why it may pass over a job that is in the right state.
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


class _Run:
    """One use of a command, which can say at any moment how much it has changed."""

    def __init__(
        self, monitor: Monitor, change: ChangeCommand, count: Count, to: str | None
    ) -> None:
        self._monitor, self._change, self._count, self._to = monitor, change, count, to
        self._current: Matching | None = None
        self._earlier = 0
        self.refused: list[tuple[JobId, str]] = []

    @property
    def changed(self) -> int:
        return self._earlier + (0 if self._current is None else self._current.changed)

    def on_all(self, query: Query) -> int:
        self._earlier, self._current = self.changed, self._monitor.where(query)
        return self._current.change(self._change.name, self._count.ids, self._to)

    def on_each(self, queries: dict[JobId, Query]) -> None:
        """One at a time, to know which were left and why."""
        for job, query in queries.items():
            if not self.on_all(query):
                self.refused.append((job, self._why_not(job, query)))

    def _why_not(self, job: JobId, query: Query) -> str:
        try:
            state = self._monitor.job(*job).job.state
        except JobNotFound as error:
            return str(error)
        if not (matching := self._monitor.where(query)).count():
            return f"Job {job} does not match the filter."
        if state not in CHANGES[self._change.name].states:
            return f"Job {job} is {state}. {self._change.rule}"
        if IdReader([matching], self._change.name).count().unsuited:
            return f"Job {job} is {state}. {self._change.exception}"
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
        count = IdReader(wanted, change.name, to).count()
        if (total := count.total) and asks:
            _confirm(change, total)
        run, verb = _Run(monitor, change, count, to), CHANGES[change.name]
        try:
            with progress(verb.doing, lambda: run.changed, lambda: run.changed / (total or 1)):
                if ids:
                    run.on_each(named)
                elif total:
                    run.on_all(query)
        except (SkiplockError, KeyboardInterrupt) as error:
            why = str(error) or "Interrupted."
            raise Mistake(verb.told(run.changed, why) if run.changed else why) from None
        left = [job.as_json() | {"reason": reason} for job, reason in run.refused]
        answer(as_json, verb.told(run.changed), {"changed": run.changed, "unchanged": left})
        if run.refused:
            show((line(reason) for _, reason in run.refused), stderr=True)
            sys.exit(1)
        if count.unsuited:
            remark(f"Passed over {counted(count.unsuited, 'job')}. {change.exception}")
        elif not total:
            remark(change.rule)
        if run.changed < total:
            remark(f"Passed over {counted(total - run.changed, 'job')} that changed meanwhile.")

    if change.name == "redrive":
        help = "Send them to this queue instead."
        click.option("--to", type=some_text, metavar="QUEUE", help=help)(command)
    return command


COMMANDS = [_command(change) for change in _CHANGES]
