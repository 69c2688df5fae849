"""The operator's commands. They need rich and the monitor, so each is imported when it is used."""

from importlib import import_module
from typing import Any

import click

from skiplock.cli.admin.repeats import refuse_repeats


class _Deferred(click.Command):
    """A placeholder that imports the real command from the module of the same name."""

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        command: click.Command = vars(import_module(f"{__name__}.{self.name}"))[str(self.name)]
        refuse_repeats(command, args, parent)
        return command.make_context(info_name, args, parent, **extra)


COMMANDS = [
    _Deferred("activity", help="List operators' changes and workers' deaths."),
    _Deferred("enqueue", help="Enqueue one job, or one for each line of a file."),
    _Deferred("jobs", help="Find jobs, see why they failed or wait, and act on them."),
    _Deferred("limiters", help="List, show, pause and resume limiters."),
    _Deferred("queues", help="List, pause, resume and limit queues."),
    _Deferred("schedules", help="List, pause, resume and run schedules."),
    _Deferred("signal", help="Send a signal to a durable function."),
    _Deferred("top", help="Watch queues, workers and failures."),
    _Deferred("workers", help="List, pause, resume and stop workers."),
    _Deferred("workflows", help="List, retry and cancel workflows."),
]
