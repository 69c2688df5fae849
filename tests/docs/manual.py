"""The manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
}
# A comment above a block, such as <!-- not run: needs PostgreSQL -->, has it only compiled.
FENCED = re.compile(
    r"^(?P<exempt> *<!-- not run: [^\n]+ -->\n)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
