"""Shows a worker's log on stderr, alongside any logging that the application has set up."""

import logging
import os
import sys

import click

from skiplock.cli.terminal import escaped
from skiplock.telemetry import JsonFormatter

_COLOURS = {"DEBUG": "blue", "INFO": "green", "WARNING": "yellow"}


def show_logs(level: str | None, form: str | None = None) -> None:
    """Call this once the application is imported. With no `level`, its own levels apply."""
    root, ours = logging.getLogger(), logging.getLogger("skiplock")
    if level:
        root.setLevel(level.upper())
        ours.setLevel(level.upper())
    elif not root.handlers and root.level == logging.WARNING:
        root.setLevel(logging.INFO)
    elif ours.level == logging.NOTSET:
        ours.setLevel(min(root.level, logging.INFO))
    ours.disabled = False  # dictConfig disables every logger that it is not told about.
    ours.addFilter(_escape_message)
    handler = _Fallback()
    handler.setFormatter(_Lines(colour=sys.stderr.isatty() and not os.environ.get("NO_COLOR")))
    root.addHandler(handler)
    if form == "json":
        _write_json()


def _write_json() -> None:
    """Make the application's handlers write JSON too, since a collector needs a single format."""
    logging.captureWarnings(True)
    formatter, root = JsonFormatter(), logging.getLogger()
    for logger in (root, *root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if getattr(handler, "stream", None) in (sys.stderr, sys.stdout):
                handler.setFormatter(formatter)


def _escape_message(record: logging.LogRecord) -> bool:
    """Escape control characters in a job's text, for the application's handlers too."""
    if (safe := escaped(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    record.exc_text = record.exc_text and escaped(record.exc_text)
    return True


class _Fallback(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes the records that none of the application's handlers may be showing."""

    def filter(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            for other in logger.handlers:
                unseen = isinstance(other, logging.NullHandler | logging.FileHandler)
                if other is not self and not unseen and record.levelno >= other.level:
                    return False
            logger = logger.parent
        return True


class _Lines(logging.Formatter):
    def __init__(self, *, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        time, level = self.formatTime(record, "%Y-%m-%d %H:%M:%S"), f"{record.levelname:<7}"
        if self._colour:
            time = click.style(time, dim=True)
            level = click.style(level, fg=_COLOURS.get(record.levelname, "red"))
        source = "" if record.name in ("skiplock", "root") else f"{record.name}: "
        # Indented, so that no line of a message can be mistaken for a separate record.
        message = escaped(source + super().format(record)).replace("\n", "\n    ")
        return f"{time} {level} {message}"
