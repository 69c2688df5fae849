"""Everything that a worker has claimed and not yet settled."""

import threading
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from time import monotonic

from skiplock.worker.claiming.prefetch import Prefetch
from skiplock.worker.claiming.queue_state import QueueState, size_of
from skiplock.worker.execution.execution import Execution


class InFlight:
    def __init__(self) -> None:
        self.pace = Prefetch()
        self.size = 0
        self._runs: set[Execution] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, queue: QueueState, executions: Sequence[Execution], size: int) -> None:
        with self._lock:
            self._runs.update(executions)
            queue.held += len(executions)
            self.size += size

    def remove(self, executions: Sequence[Execution]) -> None:
        with self._lock:
            for claim, group in groupby(executions, attrgetter("claim")):
                alike = list(group)
                claim.queue.held -= len(alike)
                self.size -= size_of(
                    [record for execution in alike for record in execution.records]
                )
                # What was handed back unstarted says nothing of how fast this worker is.
                if durations := [
                    execution.took for execution in alike if execution.took is not None
                ]:
                    claim.queue.ran(sum(durations) / len(durations))
                    self.pace.ended(len(durations), monotonic())
            self._runs.difference_update(executions)

    def ids(self, queue: QueueState, claimed_before: float) -> list[int]:
        old = [
            execution
            for execution in self.executions()
            if execution.claim.claimed_at < claimed_before
        ]
        return [
            record.id
            for execution in old
            if execution.claim.queue is queue
            for record in execution.records
        ]

    def executions(self) -> list[Execution]:
        with self._lock:
            return list(self._runs)
