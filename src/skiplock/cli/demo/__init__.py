"""`skiplock demo`. The application that it runs is in archiver.py."""

import logging
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path
from time import monotonic

import click

from skiplock.cli.board import require_extra
from skiplock.cli.demo.archiver import archive_files
from skiplock.cli.demo.listing import list_folder, list_sample
from skiplock.cli.demo.places import output_folder, throwaway_app
from skiplock.cli.interrupts import interruptible


@click.command()
@click.argument(
    "folder",
    required=False,
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
)
@click.option("--url", metavar="URL", help="Use this database instead of a temporary SQLite file.")
@click.option(
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the compressed files in this new or empty folder.",
)
@click.option("--board", is_flag=True, help="Instead, run a made-up shop and serve its board.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The board's port.")
def demo(folder: Path | None, url: str | None, output: Path | None, board: bool, port: int) -> None:
    """Compress and verify a folder's files, as jobs.

    FOLDER is only read. By default, it is a sample of Python's standard library.
    """
    from skiplock.cli.demo import display, showroom  # rich is slow to import.

    # The summary reports the retries and failures, which would otherwise be logged.
    logging.getLogger("skiplock").addHandler(logging.NullHandler())
    click.get_current_context().with_resource(interruptible())
    source = folder or Path(sysconfig.get_path("stdlib")).resolve()
    if board and (folder or output):
        raise click.UsageError("--board has jobs of its own, so it takes no FOLDER or --output.")
    if board:
        require_extra()
        with throwaway_app(url, source) as jobs:
            showroom.show(jobs, port)
        return
    with ExitStack() as stack:
        target = stack.enter_context(output_folder(output, source))
        jobs = stack.enter_context(throwaway_app(url, source))
        listing = list_folder(source) if folder else list_sample(source)
        display.introduce(source, jobs.url)
        began = monotonic()
        with display.progress_bars() as track:
            summary = archive_files(jobs, listing.files, source, target, track)
        took = monotonic() - began
    summary.failures |= listing.unreadable
    display.sum_up(summary, listing.skipped, took, output)
    sys.exit(1 if summary.failures else 0)
