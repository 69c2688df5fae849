"""Recognising Neon's direct endpoints, whose proxy invents a process id as a pooler does.

No test of a session can prove that the next statement will run in it too: an idle pooler gives out
the same session each time. So a proxy counts as a pooler unless its vendor says that it is none.
"""

import re

from skiplock.db.drivers.driver import Driver

_ENDPOINT = re.compile(r"(ep-[a-z0-9-]+)(\.[a-z0-9-]+)+\.neon\.tech\.?")


def is_direct_host(host: str) -> bool:
    found = _ENDPOINT.fullmatch(host.lower())
    return found is not None and "-pooler" not in found[1]


def is_direct(db: Driver, host: str) -> bool:
    # `hostaddr`, or an endpoint in the options or the password, can still lead to PgBouncer.
    # PgBouncer applies a client's name with SET, whereas a direct session is started with it.
    started_by_us = (
        "SELECT 1 FROM pg_catalog.pg_settings WHERE name = 'application_name' AND source = 'client'"
    )
    return is_direct_host(host) and bool(db.run(started_by_us, {}))
