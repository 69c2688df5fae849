"""`python -m benchmarks`."""

from fnmatch import fnmatch
from statistics import median

import click

from benchmarks.databases import Servers
from benchmarks.run import run
from benchmarks.scenarios import SCENARIOS


@click.command()
@click.option("-s", "--system", "patterns", multiple=True, help="Only these; * is a wildcard.")
@click.option("-r", "--rounds", type=click.IntRange(1))
@click.option("--scale", type=float, default=1.0, help="Multiplies every number of jobs.")
@click.option("--postgresql", metavar="URL", help="A server to use instead of a throwaway one.")
def main(patterns, rounds, scale, postgresql):
    with Servers(postgresql=postgresql) as servers:
        for scenario in SCENARIOS:
            systems = [
                s for s in scenario.systems if any(fnmatch(s.name, p) for p in patterns or "*")
            ]
            record = run(scenario, systems, servers, rounds=rounds or scenario.rounds, scale=scale)
            rates = {name: [f["rate"] for f in each] for name, each in record["samples"].items()}
            for name, each in rates.items():
                ratio = median(next(iter(rates.values()))) / median(each)
                spread = f"{min(each):,.0f} to {max(each):,.0f}"
                print(f"{name:16} {median(each):9,.0f} jobs/s  ({spread})  {ratio:.2f}x")


main()
