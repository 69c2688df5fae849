"""`manage.py skiplock_worker`: `skiplock worker` for the project's jobs."""

from argparse import ArgumentParser
from typing import Any

import click
from django.core.management import BaseCommand, CommandError
from django.db import connections

from skiplock import SkiplockError
from skiplock.cli.worker import worker, worker_options
from skiplock.integrations.django.project import jobs

_OPTIONS = {each.name or "": each for each in worker.params if isinstance(each, click.Option)}


class Command(BaseCommand):
    help = "Run this project's jobs. SIGTERM or Ctrl-C lets running jobs end and then exits."

    def add_arguments(self, parser: ArgumentParser) -> None:
        for name, option in _OPTIONS.items():
            how: dict[str, Any] = {"action": "store_true"}
            if not option.is_flag:
                action = "append" if option.multiple else "store"
                how = {"action": action, "metavar": option.metavar}
            parser.add_argument(*option.opts, dest=name, help=option.help, **how)

    def handle(self, **given: Any) -> None:
        try:
            options = {name: _value(option, given[name]) for name, option in _OPTIONS.items()}
            if self._called_from_command_line:  # type: ignore[attr-defined]
                connections.close_all()  # What the checks opened.
                assert worker.callback
                worker.callback("skiplock.integrations.django:jobs", **options)
            # From call_command: the process is the caller's, and so are its signals and its log.
            until_idle = options.pop("until_idle")
            for name in ("log_level", "log_format", "processes", "listen", "reload"):
                if options.pop(name):
                    raise CommandError(f"{name} is only for the command line.")
            jobs.worker(**worker_options(options)).run(until_idle=until_idle)
        except click.ClickException as error:
            raise CommandError(error.format_message()) from None
        except SkiplockError as error:
            raise CommandError(str(error)) from None


def _value(option: click.Option, given: Any) -> Any:
    if option.multiple:
        return [given] if isinstance(given, str) else given or []
    return option.type(given, option)
