"""Counts of outcomes, and histograms of how long jobs waited and ran."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Self

import msgspec

# Each bin's upper bound, in seconds. One more bin counts all longer times.
EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600, 10_800)
BINS = len(EDGES) + 1
OUTCOMES = "completed", "failed", "retried", "cancelled"
COLUMNS = (
    *OUTCOMES,
    "wait_sum",
    "run_sum",
    *(f"{name}{n}" for name in ("wait", "run") for n in range(BINS)),
)

_bin_of = partial(bisect_left, EDGES)


class JobMetrics(msgspec.Struct):
    completed: int = 0
    failed: int = 0
    retried: int = 0
    cancelled: int = 0
    wait_sum: float = 0
    run_sum: float = 0
    waits: list[int] = msgspec.field(default_factory=lambda: [0] * BINS)
    runs: list[int] = msgspec.field(default_factory=lambda: [0] * BINS)

    @classmethod
    def of(cls, row: Sequence[float]) -> Self:
        """Build metrics from values in the order of `COLUMNS`."""
        completed, failed, retried, cancelled, *bins = map(int, [*row[:4], *row[6:]])
        sums = float(row[4]), float(row[5])
        return cls(completed, failed, retried, cancelled, *sums, bins[:BINS], bins[BINS:])

    def row(self) -> list[float]:
        counts = self.completed, self.failed, self.retried, self.cancelled
        return [*counts, self.wait_sum, self.run_sum, *self.waits, *self.runs]

    def __add__(self, other: "JobMetrics") -> "JobMetrics":
        return JobMetrics.of([a + b for a, b in zip(self.row(), other.row(), strict=True)])

    def __sub__(self, other: "JobMetrics") -> "JobMetrics":
        return JobMetrics.of([a - b for a, b in zip(self.row(), other.row(), strict=True)])

    def time(self, waits: Sequence[float], runs: Sequence[float], each_for: int = 1) -> None:
        # Plain SQL can store any due time, so the sum of waits needs bounds.
        self.wait_sum += each_for * min(max(0, sum(waits)), 1e15)
        self.run_sum += each_for * sum(runs)
        for bins, seconds in ((self.waits, waits), (self.runs, runs)):
            # This is a hot path, and the jobs of one write usually fall in the same bin.
            if seconds and (only := _bin_of(min(seconds))) == _bin_of(max(seconds)):
                bins[only] += each_for * len(seconds)
            else:
                for place, count in Counter(map(_bin_of, seconds)).items():
                    bins[place] += each_for * count


# By queue and task.
MetricsByTask = dict[tuple[str, str | None], JobMetrics]


def mean(bins: Sequence[int], total: float) -> float | None:
    return total / count if (count := sum(bins)) else None


def quantile(bins: Sequence[int], share: float) -> float | None:
    """Estimate a quantile. The estimate is within the same bin as the true value."""
    left = share * sum(bins)
    for place, count in enumerate(bins):
        if count and left <= count:
            high = EDGES[place] if place < len(EDGES) else 3 * EDGES[-1]
            low = EDGES[place - 1] if place else high / 3
            return float(low * (high / low) ** (left / count))
        left -= count
    return None
