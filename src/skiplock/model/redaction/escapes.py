"""Decoding the escapes of Python, JSON and URLs, and mapping positions back to the original."""

import re
from bisect import bisect_right
from collections.abc import Iterator

from skiplock.model.redaction.spans import Span

BACKSLASH = re.compile(
    r"""\\(?: x[0-9a-fA-F]{2} (?:\\x[0-9a-fA-F]{2})*+
            | u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
            | u[0-9a-fA-F]{4} | U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4} | [\\/'"bfnrt] )""",
    re.VERBOSE,
)
PERCENT = re.compile(r"%[0-9a-fA-F]{2}(?:%[0-9a-fA-F]{2})*+")

_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}


def text_of(data: bytes) -> str:
    """Read as UTF-8, with Latin-1 for any byte that is not valid there."""
    return data.decode(errors="surrogateescape").translate(_AS_LATIN_1)


class Unescaped:
    """A text in which one kind of escape has been replaced by what it stands for."""

    def __init__(self, text: str, escapes: re.Pattern[str]) -> None:
        # The position after each escape, in the new text and in the original.
        self._new, self._original = [0], [0]
        parts = []
        for found in escapes.finditer(text):
            at = found.start()
            for character, width in _characters(found[0]):
                parts += [text[self._original[-1] : at], character]
                self._new.append(self._new[-1] + at - self._original[-1] + 1)
                at += width
                self._original.append(at)
        self.text = "".join([*parts, text[self._original[-1] :]])

    def original(self, span: Span) -> Span:
        return self._position(span[0]), self._position(span[1])

    def _position(self, at: int) -> int:
        n = bisect_right(self._new, at) - 1
        return self._original[n] + at - self._new[n]


def _characters(escaped: str) -> Iterator[tuple[str, int]]:
    """Each character, and the length of the escapes that spell it."""
    if escaped[0] == "%" or escaped[1] == "x":
        prefix = "%" if escaped[0] == "%" else "\\x"
        for each in bytes.fromhex(escaped.replace(prefix, "")).decode(errors="surrogateescape"):
            size = len(each.encode(errors="surrogateescape"))
            yield each.translate(_AS_LATIN_1), size * (len(prefix) + 2)
    elif len(escaped) == 2:
        yield _CONTROLS.get(escaped[1], escaped[1]), 2
    elif escaped.count("u") == 2:  # A surrogate pair.
        yield bytes.fromhex(escaped.replace("\\u", "")).decode("utf-16-be"), len(escaped)
    else:
        yield chr(int(escaped[2:], 16)), len(escaped)
