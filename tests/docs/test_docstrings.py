"""Every public name has a docstring that covers its parameters, since an editor shows it."""

import ast
import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module

import pytest

from tests.docs.test_api import API, parameters


def written_docstring(value):
    """From the source, since dataclasses make one up, and subclasses inherit one."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    return ast.get_docstring(definition) or ""


def gaps(module, entry, name):
    owner = getattr(module, entry.owner) if entry.owner else module
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, property | cached_property):
        value = getattr(value, "fget", None) or value.func
    value = getattr(value, "__func__", value)
    if inspect.isfunction(value) or inspect.isclass(value):
        text = written_docstring(value)
        takes = parameters(value) if entry.parameters or inspect.isfunction(value) else []
        wanted = [each.name for each in takes if each.name != "cls"]
    elif entry.owner:  # An attribute, which its class or a parent describes.
        ours = [each for each in owner.__mro__ if each.__module__.startswith("skiplock")]
        text, wanted = " ".join(map(written_docstring, ours)), [name]
    else:  # A type alias.
        return []
    missing = [each for each in wanted if not re.search(rf"\b{each}\b", text)]
    return [f"{entry.owner or module.__name__}.{name}: {missing}"] if missing or not text else []


# Django's names cannot be imported without a project.
@pytest.mark.parametrize("path", [path for path in API if "django" not in path])
def test_a_public_name_has_a_docstring_with_its_parameters(path):
    module = import_module(path)
    found = [
        gap for entry in API[path] for name in entry.names for gap in gaps(module, entry, name)
    ]
    assert not found, "\n".join(found)
