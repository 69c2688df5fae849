"""Asking an entry's ENGINE how it would connect now.

A project that signs in with an expiring token has an engine of its own, which puts the token into
the driver's arguments in `get_connection_params` or in `get_new_connection`.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend


class _Intercepted(BaseException):
    """Carries the arguments out of the engine, past any `except Exception` that it has."""


def current_entry(alias: str) -> dict[str, Any]:
    """Return a server's entry of DATABASES, with all that its engine would add in OPTIONS."""
    if asyncio._get_running_loop():  # Django allows no connecting there.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(current_entry, alias).result()
    entry = connections.settings[alias]
    probe = _intercepting(load_backend(entry["ENGINE"]).DatabaseWrapper)(entry, alias)
    params = probe.get_connection_params()
    try:
        # An engine that calls the driver itself does connect.
        with closing(probe.get_new_connection(params)) as connection:
            if probe.vendor == "postgresql" and connection.info.password:
                params["password"] = connection.info.password
    except _Intercepted as intercepted:
        params = dict(intercepted.args[0])
    names = [params.pop(key) for key in ("db", "database", "dbname") if key in params]
    blank = dict.fromkeys(("USER", "PASSWORD", "HOST", "PORT"), "")
    passwords = [params.pop(key) for key in ("passwd", "password") if key in params]
    return blank | {
        "NAME": next(iter(names), ""),
        "PASSWORD": str(next(filter(None, passwords), "")),
        "OPTIONS": params,
    }


def current_password(alias: str) -> str:
    return str(current_entry(alias)["PASSWORD"])


def has_own_connect(engine: type[BaseDatabaseWrapper]) -> bool:
    return engine.get_new_connection is not _djangos_own(engine).get_new_connection


def _djangos_own(engine: type[BaseDatabaseWrapper]) -> type[BaseDatabaseWrapper]:
    return next(each for each in engine.__mro__ if each.__module__.startswith("django.db."))


@cache
def _intercepting(engine: type[BaseDatabaseWrapper]) -> type[BaseDatabaseWrapper]:
    """Make a subclass that runs the engine's own code, and stops where Django would connect."""

    def intercept(self: BaseDatabaseWrapper, conn_params: dict[str, Any]) -> None:
        raise _Intercepted(conn_params)

    djangos = _djangos_own(engine)
    below = type("Intercepting", (djangos,), {"get_new_connection": intercept})
    return below if engine is djangos else type(engine.__name__, (engine, below), {})
