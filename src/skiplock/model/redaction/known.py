"""Finding known secrets in text: whole or in part, and plain or escaped."""

import base64
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property

from skiplock.model.redaction.escapes import BACKSLASH, PERCENT, Unescaped, text_of
from skiplock.model.redaction.spans import CUT, HIDDEN, Span

# A shorter value would be found in most texts, and the masked places would reveal it.
SHORTEST = 4
# A piece is this many consecutive characters of a secret, and is masked even without the rest.
# With fewer, a secret that contains "https://" or "postgresql" would hide that word everywhere.
PIECE = 12
# Every piece is indexed for this many characters of secrets, shortest secrets first. After that,
# only pieces that do not overlap are indexed, or 4 MB of secrets would need a 400 MB index.
FULLY_INDEXED = 20_000
# JSON inside a repr, or inside a URL, is escaped twice.
_DEEPEST_ESCAPE = 2

# Six of every seven characters of a secret. Any piece has one such probe in it.
_PROBES = re.compile(r"(.{6}).?", re.DOTALL)
_MOST_PROBED = 50
_MOST_SHORT = 20

_BASE64 = re.compile(r"[A-Za-z0-9+/_-]++={0,2}")
_CUTS = re.compile(rf"\.\.\.+|{CUT}")


class KnownValues:
    """An index of secrets. The time to search a text does not depend on the size of the index."""

    def __init__(self, values: Collection[str]) -> None:
        forms = {_spaced(form) for value in values for form in _forms(value)}
        self._values = sorted(forms, key=lambda form: (len(form), form))
        short = [value for value in self._values if len(value) < PIECE]
        long = self._values[len(short) :]
        # Most texts have no secret, so a quick test avoids the full search. Small secrets are
        # looked for in the text. For larger ones, samples of the text are looked up.
        size = sum(map(len, long))
        self._has_quick_test = len(short) <= _MOST_SHORT and size <= FULLY_INDEXED
        self._probes = short
        self._samples: set[int] = set()
        if size <= _MOST_PROBED:
            self._probes += [probe for value in long for probe in _PROBES.findall(value)]
        elif self._has_quick_test:
            data = _encoded("\0".join(long))
            self._samples.update(*(_samples(data[n:]) for n in range(8)))

    def find(self, text: str) -> list[Span]:
        if "[" not in text or HIDDEN not in text:
            return self._find(text, _DEEPEST_ESCAPE)
        # A secret such as "hidden" must not be found in the masks themselves.
        spans, at = [], 0
        for part in text.split(HIDDEN):
            spans += [(at + start, at + end) for start, end in self._find(part, _DEEPEST_ESCAPE)]
            at += len(part) + len(HIDDEN)
        return spans

    def _find(self, text: str, depth: int) -> list[Span]:
        if len(text) < SHORTEST:
            return []
        text = _spaced(text)
        spans = list(self._pieces_in(text)) if self._may_be_in(text) else []
        if CUT in text or "..." in text:
            spans += self._beside_cuts(text)
        if depth and ("\\" in text or "%" in text):
            # Reading the text's escapes also covers encoders that escape only some characters.
            for escapes in (BACKSLASH, PERCENT):
                if escapes.search(text):
                    plain = Unescaped(text, escapes)
                    spans += map(plain.original, self._find(plain.text, depth - 1))
        return spans

    def _may_be_in(self, text: str) -> bool:
        if not self._has_quick_test:
            return True
        for probe in self._probes:
            if probe in text:
                return True
        return bool(self._samples) and not self._samples.isdisjoint(_samples(_encoded(text)))

    @cached_property
    def _pieces(self) -> tuple[set[str], set[str], list[int]]:
        """The pieces and short values, their first characters, and their lengths."""
        pieces, indexed = set(), 0
        for value in self._values:
            pieces.add(value[-PIECE:])
            if len(value) >= PIECE:
                indexed += len(value)
                step = 1 if indexed <= FULLY_INDEXED else PIECE
                pieces.update([value[n : n + PIECE] for n in range(0, len(value) - PIECE, step)])
        pieces.discard(" " * PIECE)  # Indentation reveals nothing.
        heads = {piece[:SHORTEST] for piece in pieces}
        return pieces, heads, sorted(set(map(len, pieces)), reverse=True)

    def _pieces_in(self, text: str) -> Iterator[Span]:
        pieces, heads, lengths = self._pieces
        start = end = 0
        for at in (n for n in range(len(text)) if text[n : n + SHORTEST] in heads):
            for length in lengths:
                if (piece := text[at : at + length]) in pieces:
                    if at > end:
                        if end:
                            yield start, end
                        start = at
                    end = max(end, at + len(piece))
                    break
        if end:
            yield start, end

    @cached_property
    def _edges(self) -> tuple[list[str], list[str]]:
        """How the values start, and how they end when read backwards, both in order."""
        starts = sorted(value[:PIECE] for value in self._values)
        return starts, sorted(value[-PIECE:][::-1] for value in self._values)

    def _beside_cuts(self, text: str) -> Iterator[Span]:
        """Find a secret's start before an ellipsis, or its end after one, even if it is short."""
        starts, ends = self._edges
        for cut in _CUTS.finditer(text):
            start, end = cut.span()
            if length := _overlap(text[max(0, start - PIECE) : start], starts):
                yield start - length, start
            if length := _overlap(text[end : end + PIECE][::-1], ends):
                yield end, end + length


def _samples(data: bytes) -> memoryview:
    """Four of every eight bytes, as numbers. Any piece has one such sample in it."""
    return memoryview(data[: len(data) // 4 * 4]).cast("I")[::2]


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _overlap(text: str, ordered: list[str]) -> int:
    """The length of the longest end of `text` that one of `ordered` starts with, or 0."""
    for n in range(len(text) - SHORTEST + 1):
        at = bisect_left(ordered, end := text[n:])
        if at < len(ordered) and ordered[at].startswith(end):
            return len(end)
    return 0


def _forms(value: str) -> Iterator[str]:
    yield value
    # JSON holds `bytes` as base64, and nothing there says which strings those are.
    if len(value) % 4 == 0 and _BASE64.fullmatch(value):
        data = base64.urlsafe_b64decode(value)  # It reads both alphabets.
        if len(decoded := text_of(data)) >= SHORTEST:
            yield decoded


def _spaced(text: str) -> str:
    """A form writes a space as a plus, so the two count as the same character."""
    return text.replace("+", " ")
