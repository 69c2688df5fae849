"""Formats counts, times and states for tables."""

from datetime import datetime

from rich.text import Text

from skiplock.cli.admin.output import line
from skiplock.monitor.words import span

STYLES = {
    "skipped": "dim",
    "problem": "red",
    "warning": "yellow",
    "notice": "bold",
    "failed": "red",
    "dead": "red",
    "stuck": "red",
    "overdue": "red",
    "running": "cyan",
    "completed": "green",
    "blocked": "yellow",
    "waiting": "yellow",
    "unfinished": "yellow",
    "stopped": "dim",
    "retrying": "yellow",
    "paused": "yellow",
    "stopping": "yellow",
    "cancelled": "dim",
}


def state(word: str) -> Text:
    return line(word, STYLES.get(word, ""))


def figure(count: int, style: str = "") -> Text:
    return Text(f"{count:,}", style if count else "dim")


def length(seconds: float | None) -> str | None:
    return span(seconds) if seconds else None


def stamp(moment: datetime) -> str:
    """Format a time in this machine's time zone."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
