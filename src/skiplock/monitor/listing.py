"""Lists jobs from several sources a page at a time, and groups failures by error."""

import heapq
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from skiplock.client.client import Client
from skiplock.db.connection import Operation
from skiplock.errors import DatabaseBusy, SchemaError
from skiplock.model import validation
from skiplock.model.job import AttemptError
from skiplock.model.record import ENDED, Record
from skiplock.monitor.durable import parked
from skiplock.monitor.query import Matching
from skiplock.monitor.shown import Censor, Shown
from skiplock.store import progress, records
from skiplock.store.queries import failures, pagination
from skiplock.store.queries.pagination import Found
from skiplock.store.source import STORE, Source

# A list does not read payloads of more than this many bytes.
LARGEST_LISTED = 4_000
MOST_GROUPS = 100

# A job, and the name of its source.
_Listed = tuple[Record, str | None]


@dataclass(frozen=True, slots=True)
class Listing:
    jobs: list[Shown]
    # Where the next page begins. A page may be short, or empty, and still have a cursor.
    cursor: str | None
    # Whether these jobs are the front of a longer queue. To see the rest, list the newest first.
    goes_on: bool = False


def page(
    matching: Matching, cursor: str | None, count: int, seconds: float, newest: bool
) -> Listing:
    client, wanted, sources = matching.client, matching.filter, matching.places()

    def find(name: str | None, read: Operation[..., Found], *args: object) -> Found:
        return client.run(sources[name].viewed(read), wanted, *args, sources[name] is STORE)

    def shown(taken: list[_Listed]) -> list[Shown]:
        begun = [
            job.id
            for job, name in taken
            if job.claim and job.state in ("scheduled", "blocked") and not name
        ]
        asleep = client.run(parked.among, begun) if begun else ()
        return [
            replace(each, is_parked=True) if job.id in asleep and not name else each
            for job, name in taken
            if job.state in wanted.states
            for each in [matching.censor.show(job, name)]
        ]

    named = wanted.ids is not None or wanted.workflow
    if len(wanted.states) == 1 and not (wanted.states & ENDED or newest or named or cursor):
        share = seconds / len(sources) / 2
        ends = {name: find(name, pagination.next_up, count, share) for name in sources}
        taken, unread = _merged(client, sources, ends, count, newest=False)
        goes_on = bool(unread) or any(end.resume is not None for end in ends.values())
        if len(taken) == count or not goes_on:
            return Listing(shown(taken), None, goes_on)
        seconds /= 2  # Few of the next jobs to run match, so search all jobs.

    starts = dict.fromkeys(sources, 0) if cursor is None else _positions(cursor, sources)
    ends = {
        name: find(name, pagination.newest, at, count, seconds / len(starts))
        for name, at in starts.items()
    }
    taken, unread = _merged(client, sources, ends, count, newest=True)
    starts |= {name: record.id for record, name in taken}
    resumes = {name: starts[name] if name in unread else end.resume for name, end in ends.items()}
    onward = ",".join(f"{name or ''}:{at}" for name, at in resumes.items() if at is not None)
    return Listing(shown(taken), onward or None)


def _merged(
    client: Client,
    sources: Mapping[str | None, Source],
    ends: Mapping[str | None, Found],
    count: int,
    *,
    newest: bool,
) -> tuple[list[_Listed], set[str | None]]:
    """Return the first jobs across all sources, and the sources that have more."""
    streams = []
    for name, found in ends.items():
        read = _read(client, sources[name], found.ids)
        streams.append([(read[id], name) for id in found.ids if id in read])
    merged = heapq.merge(*streams, key=lambda each: each[0].created_at, reverse=newest)
    return list(islice(merged, count)), {name for _, name in merged}


def _positions(cursor: str, sources: Mapping[str | None, Source]) -> dict[str | None, int]:
    parts = [re.fullmatch("([^:]*):([0-9]{1,18})", each) for each in cursor.split(",")]
    if not all(parts):
        raise validation.refuse("the cursor", "one that an earlier page gave", cursor)
    starts = {part[1] or None: int(part[2]) for part in parts if part}
    return {name: at for name, at in starts.items() if name in sources}


def _read(client: Client, source: Source, ids: list[int]) -> dict[int, Record]:
    found = client.run(source.viewed(records.get_many), ids, LARGEST_LISTED) if ids else []
    client.run(progress.attach, source, [each for each in found if each.state == "running"])
    return {record.id: record for record in found}


@dataclass(frozen=True, slots=True)
class Failure:
    group: failures.ErrorGroup
    source: str | None
    # The last error of the group's newest job.
    error: AttemptError
    # Whether the jobs' dead letters have all been deleted or handled.
    letters_are_gone: bool = False


@dataclass(frozen=True, slots=True)
class Failures:
    """The groups that failed most recently."""

    groups: list[Failure]
    left_out: int
    # Whether only some jobs have been read so far.
    partial: bool


def grouped(client: Client, censor: Censor, queues: tuple[str, ...], most: int | None) -> Failures:
    """Group the failures of `queues`, or of every queue if `queues` is empty."""
    sources: dict[str | None, Source] = {None: STORE}
    if not most:  # An external source's archive has no index for a quick, partial read.
        sources |= client.sources.external.items()
    found = []
    for name, source in sources.items():
        with suppress(*(SchemaError, DatabaseBusy) if name else ()):
            groups = client.run(source.viewed(failures.grouped), most)
            found += [(group, name) for group in groups if not queues or group.queue in queues]
    kept = sorted(found, key=lambda each: -each[0].last_at)[:MOST_GROUPS]
    samples = {
        name: _read(client, sources[name], [group.newest for group, its in kept if its == name])
        for name in {name for _, name in kept}
    }
    shown = [
        Failure(group, name, error)
        for group, name in kept
        if (sample := samples[name].get(group.newest))
        for error in censor.show(sample).errors[-1:]
    ]
    return Failures(shown, len(found) - len(kept), bool(most))
