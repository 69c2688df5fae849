"""Every execution that a worker has claimed and not yet settled."""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from time import monotonic

from skiplock.model.record import Record
from skiplock.store.reader import size_of
from skiplock.store.source import Source
from skiplock.worker.claiming.prefetch import Prefetch
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.execution.execution import Execution


class InFlight:
    """The claimer adds executions, and the settler removes them. Any thread may read."""

    def __init__(self) -> None:
        self.prefetch = Prefetch()
        # The characters of their jobs.
        self.size = 0
        self._all: set[Execution] = set()
        self._lock = threading.Lock()
        # Those that wait for a slot, and those that hold one. Only `Slots` changes these two, by
        # operations that are each atomic. Whoever takes an execution out of `running` settles it.
        self.waiting: deque[Execution] = deque()
        self.running: dict[Execution, bool] = {}

    def __len__(self) -> int:
        return len(self._all)

    def add(self, queue: QueueState, executions: Sequence[Execution], size: int) -> None:
        with self._lock:
            self._all.update(executions)
            queue.held += len(executions)
            self.size += size

    def remove(self, executions: Sequence[Execution]) -> None:
        with self._lock:
            for claim, group in groupby(executions, attrgetter("claim")):
                alike = list(group)
                claim.queue.held -= len(alike)
                self.size -= size_of([record for each in alike for record in each.records])
                # A job that was handed back unstarted says nothing of how fast this worker is.
                if durations := [each.took for each in alike if each.took is not None]:
                    claim.queue.note_duration(sum(durations) / len(durations))
                    self.prefetch.ended(len(durations), monotonic())
            self._all.difference_update(executions)

    def older_than(self, seconds: float) -> list[Execution]:
        with self._lock:
            executions = list(self._all)
        before = monotonic() - seconds
        return [each for each in executions if each.claim.claimed_at <= before]

    def records(self, source: Source, older_than: float = 0) -> list[Record]:
        old = self.older_than(older_than)
        return [job for each in old if each.claim.queue.source is source for job in each.records]
