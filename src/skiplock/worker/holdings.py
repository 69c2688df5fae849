"""Everything that a worker has claimed and not yet settled."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic

from skiplock.worker.line import Line
from skiplock.worker.pace import Pace
from skiplock.worker.run import Run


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
        by_line: dict[Line, list[Run]] = defaultdict(list)
        for run in runs:
            by_line[run.lot.line].append(run)
        with self._lock:
            for line, its_runs in by_line.items():
                line.held -= len(its_runs)
                self.size -= sum([run.lot.job_size * len(run.records) for run in its_runs])
                # What was handed back unstarted says nothing of how fast this worker is.
                if durations := [run.took for run in its_runs if run.took is not None]:
                    line.ran(sum(durations) / len(durations))
                    self.pace.ended(len(durations), monotonic())
            self._runs.difference_update(runs)

    def claims(self) -> set[tuple[int, int]]:
        with self._lock:
            return {(record.id, record.claim) for run in self._runs for record in run.records}
