"""A server set up as hosted ones are: TLS, tokens, a socket, and roles for an HTTP API."""

import os
import ssl
from contextlib import ExitStack, closing
from functools import partial

import psycopg
import pytest

from skiplock import DatabaseUnavailable, Skiplock
from skiplock.db.dialects.dialect import TABLES
from skiplock.store import migrate
from tests.cli.test_doctor import report, says
from tests.conftest import started
from tests.db.test_mysql_tls import write_certificate
from tests.support.releases import FIRST, Deployment, unpack
from tests.support.servers import Postgres, execute, fresh_database

pytestmark = pytest.mark.slow

# As in Supabase's first migration, and a grant to a role of the user's.
DEFAULT_PRIVILEGES = """
    ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES
        TO anon, authenticated, service_role;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON SEQUENCES
        TO anon, authenticated, service_role;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES
        TO clerk"""


@pytest.fixture(scope="module")
def server():
    """Its certificate, ours.pem, is for localhost. It has no superuser for the application."""
    server = Postgres()
    ours = write_certificate(server.directory / "ours.pem")
    write_certificate(server.directory / "other.pem")
    ours.chmod(0o600)
    rules = server.directory / "hba.conf"
    rules.write_text(
        "host all tokened all scram-sha-256\nhost all all all trust\nlocal all all trust"
    )
    for file in ours, rules:
        os.chown(file, server.directory.stat().st_uid, -1)
    server.options = ["--ssl=on", f"--ssl_cert_file={ours}", f"--ssl_key_file={ours}"]
    server.options.append(f"--hba_file={rules}")
    with ExitStack() as stack:
        started(stack, server)
        for role in ("anon", "authenticated", "service_role", "clerk LOGIN", "owner LOGIN"):
            execute(server.url, f"CREATE ROLE {role}")
        yield server


@pytest.fixture
def url(server):
    """A database, as a role that may create tables in it and is no superuser."""
    with fresh_database(server.url) as fresh:
        execute(fresh, f"ALTER DATABASE {fresh.rpartition('/')[2]} OWNER TO owner")
        yield fresh.replace("postgres@", "owner@")


def privileges(sql, role):
    """What a role has been granted on each table and sequence."""
    select = """SELECT relname, array_agg(privilege_type ORDER BY privilege_type)
        FROM pg_class, aclexplode(relacl) WHERE grantee = CAST(%s AS regrole) GROUP BY 1"""
    return dict(sql(select, [role]))


def make_first_version(sql, schema):
    dialect = Skiplock(sql.url, schema=schema)._database.dialect
    sql(f"CREATE SCHEMA IF NOT EXISTS {schema}")
    sql(";".join(migrate.scripts(dialect)[0].statements))


def upgrade(url, **options):
    with closing(Skiplock(url, **options)) as app:
        app.migrate()


@pytest.mark.parametrize("way", ["first use", "migration_sql", "upgrade", "defaults removed"])
def test_tables_in_public_are_closed_to_the_roles_of_an_http_api(url, sql, way):
    sql(f"{DEFAULT_PRIVILEGES}; CREATE TABLE posts (id serial)")
    before = {role: privileges(sql, role) for role in ("anon", "authenticated")}
    with closing(Skiplock(url, schema="public")) as app:
        if way == "migration_sql":
            for statement in app.migration_sql():
                sql(statement)
        elif way != "first use":
            make_first_version(sql, "public")
            says(report(url, "--schema", "public")["grants"], "warning", "anon, authenticated")
        if way == "defaults removed":
            sql("ALTER DEFAULT PRIVILEGES IN SCHEMA public REVOKE ALL ON TABLES FROM anon")
        app.connect()

    assert {role: privileges(sql, role) for role in before} == before
    assert privileges(sql, "service_role").keys() > set(TABLES)
    with closing(Skiplock(url.replace("owner@", "clerk@"), schema="public")) as app:
        handle = app.task(lambda: 7, name="seven").enqueue()
        app.worker().run(until_idle=True)
        assert handle.result(0) == 7
    says(report(url, "--schema", "public")["grants"], "ok", "clerk, service_role")


@pytest.mark.parametrize("schema", ["skiplock", "public"])
def test_a_grant_that_lets_a_signed_in_user_enqueue_is_kept(url, sql, schema):
    sql(DEFAULT_PRIVILEGES)
    make_first_version(sql, schema)
    sql(f"REVOKE ALL ON {schema}.job FROM authenticated")
    sql(f"GRANT INSERT ON {schema}.job TO authenticated")
    upgrade(url, schema=schema)
    kept = privileges(sql, "authenticated")
    assert (kept.keys() & set(TABLES), kept["job"]) == ({"job"}, ["INSERT"])
    says(report(url, "--schema", schema)["grants"], "ok", "authenticated")


def test_a_table_that_the_user_has_given_a_policy_keeps_its_grants(url, sql):
    sql(DEFAULT_PRIVILEGES)
    make_first_version(sql, "public")
    for table in ("job", "worker"):
        sql(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
        sql(f"CREATE POLICY own ON {table} FOR SELECT TO authenticated USING (false)")
    upgrade(url, schema="public")
    assert privileges(sql, "authenticated").keys() == {"job", "job_id_seq", "worker"}


def test_a_role_of_the_same_name_that_logs_in_is_the_applications_own(server, url, sql, request):
    execute(server.url, "ALTER ROLE anon LOGIN")
    request.addfinalizer(partial(execute, server.url, "ALTER ROLE anon NOLOGIN"))
    sql(DEFAULT_PRIVILEGES)
    upgrade(url, schema="public", prefix="our_")
    assert privileges(sql, "anon").keys() > {f"our_{name}" for name in TABLES}
    assert privileges(sql, "authenticated") == {}


def test_the_first_release_works_on_after_its_tables_are_closed(url, sql, tmp_path):
    sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon")
    source = unpack(FIRST, tmp_path)
    with closing(Deployment(url, tmp_path, lambda release: source)) as deployment:
        old = deployment.start(FIRST)
        old.migrate()
        assert "job" in privileges(sql, "anon")
        upgrade(url)
        assert privileges(sql, "anon") == {}
        job = old.enqueue("receipt")
        old.drain()
        assert old.result(job) == "RECEIPT"


def test_cloud_sqls_socket_parameter(server, url):
    path = f"{server.directory}/.s.PGSQL.{server.port}"
    address = f"postgresql+pg8000://owner@/{url.rpartition('/')[2]}?unix_sock={path}"
    with closing(Skiplock(address)) as app:
        assert app.send("q", 1).get().data == 1


def test_an_async_function_gives_each_new_token(server):
    execute(server.url, "CREATE ROLE tokened LOGIN SUPERUSER PASSWORD 'first'")
    tokens = ["first"]

    async def token():
        return tokens[-1]

    with closing(Skiplock(server.url.replace("postgres@", "tokened@"), password=token)) as app:
        sent = app.send("q", 1)
        execute(server.url, "ALTER ROLE tokened PASSWORD 'second'")
        app.close()
        with pytest.raises(DatabaseUnavailable, match="password authentication failed"):
            sent.get()
        tokens.append("second")
        assert sent.get().data == 1


@pytest.mark.skipif(psycopg.pq.__impl__ != "binary", reason="the system's libpq finds its own CAs")
@pytest.mark.parametrize(
    ("trusted", "host", "query", "variables", "refusal"),
    [
        ("ours", "localhost", "sslrootcert=system", {}, None),
        ("ours", "localhost", "sslrootcert=system&sslmode=verify-full", {}, None),
        ("ours", "localhost", "", {"PGSSLROOTCERT": "system"}, None),
        ("other", "localhost", "sslrootcert=system", {"SSL_CERT_FILE": "ours.pem"}, None),
        ("other", "localhost", "sslrootcert=system", {}, "certificate verify failed"),
        ("ours", "127.0.0.1", "sslrootcert=system", {}, "does not match host name"),
        ("ours", "localhost", "sslrootcert=system&sslmode=require", {}, "weak sslmode"),
        ("ours", "localhost", "sslrootcert=system", {"PGSSLMODE": "verify-ca"}, "weak sslmode"),
    ],
)
def test_the_systems_cas(server, url, monkeypatch, trusted, host, query, variables, refusal):
    monkeypatch.chdir(server.directory)
    paths = ssl.get_default_verify_paths()._replace(cafile=f"{trusted}.pem")
    with monkeypatch.context() as patch:
        patch.setattr(ssl, "get_default_verify_paths", lambda: paths)
        for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
            patch.delenv(name, raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        address = f"{url.replace('127.0.0.1', host)}?hostaddr=127.0.0.1&{query}"
        with closing(Skiplock(address)) as app:
            if refusal:
                with pytest.raises(DatabaseUnavailable, match=refusal):
                    app.connect()
            else:
                encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
                assert app._database.run(lambda db: db.execute(encrypted)) == [(True,)]
