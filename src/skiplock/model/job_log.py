"""The lines that were logged during one execution of a job."""

from collections.abc import Callable

import msgspec

MOST_LINES = 200
LONGEST_LINE = 4_000
MOST_CHARACTERS = 64_000


class LogLine(msgspec.Struct, array_like=True, gc=False):
    at: float
    level: str
    logger: str
    text: str


class StoredLog(msgspec.Struct, gc=False):
    """A job log as it is stored."""

    claim: int
    attempt: int
    # How many earlier lines are left out.
    dropped: int
    lines: list[LogLine]


class JobLog(msgspec.Struct, gc=False):
    """The latest log lines. Handlers add lines and another thread reads them, with no lock."""

    lines: list[LogLine]
    added: int = 1
    written: int = 0

    def add(self, line: LogLine) -> None:
        self.lines.append(line)
        del self.lines[:-MOST_LINES]
        self.added += 1

    def stored(self, claim: int, attempt: int, mask: Callable[[str], str]) -> str:
        """The JSON of a `StoredLog`."""
        kept, room = [], MOST_CHARACTERS
        for line in self.lines[: -MOST_LINES - 1 : -1]:
            if (room := room - len(line.text)) < 0:
                break
            kept.append(LogLine(line.at, line.level, line.logger, mask(line.text)))
        kept.reverse()
        log = StoredLog(claim, attempt, max(0, self.added - len(kept)), kept)
        try:
            return _encode(log).decode()
        except UnicodeEncodeError:
            log.lines = list(map(_without_surrogates, kept))
            return _encode(log).decode()


def _without_surrogates(line: LogLine) -> LogLine:
    texts = line.level, line.logger, line.text
    return LogLine(line.at, *(each.encode(errors="backslashreplace").decode() for each in texts))


# The hook is for subclasses of str, such as Django's SafeString.
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode
