"""How a worker is doing, as a value that can be added up and sent between processes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import msgspec

from skiplock.model.histogram import JobMetrics, MetricsByTask


class Health(msgspec.Struct, frozen=True):
    # Whether it needs a restart. A worker that has not started, or has stopped, is not stalled.
    stalled: bool = False
    ready: bool = False
    slots: int = 0
    slots_used: int = 0
    # How many handlers are far past their timeout. Those use no slot.
    hung: int = 0
    # By queue and task.
    metrics: Sequence[tuple[tuple[str, str | None], JobMetrics]] = ()

    @classmethod
    def of_all(cls, each: Sequence["Health"], past: "Health | None" = None) -> Self:
        """`past` is for workers that have stopped. Their metrics count, so that no total falls."""
        metrics: MetricsByTask = defaultdict(JobMetrics, past.metrics if past else ())
        for one in each:
            for key, counted in one.metrics:
                metrics[key] += counted
        return cls(
            stalled=any(one.stalled for one in each),
            ready=bool(each) and all(one.ready for one in each),
            slots=sum(one.slots for one in each),
            slots_used=sum(one.slots_used for one in each),
            hung=sum(one.hung for one in each),
            metrics=list(metrics.items()),
        )
