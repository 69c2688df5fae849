"""Finds the user's app from `module:name` or `path/to/file.py:name`."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, cast

from skiplock import Skiplock, SkiplockError
from skiplock.cli.runnable import Runnable
from skiplock.cli.terminal import Mistake
from skiplock.worker import WorkerOptions


class InstalledPlugin(Protocol):
    """What `install` leaves in the state of a web application."""

    def skiplock(self) -> Skiplock: ...

    def standalone(self, options: WorkerOptions) -> Runnable: ...


def load_jobs(target: str) -> Skiplock:
    found = _load(target)
    return found if isinstance(found, Skiplock) else found.skiplock()


def load_worker(target: str, options: WorkerOptions) -> Runnable:
    found = _load(target)
    return found.worker(**options) if isinstance(found, Skiplock) else found.standalone(options)


def _load(target: str) -> Skiplock | InstalledPlugin:
    if "://" in target:  # Not quoted, since it may hold a password.
        raise Mistake("Expected an app, such as shop.jobs:jobs, and got a URL.")
    where, name = split_target(target)
    _make_importable(os.getcwd())
    is_file = where.endswith(".py") or os.sep in where
    module = _import_file(Path(where)) if is_file else _import(where)
    return _named_app(module, name) if name else _only_app(module, where)


def split_target(target: str) -> tuple[str, str]:
    """The module or the file, and the name after the colon, which may be empty."""
    # On Windows, C:/shop/jobs.py has a drive, and m:jobs has a module.
    drive = os.path.splitdrive(target)[0] if target[2:3] in ("/", os.sep) else ""
    where, colon, name = target.removeprefix(drive).rpartition(":")
    return (drive + where, name) if colon else (target, "")


def _make_importable(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)


def _import(name: str) -> ModuleType:
    if not all(name.split(".")):
        raise Mistake(f"Expected a module's full name, such as shop.jobs, got {name!r}.")
    try:
        return importlib.import_module(name)
    except SkiplockError:
        raise
    except Exception as error:
        # A module that the user's own code fails to import is not a mistake in the command.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise Mistake(
                f"There is no module {name!r} in {os.getcwd()} or among the installed packages. "
                "Name the app as module:name or path/to/file.py:name."
            ) from None
        traceback.print_exc()  # Here, because click would treat an EOFError as Ctrl-D.
        sys.exit(1)


def _import_file(path: Path) -> ModuleType:
    """Import the file under its usual name, so that a module which imports it gets the same app."""
    if path.suffix != ".py" or not os.path.isfile(path):
        raise Mistake(f"There is no Python file {str(path)!r}.")
    if "." in path.stem:
        raise Mistake(f"{path} cannot be imported, because of the dot in {path.stem!r}. Rename it.")
    folder = Path(os.path.abspath(path.parent))
    parts = [] if path.stem == "__init__" else [path.stem]
    while folder.name.isidentifier() and (folder / "__init__.py").is_file():
        parts.insert(0, folder.name)
        folder = folder.parent
    _make_importable(str(folder))
    module = _import(".".join(parts))
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise Mistake(f"{path} has the name of another module, {module.__name__!r}. Rename it.")
    return module


def _named_app(module: ModuleType, name: str) -> Skiplock | InstalledPlugin:
    found: object = module
    for part in name.split("."):
        try:
            found = getattr(found, part)
        except AttributeError:
            apps = ", ".join(_apps(module).values())
            hint = f" Its Skiplock apps: {apps}." if apps else ""
            raise Mistake(f"{module.__name__} has no attribute {name!r}.{hint}") from None
    if not (app := _as_app(found)):
        raise Mistake(
            f"{module.__name__}:{name} is a {type(found).__name__}, not a Skiplock or a web "
            "application with one installed."
        )
    return app


def _only_app(module: ModuleType, where: str) -> Skiplock | InstalledPlugin:
    apps = _apps(module)
    if not apps:
        raise Mistake(f"There is no Skiplock in {getattr(module, '__file__', None) or where}.")
    if len(apps) > 1:
        choices = " or ".join(f"{where}:{name}" for name in apps.values())
        raise Mistake(f"{where} has {len(apps)} Skiplock apps. Name one: {choices}.")
    return next(iter(apps))


def _apps(module: ModuleType) -> dict[Skiplock | InstalledPlugin, str]:
    apps = {app: name for name, value in vars(module).items() if (app := _as_app(value))}
    # A web application's jobs need what its lifespan sets up.
    return {app: name for app, name in apps.items() if not isinstance(app, Skiplock)} or apps


def _as_app(value: Any) -> Skiplock | InstalledPlugin | None:
    # Not isinstance, which would evaluate lazy proxies such as Flask's `request`.
    if issubclass(type(value), Skiplock):
        return cast(Skiplock, value)
    if any(kind.__name__ == "Starlette" for kind in type(value).__mro__):
        return getattr(value.state, "skiplock_plugin", None)
    return None
