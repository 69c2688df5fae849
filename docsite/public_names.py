"""Reads docs/reference/api.md, which is the only list of public names."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

API_PAGE = Path(__file__).parents[1] / "docs/reference/api.md"


class Entry(NamedTuple):
    """A name on the API page. `owner` is its class, if it is a member."""

    line_number: int
    module: str
    owner: str | None
    name: str
    parameters: str
    has_async: bool | None = None

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.module, self.owner, self.name)))

    @property
    def names(self) -> list[str]:
        """The name, and the name of its async version if it has one."""
        return [self.name, f"a{self.name}"] if self.has_async else [self.name]


def _names_in(text: str) -> list[tuple[str, str]]:
    return re.findall(r"`(\w+)(\(.*?\))?`", text)


def read_entries() -> Iterator[Entry]:
    module, owners, columns = "", [], []
    for number, line in enumerate(API_PAGE.read_text().splitlines()):
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            module = line.strip("# `")
        elif line.startswith("###"):
            owners = [name for name, _ in _names_in(line)]
            yield from (Entry(number, module, None, *found) for found in _names_in(line))
        elif cells and cells[0] in ("Name", "Member"):
            columns = cells
        elif cells and columns[0] == "Member":
            for owner, found in itertools.product(owners, _names_in(cells[0])):
                yield Entry(number, module, owner, *found, has_async=bool(cells[1]))
        elif cells:
            members = _names_in(cells[1]) if "Members" in columns else []
            for name, parameters in _names_in(cells[0]):
                yield Entry(number, module, None, name, parameters)
                yield from (Entry(number, module, name, *member) for member in members)
