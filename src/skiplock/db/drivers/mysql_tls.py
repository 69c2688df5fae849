"""Decide on TLS for MySQL, from a URL and from the option file that it names.

The strictest requirement wins, and a requirement that cannot be met is an error.
"""

import os.path
import re
import ssl
from collections.abc import Mapping
from configparser import ConfigParser
from enum import IntEnum
from typing import Any

from skiplock.db.drivers.mysql_option_file import Option, client_options
from skiplock.errors import InvalidOption, InvalidURL


class Mode(IntEnum):
    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


def _switch(on: Mode, off: Mode) -> dict[str, Mode]:
    return {word: on if flag else off for word, flag in ConfigParser.BOOLEAN_STATES.items()}


_MODES = {mode.name.lower().replace("_", "-"): mode for mode in Mode} | {
    "disable": Mode.DISABLED,
    "prefer": Mode.PREFERRED,
    "require": Mode.REQUIRED,
    "verify-full": Mode.VERIFY_IDENTITY,
}
# The weakest mode that each value allows, for the TLS parameters of various clients. Names are in
# lower case, without - and _.
SWITCHES: dict[str, Mapping[str, Mode]] = {
    "sslmode": _MODES,
    "ssl": _switch(Mode.REQUIRED, Mode.DISABLED)
    | _MODES
    | {
        '{"rejectunauthorized":true}': Mode.VERIFY_IDENTITY,
        '{"rejectunauthorized":false}': Mode.REQUIRED,
    },
    "usessl": _switch(Mode.REQUIRED, Mode.DISABLED),
    "requiressl": _switch(Mode.REQUIRED, Mode.PREFERRED),
    "ssldisabled": _switch(Mode.DISABLED, Mode.PREFERRED),
    "sslverifycert": _switch(Mode.VERIFY_CA, Mode.PREFERRED),
    "sslverifyidentity": _switch(Mode.VERIFY_IDENTITY, Mode.PREFERRED),
    "sslverifyservercert": _switch(Mode.VERIFY_IDENTITY, Mode.PREFERRED),
    "sslcheckhostname": _switch(Mode.VERIFY_IDENTITY, Mode.PREFERRED),
    "sslaccept": {"strict": Mode.VERIFY_IDENTITY, "accept-invalid-certs": Mode.REQUIRED},
    "tls": _switch(Mode.VERIFY_IDENTITY, Mode.DISABLED)
    | {"skip-verify": Mode.REQUIRED, "preferred": Mode.PREFERRED},
}
_CAS = ("ssl_ca", "ssl_capath")
_PATHS = (*_CAS, "ssl_cert", "ssl_key")
_NEED_TLS = (*_PATHS, "ssl_cipher", "tls_version")
SETTINGS = (*_NEED_TLS, "ssl_key_password")
# The keys are normalised like those of SWITCHES.
SETTING_NAMES = {name.replace("_", ""): name for name in SETTINGS} | {
    "sslrootcert": "ssl_ca",
    "sslpassword": "ssl_key_password",
    "sslpassphrase": "ssl_key_password",
}
_VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}


def url_mode(params: Mapping[str, Any], asked: list[Mode], sqlalchemy: bool) -> Mode:
    """Return the strictest mode that a URL asks for. This reads no file."""
    implied = Mode.REQUIRED if params.keys() & _NEED_TLS else Mode.DISABLED
    if params.keys() & _CAS:
        # Giving a CA implies verifying with it. With no other switch, SQLAlchemy checks the host
        # name too.
        implied = Mode.VERIFY_IDENTITY if sqlalchemy and not asked else Mode.VERIFY_CA
    mode = max(Mode.PREFERRED, implied, *asked)
    if Mode.DISABLED in asked:
        if mode >= Mode.REQUIRED:
            raise InvalidURL("the MySQL URL both disables TLS and asks for it. Remove one.")
        return Mode.DISABLED
    if not params.keys() & {"read_default_file", "read_default_group"}:
        _check_complete(mode, params)
    return mode


def pymysql_arguments(params: Mapping[str, Any]) -> dict[str, Any]:
    """Turn an address's parameters into PyMySQL's. Files are read anew for each connection.

    Raises `InvalidOption` if TLS cannot be set up as they ask.
    """
    try:
        options = client_options(params)
    except OSError as error:
        raise InvalidOption(
            f"cannot read the option file {error.filename}: {error.strerror}. "
            "Check its path and its permissions."
        ) from None
    mode, settings = _combine(params, options)
    arguments = {k: v for k, v in params.items() if k not in ("ssl_mode", *SETTINGS)}
    if mode is Mode.DISABLED:
        arguments["ssl_disabled"] = True
    elif mode >= Mode.REQUIRED:
        _check_complete(mode, settings)
        # Given a context, PyMySQL insists on TLS and takes no TLS setting from the option file.
        arguments["ssl"] = _context(mode, settings)
    return arguments


def _combine(params: Mapping[str, Any], options: list[Option]) -> tuple[Mode, dict[str, str]]:
    switches, in_file = _tls_options(options)
    settings = in_file | {name: params[name] for name in SETTINGS if name in params}
    in_url = Mode[params.get("ssl_mode", "PREFERRED")]
    asked = list(switches.values())
    if in_file.keys() & _NEED_TLS:
        asked.append(Mode.REQUIRED)
    if in_file.keys() & _CAS:
        # PyMySQL and newer MariaDB clients check the host's name unless they are told otherwise.
        told = in_url is Mode.VERIFY_CA or any(name != "ssl" for _, name in switches)
        asked.append(Mode.VERIFY_CA if told else Mode.VERIFY_IDENTITY)
    if not settings.keys() & _CAS and any(
        name == "sslmode" and mode >= Mode.VERIFY_CA for (_, name), mode in switches.items()
    ):
        raise InvalidOption("the option file's ssl-mode needs a CA to verify with. Add ssl-ca.")
    mode = max(asked, default=Mode.PREFERRED)
    if in_url is not Mode.DISABLED:
        return (mode if in_url is Mode.PREFERRED else max(in_url, mode)), settings
    if mode >= Mode.REQUIRED:
        raise InvalidOption("the URL disables TLS, and its option file asks for it. Remove one.")
    return Mode.DISABLED, settings


def _tls_options(options: list[Option]) -> tuple[dict[tuple[str, str], Mode], dict[str, str]]:
    """Return the modes that an option file asks for, by group and name, and its other settings."""
    # Not every client reads every group, so one group does not relax what another asks for.
    switches, settings = {}, {}
    for option in options:
        if not (match := re.fullmatch("(?:(skip-|disable-)|enable-)?((?:ssl|tls).*)", option.name)):
            continue
        name, where = match[2].replace("-", ""), f"{option.name} in {option.file}"
        if name in SWITCHES:
            word = "1" if option.value is None else option.value.lower().replace("_", "-")
            if match[1]:
                word = "1" if word in ("0", "false", "off") else "0"
            if word not in SWITCHES[name]:
                raise InvalidOption(f"{where} must be one of {', '.join(SWITCHES[name])}.")
            switches[option.group, name] = SWITCHES[name][word]
        elif name in SETTING_NAMES:
            settings[SETTING_NAMES[name]] = option.value
        elif option.value != "":
            raise InvalidOption(
                f"Skiplock cannot enforce {where}. Give Skiplock an option file without it."
            )
    return switches, {name: value for name, value in settings.items() if value}


def _check_complete(mode: Mode, settings: Mapping[str, Any]) -> None:
    if "ssl_key" in settings and "ssl_cert" not in settings:
        raise InvalidURL("the MySQL settings have ssl_key without ssl_cert. Give both.")
    if mode is Mode.VERIFY_CA and not settings.keys() & _CAS:
        raise InvalidURL(
            "verifying MySQL's certificate with no CA and no host name would accept any publicly "
            "signed certificate. Give ssl_ca, or use ssl_mode=VERIFY_IDENTITY."
        )


def _context(mode: Mode, settings: Mapping[str, str]) -> ssl.SSLContext:
    ca, capath, cert, key = (
        os.path.expanduser(settings[name]) if name in settings else None for name in _PATHS
    )
    try:
        # With no CA file or path, the system's CAs are trusted.
        context = ssl.create_default_context(cafile=ca, capath=capath)
        if cert:
            # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert, key, settings.get("ssl_key_password", ""))
        if "ssl_cipher" in settings:
            context.set_ciphers(settings["ssl_cipher"])
    except OSError as error:
        given = ", ".join(f"{name}={settings[name]}" for name in _NEED_TLS if name in settings)
        raise InvalidOption(f"cannot set up TLS: {error}. Check {given}.") from None
    # The certificates that MySQL makes for itself fail the stricter checks of Python 3.13.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode is Mode.VERIFY_IDENTITY
    if mode is Mode.REQUIRED:
        context.verify_mode = ssl.CERT_NONE
    if "tls_version" in settings:
        listed = re.split(r"[,\s]+", settings["tls_version"].lower())
        if not (versions := [_VERSIONS[name] for name in listed if name in _VERSIONS]):
            raise InvalidOption("tls_version must include TLSv1.2 or TLSv1.3.")
        context.minimum_version, context.maximum_version = min(versions), max(versions)
    return context
