"""What `skiplock top` reads, and its layout for the size of the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self, TypeVar

from rich.text import Text

from skiplock import WorkerStatus
from skiplock.cli.admin import backlog, failures, words, workers
from skiplock.cli.admin.output import line
from skiplock.cli.admin.table import Column, table
from skiplock.monitor import Monitor
from skiplock.monitor.diagnosis import Concern
from skiplock.monitor.listing import Failure
from skiplock.monitor.monitor import QueueStatus
from skiplock.monitor.series import Point
from skiplock.monitor.words import counted, relative

T = TypeVar("T")

# With any timeout but None, the monitor pauses between full scans, in proportion to their cost.
READ_TIMEOUT = 3600
_BARS = "▁▂▃▄▅▆▇█"
_QUEUES = backlog.columns(
    "QUEUE, BACKLOG, OLDEST, RUNNING, DONE/MIN, ERR/MIN, WAIT P95, RUN P95, FAILED, SCHEDULED, "
    "WORKERS"
)


@dataclass(frozen=True)
class Frame:
    url: str
    now: float
    counted_at: float
    queues: list[QueueStatus]
    concerns: list[Concern]
    workers: Sequence[WorkerStatus]
    failures: list[Failure]
    points: list[Point]

    @classmethod
    def read(cls, monitor: Monitor) -> Self:
        counts = monitor.queue_counts(READ_TIMEOUT)
        queues = monitor.queues(counts)
        concerns = monitor.concerns(READ_TIMEOUT)
        troubled = {each.queue for each in concerns if each.severity != "notice"}
        # Sort only by values that rarely change, so that rows do not move between frames.
        queues.sort(key=lambda q: (q.stats.name not in troubled, not any(q.last_minute.row())))
        failed, points = monitor.failures(None, READ_TIMEOUT).groups, monitor.series("10m")
        alive, now = monitor.workers(), monitor.now()
        return cls(monitor.url, now, counts.at or now, queues, concerns, alive, failed, points)

    def lines(self, width: int, height: int) -> Iterator[Text]:
        failure_columns = failures.columns(self.now)
        failure_columns["ERROR"] = replace(failure_columns["ERROR"], least=20, otherwise=None)
        failure_columns["NEWEST"] = replace(failure_columns["NEWEST"], otherwise="dropped")
        titles = "JOBS", "STATE", "TASK", "LAST", "NEWEST", "ERROR"
        external = {each.stats.name for each in self.queues if each.is_external}
        worker_columns = [
            replace(column, otherwise=column.otherwise and "dropped")
            for column in workers.columns(self.now, external)
        ]
        sections = [
            _table(_QUEUES, self.queues, width) or [Text("No queue has jobs.", "dim")],
            list(backlog.explain(self.concerns)),
            _table(worker_columns, self.workers, width) or [Text("No worker is running.", "red")],
            _table([failure_columns[title] for title in titles], self.failures, width),
        ]
        heading = list(self._heading(width))
        sections = [each for each in sections if each]
        yield from heading
        sizes = _shares([len(each) for each in sections], height - len(heading) - len(sections))
        for section, size in zip(sections, sizes, strict=True):
            yield Text()
            if size < len(section):
                more = Text(f"and {len(section) - size + 1:,} more", "dim")
                section = [*section[: size - 1], more]
            yield from section

    def _heading(self, width: int) -> Iterator[Text]:
        time = words.stamp(datetime.fromtimestamp(self.now, UTC))
        title = Text.assemble(("skiplock ", "bold"), f" {time}  ", line(self.url, "dim"))
        title.truncate(width, overflow="ellipsis")
        yield title
        totals = (
            f"{sum(each.stats.backlog for each in self.queues):,} waiting",
            f"{sum(each.stats.running for each in self.queues):,} running",
            f"{sum(each.stats.failed for each in self.queues):,} failed",
            counted(len(self.workers), "worker"),
        )
        age = f"  (counted {relative(self.counted_at, self.now)})"
        yield Text.assemble(", ".join(totals), (age * (self.now - self.counted_at > 5), "dim"))
        shown = self.points[-max(1, width - 36) :]
        counts = [point.metrics.completed for point in shown]
        most = max(counts) or 1
        bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // most)] for count in counts)
        rate = sum(each.last_minute.completed for each in self.queues)
        period = words.length(sum(point.seconds for point in shown))
        yield Text.assemble(f"{rate:,} done/min  ", (bars, "green"), (f"  last {period}", "dim"))


def _table(columns: Sequence[Column[T]], rows: Sequence[T], width: int) -> list[Text]:
    return list(table(columns, rows, width)) if rows else []


def _shares(wanted: list[int], room: int) -> list[int]:
    """Take lines from the longest section until all fit."""
    shares = wanted.copy()
    while sum(shares) > room and max(shares) > 1:
        shares[max(reversed(range(len(shares))), key=shares.__getitem__)] -= 1
    return shares
