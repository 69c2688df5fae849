"""`skiplock top`."""

import sys
import threading
import time
from contextlib import suppress
from itertools import islice

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from skiplock import DatabaseError
from skiplock.cli.admin import arguments
from skiplock.cli.admin.frame import Frame
from skiplock.cli.admin.keyboard import keyboard
from skiplock.cli.admin.output import line, show
from skiplock.cli.admin.table import room
from skiplock.cli.connecting import with_monitor
from skiplock.monitor import Monitor
from skiplock.monitor.words import span

# Seconds that a frame may be overdue before the status line says so.
LATE = 5


class _FrameReader:
    """Reads frames on a thread, so that the keys work however long the database takes."""

    def __init__(self, monitor: Monitor, interval: float) -> None:
        self._monitor, self._interval = monitor, interval
        # Read the first frame here, so that a wrong address is an error and not an outage.
        self.frame, self._read_at = Frame.read(monitor), time.monotonic()
        self._error: Exception | None = None
        self.stopped = threading.Event()
        threading.Thread(target=self._run, name="skiplock top", daemon=True).start()

    def _run(self) -> None:
        while not self.stopped.wait(self._interval):
            try:
                self.frame = Frame.read(self._monitor)
                self._read_at, self._error = time.monotonic(), None
            except Exception as error:
                self._error = error

    def status(self) -> Text:
        age, error = time.monotonic() - self._read_at, self._error
        if error and not isinstance(error, DatabaseError):
            raise error
        if error or age > self._interval + LATE:
            cause = error or "The database has not answered."
            return line(f"This is {span(max(1, round(age)))} old. {cause}", "bold white on red")
        return Text("q quits", "dim")


def _screen(reader: _FrameReader, width: int, height: int) -> Text:
    lines = list(islice(reader.frame.lines(width, height - 1), height - 1))
    lines += [Text()] * (height - 1 - len(lines))
    return Text("\n", no_wrap=True, overflow="ellipsis").join([*lines, reader.status()])


@click.command()
@click.option(
    "-i",
    "--interval",
    type=arguments.duration,
    default="2s",
    show_default=True,
    help="The time between reads.",
)
@with_monitor
def top(monitor: Monitor, interval: float) -> None:
    """Watch queues, workers and failures, until q or Ctrl-C.

    When the output is not a terminal, it prints one frame.
    """
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        show(Frame.read(monitor).lines(min(room(), 120), sys.maxsize))
        return
    reader = _FrameReader(monitor, min(max(interval, 0.1), 86400))
    live = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), keyboard() as wants_to_quit, live:
        drawn = None
        while True:
            if drawn != (drawn := (reader.frame.now, reader.status().plain, console.size)):
                live.update(_screen(reader, *console.size), refresh=True)
            if wants_to_quit(0.2):
                break
    reader.stopped.set()
