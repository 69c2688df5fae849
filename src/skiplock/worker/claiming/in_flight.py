"""Everything that a worker has claimed and not yet settled."""

import threading
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from time import monotonic

from skiplock.worker.claiming.prefetch import Pace
from skiplock.worker.claiming.queue_state import Line, size_of
from skiplock.worker.execution.execution import Run


class Holdings:
    def __init__(self) -> None:
        self.pace = Pace()
        self.size = 0
        self._runs: set[Run] = set()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, line: Line, runs: Sequence[Run], size: int) -> None:
        with self._lock:
            self._runs.update(runs)
            line.held += len(runs)
            self.size += size

    def remove(self, runs: Sequence[Run]) -> None:
        with self._lock:
            for lot, group in groupby(runs, attrgetter("lot")):
                alike = list(group)
                lot.line.held -= len(alike)
                self.size -= size_of([record for run in alike for record in run.records])
                # What was handed back unstarted says nothing of how fast this worker is.
                if durations := [run.took for run in alike if run.took is not None]:
                    lot.line.ran(sum(durations) / len(durations))
                    self.pace.ended(len(durations), monotonic())
            self._runs.difference_update(runs)

    def ids(self, line: Line, claimed_before: float) -> list[int]:
        old = [run for run in self.runs() if run.lot.claimed_at < claimed_before]
        return [record.id for run in old if run.lot.line is line for record in run.records]

    def runs(self) -> list[Run]:
        with self._lock:
            return list(self._runs)
