"""The soak's command line."""

import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.soak.faults import deck_for
from tests.soak.run import SERVERS, Soak
from tests.soak.workers import SOURCE


@click.command()
@click.option("--database", type=click.Choice([*SERVERS, "sqlite"]), required=True)
@click.option("--minutes", type=click.FloatRange(0, 24 * 60, min_open=True), default=10)
@click.option("--seed", type=int, default=1, help="Fixes the faults and jobs, but not the races.")
@click.option("--lease", type=click.FloatRange(1, 60), help="Faults and jobs scale with it.")
@click.option("--keep", type=Path, metavar="FOLDER", help="A new folder for the record and logs.")
@click.option("--fault", "faults", multiple=True, help="Use only this fault. It can be repeated.")
def main(database, minutes, seed, lease, keep, faults):
    """Run workers under random faults, and exit with 1 if anything is unexplained."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    deck = deck_for(database)
    if not set(faults) <= set(deck):
        raise click.BadParameter(f"expected {', '.join(sorted(set(deck)))}.", param_hint="--fault")
    if keep and keep.exists():
        raise click.BadParameter(f"{keep} already exists.", param_hint="--keep")
    folder = keep.resolve() if keep else Path(tempfile.mkdtemp(prefix="skiplock-soak-"))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Soaking {SOURCE} on {database} with seed {seed}, in {folder}.", flush=True)
    audit = Soak(database, folder, lease).run(minutes * 60, seed, faults or deck)
    print(audit.report())
    if failures := audit.failures():
        sys.exit(f"\nFAILED: {', '.join(failures)}. The record and the logs are in {folder}.")
    if not keep:
        shutil.rmtree(folder)
    print("\nPassed.")


main()
