"""Read a MySQL option file as the mysql and mariadb programs do.

PyMySQL's own reader sees one group and follows no `!include`, so it can miss options that require
TLS.
"""

import os.path
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from skiplock.errors import InvalidOption

# What the client libraries read when they are given a group but no file.
USUAL_FILES = ("/etc/my.cnf", "/etc/mysql/my.cnf", "~/.my.cnf")
MAX_INCLUDE_DEPTH = 10

# PyMySQL also reads [DEFAULT], and takes a colon for an equals sign.
_GROUPS = ("client", "client-server", "client-mariadb", "default")
_COMMAND_LINE_GROUPS = ("mysql", "mariadb-client")
_OPTION = re.compile(r"""([\w-]+)\s*(?:[=:]\s*(?:"(.*?)"|'(.*?)'|([^#]*)))?""")
_ESCAPES = {"b": "\b", "t": "\t", "n": "\n", "r": "\r", "s": " ", "\\": "\\"}


class Option(NamedTuple):
    file: Path
    group: str
    name: str  # In lower case, with - for _, and without "loose-".
    value: str | None  # None for a name that stands alone.


def client_options(params: Mapping[str, Any]) -> list[Option]:
    """Return the options for clients in the file that a URL names, in the order written."""
    group = params.get("read_default_group")
    if "read_default_file" in params:
        files = [Path(os.path.expanduser(params["read_default_file"]))]
    elif group:
        files = [
            Path(name) for name in map(os.path.expanduser, USUAL_FILES) if os.path.exists(name)
        ]
    else:
        return []
    groups = (*_GROUPS, group.lower()) if group else _GROUPS + _COMMAND_LINE_GROUPS
    return [option for file in files for option in _read(file, 0) if option.group in groups]


def _read(file: Path, depth: int) -> Iterator[Option]:
    if depth > MAX_INCLUDE_DEPTH:
        raise InvalidOption(f"the option file {file} includes itself. Remove that !include.")
    group = ""
    for line in map(str.strip, file.read_text("utf-8-sig", "surrogateescape").split("\n")):
        if match := re.fullmatch(r"!\s*include(dir)?\s+(.+)", line):
            path = Path(match[2])
            files = sorted(f for f in path.iterdir() if f.suffix == ".cnf") if match[1] else [path]
            for included in files:
                yield from _read(included, depth + 1)
        elif match := re.match(r"\[(.*?)\]", line):
            group = match[1].strip().lower()
        elif match := _OPTION.match(line):
            name = match[1].lower().replace("_", "-").removeprefix("loose-")
            value = match[2] or match[3] or match[4]
            if match.lastindex != 1:
                value = re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), (value or "").strip())
            yield Option(file, group, name, value)
