"""Lays out charts. Shapes are in a box of 1000 by 100, which the page stretches."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from skiplock.board.words import amount
from skiplock.model.histogram import JobMetrics, mean, quantile
from skiplock.monitor.series import Point
from skiplock.monitor.words import span

FEWEST_POINTS = 12

Values = Sequence[float | None]


@dataclass(frozen=True)
class ChartLine:
    name: str
    colour: str
    stroke: str
    fill: str


@dataclass(frozen=True)
class Chart:
    title: str
    # The number that summarises the period.
    figure: str
    note: str
    since: str
    ticks: list[str]
    lines: list[ChartLine]
    # As JSON: each point's time, and its values as text.
    readings: str


def _top(peak: float, steps: Sequence[float]) -> float:
    """Return the first round number that is at least `peak`, and whose half is round too."""
    scale = 10 ** math.floor(math.log10(peak))
    return next(step * scale for step in steps if step * scale >= peak)  # type: ignore[no-any-return]


def _line(name: str, colour: str, values: Values, top: float) -> ChartLine:
    step = 1000 / (len(values) - 1)
    stroke = fill = ""
    for known, stretch in groupby(enumerate(values), lambda each: each[1] is not None):
        if known:
            places = [(n * step, 100 - 100 * (value or 0) / top) for n, value in stretch]
            path = "L".join(f"{x:.0f} {y:.1f}" for x, y in places)
            # A point with no neighbour needs some length to be seen.
            stroke += f"M{path}" + "m-3 0h6" * (len(places) == 1)
            fill += f"M{path}V100H{places[0][0]:.0f}Z"
    return ChartLine(name, colour, stroke, fill)


def _chart(
    heading: tuple[str, str, str],
    points: Sequence[Point],
    series: dict[tuple[str, str], Values],
    show: Callable[[float], str] = amount,
    least: float = 2,
) -> Chart:
    peak = max([least, *(value or 0 for values in series.values() for value in values)])
    # Minutes and hours are not round in seconds.
    unit = next((size for size in (3600, 60) if peak > 1.7 * size and show is span), 1)
    top = unit * _top(peak / unit, (1, 2, 4, 6, 8, 10))
    readings = [
        [point.began, *("–" if value is None else show(value) for value in values)]  # noqa: RUF001
        for point, *values in zip(points, *series.values(), strict=True)
    ]
    return Chart(
        *heading,
        span(sum(point.seconds for point in points)),
        [show(top), show(top / 2), "0"],
        [_line(*key, values, top) for key, values in series.items()],
        json.dumps(readings, separators=(",", ":")),
    )


def _rates(points: Sequence[Point], **colours: str) -> dict[tuple[str, str], Values]:
    # Use a unit no longer than a point, or a few jobs would look like many.
    unit, seconds = ("second", 1) if points[0].seconds < 60 else ("minute", 60)
    return {
        (f"{outcome} a {unit}", colour): [
            seconds * getattr(point.metrics, outcome) / point.seconds for point in points
        ]
        for outcome, colour in colours.items()
    }


def _bridged(values: Values, most: int) -> Values:
    """Interpolate over short gaps, since large tables are not counted for every point."""
    filled: list[float | None] = list(values)
    known = [n for n, value in enumerate(values) if value is not None]
    for start, end in pairwise(known):
        first, last = values[start] or 0, values[end] or 0
        for n in range(start + 1, end if end - start <= most else 0):
            filled[n] = round(first + (last - first) * (n - start) / (end - start))
    return filled


def _times(title: str, points: Sequence[Point], total: JobMetrics, kind: str) -> Chart:
    def of(metrics: JobMetrics) -> tuple[list[int], float]:
        return getattr(metrics, f"{kind}s"), getattr(metrics, f"{kind}_sum")

    each = [of(point.metrics) for point in points]
    series: dict[tuple[str, str], Values] = {
        ("95th percentile", "scheduled"): [quantile(bins, 0.95) for bins, _ in each],
        ("mean", "running"): [mean(*pair) for pair in each],
    }
    average = mean(*of(total))
    heading = (title, "", "no jobs") if average is None else (title, span(average), "on average")
    return _chart(heading, points, series, span, 0.002)


def charts(points: Sequence[Point]) -> list[Chart]:
    # Drop the empty start, so that a new deployment's first minutes fill more of the chart.
    seen = (
        n for n, each in enumerate(points) if each.backlog is not None or any(each.metrics.runs)
    )
    points = points[max(0, min(next(seen, 0) - 1, len(points) - FEWEST_POINTS)) :]
    rows = [point.metrics.row() for point in points]
    total = JobMetrics.of([sum(column) for column in zip(*rows, strict=True)])
    backlog = [point.backlog for point in points]
    peak = max((count for count in backlog if count is not None), default=None)
    bridged = _bridged(backlog, 24 if points[0].seconds < 60 else 3)
    throughput = "Throughput", amount(total.completed), "completed"
    waiting = ("", "not counted") if peak is None else (amount(peak), "at the peak")
    failures = "Failures", amount(total.failed), f"failed, {amount(total.retried)} retried"
    return [
        _chart(throughput, points, _rates(points, completed="completed")),
        _chart(("Backlog", *waiting), points, {("waiting, at most", "ready"): bridged}),
        _chart(failures, points, _rates(points, retried="blocked", failed="failed")),
        _times("Wait", points, total, "wait"),
        _times("Run time", points, total, "run"),
    ]
