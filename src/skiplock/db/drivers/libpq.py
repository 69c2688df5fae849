"""The arguments for libpq. The URL wins over a PG* variable, which wins over our default."""

import math
import os
import ssl
from collections.abc import Mapping
from typing import Any

from psycopg import pq

# libpq reads these by itself. We read them only to choose our defaults.
_VARIABLES = {
    "host": "PGHOST",
    "service": "PGSERVICE",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
}


def arguments(params: Mapping[str, Any], deadline: float) -> dict[str, Any]:
    given = {name: os.environ[each] for name, each in _VARIABLES.items() if os.environ.get(each)}
    if "service" in given | dict(params):  # The service's file wins over the variables.
        given.pop("sslrootcert", None)
    given |= params
    defaults: dict[str, Any] = {
        "fallback_application_name": "skiplock",
        "connect_timeout": math.ceil(min(deadline, 10)),
    }
    if "," in given.get("host", ""):
        defaults["target_session_attrs"] = "read-write"
    defaults = {name: value for name, value in defaults.items() if name not in given}
    return {**defaults, **params, **_system_roots(given), "client_encoding": "UTF8"}


def _system_roots(given: Mapping[str, Any]) -> dict[str, str]:
    """Replace `sslrootcert=system` with the file of CAs that Python trusts.

    The OpenSSL in psycopg's binary package looks for CAs in a folder of the machine that built it.
    """
    if given.get("sslrootcert") != "system" or pq.__impl__ != "binary":
        return {}
    # Anyone can get a certificate from a public CA, so libpq refuses "system" in any other mode.
    if given.get("sslmode", "verify-full") != "verify-full":
        return {}
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):  # OpenSSL obeys these.
        return {}
    file = ssl.get_default_verify_paths().cafile
    return {"sslrootcert": file, "sslmode": "verify-full"} if file else {}
