"""TLS to MySQL is never laxer than the URL, the option file or Django's OPTIONS ask."""

import ssl
import sys
import traceback
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from skiplock import DatabaseUnavailable, InvalidOption, Skiplock
from skiplock.db.drivers import mysql_option_file
from skiplock.db.drivers.mysql import MySQLDriver
from skiplock.integrations.django.databases import url_for
from tests.conftest import started
from tests.support.servers import MariaDB, execute

PLAIN, ENCRYPTED = "plain", "TLSv1.3"
NO_TLS, WRONG_CA, WRONG_NAME = "SSL is required", "self-signed certificate", "address mismatch"


def write_certificate(path):
    """Write a self-signed certificate for localhost, with its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={path.stem}")
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem = serialization.Encoding.PEM
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    path.chmod(0o644)
    return path


@pytest.fixture(scope="module")
def server():
    """A server whose certificate, ours.pem, is for localhost and not for 127.0.0.1."""
    server = MariaDB()
    ours = write_certificate(server.directory / "ours.pem")
    write_certificate(server.directory / "other.pem")
    server.options = [f"--ssl-{part}={ours}" for part in ("ca", "cert", "key")]
    with ExitStack() as stack:
        yield started(stack, server)


@pytest.fixture(scope="module")
def server_without_tls(server):
    with MariaDB("--tls-version=" if server.oracle else "--skip-ssl") as plain:
        yield plain


@pytest.fixture(autouse=True)
def beside_the_certificates(server, monkeypatch):
    monkeypatch.chdir(server.directory)


def outcome(url):
    """The version of TLS that a connection of Skiplock's gets, or why it is refused."""
    try:
        with closing(MySQLDriver(Skiplock(url)._database.connector.target, 10)) as db:
            return db.run("SHOW SESSION STATUS LIKE 'Ssl_version'", {})[0][1] or PLAIN
    except DatabaseUnavailable as error:
        refusal = error
    assert "hunter2" not in "".join(traceback.format_exception(refusal))
    return str(refusal).replace("self signed", "self-signed")


def at(server, query, host="127.0.0.1", user="root"):
    return f"mysql://{user}@{host}:{server.port}/skiplock?{query}"


def option_file(folder, text):
    (folder / "my.cnf").write_text(f"[client]\n{text}\n")
    return f"read_default_file={folder}/my.cnf"


@pytest.mark.parametrize(
    ("query", "host", "expected"),
    [
        ("ssl-mode=disabled", "127.0.0.1", PLAIN),
        ("ssl-mode=preferred", "127.0.0.1", ENCRYPTED),
        ("ssl-mode=required", "127.0.0.1", ENCRYPTED),
        ("ssl-mode=verify_ca&ssl-ca=ours.pem", "127.0.0.1", ENCRYPTED),
        ("ssl-mode=verify_ca&ssl-ca=other.pem", "127.0.0.1", WRONG_CA),
        ("ssl-mode=verify_identity&ssl-ca=ours.pem", "127.0.0.1", WRONG_NAME),
        ("ssl-mode=verify_identity&ssl-ca=ours.pem", "localhost", ENCRYPTED),
        ("ssl-mode=verify_identity", "localhost", WRONG_CA),
        ("ssl-ca=missing.pem", "localhost", "Check ssl_ca=missing.pem"),
    ],
)
def test_the_mode_in_a_url_holds(server, query, host, expected):
    assert expected in outcome(at(server, query, host))


def test_the_systems_cas_count_only_with_the_host_name(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "ours.pem")
    for query in ("ssl-mode=verify_identity", option_file(tmp_path, "ssl-verify-server-cert")):
        assert outcome(at(server, query, "localhost")) == ENCRYPTED
        assert WRONG_NAME in outcome(at(server, query))
    assert WRONG_CA in outcome(at(server, "ssl-ca=other.pem", "localhost"))
    assert "Give ssl_ca" in outcome(at(server, option_file(tmp_path, "") + "&ssl-mode=verify_ca"))


@pytest.mark.parametrize(
    ("text", "query", "expected"),
    [
        ("", "", PLAIN),
        ("", "ssl-mode=required", NO_TLS),
        ("", "ssl-ca=ours.pem", NO_TLS),
        ("ssl", "", NO_TLS),
        ("ssl-verify-server-cert", "", NO_TLS),
        ("ssl-verify-server-cert", "ssl-mode=preferred", NO_TLS),
        ("  loose_ssl_verify_server_cert = ON  # Why.", "", NO_TLS),
        ("enable-ssl-verify-server-cert", "", NO_TLS),
        ("ssl-verify-server-cert=0", "", PLAIN),
        ("ssl-verify-server-cert\ndisable-ssl-verify-server-cert", "", PLAIN),
        ("#ssl-verify-server-cert\n;ssl\nssl-crl=", "", PLAIN),
        ("ssl-mode='REQUIRED'", "", NO_TLS),
        ("ssl-mode=VERIFY_IDENTITY\nssl-ca=ours.pem", "", NO_TLS),
        ("skip-ssl", "ssl-mode=required", NO_TLS),
        ("[mysql]\nssl-mode=REQUIRED", "", NO_TLS),
        ("[Client-MariaDB]\nssl-verify-server-cert", "", NO_TLS),
        ("[client-server]\nssl-verify-server-cert", "", NO_TLS),
        ("ssl-mode=REQUIRED\n[client-mariadb]\nssl-mode=DISABLED", "", NO_TLS),
        ("[mysqld]\nssl-ca=ours.pem\n[shop]\nssl", "", PLAIN),
        ("[shop]\nssl", "read_default_group=shop", NO_TLS),
        ("ssl\n[shop]", "read_default_group=shop", NO_TLS),
    ],
)
def test_a_demand_for_tls_refuses_a_server_without_it(
    server_without_tls, tmp_path, text, query, expected
):
    assert expected in outcome(at(server_without_tls, f"{option_file(tmp_path, text)}&{query}"))


@pytest.mark.parametrize(
    ("text", "query", "expected"),
    [
        ("", "", ENCRYPTED),
        ("skip-ssl", "", PLAIN),
        ("ssl-mode=DISABLED", "", PLAIN),
        ("ssl-mode=REQUIRED", "", ENCRYPTED),
        ("ssl-verify-server-cert", "", WRONG_CA),
        ("ssl-verify-server-cert", "ssl-ca=ours.pem", WRONG_NAME),
        ("ssl-ca=other.pem\nssl-verify-server-cert", "ssl-mode=REQUIRED", WRONG_CA),
        ("ssl-ca=other.pem", "ssl-cert=ours.pem", WRONG_CA),
        ("ssl-ca=other.pem", "ssl-ca=ours.pem", ENCRYPTED),
        ("ssl-capath=.", "ssl-mode=REQUIRED", WRONG_CA),
        ("ssl-ca=ours.pem", "", WRONG_NAME),
        ("ssl-ca=ours.pem", "ssl-mode=REQUIRED", WRONG_NAME),
        ("ssl-ca=ours.pem", "ssl-mode=VERIFY_CA", ENCRYPTED),
        ('ssl-ca="ours.pem" # Ours.', "host=localhost", ENCRYPTED),
        ("ssl-ca=ours.pem\nssl-mode=VERIFY_CA", "", ENCRYPTED),
        ("ssl-ca=ours.pem\nssl-mode=VERIFY_IDENTITY", "ssl-mode=VERIFY_CA", WRONG_NAME),
        ("tls-version=TLSv1.1,TLSv1.2", "", "TLSv1.2"),
        ("tls-version=TLSv1.2\nssl-cipher=AES128-SHA", "", "[SSL"),
        ("tls-version=TLSv1.1", "", "must include TLSv1.2"),
        ("ssl-mode=VERIFY_CA", "", "Add ssl-ca"),
        ("ssl-mode=VERIFY_IDENTITY", "", "Add ssl-ca"),
        ("ssl-mode=sometimes", "", "must be one of disabled"),
        ("ssl-key=ours.pem", "", "without ssl_cert"),
        ("ssl-crl=revoked.pem", "", "cannot enforce ssl-crl in"),
        ("ssl-fp=00:11", "", "cannot enforce ssl-fp in"),
        ("ssl-verify-server-cert", "ssl-mode=DISABLED", "its option file asks for it"),
        ("!include missing.cnf", "", "cannot read the option file missing.cnf"),
        ("password=hunter2\n=hunter2", "", "cannot parse the option file"),
    ],
)
def test_an_option_file_and_a_url_give_the_stricter(server, tmp_path, text, query, expected):
    assert expected in outcome(at(server, f"{option_file(tmp_path, text)}&{query}"))


def test_included_and_usual_option_files_count(server, tmp_path, monkeypatch):
    (folder := tmp_path / "conf.d").mkdir()
    (folder / "a.cnf").write_text("[client]\nssl-ca=other.pem\n")
    (folder / "b.bak").write_text("[client]\nssl-crl=revoked.pem\n")
    for line in (f"!include {folder}/a.cnf", f"!includedir {folder}"):
        assert WRONG_CA in outcome(at(server, option_file(tmp_path, line)))
    monkeypatch.setattr(mysql_option_file, "USUAL_FILES", ["missing.cnf", folder / "a.cnf"])
    assert WRONG_CA in outcome(at(server, "read_default_group=shop"))
    looping = option_file(tmp_path, f"!include {tmp_path}/my.cnf")
    assert "includes itself" in outcome(at(server, looping))
    assert "No such file" in outcome(at(server, "read_default_file=missing.cnf"))


def test_a_client_certificate_in_an_option_file_is_presented(server, tmp_path):
    execute(server.url, "CREATE USER ann@localhost REQUIRE X509")
    execute(server.url, "GRANT ALL ON skiplock.* TO ann@localhost")
    assert "Access denied" in outcome(at(server, "ssl-mode=REQUIRED", user="ann"))
    query = option_file(tmp_path, "ssl-cert=ours.pem\nssl-key=ours.pem") + "&ssl-mode=REQUIRED"
    assert outcome(at(server, query, user="ann")) == ENCRYPTED


def django_url(server, options, host="127.0.0.1"):
    entry = {"NAME": "skiplock", "USER": "root", "PASSWORD": "", "HOST": host}
    return url_for("mysql", entry | {"PORT": server.port, "OPTIONS": options})


@pytest.mark.parametrize(
    ("options", "host", "expected"),
    [
        ({"ssl": {"ca": "ours.pem"}}, "127.0.0.1", WRONG_NAME),
        ({"ssl": {"ca": "ours.pem"}}, "localhost", ENCRYPTED),
        ({"ssl": {"ca": "other.pem"}}, "localhost", WRONG_CA),
        ({"ssl": {"capath": "."}}, "localhost", WRONG_CA),
        ({"ssl": {"ca": "ours.pem", "check_hostname": False}}, "127.0.0.1", ENCRYPTED),
        ({"ssl": {"ca": "ours.pem"}, "ssl_mode": "VERIFY_IDENTITY"}, "127.0.0.1", WRONG_NAME),
        ({"ssl": {"ca": None}, "ssl_ca": "other.pem"}, "localhost", WRONG_CA),
        ({"ssl": True}, "127.0.0.1", ENCRYPTED),
        ({"ssl": False}, "127.0.0.1", ENCRYPTED),
        ({"ssl_mode": "DISABLED"}, "127.0.0.1", PLAIN),
    ],
)
def test_djangos_options_hold(server, options, host, expected):
    assert expected in outcome(django_url(server, options, host))


@pytest.mark.parametrize(("library", "expected"), [("3.3.17", WRONG_NAME), ("8.4.3", ENCRYPTED)])
def test_djangos_verify_ca_means_what_it_does_to_mysqlclients_library(
    server, monkeypatch, library, expected
):
    monkeypatch.setitem(sys.modules, "MySQLdb", SimpleNamespace(get_client_info=lambda: library))
    options = {"ssl": {"ca": "ours.pem"}, "ssl_mode": "VERIFY_CA"}
    assert expected in outcome(django_url(server, options))


@pytest.mark.parametrize("tls", [ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), {"verify_mode": True}])
def test_django_options_that_a_url_cannot_hold_are_refused(server, tls):
    with pytest.raises(InvalidOption, match=r"cannot use OPTIONS\['ssl'\].*WORKER_URL"):
        django_url(server, {"ssl": tls})
