"""The demo's progress bars and summary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from skiplock.cli.demo import archiver
from skiplock.cli.terminal import escaped

MOST_FAILURES = 20

_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def introduce(source: Path, url: str) -> None:
    _row("Folder", _shown(source))
    _row("Database", url)
    _console.print()


@contextmanager
def progress_bars() -> Iterator[archiver.Track]:
    with Progress("{task.description}", BarColumn(), MofNCompleteColumn()) as bars:
        yield lambda files, total, step: bars.track(files, total, description=step) if total else ()


def sum_up(summary: archiver.Summary, skipped: int, took: float, output: Path | None) -> None:
    bytes_in = sum(archive.bytes_in for archive in summary.archives)
    bytes_out = sum(archive.bytes_out for archive in summary.archives)
    _console.print()
    _row("Files", f"{len(summary.archives):,} compressed and verified")
    _row("Bytes", f"{decimal(bytes_in)} in, {decimal(bytes_out)} out")
    _row("Retries", f"{summary.retries:,} (every tenth check fails once, on purpose)")
    if skipped:
        _row("Skipped", f"{skipped:,} (links and special files)")
    _row("Failures", f"{len(summary.failures):,}", "red" if summary.failures else None)
    for name, reason in sorted(summary.failures.items())[:MOST_FAILURES]:
        _row("", f"{_shown(name)}: {reason}")
    if (more := len(summary.failures) - MOST_FAILURES) > 0:
        _row("", f"and {more:,} more")
    _row("Time", f"{took:.1f} s")
    _row("Output", _shown(output) if output else "removed (--output DIR keeps it)")
    _row("Source", _shown(Path(archiver.__file__)))


def _row(label: str, text: str, style: str | None = None) -> None:
    line = escaped(text).replace("\n", r"\n").encode(_console.encoding, "backslashreplace")
    _console.print(f"{label:<10}", style="bold", end="")
    _console.print(line.decode(_console.encoding), style=style)


def _shown(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
