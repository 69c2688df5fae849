"""The lines that were logged during one execution of a job."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

MOST_LINES = 200
LONGEST_LINE = 4_000
MOST_CHARACTERS = 64_000


class LogLine(NamedTuple):
    at: float
    level: str
    logger: str
    text: str


class StoredLog(msgspec.Struct):
    """A job log as it is stored."""

    claim: int
    attempt: int
    # How many earlier lines are left out.
    dropped: int
    lines: list[LogLine]


class JobLog:
    """The latest log lines. Handlers add lines and another thread reads them, with no lock."""

    def __init__(self) -> None:
        self._lines: deque[LogLine] = deque(maxlen=MOST_LINES)
        self.added = self.written = 0

    def add(self, line: LogLine) -> None:
        self._lines.append(line)
        self.added += 1

    def page(self, claim: int, attempt: int, mask: Callable[[str], str]) -> StoredLog:
        lines = list(self._lines)
        excess = sum([len(line.text) for line in lines]) - MOST_CHARACTERS
        while excess > 0:
            excess -= len(lines.pop(0).text)
        masked = [line._replace(text=mask(line.text)) for line in lines]
        return StoredLog(claim, attempt, max(0, self.added - len(lines)), masked)
