"""The list of public names matches the code."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from docsite.public_names import read_entries

API = {}
for _entry in read_entries():
    API.setdefault(_entry.module, []).append(_entry)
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


# The Django board cannot be imported without a project.
@pytest.mark.parametrize("name", [name for name in API if not name.endswith("django.board")])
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
        if entry.has_async is not None:
            assert hasattr(owner, f"a{entry.name}") == entry.has_async, entry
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
