"""The soak's queue limits and limiters, and measuring runs against a limit. No I/O and no clock."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from skiplock import Rate

# Each has one task, of the same name.
LIMITED = {
    "capped": {"concurrency": 3},
    "grouped": {"group_concurrency": 2, "fair": True},
    # Faults can fail an innocent job, and nobody is there to unblock its group.
    "ordered": {"ordered": True, "failure_blocks": False},
    "rated": {"rate": Rate(10, per=1), "group_rate": Rate(6, per=1)},
}
# Each job of the queues in `SHARING` pays its cost to the vendor, and takes its customer's slot.
LIMITERS = {"vendor": {"rate": Rate(40, per=1)}, "customer": {"concurrency": 2}}
# Times are stored to the microsecond, and pass through floats.
ROUNDING = 1e-5


class Run(NamedTuple):
    """One start of a handler. Keys rise in the order in which a group's jobs were enqueued."""

    key: int
    queue: str
    group: str
    pid: int
    admitted: float  # By the database's clock.
    start: float
    end: float
    cost: float = 1


def split(runs, field):
    parts = defaultdict(list)
    for run in runs:
        parts[getattr(run, field)].append(run)
    return parts


def overlaps(runs):
    """Yield each run, and how many were under way once it had started."""
    ends = []
    for run in sorted(runs, key=attrgetter("start")):
        while ends and ends[0] <= run.start:
            heapq.heappop(ends)
        heapq.heappush(ends, run.end)
        yield run, len(ends)


def windows(runs, per):
    """Yield each run, and the cost of those admitted in the `per` seconds that end with it."""
    runs = sorted(runs, key=attrgetter("admitted"))
    times = [run.admitted for run in runs]
    spent = [0, *accumulate(run.cost for run in runs)]
    for index, run in enumerate(runs):
        yield run, spent[index + 1] - spent[bisect_left(times, run.admitted - per + ROUNDING)]


def overtaken(runs):
    """The runs that were admitted after a later job of their group."""
    for group in split(runs, "group").values():
        latest = 0
        for run in sorted(group, key=attrgetter("admitted", "key")):
            if run.key < latest:
                yield run
            latest = max(latest, run.key)


def in_each_group(measure, runs, *arguments):
    for group in split(runs, "group").values():
        yield from measure(group, *arguments)


def peak(measured):
    return max((count for _, count in measured), default=0)
