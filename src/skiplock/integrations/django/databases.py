"""An entry of DATABASES as a URL, for the connections that a worker opens itself."""

import os.path
import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from skiplock import InvalidOption

# Options for how Django uses a connection, and not for how to connect.
_DJANGOS_OWN = {
    *("isolation_level", "pool", "server_side_binding", "cursor_factory", "prepare_threshold"),
    *("client_encoding", "context", "charset", "collation", "init_command", "sql_mode", "conv"),
    *("use_unicode", "autocommit", "client_flag", "local_infile", "multi_statements", "compress"),
    *("binary_prefix", "cursorclass", "auth_plugin", "server_public_key_path", "program_name"),
    *("read_timeout", "write_timeout"),
}
_RENAMED = {"passwd": "password", "db": "database"}
_TLS_PARTS = {part: f"ssl_{part}" for part in ("ca", "capath", "cert", "key", "cipher", "password")}
_USE_WORKER_URL = "Give its connection as SKIPLOCK['WORKER_URL']."


def url_for(kind: str, entry: Mapping[str, Any]) -> str:
    name = str(entry["NAME"] or "")
    if kind == "sqlite":
        return f"sqlite:///{quote(_sqlite_path(name))}"
    given = {_RENAMED.get(k, k): v for k, v in entry["OPTIONS"].items() if k not in _DJANGOS_OWN}
    basics = {option: entry[option.upper()] for option in ("user", "password", "host", "port")}
    basics = {option: value for option, value in basics.items() if value}
    # Django lets OPTIONS win on MySQL only.
    params = basics | _mysql(given) if kind == "mysql" else _postgresql(given) | basics
    query = urlencode({k: v for k, v in params.items() if v is not None}, quote_via=quote)
    return f"{kind}:///{quote(name, safe='')}?{query}"


def _sqlite_path(name: str) -> str:
    """Django lets SQLite read a name that begins with `file:` as a URI."""
    if name.startswith("file:"):
        location, _, query = name.removeprefix("file:").partition("#")[0].partition("?")
        for option, value in parse_qsl(query):
            is_writable = option == "mode" and value in ("rw", "rwc")
            if option in ("mode", "vfs", "nolock", "immutable") and not is_writable:
                raise InvalidOption(
                    f"NAME has {option}={value}, and a worker needs a file that it can write "
                    "with SQLite's usual locks."
                )
        name = unquote(re.sub("^//[^/]*", "", location))
    # SQLite gives a leading ~ no meaning, and a URL does.
    return name if name in ("", ":memory:") else os.path.abspath(name)


def _postgresql(given: dict[str, Any]) -> dict[str, Any]:
    if role := given.pop("assume_role", None):
        role = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={role}".strip()
    return given


def _mysql(given: dict[str, Any]) -> dict[str, Any]:
    tls, mode = given.pop("ssl", None), str(given.get("ssl_mode") or "").upper()
    # With MariaDB's library, mysqlclient checks the host's name in this mode too.
    if mode == "VERIFY_CA" and not _uses_libmysqlclient():
        given["ssl_mode"] = "VERIFY_IDENTITY"
    if not tls:  # Even with False, PyMySQL uses TLS if the server offers it.
        return given
    if isinstance(tls, int | str):
        return given | {"ssl": tls}
    if not isinstance(tls, Mapping):
        raise InvalidOption(
            f"DATABASES: Skiplock's worker cannot use OPTIONS['ssl'] of type "
            f"{type(tls).__name__}. {_USE_WORKER_URL}"
        )
    if unknown := tls.keys() - {*_TLS_PARTS, "check_hostname"}:
        raise InvalidOption(
            f"DATABASES: Skiplock's worker cannot use OPTIONS['ssl'][{unknown.pop()!r}]. "
            f"{_USE_WORKER_URL}"
        )
    given |= {name: tls[part] for part, name in _TLS_PARTS.items() if tls.get(part)}
    # Given a CA, PyMySQL checks the host's name. Only mysqlclient takes an ssl_mode.
    if (tls.get("ca") or tls.get("capath")) and tls.get("check_hostname", not mode):
        given["ssl_check_hostname"] = "true"
    return given | {"ssl": "true"}


def _uses_libmysqlclient() -> bool:
    driver = sys.modules.get("MySQLdb")
    return driver is not None and driver.get_client_info().startswith(("5.", "8.", "9."))
