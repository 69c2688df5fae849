"""Running a scenario: interleaved rounds, each measurement on a fresh database."""

import os
import platform
import sys
from datetime import UTC, datetime

from benchmarks.environments import Failed
from benchmarks.trial import Trial


def run(scenario, systems, servers, *, rounds, scale, **arguments):
    """Return the scenario's record: each system's figures from each round, or why it has none."""
    samples = {system.name: [] for system in systems}
    failures = {}
    for turn in range(rounds):
        # Alternating the order evens out any drift in the machine.
        for system in systems[:: -1 if turn % 2 else 1]:
            if system.name in failures:
                continue
            try:
                with (
                    servers.fresh(scenario.database) as database,
                    Trial(system, database, scale) as trial,
                ):
                    figures = (system.measure or scenario.measure)(trial, **arguments)
                samples[system.name].append(figures)
                name, value = next(iter(figures.items()))
                note = f"{name} {value:,.1f}"
            except Failed as failure:
                failures[system.name] = str(failure).splitlines()[0]
                del samples[system.name]
                note = f"FAILED: {failure}"
            print(f"{scenario.name} {turn + 1}/{rounds}  {system.name}: {note}", file=sys.stderr)
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "machine": f"{len(os.sched_getaffinity(0))} {platform.machine()} cores",
        "python": f"Python {platform.python_version()}",
        "database": servers.version(scenario.database),
        "rounds": rounds,
        "scale": scale,
        **arguments,
        "samples": samples,
        "failures": failures,
    }
