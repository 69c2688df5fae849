"""The list of public names matches the code."""

import inspect
import itertools
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.docs.manual import PAGES


class Entry(NamedTuple):
    """A name on the API page. `owner` is its class, if it is a member."""

    owner: str | None
    name: str
    parameters: str
    has_twin: bool | None = None


def entries(section):
    def spans(text):
        return re.findall(r"`(\w+)(\(.*?\))?`", text)

    owners, columns = [], []
    for line in section.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("### "):
            owners = [name for name, _ in spans(line)]
            yield from (Entry(None, *span) for span in spans(line))
        elif cells and cells[0] in ("Name", "Member"):
            columns = cells
        elif cells and columns[0] == "Member":
            for owner, span in itertools.product(owners, spans(cells[0])):
                yield Entry(owner, *span, has_twin=bool(cells[1]))
        elif cells:
            members = spans(cells[1]) if "Members" in columns else []
            for span in spans(cells[0]):
                yield Entry(None, *span)
                yield from (Entry(span[0], *member) for member in members)


_, *_parts = re.split(
    r"^## `(.*)`$", PAGES["docs/reference/api.md"].read_text(), flags=re.MULTILINE
)
API = {name: list(entries(text)) for name, text in zip(_parts[::2], _parts[1::2], strict=True)}
# Modules whose __all__ is for Skiplock's other modules.
INTERNAL = ("db", "model", "monitor", "worker")


def test_the_api_page_has_every_public_module():
    source = Path(find_spec("skiplock").origin).parent
    exporting = {
        ".".join(path.relative_to(source.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in source.rglob("*.py")
        if path.relative_to(source).parts[0] not in INTERNAL and "\n__all__ = " in path.read_text()
    }
    assert exporting <= API.keys()


@pytest.mark.parametrize("name", API)
def test_the_api_page_has_what_a_module_exports(name):
    module = import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == name]
    exported = {key for key in getattr(module, "__all__", own) if f"{name}.{key}" not in API}
    assert {entry.name for entry in API[name] if not entry.owner} == exported


# Django's names cannot be imported without a project.
@pytest.mark.parametrize("name", [name for name in API if "django" not in name])
def test_the_api_page_has_true_members_and_signatures(name):
    module = import_module(name)
    for entry in API[name]:
        owner = getattr(module, entry.owner) if entry.owner else module
        if not hasattr(owner, entry.name):
            assert is_set_on_instances(owner, entry.name), entry
        if entry.has_twin is not None:
            assert hasattr(owner, f"a{entry.name}") == entry.has_twin, entry
        if entry.parameters:
            exec(f"def listed{entry.parameters}: ...", scope := {})
            listed, real = parameters(scope["listed"]), parameters(getattr(owner, entry.name))
            assert [(p.name, p.kind) for p in listed] == [(p.name, p.kind) for p in real], entry
            for ours, theirs in zip(listed, real, strict=True):
                assert ours.default in (theirs.default, ...), entry


def parameters(function):
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def is_set_on_instances(kind, name):
    for parent in kind.__mro__:
        methods = filter(inspect.isfunction, list(vars(parent).values()))
        if name in inspect.get_annotations(parent) or any(
            name in method.__code__.co_names for method in methods
        ):
            return True
    return False
