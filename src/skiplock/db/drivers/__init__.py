"""Connections that Skiplock opens itself. All are blocking, and each driver is imported on use."""

from importlib import import_module

from skiplock.db.drivers.driver import Driver
from skiplock.errors import MissingExtra

_EXTRAS = {"postgresql": ("PostgreSQL", "postgres"), "mysql": ("MySQL", "mysql")}


def driver_for(kind: str) -> type[Driver]:
    try:
        return import_module(f"{__name__}.{kind}").DRIVER  # type: ignore[no-any-return]
    except ModuleNotFoundError as error:
        if kind not in _EXTRAS:
            raise
        raise MissingExtra(*_EXTRAS[kind]) from error
