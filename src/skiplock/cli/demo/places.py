"""Where the demo writes: never in the folder that it reads, and never over an existing file."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from skiplock import Skiplock
from skiplock.cli.terminal import Mistake


@contextmanager
def output_folder(chosen: Path | None, source: Path) -> Iterator[Path]:
    if chosen is None:
        with _temporary_folder(source) as folder:
            yield Path(folder)
        return
    _refuse_inside(source, chosen, "--output")
    try:
        chosen.mkdir(0o700, parents=True, exist_ok=True)  # The originals may be private.
        if any(chosen.iterdir()):
            raise Mistake(f"--output must be a new or empty folder, and {chosen} is not empty.")
    except OSError as error:
        raise Mistake(f"Cannot use {chosen} for --output: {error.strerror}.") from None
    yield chosen


@contextmanager
def throwaway_app(url: str | None, source: Path) -> Iterator[Skiplock]:
    """An app with tables of its own, which are dropped afterwards."""
    with ExitStack() as stack:
        if url is None:
            url = f"sqlite:///{quote(stack.enter_context(_temporary_folder(source)))}/jobs.db"
        jobs = Skiplock(url, schema=f"skiplock_demo_{secrets.token_hex(4)}")
        if jobs.url.startswith("sqlite:///"):
            file = os.path.realpath(unquote(jobs.url.removeprefix("sqlite:///")))
            _refuse_inside(source, Path(file), "The database")
            if not os.path.exists(file):
                stack.callback(_remove_database, file)
        stack.callback(jobs.destroy)
        jobs.migrate()
        yield jobs


def _remove_database(file: str) -> None:
    for path in filter(os.path.exists, (file, f"{file}-wal", f"{file}-shm")):
        os.unlink(path)


def _temporary_folder(source: Path) -> tempfile.TemporaryDirectory[str]:
    # Not gettempdir(), which tries each place by writing to it.
    for place in filter(None, (*map(os.environ.get, ("TMPDIR", "TEMP")), "/tmp", "/var/tmp")):
        if os.access(place, os.W_OK) and not Path(place).resolve().is_relative_to(source):
            return tempfile.TemporaryDirectory(prefix="skiplock-demo-", dir=os.path.abspath(place))
    raise Mistake(f"There is no place for temporary files outside {source}. Set TMPDIR to one.")


def _refuse_inside(source: Path, path: Path, what: str) -> None:
    if path.is_relative_to(source):
        raise Mistake(f"{what} must be outside {source}, which the demo only reads.")
