"""Where the value after a secret name starts and ends, and whether it is a value at all."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from skiplock.model.redaction.spans import CUT, Span


class Pair(NamedTuple):
    """A secret name in a text."""

    start: int
    name: str
    # "=", ":", the "," of a tuple, or "%" for "%3D".
    separator: str
    # The position after the separator.
    end: int
    in_query: bool


_SPACES = re.compile(r"[ \t]{0,40}")
_OPENING_QUOTE = re.compile(r"""(?:bytearray\()?[bfru]{0,2}(\\{0,7})("{3}|'{3}|["'])""")
_QUOTE_OR_END = re.compile(r"""(\\*+)(["'\n]|\Z)|\\++""")
_AFTER_QUOTE = re.compile(r"""[\s,;:.&)\]}>/]|\\+[nr"']|["'](?:[\s,)\]}]|\Z)|\Z""")
_AFTER_ITEM = re.compile(r"[,)\]}]|\Z")
_OPENING_BRACKET = re.compile(r"(?:[A-Za-z_][\w.]{0,100}+)?[(\[{]")
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)"""
# Only an indented line, or a closing bracket, continues a value.
_IN_BRACKETS = re.compile(rf"{_STRING}|[()\[\]{{}}]|\n(?![ \t)\]}}])")

# A value without quotes stops at the end of a string that it is in, or of a raw header line.
_STOP = rf"""\\*+["'](?:[\s,)\]}}>]|\Z)|\\r\\n|{CUT}"""
_CHARACTER = r"(?:\\++|\S)"
_WORD = re.compile(rf"(?:<[^<>\n]*+>)?(?:(?!{_STOP}|[&;,][\w.-]{{1,40}}+=){_CHARACTER})*+")
_QUERY_VALUE = re.compile(rf"(?:(?!{_STOP}|[&#<>]){_CHARACTER})*+")
_NESTED_QUERY_VALUE = re.compile(rf"(?:(?!{_STOP}|[&#<>]|%26){_CHARACTER})*+")
_ITEM = re.compile(r"<[^<>\n]*+>|[^\s,)\]}]*+")
_LINE = re.compile(rf"(?:(?!{_STOP})(?:\\++|[^\r\n]))*+")

# These headers have spaces in their values.
_HEADERS = ("authorization", "cookie")
_SCHEME = re.compile(r"(?:basic|bearer|digest|negotiate|token) ", re.IGNORECASE)
_SENTENCE = re.compile(r"[A-Za-z][a-z']{0,14},? [A-Za-z][a-z']{0,14}(?:[ ,.;\n\"')]|\Z)")
_CALL = re.compile(r"(?:await )?[A-Za-z_][\w.]{0,100}+[(\[]")
_NO_VALUE = {"", "None", "null", "True", "False", "true", "false"}
_PLACEHOLDER = re.compile(r"\{[\w.]*+[}(\[!]|%s|%r|%\(")
# A longer value is neither a template nor a field's name.
_LONGEST_HARMLESS = 60

_SOURCE_LINES = re.compile(r'^([ |]*+)File "[^\n"]*+", line \d.*+((?:\n\1  .*+)++)', re.MULTILINE)
_STRINGS = re.compile(_STRING)


def find_values(text: str, pairs: list[Pair]) -> Iterator[Span]:
    source, done = _Source(text), 0
    for pair in pairs:
        if pair.end > done and (span := _value(text, pair, source)):
            yield span
            done = span[1]


class _Source:
    """The lines of source code in a text's tracebacks."""

    def __init__(self, text: str) -> None:
        # Starts and ends. A position is inside if an odd number of them come before it.
        self._lines: list[int] = []
        self._strings: list[int] = []
        for lines in _SOURCE_LINES.finditer(text) if 'File "' in text else ():
            self._lines += lines.span(2)
            for string in _STRINGS.finditer(text, *lines.span(2)):
                self._strings += string.span()

    def has(self, at: int) -> bool:
        return bisect_right(self._lines, at) % 2 == 1

    def has_in_string(self, at: int) -> bool:
        return bisect_right(self._strings, at) % 2 == 1

    def ends_string(self, at: int) -> bool:
        return self.has_in_string(at) and self._strings[bisect_right(self._strings, at)] == at + 1


def _value(text: str, pair: Pair, source: _Source) -> Span | None:
    at = _start(text, pair)
    if at is None or source.ends_string(at):
        return None
    if quote := _OPENING_QUOTE.match(text, at):
        start, end = quote.end(), _quoted_end(text, quote)
        if pair.separator == "," and not _is_in_two_tuple(text, pair, quote, end):
            return None
    elif pair.separator == "," or (source.has(at) and not source.has_in_string(pair.end - 1)):
        return None  # In source code, only a string can be a secret.
    elif _is_prose_or_code(text, pair, at):
        return None
    else:
        start, end = at, _bare_end(text, pair, at)
    if scheme := _SCHEME.match(text, start, end):
        start = scheme.end()
    if end - start <= _LONGEST_HARMLESS:
        is_template = source.has(at) and _PLACEHOLDER.search(text, start, end + 1)
        if is_template or text[start:end] in _NO_VALUE:
            return None
    return start, end


def _start(text: str, pair: Pair) -> int | None:
    """Where the value starts, or None if the separator means something else."""
    after = text[pair.end : pair.end + 1]
    if pair.separator == "%" or (pair.separator == "=" and text[pair.end - 2] != " "):
        return pair.end  # So `password= host=db` has no password.
    if after in (":", "="):
        return None
    is_in_path = text.endswith(("/", ":", "@"), 0, pair.start)
    if pair.separator == ":" and is_in_path and after != " ":
        return None  # Part of a URL or an ARN.
    return _end(_SPACES, text, pair.end)


def _is_prose_or_code(text: str, pair: Pair, at: int) -> bool:
    """Whether the text is like `bad token: it has expired` or `token = get_token()`."""
    if pair.separator == ":":
        if _is_header(pair) and _SCHEME.match(text, at):
            return False
        return bool(_SENTENCE.match(text, at))
    return at > pair.end and bool(_CALL.match(text, at))


def _has_quoted_name(text: str, pair: Pair) -> bool:
    return text[pair.end - 2] in "\"'"


def _is_header(pair: Pair) -> bool:
    return pair.name.lower().endswith(_HEADERS)


def _is_in_two_tuple(text: str, pair: Pair, quote: re.Match[str], end: int) -> bool:
    """Whether the value is second in a pair, or follows a command-line option.

    In any other list, the item after a name is not that name's value.
    """
    if pair.name.startswith("--") or end - quote.end() > _LONGEST_HARMLESS:
        return True
    before = text[max(0, pair.start - 12) : pair.start - 1].rstrip("\\b")
    is_first = before.endswith(("(", "[[", ",[", ", ["))
    return is_first and text.startswith((")", "]"), end + len(quote[1] + quote[2]))


def _quoted_end(text: str, quote: re.Match[str]) -> int:
    """The position of the closing quote or, if the text was truncated, of the line's end."""
    # In text that has been escaped again, the quotes have backslashes and each backslash has more.
    escapes = len(quote[1])
    for found in _QUOTE_OR_END.finditer(text, quote.end()):
        if found[2] == "" or (found[2] == "\n" and len(quote[2]) == 1):
            return found.start(2)
        if found[2] and text.startswith(quote[2], found.start(2)):
            follows = _AFTER_QUOTE if len(found[1]) == escapes else _AFTER_ITEM
            is_escaped = len(found[1]) % (2 * escapes + 2) != escapes
            if not is_escaped and follows.match(text, found.start(2) + len(quote[2])):
                return found.start(2) - escapes
    return len(text)


def _bare_end(text: str, pair: Pair, start: int) -> int:
    at = start
    if bracket := _OPENING_BRACKET.match(text, at):
        at = _bracket_end(text, bracket.end())
    if pair.in_query:
        rest = _NESTED_QUERY_VALUE if pair.separator == "%" else _QUERY_VALUE
    elif _has_quoted_name(text, pair):
        rest = _ITEM
    elif _is_header(pair) and pair.separator == ":" and not bracket:
        rest = _LINE
    else:
        rest, at = _WORD, _end(_SCHEME, text, at)
    value = text[at : _end(rest, text, at)]
    # Closing punctuation belongs to the text around the value.
    return at + len(value.rstrip(".,;)}> " if "[" in value else ".,;)}> ]"))


def _bracket_end(text: str, at: int) -> int:
    depth = 1
    for found in _IN_BRACKETS.finditer(text, at):
        if found[0] == "\n":
            return found.start()
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if not depth:
            return found.end()
    return len(text)


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
