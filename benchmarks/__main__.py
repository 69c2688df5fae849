"""`python -m benchmarks`."""

import sys
from fnmatch import fnmatch
from pathlib import Path

import click

from benchmarks import chart, results, tables
from benchmarks.databases import Servers
from benchmarks.environments import HERE
from benchmarks.run import run
from benchmarks.scenarios import SCENARIOS
from tests.support.servers import NotInstalled

POSITIVE = click.FloatRange(0, min_open=True)
FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("names", nargs=-1)
@click.option("-s", "--system", "patterns", multiple=True, help="Only these; * is a wildcard.")
@click.option("-r", "--rounds", type=click.IntRange(1), help="In place of each scenario's own.")
@click.option("--scale", type=POSITIVE, default=1, help="Multiplies the size of each measurement.")
@click.option("--duration", type=POSITIVE, default=300, help="Seconds of steady flow.")
@click.option("--rate", type=POSITIVE, default=10_000, help="Jobs per second of steady flow.")
@click.option("--postgresql", metavar="URL", help="A server to use instead of a throwaway one.")
@click.option("--mysql", metavar="URL", help="The same for MySQL or MariaDB.")
@click.option("--results", "path", type=FILE, default=HERE / "results.json", help="The JSON file.")
@click.option("--list", "listing", is_flag=True, help="Show the groups, scenarios and systems.")
@click.option("--render", is_flag=True, help="Run nothing, and print the saved results.")
@click.option("--chart", "picture", type=FILE, help="Write an SVG chart of the saved drains here.")
def main(names, patterns, rounds, scale, duration, rate, path, listing, render, picture, **urls):
    """Run the groups or scenarios in NAMES. With none, run all but steady flow."""
    if unknown := set(names).difference(*({each.name, each.group} for each in SCENARIOS)):
        raise click.UsageError(f"No group or scenario is called {min(unknown)!r}. See --list.")
    chosen = [each for each in SCENARIOS if not names or {each.name, each.group} & set(names)]
    if not (names or render) and sys.version_info < (3, 12):  # There is no Django 6.
        chosen = [each for each in chosen if each.group != "django"]
    if listing:
        for each in chosen:
            print(f"{each.group:11}{each.name:22}{', '.join(s.name for s in each.systems)}")
        return

    records = {}
    if render:
        saved = results.read(path)
        records = {each.name: saved[each.name] for each in chosen if each.name in saved}
    else:
        with Servers(**urls) as servers:
            for each in chosen:
                systems = [s for s in each.systems if _matches(s.name, patterns)]
                flow = {"duration": duration, "rate": rate} if each.name == "steady" else {}
                if systems and (names or not flow):
                    turns = rounds or each.rounds
                    record = run(each, systems, servers, rounds=turns, scale=scale, **flow)
                    results.save(path, each.name, records.setdefault(each.name, record))
    if not records:
        raise click.UsageError(f"{path} has no such results." if render else "No system matches.")
    print(tables.markdown(records))
    if picture:
        picture.write_text(chart.svg(results.read(path)))
    sys.exit(any(record["failures"] for record in records.values()))


def _matches(name, patterns):
    return not patterns or any(fnmatch(name, pattern) for pattern in patterns)


try:
    main()
except NotInstalled as error:
    sys.exit(f"{error}, or give a server's URL with --postgresql or --mysql.")
