"""The results file: the latest record of each scenario."""

import json
from statistics import median


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def save(path, name, record):
    # A scenario is replaced whole, so that a ratio never mixes two runs.
    path.write_text(json.dumps(read(path) | {name: record}, indent=1))


def medians(record, figure):
    """Each system's median of one figure."""
    return {
        system: median(sample[figure] for sample in samples)
        for system, samples in record["samples"].items()
    }


def is_ours(system):
    return system.startswith("skiplock")


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"
