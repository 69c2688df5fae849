"""Chooses the files that the demo works on."""

import os
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

SAMPLE = 300


@dataclass
class FileListing:
    """Paths are relative to the folder."""

    files: list[Path] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)
    skipped: int = 0


def list_folder(folder: Path) -> FileListing:
    """Regular files only: a link may lead anywhere, and a FIFO or a device may never end."""
    listing, pending = FileListing(), [Path()]
    while pending:
        within = pending.pop()
        try:
            with os.scandir(folder / within) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(within / entry.name)
                    elif entry.is_file(follow_symlinks=False):
                        listing.files.append(within / entry.name)
                    else:
                        listing.skipped += 1
        except OSError as error:
            listing.unreadable[within] = error.strerror or str(error)
    listing.files.sort()
    return listing


def list_sample(library: Path) -> FileListing:
    modules = chain(sorted(library.glob("*.py")), sorted(library.glob("*/*.py")))
    files = (path.relative_to(library) for path in modules if path.is_file())
    return FileListing(list(islice(files, SAMPLE)))
