"""`manage.py skiplock`: the whole command line, for the project's jobs."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from copy import copy
from typing import Any

import click
from django.core.management import BaseCommand, CommandError, call_command
from django.core.management.base import SystemCheckError
from django.db import Error, connections

from skiplock.cli import main
from skiplock.cli.admin.repeats import refuse_repeats
from skiplock.cli.connecting import ProjectApp
from skiplock.cli.terminal import escaped
from skiplock.cli.worker import worker

PROJECT = ProjectApp("skiplock.integrations.django:jobs")

_EPILOG = (
    "APP is always this project's jobs. Django's --settings, --pythonpath, --no-color, "
    "--skip-checks and --traceback work with every command."
)


class Command(BaseCommand):
    help = "Run workers, and see and manage this project's jobs."
    # Only a worker needs them. A mistake elsewhere must not keep an operator from the jobs.
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _run(["--help"], f"{os.path.basename(prog_name)} {subcommand}")

    def run_from_argv(self, argv: list[str]) -> None:
        """Leave the arguments to click, since argparse would take --help and --version."""
        djangos, args = _split_options(argv[2:])
        if djangos.no_color:
            os.environ["NO_COLOR"] = "1"
        try:
            if args[:1] == ["worker"] and not (djangos.skip_checks or {"-h", "--help"} & {*args}):
                self.check()
                connections.close_all()  # What the checks opened.
            color = False if djangos.no_color else None
            _run(args, f"{os.path.basename(argv[0])} {argv[1]}", color=color)
        except (SystemCheckError, Error) as error:
            if djangos.traceback:
                raise
            self.stderr.write(escaped(str(error)))
            sys.exit(1)
        finally:
            connections.close_all()

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`. The process is the caller's, so a failure is an exception."""
        stdout, stderr = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        status: object = 0
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                if args[:1] == ("worker",):
                    _run_worker_in_caller(args[1:])
                else:
                    status = _run(args, "manage.py skiplock", standalone_mode=False)
        except click.exceptions.Exit as exit:
            status = exit.exit_code
        except SystemExit as exit:
            status = exit.code
        except click.Abort:
            raise CommandError("Aborted.") from None
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        if isinstance(status, int) and status:
            raise CommandError(f"skiplock {args[0]} exited with {status}.", returncode=status)


def _split_options(args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Take out Django's own options. manage.py has already applied --settings and --pythonpath."""
    parser = argparse.ArgumentParser("manage.py skiplock", add_help=False, allow_abbrev=False)
    for name in ("--settings", "--pythonpath"):
        parser.add_argument(name)
    for name in ("--no-color", "--skip-checks", "--traceback"):
        parser.add_argument(name, action="store_true")
    end = args.index("--") if "--" in args else len(args)
    djangos, others = parser.parse_known_args(args[:end])
    return djangos, [*others, *args[end:]]


def _run(args: Sequence[str], program: str, **how: Any) -> object:
    group = copy(main)
    group.epilog = _EPILOG
    return group.main(list(args), program, obj=PROJECT, **how)


def _run_worker_in_caller(args: Sequence[str]) -> None:
    """`skiplock worker` would take over the process's signals, and then end the process."""
    parent = click.Context(
        main, info_name="manage.py skiplock", obj=PROJECT, **main.context_settings
    )
    refuse_repeats(worker, list(args), parent)
    options = worker.make_context("worker", list(args), parent).params
    if options.pop("listen"):
        raise CommandError("listen is only for the command line.")
    del options["named"]
    call_command("skiplock_worker", **options)
