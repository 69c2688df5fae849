"""Finds the jobs that a change would apply to, so that the user confirms exactly those jobs.

A time or a highest id cannot identify them: an older job may fail, become due or be committed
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
from skiplock.store.durable.endings import compensated
from skiplock.store.queries import filters, preview
from skiplock.store.queries.filters import JobQuery
from skiplock.store.queries.idlist import IdList
from skiplock.store.source import STORE, Source


class Count(NamedTuple):
    # By the name of their source, which is None for Skiplock's own tables.
    ids: dict[str | None, IdList]
    # How many other jobs are in a suitable state, but would be skipped by the change.
    unsuited: int = 0

    @property
    def total(self) -> int:
        return sum(map(len, self.ids.values()))


class IdReader:
    """Reads the ids for one of `CHANGES`, one page for each statement."""

    def __init__(
        self, wanted: Sequence[Matching], change: str, to: str | None = None, *, force: bool = False
    ) -> None:
        self._unsuited = 0
        self._parts: dict[str | None, list[tuple[Matching, Source, Action]]] = defaultdict(list)
        self._change = change
        for matching in wanted:
            action = matching.action(change, to, force=force)
            for name, source in matching.places().items():
                self._parts[name].append((matching, source, action(source)))

    def count(self) -> Count:
        self._unsuited = 0
        ids = {}
        for name, [(matching, source, _), *_] in self._parts.items():
            # Without this bound, the count of a queue that grows quickly might never end.
            last = matching.client.run(source.viewed(filters.last_id))
            ids[name] = IdList(self.between(name, 0, last))
        return Count(ids, self._unsuited)

    def between(self, name: str | None, after: int, last: int) -> Iterator[int]:
        """Yield the ids after `after` and up to `last`, in ascending order."""
        streams = []
        for matching, source, action in self._parts.get(name, ()):
            wanted = matching.filter
            if self._change == "redrive":
                wanted = replace(wanted, dead_letters=True)
            states = wanted.states & action.states
            # Read each table separately, or a table with few matches is rescanned for every page.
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
            # The preview asks the action only about workflows' steps and dead letters.
            may_be_undone = self._change == "retry" and source is STORE
            undone = matching.client.run(compensated, found.ids) if may_be_undone else set()
            self._unsuited += found.unsuited + len(undone)
            yield from (id for id in found.ids if id <= last and id not in undone)
            after = found.resume or last
