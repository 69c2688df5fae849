"""An example application: compress files in parallel, then check that each one unpacks intact."""

import gzip
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from io import BufferedIOBase
from pathlib import Path
from typing import Any, TypeVar

from skiplock import Fail, Handle, JobFailed, Retry, Router, Skiplock, current_job

R = TypeVar("R")

# A router declares tasks without knowing the database. Its options are their defaults.
router = Router(queue="archive", retry=Retry(attempts=3, delay=0.2), timeout=timedelta(hours=6))


@dataclass(frozen=True)
class Archive:
    """Arguments and results are stored by their annotations, so this comes back as an Archive."""

    path: bytes  # A file's name need not be valid text.
    sha256: str
    bytes_in: int
    bytes_out: int


@router.task  # A plain def runs on a thread, so it may block.
def compress(source: bytes, target: bytes) -> Archive:
    digest, size = hashlib.sha256(), 0
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(source, "rb") as original, open(target, "xb") as file:
            try:
                with gzip.GzipFile("", "wb", 6, file) as packed:
                    for chunk in chunks(original):
                        digest.update(chunk)
                        size += packed.write(chunk)
            except BaseException:
                os.unlink(target)
                raise
    except OSError as error:
        # Any other exception is retried. Fail says that another attempt would not help.
        raise Fail(error.strerror) from error
    return Archive(target, digest.hexdigest(), size, os.path.getsize(target))


@router.task
def verify(archive: Archive, flaky: bool = False) -> Archive:
    if flaky and current_job().attempt == 1:
        raise ConnectionError("a simulated outage, to show a retry")
    digest = hashlib.sha256()
    with gzip.open(archive.path) as unpacked:
        for chunk in chunks(unpacked):
            digest.update(chunk)
    if digest.hexdigest() != archive.sha256:
        raise Fail("The compressed copy differs from the original")
    return archive


def chunks(file: BufferedIOBase) -> Iterator[bytes]:
    while chunk := file.read(256 * 1024):
        # Nothing can interrupt a thread, so a long job looks for a cancel, timeout or shutdown.
        if current_job().cancelled:
            raise RuntimeError("The job was told to stop")
        yield chunk


@dataclass
class Summary:
    archives: list[Archive] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)
    retries: int = 0


# Shows progress through the files of one step, as they are iterated over.
Track = Callable[[Iterable[Any], int, str], Iterable[Any]]


def archive_files(
    jobs: Skiplock, names: list[Path], source: Path, output: Path, track: Track
) -> Summary:
    """Compress each `source/name` to `output/name.gz`."""
    jobs.include(router)
    summary = Summary()

    def results(step: str, files: Iterable[Path], handles: list[Handle[R]]) -> dict[Path, R]:
        done = {}
        for name, handle in track(zip(files, handles, strict=True), len(handles), step):
            try:
                done[name] = handle.result()  # Waits for the job to end, through any retries.
            except JobFailed as failure:
                summary.failures[name] = failure.job.errors[-1].message
        return done

    # This worker runs in the background. In production it is a process: `skiplock worker`.
    with jobs.worker(concurrency=8, grace=0) as worker:
        # prepare() makes a call, and enqueue_many() stores all of them in one transaction.
        handles = jobs.enqueue_many(
            compress.prepare(bytes(source / name), bytes(output / name) + b".gz") for name in names
        )
        archives = results("Compressing", names, handles)

        handles = jobs.enqueue_many(
            verify.prepare(archive, flaky=number % 10 == 0)
            for number, archive in enumerate(archives.values())
        )
        summary.archives += results("Verifying", archives, handles).values()
    summary.retries = worker.counts["retried"]
    return summary
