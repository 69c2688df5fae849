"""Results as Markdown, padded so that it also reads in a terminal."""

from benchmarks.results import is_ours, medians, number
from benchmarks.scenarios import SCENARIOS
from benchmarks.targets import TARGETS

HEADINGS = {
    "second": "Second",
    "rate": "Jobs/s",
    "step_ms": "ms a job",
    "steps": "Steps/s",
    "replay_us": "Replay, µs a step",
    "first_run_us": "First run, µs a step",
    "p50": "p50 ms",
    "p99": "p99 ms",
    "peak_mb": "Peak MB",
    "growth_mb": "Growth MB",
    "cpu": "% of a core",
    "statements": "Statements per 1,000 jobs",
    "commits": "Commits per 1,000 jobs",
    "waiting": "Unfinished jobs",
    "live_mb": "Live table MB",
    "history_mb": "History MB",
    "page": "Page",
    "slowest_ms": "Slowest ms",
    "complete_ms": "Complete after ms",
    "one_tab": "One tab, % of a core",
    "twenty_tabs": "Twenty tabs",
}


def markdown(records):
    sections = [
        f"### {scenario.title}\n\n{_scenario(records[scenario.name])}"
        for scenario in SCENARIOS
        if scenario.name in records
    ]
    rows = [each.judge(records[each.scenario]) for each in TARGETS if each.scenario in records]
    if rows := [row for row in rows if row]:
        table = _table(["Work", "Against", "Measured", "Target", "Result"], rows, left=2)
        sections.append(f"### Targets\n\n{table}")
    return "\n\n".join(sections)


def conditions(record):
    rounds, scale = record["rounds"], record["scale"]
    parts = [record[name] for name in ("database", "python", "machine", "date")]
    parts.append(f"median of {rounds} rounds" if rounds > 1 else "one round")
    if scale != 1:
        parts.append(f"at {scale:g} of the full size")
    return ", ".join(parts)


def _scenario(record):
    parts = []
    if samples := record["samples"]:
        latest = next(iter(samples.values()))[-1]
        parts.append(_comparison(record, [name for name in latest if name in HEADINGS]))
        if timeline := latest.get("timeline"):
            rows = [[_cell(value) for value in step.values()] for step in timeline]
            headings = [HEADINGS[name] for name in timeline[0]]
            parts.append(_table(headings, rows, left="page" in timeline[0]))
    parts += [f"No figure for {system}: {why}." for system, why in record["failures"].items()]
    return "\n\n".join([*parts, f"{conditions(record)}."])


def _comparison(record, figures):
    """The first figure is the scenario's own, which gets a spread and a ratio."""
    samples, main = record["samples"], medians(record, figures[0])
    columns = {"System": list(samples)}
    for figure in figures:
        columns[HEADINGS[figure]] = [number(value) for value in medians(record, figure).values()]
    if record["rounds"] > 1:
        rounds = [[sample[figures[0]] for sample in each] for each in samples.values()]
        columns["Spread"] = [f"{number(min(each))} to {number(max(each))}" for each in rounds]
    if (ours := main.get("skiplock")) and len(main) > 1:
        if all(map(is_ours, main)):
            columns["Of the first"] = [f"{value / ours:.0%}" for value in main.values()]
        else:
            columns["skiplock / this"] = [f"{number(ours / value)}x" for value in main.values()]
    return _table(list(columns), zip(*columns.values(), strict=True), left=1)


def _cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else number(value)


def _table(headings, rows, left):
    """The first `left` columns are text, and the rest are aligned as numbers."""
    lines = [headings, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (w - 1) + ("-" if n < left else ":") for n, w in enumerate(widths)])

    def line(cells):
        padded = (f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, lines))
