"""Throwaway database servers, run from the installed binaries."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urlsplit

import psycopg
import pymysql

from skiplock.db.drivers.mysql_tls import pymysql_arguments
from skiplock.db.url import parse_url

# Remembers the last pid it was told. Its input ends only if the tests were killed.
WATCHDOG = """
while read -r line; do pid=$line; done
[ -n "$pid" ] && kill -"$1" "$pid" && sleep 2
rm -rf "$2"
"""


class NotInstalled(Exception):
    """A server's program is missing. The message says how to install it."""


def connect(url, *, autocommit=False):
    """Open a connection with the plain driver."""
    address = parse_url(url)
    if address.kind == "postgresql":
        role = "read-write" if "," in address.params.get("host", "") else "any"
        params = {"target_session_attrs": role, **address.params}
        return psycopg.connect(**params, autocommit=autocommit)
    if address.kind == "mysql":
        return pymysql.connect(**pymysql_arguments(address.params), autocommit=autocommit)
    level = None if autocommit else ""
    path = address.params["path"]
    return sqlite3.connect(path, timeout=30, isolation_level=level, check_same_thread=False)


def execute(url, statement, params=()):
    """Run a statement on a connection of its own. %s is a placeholder on every database."""
    with closing(connect(url, autocommit=True)) as db:
        cursor = db.cursor()
        if not params:
            cursor.execute(statement)
        elif isinstance(db, sqlite3.Connection):
            cursor.execute(statement.replace("%s", "?").replace("%%", "%"), params)
        else:
            cursor.execute(statement, params)
        return list(cursor.fetchall()) if cursor.description else []


def loopback_url(url, port):
    """Return the URL of the same database behind a local port, without TLS."""
    address = parse_url(url)
    params = address.params
    user, password = (quote(params.get(name, ""), safe="") for name in ("user", "password"))
    database = quote(params.get("dbname") or params["database"], safe="")
    query = "sslmode=disable" + ("&gssencmode=disable" if address.kind == "postgresql" else "")
    who = f"{user}:{password}" if password else user
    return f"{address.kind}://{who}@127.0.0.1:{port}/{database}?{query}"


def database_name():
    return f"skiplock_test_{secrets.token_hex(6)}"


def url_of(server_url, name):
    """Return the URL of another database on the same server."""
    parts = urlsplit(server_url)
    return f"{parts.scheme}://{parts.netloc}/{name}{parts.query and '?' + parts.query}"


def drop_database(admin, name):
    """Drop a database, even if it has sessions. `admin` is a connection in autocommit."""
    cursor = admin.cursor()
    if isinstance(admin, psycopg.Connection):
        cursor.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        return
    cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [name])
    for (session,) in cursor.fetchall():
        with suppress(pymysql.OperationalError):  # It has ended by itself.
            cursor.execute(f"KILL {session}")
    cursor.execute(f"DROP DATABASE IF EXISTS {name}")


@contextmanager
def fresh_database(server_url):
    """Yield the URL of a new, empty database, and drop the database afterwards."""
    name = database_name()
    execute(server_url, f"CREATE DATABASE {name}")
    try:
        yield url_of(server_url, name)
    finally:
        with closing(connect(server_url, autocommit=True)) as admin:
            drop_database(admin, name)


def free_port():
    # Below the ephemeral range, so that no client takes the port of a stopped server.
    while True:
        port = 15000 + secrets.randbelow(17000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def find(*names, package, also=()):
    directories = [*os.get_exec_path(), *map(str, also), "/usr/sbin", "/usr/libexec"]
    for name in names:
        if program := shutil.which(name, path=os.pathsep.join(directories)):
            return Path(program)
    raise NotInstalled(f"{names[0]} is not installed: apt-get install {package}")


class Server:
    """A process with a directory and a port. `with` starts it, and removes it afterwards.

    `options` are added to the command line at each start. The directory is made in `parent`.
    """

    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __init__(self, *options, parent=None):
        self.options = list(options)
        self.port = free_port()
        self.process = None
        self._initialised = False
        self._identity = {}
        root = os.geteuid() == 0
        parent = parent or ("/tmp" if root else None)
        self.directory = Path(tempfile.mkdtemp(prefix="skiplock-", dir=parent))
        if root:  # The servers refuse to run as root.
            nobody = pwd.getpwnam("nobody")
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        self.data = self.directory / "data"
        self.log = self.directory / "log"
        self._watchdog = subprocess.Popen(
            ["sh", "-c", WATCHDOG, "sh", str(self.crash_signal.value), self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception):
        self.close()

    def start(self):
        """Start on the same port and data as before, and wait until queries are answered."""
        if self.process:
            return
        if not self._initialised:
            self._initialise()
            self._initialised = True
        self._spawn(*self._command(), *self.options)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError, pymysql.OperationalError):
                execute(self.url, "SELECT 1")
                return
            time.sleep(0.02)
        self.stop(crash=True)
        raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()}")

    def stop(self, crash=False):
        """Shut down without waiting for clients. After a crash, the next start must recover."""
        if self.process:
            self.process.send_signal(self.crash_signal if crash else self.stop_signal)
            self._wait()

    def close(self):
        self.stop(crash=True)
        self._watchdog.kill()
        self._watchdog.communicate()
        shutil.rmtree(self.directory)

    def _spawn(self, *command):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=os.environ | {"TMPDIR": str(self.directory), "LC_ALL": "C"},
                # Ctrl-C must leave the server up for the fixtures' teardown.
                start_new_session=True,
                **self._identity,
            )
        self._watchdog.stdin.write(b"%d\n" % self.process.pid)

    def _wait(self):
        status = self.process.wait(60)
        self.process = None
        self._watchdog.stdin.write(b"\n")
        return status

    def _run(self, *command):
        self._spawn(*command)
        if self._wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log.read_text()}")


class Postgres(Server):
    stop_signal = signal.SIGINT
    # Unlike SIGKILL this takes the backends too, and it still skips the checkpoint.
    crash_signal = signal.SIGQUIT

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    @cached_property
    def _program(self):
        also = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        if shutil.which("pg_config"):
            answer = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True)
            also = [*answer.stdout.splitlines(), *also]
        return find("postgres", package="postgresql", also=also).resolve()

    def _initialise(self):
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        self._run(self._program.with_name("initdb"), *options, self.data)

    def _command(self):
        return [
            self._program,
            *("-D", self.data),
            f"--port={self.port}",
            "--listen_addresses=127.0.0.1",
            f"--unix_socket_directories={self.directory}",
            "--max_connections=300",
        ]


class MariaDB(Server):
    """MariaDB, or Oracle's MySQL where that is what is installed."""

    @property
    def url(self):
        # Unless TLS is off, PyMySQL loads the system's certificates at every connect.
        return f"mysql://root@127.0.0.1:{self.port}/skiplock?ssl-mode=disabled"

    def _initialise(self):
        self._program = find("mariadbd", "mysqld", package="mariadb-server")
        self.oracle = b"MariaDB" not in subprocess.check_output([self._program, "--version"])
        options = ["--no-defaults", f"--datadir={self.data}"]
        if self.oracle:
            self._run(self._program, *options, "--initialize-insecure")
        else:
            install = find("mariadb-install-db", "mysql_install_db", package="mariadb-server")
            self._run(
                install, *options, "--auth-root-authentication-method=normal", "--skip-test-db"
            )
        (self.directory / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS skiplock;\n")
        (self.directory / "init.sql").chmod(0o644)

    def _command(self):
        return [
            self._program,
            "--no-defaults",
            f"--datadir={self.data}",
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            f"--socket={self.directory}/mysql.sock",
            f"--init-file={self.directory}/init.sql",
            "--max-connections=300",
            *(["--mysqlx=OFF"] if self.oracle else []),
        ]


class PgBouncer(Server):
    """A pooler in transaction mode, with two connections to the database at `target`."""

    stop_signal = signal.SIGKILL  # On SIGTERM, newer versions wait for their clients.

    def __init__(self, target):
        super().__init__()
        self._target = parse_url(target).params
        self.url = loopback_url(target, self.port)

    def _initialise(self):
        self._program = find("pgbouncer", package="pgbouncer")
        target = {"user": pwd.getpwuid(os.geteuid()).pw_name, **self._target}
        names = target.keys() & {"host", "port", "user", "password"}
        server = " ".join("{}='{}'".format(n, target[n].replace("'", "''")) for n in names)
        settings = self.directory / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\n{target['dbname']} = {server}\n"
            "[pgbouncer]\n"
            "listen_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\n"
            "unix_socket_dir =\n"
            "auth_type = any\n"
            "pool_mode = transaction\n"
            "default_pool_size = 2\n"
        )
        settings.chmod(0o644)

    def _command(self):
        return [self._program, "pgbouncer.ini"]
