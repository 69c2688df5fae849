"""Which jobs a change would apply to, so that a person agrees to exactly those.

A time or a highest id cannot stand for them: an older job may fail, fall due or be committed
after the count. So the count keeps every id.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from skiplock.model.record import ENDED
from skiplock.monitor.query import Matching
from skiplock.store.bulk import Action
from skiplock.store.queries import filters, preview
from skiplock.store.queries.filters import JobQuery
from skiplock.store.queries.idlist import IdList
from skiplock.store.source import Source


class Count(NamedTuple):
    # By the name of their source, which is None for Skiplock's own tables.
    ids: dict[str | None, IdList]
    # How many others are in a state for the change, and yet it would pass over them.
    unsuited: int = 0

    @property
    def total(self) -> int:
        return sum(map(len, self.ids.values()))


class IdReader:
    """Reads the ids for one of `CHANGES`, a page to a statement."""

    def __init__(self, wanted: Sequence[Matching], change: str, to: str | None = None) -> None:
        self._unsuited = 0
        self._parts: dict[str | None, list[tuple[Matching, Source, Action]]] = defaultdict(list)
        self._is_redrive = change == "redrive"
        for matching in wanted:
            action = matching.action(change, to)
            for place, source in matching.places().items():
                self._parts[place].append((matching, source, action(source)))

    def count(self) -> Count:
        self._unsuited = 0
        ids = {}
        for place, [(matching, source, _), *_] in self._parts.items():
            # Or the count of a queue that grows quickly might never end.
            last = matching.client.run(source.viewed(filters.last_id))
            ids[place] = IdList(self.between(place, 0, last))
        return Count(ids, self._unsuited)

    def between(self, place: str | None, after: int, last: int) -> Iterator[int]:
        """The ids beyond `after` and up to `last`, rising."""
        streams = []
        for matching, source, action in self._parts.get(place, ()):
            wanted = matching.filter
            if self._is_redrive:
                wanted = replace(wanted, dead_letters=True)
            states = wanted.states & action.states
            # Each table by itself, or one with few matches would be read again for every page.
            for some in filter(None, (states - ENDED, states & ENDED)):
                query = replace(wanted, states=some)
                streams.append(self._read(matching, source, query, action, after, last))
        # A job that ends meanwhile may be seen in both tables.
        return (job_id for job_id, _ in groupby(heapq.merge(*streams)))

    def _read(
        self,
        matching: Matching,
        source: Source,
        wanted: JobQuery,
        action: Action,
        after: int,
        last: int,
    ) -> Iterator[int]:
        while after < last:
            found = matching.client.run(source.viewed(preview.page), wanted, action, after)
            self._unsuited += found.unsuited
            yield from (job_id for job_id in found.ids if job_id <= last)
            after = found.resume or last
