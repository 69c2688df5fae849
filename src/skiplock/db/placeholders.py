"""Converting the store's `:name` parameters to the style of each library."""

import re
from functools import lru_cache
from typing import Literal

Style = Literal["$1", "%s", "?"]

_PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")


@lru_cache(maxsize=1024)
def positional(sql: str, style: Style) -> tuple[str, tuple[str, ...]]:
    """The statement in `style`, and the names of its parameters in order."""
    names: list[str] = []

    def replace(match: re.Match[str]) -> str:
        if style != "$1" or match[1] not in names:
            names.append(match[1])
        return f"${names.index(match[1]) + 1}" if style == "$1" else style

    return _PARAMETER.sub(replace, sql).strip(), tuple(names)
