"""The soak's command line."""

import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.soak.run import SERVERS, Soak
from tests.soak.workers import SOURCE


@click.command()
@click.option("--database", type=click.Choice([*SERVERS, "sqlite"]), required=True)
@click.option("--minutes", type=click.FloatRange(0, 24 * 60, min_open=True), default=10)
@click.option("--seed", type=int, default=1, help="Fixes the faults and jobs, but not the races.")
@click.option("--lease", type=click.FloatRange(1, 60), help="Faults and jobs scale with it.")
@click.option("--keep", type=Path, metavar="FOLDER", help="A new folder for the record and logs.")
def main(database, minutes, seed, lease, keep):
    """Run workers under random faults, and exit with 1 if the audit finds a violation."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    if keep and keep.exists():
        raise click.BadParameter(f"{keep} already exists.", param_hint="--keep")
    folder = keep.resolve() if keep else Path(tempfile.mkdtemp(prefix="skiplock-soak-"))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Soaking {SOURCE} on {database} with seed {seed}, in {folder}.", flush=True)
    audit = Soak(database, folder, lease).run(minutes * 60, seed)
    print(audit.report())
    if audit.violations or not any(story.named("end") for story in audit.stories.values()):
        sys.exit(f"\nFAILED. The record and the logs are in {folder}.")
    if not (keep or audit.repeats()[1] or any(audit.tracebacks())):
        shutil.rmtree(folder)
    print("\nPassed.")


main()
