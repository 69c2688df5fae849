"""Watches Python files for changes, for `--reload`."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from skiplock.cli.loading import split_target
from skiplock.cli.terminal import Mistake
from skiplock.errors import MissingExtra


def watch_sources(app: str) -> Iterator[list[str]]:
    """Start watching. Each item comes promptly, and lists the files changed since the last item."""
    try:
        import watchfiles
    except ImportError:
        raise MissingExtra("--reload", "reload") from None

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    is_source = watchfiles.PythonFilter()
    # Filtered here, or writes to an SQLite file would keep the generator from ever yielding.
    batches = watchfiles.watch(
        *_folders(app),
        watch_filter=None,
        debounce=300,
        rust_timeout=1,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    try:
        next(batches)  # Before any worker reads a file, so that no save is missed.
    except (OSError, RuntimeError) as error:
        raise Mistake(f"Cannot watch for changes: {error}") from None
    return (
        sorted({os.path.relpath(path) for change, path in batch if is_source(change, path)})
        for batch in batches
    )


def _folders(app: str) -> list[Path]:
    """Return the current folder, and the app's folder if the app is a file outside it."""
    here, file = Path.cwd(), Path(split_target(app)[0]).resolve()
    return [here, file.parent] if file.is_file() and not file.is_relative_to(here) else [here]
