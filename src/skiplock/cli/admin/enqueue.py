"""`skiplock enqueue`."""

import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from tempfile import TemporaryFile
from typing import IO, Any

import click

from skiplock import InvalidPayload, Sink, SinkError, SkiplockError
from skiplock.cli.admin import arguments
from skiplock.cli.admin.arguments import JobId
from skiplock.cli.admin.output import answer, json_option, line, progress, show
from skiplock.cli.admin.rows import BadRows, checked, malformed, read_rows
from skiplock.cli.connecting import as_operator, with_monitor
from skiplock.cli.terminal import Mistake
from skiplock.monitor import Monitor, Operator
from skiplock.monitor.making import Maker
from skiplock.monitor.words import counted

BATCH = 5_000

_IS_DATA = re.compile(r"""\s*[\[{"']|(-?[0-9.]+|true|false|null)$""")


@click.command()
@click.argument("task", required=False)
@click.argument("data", metavar="[JSON]", required=False)
@click.option(
    "-f", "--file", type=click.File("rb"), help="A job for each line of JSON. - is standard input."
)
@click.option(
    "-q", "--queue", type=arguments.some_text, metavar="NAME", help="By default, the task's own."
)
@click.option("--delay", type=arguments.duration, help="Run after this long, such as 90s or 2h.")
@click.option("--at", type=arguments.instant, metavar="TIME", help="Such as 2030-01-31T08:00Z.")
@click.option("--priority", type=int, metavar="N", help="Higher runs first.")
@click.option("--group", metavar="KEY", help="The group, for the queue's limits and order.")
@click.option("--unique", is_flag=True, help="Add no job while one has the same arguments.")
@click.option("--unique-key", metavar="KEY", help="Add no job while one has this key.")
@click.option("--expires", type=arguments.duration, help="Fail if not started this long after due.")
@click.option("--timeout", type=arguments.duration, help="The longest that an attempt may run.")
@click.option(
    "--header", type=arguments.header, multiple=True, metavar="NAME=VALUE", help="May be repeated."
)
@click.option(
    "--from-line", type=click.IntRange(1), metavar="N", help="Skip the file's earlier lines."
)
@click.option("--dry-run", is_flag=True, help="Check everything, and enqueue nothing.")
@json_option
@with_monitor
def enqueue(
    monitor: Monitor,
    task: str | None,
    data: str | None,
    file: IO[bytes] | None,
    queue: str | None,
    from_line: int | None,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Enqueue one job, or one for each line of a file.

    JSON is an object of TASK's arguments or, with no task, the data for the handler of --queue.
    All of a file is checked before any of it is enqueued.

    \b
      skiplock enqueue send_receipt '{"order": 7}' --delay 5m
      skiplock enqueue --queue events '{"kind": "ping"}'
      skiplock enqueue send_receipt --file orders.jsonl
    """
    if task and data is None and _IS_DATA.match(task):
        task, data = None, task
    if problem := _misuse(task, data, file, queue, from_line, given):
        raise click.UsageError(problem)
    make = monitor.maker(task or None, queue, **_job_options(**given))
    if file:
        _enqueue_file(as_operator(monitor), make, file, from_line or 1, dry_run, as_json)
    else:
        _enqueue_one(as_operator(monitor), make, "{}" if data is None else data, dry_run, as_json)


def _misuse(
    task: str | None,
    data: str | None,
    file: IO[bytes] | None,
    queue: str | None,
    from_line: int | None,
    given: dict[str, Any],
) -> str | None:
    if task == "" or not (task or queue):
        return "Name a task, or with --queue the queue of a handler."
    if given["delay"] is not None and given["at"]:
        return "Give --delay or --at, not both."
    if file and data is not None:
        return "Give JSON or --file, not both."
    if file and given["unique_key"] is not None:
        return "One --unique-key would make every line a duplicate of the first. Use --unique."
    if not file and from_line:
        return "--from-line goes with --file."
    if not file and data is None and (not task or _input_is_piped()):
        return "Give the job's JSON ('{}' for no arguments), or --file - to read standard input."
    return None


def _input_is_piped() -> bool:
    """With piped input, the user probably does not want one job with no arguments."""
    with suppress(OSError, AttributeError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def _job_options(
    unique: bool, unique_key: str | None, header: tuple[tuple[str, str], ...], **plain: Any
) -> dict[str, Any]:
    plain["unique"] = (unique or None) if unique_key is None else unique_key
    plain["headers"] = dict(header) or None
    return {option: value for option, value in plain.items() if value is not None}


def _enqueue_one(operator: Operator, make: Maker, data: str, dry_run: bool, as_json: bool) -> None:
    try:
        call = make(data)
    except InvalidPayload as error:
        if not malformed(data):
            raise
        raise Mistake(f"""{error}. Expected JSON, quoted for the shell: '{{"id": 7}}'.""") from None
    if dry_run:
        answer(as_json, f"It would go to {make.queue}.", {"queue": make.queue, "checked": 1})
        return
    words, handle = operator.enqueue(make, call)
    job = JobId(handle.id, make.source)
    answer(as_json, words, job.as_json() | {"queue": make.queue, "created": handle.created})


def _enqueue_file(
    operator: Operator, make: Maker, file: IO[bytes], first: int, dry_run: bool, as_json: bool
) -> None:
    # A copy ensures that we enqueue what was checked, even from a pipe or a file that changes.
    with TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:
        total = _check(make, file, first, spool)
        outcome = {"queue": make.queue, "checked": total}
        if dry_run:
            answer(as_json, f"{counted(total, 'job')} would go to {make.queue}.", outcome)
            return
        sink = operator.monitor.jobs.sink(batch_size=BATCH)
        with operator.recording(
            f"enqueue a file of {counted(total, 'job')} in {make.queue}"
        ) as entry:
            error = _push_all(sink, make, spool, total)
            written, duplicates, unconfirmed = sink._counts()
            words = f"Enqueued {counted(written - duplicates, 'job')} in {make.queue}."
            words += f" Left out {counted(duplicates, 'duplicate')}." * bool(duplicates)
            entry.outcome = words
        next_line = uncertain_to = None
        if written < total:
            next_line = _line_number(spool, written) + 1 if written else first
            uncertain_to = _line_number(spool, written + unconfirmed) if unconfirmed else None
    outcome |= {"enqueued": written - duplicates, "duplicates": duplicates}
    answer(as_json, words, outcome | {"next_line": next_line, "uncertain_to": uncertain_to})
    if next_line:
        advice = _how_to_resume(written, next_line, uncertain_to)
        show(map(line, [f"Error: {error}", *advice]), stderr=True)
        sys.exit(1)


def _check(make: Maker, file: IO[bytes], first: int, spool: IO[str]) -> int:
    """Copy the numbered rows to the spool, and return how many there are."""
    count = 0

    def share() -> float | None:
        with suppress(OSError, ValueError, ZeroDivisionError):
            return os.lseek(file.fileno(), 0, os.SEEK_CUR) / os.fstat(file.fileno()).st_size
        return None

    try:
        with progress("Checking", lambda: count, share):
            for number, row in checked(read_rows(file), make, first):
                spool.write(f"{number} {row}\n")
                count += 1
        spool.seek(0)
    except BadRows as bad:
        *others, last = bad.args
        show((line(f"Error: {each}") for each in others), stderr=True)
        raise Mistake(f"{last.removesuffix('.')}. Nothing was enqueued.") from None
    except (OSError, KeyboardInterrupt) as error:
        raise Mistake(f"{str(error) or 'Interrupted'}. Nothing was enqueued.") from None
    return count


def _push_all(sink: Sink, make: Maker, spool: IO[str], total: int) -> str | None:
    """Enqueue the spool's rows in order. If something stops that, return its message."""
    try:
        with progress("Enqueuing", lambda: sink.written, lambda: sink.written / (total or 1)), sink:
            try:
                sink.push_all(make(row.partition(" ")[2]) for row in spool)
                sink.flush()
            except KeyboardInterrupt as interrupt:
                # Leaving the block then waits only for the write in progress. If a second Ctrl-C
                # ends that wait, just one transaction is in doubt.
                sink._stop(interrupt)
    except (SkiplockError, KeyboardInterrupt) as error:
        return str(error.__cause__ if isinstance(error, SinkError) else error) or "Interrupted."
    return None


def _line_number(spool: IO[str], row: int) -> int:
    """Return the line of the input file that a row of the spool came from. Both count from 1."""
    spool.seek(0)
    return int(next(islice(spool, row - 1, None)).partition(" ")[0])


def _how_to_resume(written: int, start: int, doubt: int | None) -> Iterator[str]:
    if written:
        yield f"Everything up to line {start - 1} is enqueued."
    if doubt:
        yield f"Lines {start} to {doubt} got no answer: either all are enqueued, or none is."
        yield f"If `skiplock jobs list` has them, run this again with --from-line {doubt + 1}."
    yield f"{'If not' if doubt else 'To go on'}, run this again with --from-line {start}."
