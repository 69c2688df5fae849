"""Reads JSON Lines, and explains what is wrong with a file in another format."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

from skiplock import InvalidPayload
from skiplock.model.serialization.shape import LARGEST_PAYLOAD

# Enough for the largest payload, even with every character written as an escape.
LONGEST_LINE = 6 * LARGEST_PAYLOAD
MOST_FAULTS = 10

_ONE_EACH = "Expected JSON Lines, with one job on each line."
_ARRAY = f"this is a JSON array. {_ONE_EACH} `jq -c '.[]'` converts it."
_SPREAD = f"its JSON does not end there. {_ONE_EACH} `jq -c .` converts pretty-printed JSON."


class BadRows(Exception):
    """Each argument names a line and what is wrong with it."""


def read_rows(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    stream = io.BufferedReader(file)  # type: ignore[type-var]
    number = 0
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape") as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    cause = _ARRAY if line.startswith("[") else "it is too long for a job."
                    raise BadRows(f"line {number}: {cause}")
                # Files that were joined have a byte-order mark where each began.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
        except UnicodeError as error:
            raise BadRows(f"after line {number}: the text breaks off ({error}).") from None


def checked(
    rows: Iterator[tuple[int, str]], check: Callable[[str], object], first: int
) -> Iterator[tuple[int, str]]:
    """Yield the valid rows from line `first` on. Raise `BadRows` at the end if any is invalid."""
    faults: list[str] = []
    count, number, row = 0, 0, ""
    for count, (number, row) in enumerate(rows, 1):
        if number < first:
            continue
        try:
            check(row)
        except InvalidPayload as error:
            cause = _ARRAY if count == 1 and row.startswith("[") else malformed(row) or str(error)
            faults.append(f"line {number}: {cause}")
            if count == 1 and cause in (_ARRAY, _SPREAD):
                break  # Every other line would be wrong for the same reason.
            if len(faults) == MOST_FAULTS:
                faults.append("Later lines were not checked.")
                break
        else:
            yield number, row
    # A handler could take the array as one job's data, but that is rarely intended.
    if count == 1 and row.startswith("[") and not faults:
        faults.append(f"line {number}: {_ARRAY} To make one job of it, give it as an argument.")
    if faults:
        raise BadRows(*faults)


def malformed(text: str) -> str | None:
    """Return why `text` is not JSON. Python's own parser is slow, but has the best messages."""
    constants: list[str] = []
    try:
        text.encode()
        json.loads(text, parse_constant=constants.append, parse_int=str)
    except UnicodeError:
        return "it is not UTF-8. Save the file as UTF-8."
    except RecursionError:
        return "it is nested too deeply."
    except json.JSONDecodeError as error:
        if error.pos == len(text) > 0:
            return _SPREAD
        return f"it is not JSON at character {error.pos + 1}: {_cause(error)}."
    return f"JSON has no {constants[0]}. Write null, or a string." if constants else None


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("#", "//", "/*")):
        return "JSON has no comments"
    # Python 3.13 points at the comma, and earlier versions point after it.
    if re.match(r", *([\]}]|$)", after) or (before.endswith(",") and after.startswith(("]", "}"))):
        return "nothing follows the comma"
    return f"{error.msg.removesuffix(' at').removesuffix(' starting').lower()}, found {after[:3]!r}"
