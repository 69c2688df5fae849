"""The cluster runs' command line."""

import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.cluster.failover import Failover
from tests.cluster.galera import Galera
from tests.cluster.namespaces import NotPermitted
from tests.cluster.partition import MariaDBPartition, PostgresPartition
from tests.support.servers import NotInstalled

RUNS = {
    "partition": (PostgresPartition, MariaDBPartition),
    "failover": (Failover,),
    "galera": (Galera,),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option("--seconds", type=click.IntRange(45, 3600), default=60, help="Of load, in each run.")
@click.option("--seed", type=int, default=1, help="Fixes the jobs and victims, but not the races.")
def main(names, seconds, seed):
    """Make the named runs, or all of them, and exit with 1 unless each passes its audit."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    runs = [run for name in names or RUNS for run in RUNS[name]]
    try:
        failed = [run.title for run in runs if not passes(run, seconds, seed)]
    except (NotInstalled, NotPermitted) as error:
        sys.exit(str(error))
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}.")
    print("All passed.")


def passes(run, seconds, seed):
    print(f"== {run.title}, with seed {seed}", flush=True)
    folder = Path(tempfile.mkdtemp(prefix="skiplock-cluster-"))
    failures = []
    try:
        failures = run(folder, seed).run(seconds)
    finally:
        if not failures:
            shutil.rmtree(folder)
    if failures:
        print(f"FAILED: {'; '.join(failures)}. The record and the logs are in {folder}.")
    print(flush=True)
    return not failures


main()
