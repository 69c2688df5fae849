import traceback
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skiplock.db.url import parse_url
from skiplock.errors import InvalidURL

SHOP = {"host": "db", "dbname": "shop"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://db/shop", "postgresql"),
        ("POSTGRESQL+AsyncPG://db/shop", "postgresql"),
        (' "postgresql+psycopg_async://db/shop"\r\n', "postgresql"),
        ("'mysql+pymysql://db/shop'", "mysql"),
        ("mariadb://db/shop\n", "mysql"),
        ("sqlite+aiosqlite:///shop", "sqlite"),
    ],
)
def test_schemes_are_read_as_people_write_them(text, expected):
    address = parse_url(text)
    assert address.kind == expected
    assert address.display.endswith("/shop")


@pytest.mark.parametrize(
    ("rest", "params"),
    [
        ("", {}),
        ("a%40b:c%2Fd@db:6432/shop", SHOP | {"user": "a@b", "password": "c/d", "port": "6432"}),
        ("ann@azure:pw@db/shop", SHOP | {"user": "ann@azure", "password": "pw"}),
        ("db/my%20shop", SHOP | {"dbname": "my shop"}),
        ("[::1]:5433", {"host": "::1", "port": "5433"}),
        ("a,b", {"host": "a,b"}),
        ("a:1,[::1],c:3", {"host": "a,::1,c", "port": "1,,3"}),
        ("/shop?host=a:1&host=b:2", SHOP | {"host": "a,b", "port": "1,2"}),
        ("%2Frun%2Fpg/shop", SHOP | {"host": "/run/pg"}),
        ("db:5433?host=/cloudsql/a:b:c", {"host": "/cloudsql/a:b:c", "port": "5433"}),
        ("?unix_socket=/run/pg/.s.PGSQL.5433", {"host": "/run/pg", "port": "5433"}),
        (
            "u:p@/shop?unix_sock=/cloudsql/a:b:c/.s.PGSQL.5432",
            SHOP | {"user": "u", "password": "p", "host": "/cloudsql/a:b:c", "port": "5432"},
        ),
        ("u@//cloudsql/a:b:c/shop", SHOP | {"user": "u", "host": "/cloudsql/a:b:c"}),
        ("db/shop?connection_limit=1&pool_timeout=5&workaround=supabase-pooler.vercel", SHOP),
        ("db/shop?ssl=require", SHOP | {"sslmode": "require"}),
        ("db/shop?ssl=false", SHOP | {"sslmode": "disable"}),
        ("db/shop?ssl=true&sslmode=verify-full", SHOP | {"sslmode": "verify-full"}),
        ("db/shop?pgbouncer=true&charset=utf8", SHOP),
        (
            "db:1/shop?user=a@b.c&password=d+e",
            SHOP | {"port": "1", "user": "a@b.c", "password": "d+e"},
        ),
        ("db/shop?for_libpq=to%20judge", SHOP | {"for_libpq": "to judge"}),
    ],
)
def test_postgresql_urls_become_libpq_keywords(rest, params):
    assert parse_url(f"postgresql://{rest}").params == params


def test_a_plus_in_a_sqlalchemy_query_is_a_space():
    assert parse_url("postgresql+psycopg://?options=-c+a%3Db").params == {"options": "-c a=b"}


@pytest.mark.parametrize(
    ("rest", "params"),
    [
        ("ann:pw@[::1]:3307/shop", {"user": "ann", "password": "pw", "host": "::1", "port": 3307}),
        (":p%C3%A4ss@/shop", {"password": "päss".encode()}),
        ("/shop?charset=utf8mb4&connect_timeout=5", {"connect_timeout": 5}),
        ("/shop?unix_socket=/run/my.sock", {"unix_socket": "/run/my.sock"}),
        ("/shop?socket=/run/my.sock", {"unix_socket": "/run/my.sock"}),
        ("%2Frun%2Fmy.sock/shop", {"unix_socket": "/run/my.sock"}),
        ("/shop?ssl-mode=DISABLED", {"ssl_mode": "DISABLED"}),
        ("/shop?ssl-mode=PREFERRED", {}),
        ("/shop?reconnect=true", {}),
        ("u@//cloudsql/a:b:c/shop", {"user": "u", "unix_socket": "/cloudsql/a:b:c"}),
    ],
)
def test_mysql_urls_become_connection_parameters(rest, params):
    assert parse_url(f"mysql://{rest}").params == params | {"database": "shop"}


@pytest.mark.parametrize(
    ("query", "same"),
    [
        ("ssl=true", "ssl-mode=REQUIRED"),
        ("sslmode=require", "ssl-mode=REQUIRED"),
        ("useSSL=true", "ssl-mode=REQUIRED"),
        ("tls=skip-verify", "ssl-mode=REQUIRED"),
        ("ssl_disabled=true", "ssl-mode=DISABLED"),
        ("ssl_ca=/ca", "ssl-mode=VERIFY_CA&ssl-ca=/ca"),
        ("sslmode=verify-full&sslrootcert=/ca", "ssl_mode=VERIFY_IDENTITY&ssl-ca=/ca"),
        ("ssl-verify-server-cert=1", "ssl-mode=VERIFY_IDENTITY"),
        ("ssl-mode=VERIFY_IDENTITY&sslmode=require", "ssl-mode=VERIFY_IDENTITY"),
        ("sslaccept=strict", "ssl-mode=VERIFY_IDENTITY"),
        ('ssl={"rejectUnauthorized":true}', "ssl-mode=VERIFY_IDENTITY"),
        ("ssl_verify_cert=true&ssl_verify_identity=true", "ssl-mode=VERIFY_IDENTITY"),
        ("ssl_cert=/c&ssl_key=/k", "ssl-mode=REQUIRED&ssl-cert=/c&ssl-key=/k"),
    ],
)
def test_each_spelling_of_mysql_tls_means_the_same(query, same):
    assert parse_url(f"mysql:///shop?{query}").params == parse_url(f"mysql:///shop?{same}").params


def test_a_ca_in_a_sqlalchemy_url_checks_the_host_name_as_sqlalchemy_does():
    text = "mysql+pymysql://db/shop?ssl_ca=/ca"
    assert parse_url(text).params["ssl_mode"] == "VERIFY_IDENTITY"
    assert parse_url(f"{text}&ssl_check_hostname=false").params["ssl_mode"] == "VERIFY_CA"


@pytest.mark.parametrize("rest", ["/data/jobs.db?mode=ro", "file:/data/jobs.db?uri=true&mode=ro"])
def test_an_sqlite_file_can_be_named_as_read_only(rest):
    address = parse_url(f"sqlite:///{rest}")
    assert address.params == {"path": "/data/jobs.db", "read_only": True}
    assert parse_url(address.display) == address


def test_sqlite_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")
    assert parse_url("sqlite:///a/jobs.db").params == {"path": f"{tmp_path}/a/jobs.db"}
    assert parse_url("sqlite:////my%20data/jobs.db").params == {"path": "/my data/jobs.db"}
    assert parse_url("sqlite:///~/jobs.db").display == "sqlite:////home/ann/jobs.db"


@pytest.mark.parametrize(
    "password", ["p@ss", "p#ss", "p?ss", "p/ss", "p:ss", "5%", "p@s/s#?", "1/a"]
)
def test_a_raw_password_works_where_it_has_one_reading(password):
    address = parse_url(f"postgres://ann:{password}@db/shop?sslmode=require")
    assert address.params == SHOP | {"user": "ann", "password": password, "sslmode": "require"}
    assert address.display == "postgres://ann:***@db/shop?sslmode=require"


@given(st.text("a1@:/?#&=,[] ", min_size=1))
def test_a_raw_password_is_understood_or_refused_but_never_misread(password):
    try:
        address = parse_url(f"postgres://ann:{password}@db/shop")
    except InvalidURL:
        return
    assert address.params == SHOP | {"user": "ann", "password": password}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_encoded_password_works(password):
    address = parse_url(f"postgres://ann:{quote(password, safe='')}@db/shop")
    assert address.params["password"] == password


def test_secrets_are_hidden():
    text = "postgres://ann:one%21@db/shop?sslpassword=one!two&sslmode=require"
    address = parse_url(text)
    assert address.display == "postgres://ann:***@db/shop?sslpassword=***&sslmode=require"
    assert address.redact(text) == address.display
    assert address.redact("bad password 'one!'") == "bad password '***'"
    assert "one" not in repr(address)
    assert parse_url("postgres://ann:@db").redact("unchanged") == "unchanged"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty.*sqlite:///jobs.db"),
        ("jobs.db", "no scheme.*sqlite:///jobs.db"),
        ("host=db password=hunter2", "no scheme"),
        (b"postgres://ann:hunter2@db", "must be a string, got bytes"),
        ("redis://:hunter2@db", "redis:// is not a supported"),
        ("postgres://ann:hunter2@db\n/shop", "line break"),
        ("postgres://ann:hunter2/shop", "port is a number"),
        ("postgres://ann:hunter2@db:99999/shop", "1 to 65535"),
        ("postgres://ann:1/hunter2@db", "unclear.*percent-encode"),
        ("postgres://ann:hunter2@db/my@shop", "unclear.*percent-encode"),
        ("postgres://ann:hunter2%ff@db", "not UTF-8.*%25"),
        ("postgres://ann:hunter2%00@db", "not UTF-8"),
        ("postgres://ann:hunter2@db?ssl=true&sslmode=disable", "disagree"),
        ("mysql://ann:hunter2@db", "names no database"),
        ("mysql://ann:hunter2@a,b/shop", "several servers"),
        ("mysql://db/shop?pasword=hunter2", "unknown MySQL URL parameter 'pasword'"),
        ("mysql://ann:hunter2@db/shop?ssl-mode=maybe", "one of disabled.*got 'maybe'"),
        ("mysql://db/shop?ssl=false&ssl_ca=/ca", "both disables"),
        ("mysql://db/shop?ssl_key=/k", "without ssl_cert"),
        ("mysql://ann:hunter2@db/shop?ssl-mode=VERIFY_CA", "any publicly signed.*Give ssl_ca"),
        ("mysql://db/shop?ssl_verify_cert=true", "any publicly signed.*VERIFY_IDENTITY"),
        ("mysql://db/shop?charset=latin1", "Remove charset"),
        ("mysql://db/shop?read_timeout=0", "positive number"),
        ("sqlite:///:memory:", "in-memory.*sqlite:///jobs.db"),
        ("sqlite://:memory:", "in-memory"),
        ("sqlite://", "names no file"),
        ("sqlite:///data/", "names no file"),
        ("sqlite://jobs.db", "two slashes.*sqlite:///jobs.db"),
        ("sqlite:///jobs.db?key=hunter2", "no parameters but mode=ro, got 'key'"),
    ],
)
def test_a_mistake_is_named_without_the_password(text, message):
    with pytest.raises(InvalidURL, match=message) as caught:
        parse_url(text)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None
