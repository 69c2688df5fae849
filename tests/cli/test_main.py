"""The command as a whole: finding the app, reporting mistakes, and `skiplock migrate`."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from skiplock.cli import main
from skiplock.cli.interrupts import interruptible
from skiplock.db.url import parse_url

COMMAND = str(Path(sys.executable).with_name("skiplock"))
UNWANTED = "SKIPLOCK_URL", "NO_COLOR", "FORCE_COLOR"

APP = """
from skiplock import Skiplock
jobs = Skiplock("sqlite:///jobs.db")

@jobs.task
def ping(): ...
"""


def environment(**variables):
    return {name: value for name, value in os.environ.items() if name not in UNWANTED} | variables


def skiplock(folder, *arguments, command=(COMMAND,), **variables):
    return subprocess.run(
        [*command, *arguments],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=60,
    )


def call(folder, *arguments, **variables):
    """As `skiplock`, but in this process, so not for a `worker` that gets as far as to start."""
    known, on_sigterm = set(sys.modules), signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", sys.path.copy())
        patch.setattr(log := logging.getLogger("skiplock"), "handlers", log.handlers.copy())
        variables = dict.fromkeys(UNWANTED) | variables
        ran = CliRunner().invoke(main, arguments, env=variables, catch_exceptions=False)
    signal.signal(signal.SIGTERM, on_sigterm)
    for name in sys.modules.keys() - known:
        if Path(vars(sys.modules[name]).get("__file__") or "").is_relative_to(folder):
            del sys.modules[name]
    return subprocess.CompletedProcess(arguments, ran.exit_code, ran.stdout, ran.stderr)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))


def assert_one_line(ran, words):
    assert ran.returncode == 1
    [line] = ran.stderr.splitlines()
    assert line.startswith("Error: ")
    assert words in line


@pytest.mark.parametrize("command", [[COMMAND], [sys.executable, "-m", "skiplock"]])
def test_the_version_is_shown(tmp_path, command):
    ran = skiplock(tmp_path, "--version", command=command)
    assert ran.stdout == f"skiplock {version('skiplock')}\n"


@pytest.mark.parametrize(
    "target",
    ["shop:jobs", "--app=shop", "shop.py", "web:box.jobs", "bin/run-it.py:jobs", "src/pkg/app.py"],
)
def test_the_app_is_found(tmp_path, target):
    files = {
        "shop.py": APP + "alias = jobs",
        "web.py": "import shop as box",
        "bin/run-it.py": "import sibling; from shop import jobs",
        "bin/sibling.py": "",
        "src/pkg/__init__.py": "",
        "src/pkg/app.py": APP.partition("@")[0] + "from . import tasks",
        "src/pkg/tasks.py": "from pkg.app import jobs\njobs.task(lambda: None, name='ping')",
    }
    write(tmp_path, files)
    ran = skiplock(tmp_path, "worker", target, "--until-idle")
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("worker nowhere.jobs:jobs", "no module 'nowhere.jobs'"),
        ("worker shop.jobs", "no module 'shop.jobs'"),
        ("worker :jobs", "a module's full name"),
        ("worker no/where.py:jobs", "no Python file"),
        ("worker lib/queue.py", "the name of another module"),
        ("worker shop:job", "no attribute 'job'. Its Skiplock apps: jobs."),
        ("worker shop:ping", "is a Task, not a Skiplock"),
        ("worker json", "no Skiplock in"),
        ("worker two", "two:jobs or two:other"),
        ("worker wrong", "not a supported database"),
        ("worker shop -c 0", "concurrency must be"),
        ("worker shop -q a,,b", "queues must be"),
        ("migrate", "or set SKIPLOCK_URL"),
        ("migrate mysql://ann:secret@127.0.0.1/shop", "got a URL"),
        ("migrate shop --schema other", "not both"),
        ("migrate shop --after 1", "--after goes with --sql"),
        ("migrate --url sqlite:///no/where.db", "folder does not exist"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, arguments, words):
    files = {
        "shop.py": APP,
        "lib/queue.py": APP,
        "two.py": APP + "other = Skiplock('sqlite:///other.db')",
        "wrong.py": APP.replace("sqlite:", "oracle:"),
    }
    write(tmp_path, files)
    ran = call(tmp_path, *arguments.split())
    assert_one_line(ran, words)
    assert "secret" not in ran.stderr


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
@pytest.mark.parametrize("command", ["worker", "migrate", "demo"])
def test_an_unreachable_database_is_one_line(tmp_path, scheme, command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"{scheme}://ann:secret@127.0.0.1:{deaf.getsockname()[1]}/shop"
        write(tmp_path, {"shop.py": APP.replace("sqlite:///jobs.db", url)})
        run, where = (skiplock, "shop") if command == "worker" else (call, f"--url={url}")
        ran = run(tmp_path, command, where)
    assert_one_line(ran, "127.0.0.1")
    assert "secret" not in ran.stderr


@pytest.mark.parametrize("line", ["1 / 0", "import not_installed", "raise EOFError", "def ("])
def test_an_exception_in_the_users_module_keeps_its_traceback(tmp_path, line):
    write(tmp_path, {"shop.py": line})
    ran = call(tmp_path, "worker", "shop")
    assert ran.returncode == 1
    assert 'shop.py", line 1' in ran.stderr


def assert_usable(jobs):
    answer = jobs.task(lambda: 42, name="answer")
    handle = answer.enqueue()
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == 42


def test_migrate_says_what_it_did(tmp_path, url, make_app):
    names = ["--schema", "shop", "--prefix", "q_"]
    assert call(tmp_path, "migrate", "--url", url, *names).stdout.startswith("Applied ")
    assert "up to date" in call(tmp_path, "migrate", *names, SKIPLOCK_URL=url).stdout
    assert_usable(make_app(schema="shop", prefix="q_", auto_migrate=False))


@pytest.mark.parametrize("app", ["shop", "--app=shop"])
def test_migrate_takes_the_database_of_an_app(tmp_path, app):
    write(tmp_path, {"shop.py": APP})
    ran = skiplock(tmp_path, "migrate", app, SKIPLOCK_URL="sqlite:///other.db")
    assert ran.returncode == 0
    assert [path.name for path in tmp_path.glob("*.db")] == ["jobs.db"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["migrate", "shop", "--app=other"], "Give APP or --app, not both"),
        (["migrate", ""], "a module's full name"),
        (["worker"], "Name the app"),
    ],
)
def test_an_app_that_is_unclear_is_not_guessed(tmp_path, arguments, words):
    assert words in call(tmp_path, *arguments, SKIPLOCK_URL="sqlite:///other.db").stderr
    assert not any(tmp_path.iterdir())


def client_for(url):
    """The database's own command-line client, and the variables that it needs."""
    address = parse_url(url)
    params = address.params
    if address.kind == "sqlite":
        return ["sqlite3", "-bail", params["path"]], {}
    if address.kind == "postgresql":
        return ["psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", url], {}
    options = [f"--{name}={params[name]}" for name in ("host", "port", "user") if name in params]
    program = "mariadb" if shutil.which("mariadb") else "mysql"
    password = os.fsdecode(params.get("password", ""))
    return [program, "--no-defaults", *options, params["database"]], {"MYSQL_PWD": password}


def test_the_printed_script_runs_in_the_databases_own_client(tmp_path, url, make_app):
    client, variables = client_for(url)
    if not shutil.which(client[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{client[0]} is not installed")
    script = call(tmp_path, "migrate", "--url", url, "--sql").stdout
    subprocess.run(client, input=script, text=True, check=True, env=environment(**variables))
    jobs = make_app(auto_migrate=False)
    assert_usable(jobs)
    assert jobs.migrate() == 0


def test_printing_the_script_makes_no_connection(tmp_path):
    arguments = ["migrate", "--url", "sqlite:///jobs.db", "--sql"]
    assert "CREATE TABLE" in call(tmp_path, *arguments).stdout
    assert call(tmp_path, *arguments, "--after", "999").stdout.startswith("-- There is no")
    assert not any(tmp_path.iterdir())


def test_a_signal_that_lands_in_a_finaliser_still_interrupts():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def command():
        with interruptible():
            Garbage()
            time.sleep(5)

    with pytest.raises(KeyboardInterrupt):
        command()


def test_sigterm_ends_a_containers_first_process_while_it_imports_the_app(tmp_path):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.call([*unshare, "true"]):
        pytest.skip("needs the right to make a process namespace")
    (tmp_path / "slow.py").write_text(f"import os\nos.kill(os.getpid(), {signal.SIGTERM:d}){APP}")
    ran = skiplock(tmp_path, "worker", "slow", "--until-idle", command=[*unshare, COMMAND])
    assert ran.returncode == 128 + signal.SIGTERM, ran.stderr
