"""The architecture page matches the code, and the code keeps the shape that the page promises."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from skiplock.worker.execution.lifecycle import StartMode
from tests.worker.test_lifecycle import reachable

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src/skiplock"
PAGE = (ROOT / "docs/explanation/architecture.md").read_text()
ROWS = [line.split("|")[1:-1] for line in PAGE.splitlines() if re.match(r"\| (\d|&emsp;)", line)]


def paths(text):
    return re.findall(r"`([\w/]+(?:\.py|/))`", text)


def test_the_layers_are_those_that_the_import_contract_checks():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contract = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    checked = [set(re.findall(r"\w+", layer)) - {"__main__"} for layer in contract]
    listed = [{Path(path).stem for path in paths(row[0])} for row in ROWS if "&" not in row[0]]
    assert listed == checked


@pytest.mark.parametrize("row", ROWS, ids=lambda row: paths(row[0])[0])
def test_each_file_of_a_layer_exists(row):
    folders = SOURCE, SOURCE / paths(row[0])[0]
    named = paths(" ".join(row))
    assert [path for path in named if not any((each / path).exists() for each in folders)] == []


def test_each_file_in_the_text_exists():
    text = (
        PAGE.partition("To follow one job")[2] + (ROOT / "docs/explanation/design.md").read_text()
    )
    named = paths(text)
    assert named
    assert [
        path for path in named if not ((SOURCE / path).exists() or (ROOT / path).exists())
    ] == []


def test_the_diagram_has_exactly_the_transitions_of_the_code():
    drawn = {
        (start, name, end)
        for start, end, label in re.findall(r"(\w+) --> (\w+): (.*)", PAGE)
        for name in re.findall(r"\w+", re.sub(r"\(.*?\)", "", label))
    }
    assert drawn == set().union(*map(reachable, StartMode))


def test_each_class_name_is_used_once():
    names = Counter(
        node.name
        for path in SOURCE.rglob("*.py")
        # Django requires the names Migration and Command there.
        if path.parent.name not in ("migrations", "commands")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
