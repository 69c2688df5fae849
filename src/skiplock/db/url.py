"""Turn a database URL into a driver's arguments.

Until a URL has been parsed, any part of it may be a password. So errors do not quote the URL.
"""

import os.path
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from skiplock.db.drivers import mysql_tls
from skiplock.errors import InvalidURL

T = TypeVar("T")

_EXAMPLES = "sqlite:///jobs.db, postgresql://user@host/database or mysql://user@host/database"
_ENCODE = "percent-encode @ : / ? # % in a password or a name as %40 %3A %2F %3F %23 %25"

_SCHEME = re.compile(r"([a-z][a-z0-9]*)(\+[\w+]+)?://(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|([\w.%-]*))(?::([0-9]*))?")
_LOCATION = re.compile(r"([^/?]*)(?:/([^/?#]*))?(?:\?(.*))?")
_SECRET = re.compile(r"pass(?!file)|pwd|secret|token|scram", re.IGNORECASE)
# An @ after one of these belongs to the query, as in ?user=ann@example.com.
_SURELY_QUERY = re.compile(r"[?&](user|password|host|options|application_name|\w*sock\w*|ssl\w+)=")
# django-environ writes Cloud SQL's socket as @//cloudsql/project:region:instance/database.
_CLOUD_SQL = re.compile(r"(?<=@)/(/cloudsql/[^/?@]+)(?=/[^/@]*(\?|$))")
_FLAGS = dict.fromkeys(("true", "1", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("false", "0", "no", "off"), False)


@dataclass(frozen=True)
class Address:
    """Where a database is. `params` are for its driver, and `display` is safe to log."""

    kind: Literal["postgresql", "mysql", "sqlite"]
    params: Mapping[str, Any] = field(repr=False, hash=False)
    display: str
    secrets: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    def redact(self, text: str) -> str:
        """Remove the URL's passwords from a driver's message."""
        # Longest first, since one password may contain another.
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def parse_url(url: str) -> Address:
    """Parse a database URL, or raise `InvalidURL`."""
    if hasattr(url, "render_as_string"):  # SQLAlchemy's, whose str() hides the password.
        url = url.render_as_string(hide_password=False)
    if not isinstance(url, str):
        raise InvalidURL(f"the database URL must be a string, got {type(url).__name__}.")
    url = url.strip()
    if url[:1] in ("'", '"') and url.endswith(url[0]):
        url = url[1:-1].strip()
    if not url:
        raise InvalidURL(f"the database URL is empty. Write one like {_EXAMPLES}.")
    if not (match := _SCHEME.fullmatch(url)):
        raise InvalidURL(f"the database URL has no scheme://. Write one like {_EXAMPLES}.")
    scheme, sqlalchemy, rest = match[1].lower(), bool(match[2]), match[3]
    if re.search(r"[\r\n]", rest):
        raise InvalidURL("the database URL contains a line break. Write it on one line.")
    if scheme in ("sqlite", "sqlite3"):
        return _sqlite(rest)
    if scheme not in ("postgresql", "postgres", "mysql", "mariadb", "mysql2"):
        raise InvalidURL(f"{scheme}:// is not a supported database. Write a URL like {_EXAMPLES}.")

    parts = _split(_CLOUD_SQL.sub(lambda found: quote(found[1], safe=""), rest, count=1))
    # SQLAlchemy writes a space in a query as +, which libpq takes literally.
    query = [
        (_decode(k), _decode(v.replace("+", " ") if sqlalchemy else v)) for k, v in parts.query
    ]
    written = [parts.password, *(v for k, v in parts.query if _SECRET.search(unquote(k)))]
    meant = [_decode(parts.password), *(v for k, v in query if _SECRET.search(k))]
    secrets = frozenset([*written, *meant, *(repr(secret)[1:-1] for secret in meant)]) - {""}
    display = _display(scheme, parts)
    if scheme.startswith("postgres"):
        return Address("postgresql", _postgresql(parts, query), display, secrets)
    return Address("mysql", _mysql(parts, query, sqlalchemy), display, secrets)


class _Parts(NamedTuple):
    """A server's URL taken apart, still percent-encoded."""

    user: str
    password: str
    hosts: str
    database: str
    query: list[tuple[str, str]]


def _split(rest: str) -> _Parts:
    """Try each @ as the end of the password, and accept the URL if exactly one makes sense."""
    query = _SURELY_QUERY.search(rest)
    ends = [at.start() for at in re.finditer("@", rest[: query.start() if query else None])]
    tries = [_read("", rest), *(_read(rest[:end], rest[end + 1 :]) for end in ends)]
    readings = [parts for parts in tries if parts]
    if not readings:
        raise InvalidURL(
            "the database URL does not have the form scheme://user:password@host:port/database"
            f"?name=value. Check that the port is a number, and {_ENCODE}."
        )
    if len(readings) > 1:
        raise InvalidURL(f"it is unclear where the database URL's password ends: {_ENCODE}.")
    return readings[0]


def _read(credentials: str, location: str) -> _Parts | None:
    user, _, password = credentials.partition(":")
    if re.search(r"[/?]", user) or not (match := _LOCATION.fullmatch(location)):
        return None
    hosts, database, query = match.groups("")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if not all(_HOST.fullmatch(host) for host in hosts.split(",")):
        return None
    if not all(equals and re.fullmatch(r"[\w.%-]+", name) for name, equals, _ in pairs):
        return None
    return _Parts(user, password, hosts, database, [(name, value) for name, _, value in pairs])


def _decode(text: str) -> str:
    # Not errors="strict": that exception would carry the password.
    text = unquote(text, errors="surrogateescape")
    if re.search("[\0\ud800-\udfff]", text):
        raise InvalidURL(f"the database URL has a % escape that is not UTF-8 text: {_ENCODE}.")
    return text


def _display(scheme: str, parts: _Parts) -> str:
    who = parts.user + (":***" if parts.password else "")
    query = "&".join(f"{k}={'***' if _SECRET.search(unquote(k)) else v}" for k, v in parts.query)
    return f"{scheme}://{who and who + '@'}{parts.hosts}/{parts.database}{query and '?' + query}"


def _host_and_port(text: str) -> tuple[str, str]:
    """Split host:port or [address]:port. A socket's path and a bare IPv6 address stay whole."""
    if match := _HOST.fullmatch(text):
        return match[1] or match[2], match[3] or ""
    return text, ""


def _server_params(parts: _Parts, query: list[tuple[str, str]]) -> dict[str, str]:
    """Merge the query into the rest of the URL, under libpq's names. The query wins."""
    servers = [(_decode(h), port) for h, port in map(_host_and_port, parts.hosts.split(","))]
    port = ",".join(port for _, port in servers)
    # SQLAlchemy lists several servers as ?host=a:5432&host=b:5433.
    if listed := [host for k, v in query if k == "host" for host in v.split(",")]:
        servers = [_host_and_port(host) for host in listed]
        if any(port for _, port in servers):
            port = ",".join(port for _, port in servers)
    params = {
        "user": _decode(parts.user),
        "password": _decode(parts.password),
        "host": ",".join(host for host, _ in servers),
        "port": port if port.strip(",") else "",
        "dbname": _decode(parts.database),
    }
    params = {k: v for k, v in params.items() if v} | {k: v for k, v in query if k != "host"}
    for port in params.get("port", "").split(","):
        if port and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise InvalidURL("the database URL's port must be a number from 1 to 65535.")
    # Skiplock notices a pooler by itself, has its own pool, reconnects, and always speaks UTF-8.
    for name in ("pgbouncer", "connection_limit", "pool_timeout", "reconnect"):
        params.pop(name, None)
    if params.pop("charset", "utf8").lower() not in ("utf8", "utf-8", "utf8mb4"):
        raise InvalidURL("jobs are stored as UTF-8. Remove charset from the database URL.")
    return params


def _choose(name: str, value: str, choices: Mapping[str, T]) -> T:
    if (choice := choices.get(value.lower().replace("_", "-"))) is None:
        raise InvalidURL(
            f"the database URL's {name} must be one of {', '.join(choices)}, got {value!r}."
        )
    return choice


def _postgresql(parts: _Parts, query: list[tuple[str, str]]) -> dict[str, str]:
    params = _server_params(parts, query)
    # Supabase's tags, and asyncpg's settings for poolers.
    for name in ("supa", "workaround", "statement_cache_size", "prepared_statement_cache_size"):
        params.pop(name, None)
    for name in ("unix_sock", "unix_socket", "socket"):
        if name in params:
            directory, _, port = params.pop(name).partition("/.s.PGSQL.")
            params |= {"host": directory, "port": port} if port else {"host": directory}
    if "ssl" in params:
        modes = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
        choices = {word: "require" if on else "disable" for word, on in _FLAGS.items()}
        mode = _choose("ssl", params.pop("ssl"), {mode: mode for mode in modes} | choices)
        given = params.setdefault("sslmode", mode)
        # JDBC's ssl=true&sslmode=verify-full is not a conflict.
        if given != mode and not (mode == "require" and given.startswith("verify-")):
            raise InvalidURL("the database URL's ssl and sslmode disagree. Keep only sslmode.")
    if params.get("sslmode") == "no-verify":  # node-postgres
        params["sslmode"] = "require"
    return params


_TIMEOUTS = ("connect_timeout", "read_timeout", "write_timeout")
_PLAIN = (
    *("user", "password", "host", "port", "database", "unix_socket"),
    *("read_default_file", "read_default_group"),
)
_MYSQL_NAMES = {name.replace("_", ""): name for name in (*_PLAIN, *_TIMEOUTS)} | {
    "dbname": "database",
    "socket": "unix_socket",
    "socketpath": "unix_socket",
    **mysql_tls.SETTING_NAMES,
}


def _mysql(parts: _Parts, query: list[tuple[str, str]], sqlalchemy: bool) -> dict[str, Any]:
    params: dict[str, Any] = {}
    modes: list[mysql_tls.Mode] = []
    for name, value in _server_params(parts, query).items():
        key = re.sub("[-_]", "", name.lower())
        if key in mysql_tls.SWITCHES:
            modes.append(_choose(name, value, mysql_tls.SWITCHES[key]))
        elif key not in _MYSQL_NAMES:
            known = ", ".join(("ssl_mode", *mysql_tls.SETTINGS, *_PLAIN, *_TIMEOUTS))
            raise InvalidURL(f"unknown MySQL URL parameter {name!r}. Remove it, or use: {known}.")
        elif value:
            params[_MYSQL_NAMES[key]] = value

    if not params.keys() & {"database", "read_default_file"}:
        raise InvalidURL("the MySQL URL names no database. Write mysql://user@host/database.")
    if "," in params.get("host", "") + params.get("port", ""):
        raise InvalidURL("the MySQL URL lists several servers. Name only the one taking writes.")
    if params.get("host", "").startswith("/"):
        params["unix_socket"] = params.pop("host")
    if "port" in params:
        params["port"] = int(params["port"])
    if not params.get("password", "").isascii():
        # PyMySQL would send a string as Latin-1, where other clients send UTF-8.
        params["password"] = params["password"].encode()
    for name in params.keys() & _TIMEOUTS:
        if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?", params[name]) or not float(params[name]):
            raise InvalidURL(f"the MySQL URL's {name} must be a positive number of seconds.")
        params[name] = float(params[name])
    if (mode := mysql_tls.url_mode(params, modes, sqlalchemy)) is not mysql_tls.Mode.PREFERRED:
        params["ssl_mode"] = mode.name
    return params


def _sqlite(rest: str) -> Address:
    absolute = "C:/data/jobs.db" if sys.platform == "win32" else "/data/jobs.db"
    remedy = f"Write sqlite:///jobs.db for a relative path, or sqlite:///{absolute}."
    location, _, query = rest.partition("?")
    settings = set(query.lower().split("&")) if query else set()
    if is_read_only := "mode=ro" in settings:
        if "uri=true" in settings:  # SQLAlchemy's form: sqlite:///file:jobs.db?mode=ro&uri=true
            location = re.sub("^/file:", "/", location)
        settings -= {"mode=ro", "uri=true"}
    path = _decode(location[1:])
    if path.startswith("/") and os.path.splitdrive(path[1:])[0].endswith(":"):
        path = path[1:]  # Four slashes before a drive letter.
    if location.removeprefix("/") in (":memory:", "file::memory:") or "mode=memory" in query:
        raise InvalidURL(
            f"an in-memory SQLite database is not shared with workers, and loses its jobs. {remedy}"
        )
    if location and not location.startswith("/"):
        raise InvalidURL(f"after two slashes, the SQLite URL's path reads as a host. {remedy}")
    if os.path.basename(path) in ("", ".", "..") or path == "~":
        raise InvalidURL(f"the SQLite URL names no file. {remedy}")
    # Applications share their URL with SQLAlchemy, and we always connect with this setting.
    if unknown := settings - {"check_same_thread=false"}:
        name = re.split(r"[^\w-]", min(unknown))[0]
        raise InvalidURL(f"an SQLite URL takes no parameters but mode=ro, got {name!r}. Remove it.")
    # Made absolute now, so that a later change of directory cannot move the queue.
    path = os.path.abspath(os.path.expanduser(path))
    shown = quote(path.replace(os.path.sep, "/"), safe="/ :@+")
    if is_read_only:
        return Address("sqlite", {"path": path, "read_only": True}, f"sqlite:///{shown}?mode=ro")
    return Address("sqlite", {"path": path}, f"sqlite:///{shown}")
