"""Finding credentials that no job has declared, by the text around them.

Each pattern starts with a literal, which `re` finds quickly. Each scan either has a bound or
covers text that is then skipped, so the time is linear.
"""

import re
from functools import lru_cache

from skiplock.model.redaction.names import LONGEST_NAME, is_secret_name, is_usual_in_query
from skiplock.model.redaction.pairs import Pair, find_values
from skiplock.model.redaction.spans import CUT, Span

# These read the text backwards, from a separator to the start of the name before it. That is far
# quicker than trying every word as a name. Between the two may be a bracket, quote or space.
_CLOSING = r"""(?:\]|D5%)?+(?:["']\\{0,7}+)?+"""
_NAME = rf"[\w-]{{1,{LONGEST_NAME}}}+"
_NAMES_BEFORE = {
    "=": re.compile(rf"= {{0,40}}+{_CLOSING}([\w.-]{{1,{LONGEST_NAME}}}+)"),
    # Not the colon of "token-service:8080" or "secret://".
    ":": re.compile(rf":(?<![/\d]:(?![\"'])) ?+{_CLOSING}({_NAME}(?: IPA)?)"),
    # Only a comma between two strings.
    ",": re.compile(rf""",(?:(?<=["'\\b],)|(?<=["'\\b] ,))["']\\{{0,7}}+({_NAME})(?=["'])"""),
    # The "=" of a URL that is inside another URL.
    "%": re.compile(rf"D3%({_NAME})"),
}

_BEARER = re.compile(r"Bearer ([\w.~+/=-]{8,})")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(?:\s|\\+[nr])*+((?:[\w+/=\s\\:,]|-(?!--)){16,}+)")

# A user, and then all that could be a password and a host. A port is not a password, and nor is
# the field of an f-string.
_AFTER_USER = re.compile(
    r"""://(?!\[[0-9a-fA-F:])[^\s/:?#"]{0,200}+:(?![1-9]\d{1,4}[/?#]|\{[\w.]{1,40}\}[/?@])
        ((?:[^\s"':]|:(?!//)|["'](?![,:)\]}]))++)""",
    re.VERBOSE,
)
# Certainly a host, and not more of the password: it has a dot or a port, or a query follows.
_SURE_HOST = re.compile(
    r"""@(?: (?:localhost | (?:[a-z\d-]++\.)++[a-z\d]{2,}+ | [\w.-]++:\d++ | \[[\w:]++\] (?::\d++)?)
             [/?,]
           | [\w-]++ /?+ [\w.-]*+ \?\w++= )""",
    re.VERBOSE,
)
# A key in place of a user, as Stripe and GitHub take one. A real user is shorter, or has no digit.
_KEY_AS_USER = re.compile(r"://((?=[\w.%-]{0,200}\d)[\w.%-]{20,500}+)(?::[\w-]{0,40}+)?@")
_OPTION = re.compile(rf"--({_NAME}) (?![-<\[])([^\s\"',)]++)")
# Pydantic gives a field's name, and its value on the next line.
_INVALID_FIELD = re.compile(
    rf"(?<![\w-])({_NAME})\n  [^\n]{{0,300}}?input_value=([^\n]{{1,200}}), input_type="
)
_CUT_PASSWORD = re.compile(rf"(?!\d{{1,5}}\b)(.+?)(?:{CUT}|\.\.\.)")


def find_credentials(text: str, marked: frozenset[str]) -> list[Span]:
    """The values of secret names, the passwords of URLs, bearer tokens and private keys."""
    spans: list[Span] = []
    if "=" in text or ":" in text or "," in text or "%" in text:
        if pairs := _secret_pairs(text, marked):
            spans += find_values(text, pairs)
        if ("@" in text or CUT in text or "..." in text) and "://" in text:
            spans += filter(None, map(_password, _AFTER_USER.finditer(text)))
            spans += [found.span(1) for found in _KEY_AS_USER.finditer(text)]
    for start, pattern in (("--", _OPTION), ("input_value=", _INVALID_FIELD)):
        if start in text:
            named = pattern.finditer(text)
            spans += [
                each.span(2) for each in named if each[1] in marked or is_secret_name(each[1])
            ]
    # One character is found many times faster than a word is.
    if "B" in text and "Bearer " in text:
        spans += [found.span(1) for found in _BEARER.finditer(text)]
    if "V" in text and "PRIVATE KEY-" in text:
        spans += [found.span(1) for found in _PRIVATE_KEY.finditer(text)]
    return spans


def _secret_pairs(text: str, marked: frozenset[str]) -> list[Pair]:
    pairs = []
    backwards, size = text[::-1], len(text)
    for separator, pattern in _NAMES_BEFORE.items():
        if separator not in text:
            continue
        for name in pattern.findall(backwards):
            if _may_be_secret(name) or (marked and name[::-1] in marked):
                break
        else:
            continue  # As for nearly every text.
        for found in pattern.finditer(backwards):
            name = found[1][::-1]
            is_secret = name in marked or is_secret_name(name)
            if is_secret or _may_be_secret(found[1]):
                start = size - found.end(1)
                in_query = separator == "%" or text.endswith(("?", "&", "&amp;"), 0, start)
                if is_secret or in_query:
                    end = size - found.start()
                    pairs.append(Pair(start, name, separator, end, in_query))
    return sorted(pairs)


@lru_cache(maxsize=4096)
def _may_be_secret(backwards: str) -> bool:
    return is_usual_in_query(backwards[::-1])


def _password(url: re.Match[str]) -> Span | None:
    """A password may have "@" and "/" in it, so it ends at `_SURE_HOST` or at the last "@"."""
    rest, start = url[1], url.start(1)
    if host := _SURE_HOST.search(rest):
        length = host.start()
    elif "@" in rest:
        length = rest.rindex("@")
    else:
        length = cut.end(1) if (cut := _CUT_PASSWORD.match(rest)) else 0
    return (start, start + length) if length else None
