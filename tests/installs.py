"""Install Skiplock as its users do, and use it from there.

    python -m tests.installs [--lowest] [--python PATH] [EXTRA ...]

The base, and each extra alone, go into clean environments outside the checkout: from a wheel that
is built from the sdist, and from the git URL of the last commit. Each environment then tries every
feature, which must work if its extra is there, and otherwise name that extra.
"""

import argparse
import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import tomllib
import urllib.request
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import dedent

import psutil

from tests.support.servers import MariaDB, Postgres, fresh_database

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
FOR_USERS = [name for name in EXTRAS if not name.startswith(("test", "lint", "docs"))]
LONGEST_INSTALL, LONGEST_COMMAND = 300, 60

APP = """
from skiplock import Skiplock

jobs = Skiplock("sqlite:///jobs.db")

@jobs.task
def double(number: int) -> int:
    return 2 * number
"""


class Broken(Exception):
    """What a command did wrong, with its output."""


def run(*command, cwd=ROOT, env=None, timeout=LONGEST_INSTALL):
    with started(*command, cwd=cwd, env=env, stdout=subprocess.PIPE) as process:
        output = process.communicate(timeout=timeout)[0]
    if process.returncode:
        raise Broken(output)
    return output


@contextmanager
def started(*command, **options):
    """A process that is gone afterwards, with all that it started."""
    with subprocess.Popen(
        command, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            # A supervisor's workers are in groups of their own, and would still be using files.
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def expect(wanted, text):
    if wanted not in text:
        raise Broken(f"Expected {wanted!r} in:\n{text}")


class Environment:
    """A virtual environment, and a folder with a small app to run it in."""

    def __init__(self, folder, servers):
        self.bin, self.folder, self.servers = folder / "venv/bin", folder / "app", servers
        self.folder.mkdir(parents=True)
        (self.folder / "shop.py").write_text(APP)
        ours = ("PYTHON", "SKIPLOCK_", "DJANGO_")
        variables = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
        self.options = {"cwd": self.folder, "env": variables}

    def skiplock(self, *arguments):
        return run(self.bin / "skiplock", *arguments, timeout=LONGEST_COMMAND, **self.options)

    def call(self, function, *arguments):
        """Run a function of this module in the environment. It must import what it needs."""
        code = f"{dedent(inspect.getsource(function))}\n{function.__name__}(*{arguments!r})"
        return run(self.bin / "python", "-c", code, timeout=LONGEST_COMMAND, **self.options)

    @contextmanager
    def serving(self, *arguments):
        """Start a command, and yield a function that waits for a pattern in its output."""
        log = self.folder.parent / "log"

        def wait_for(pattern):
            deadline = time.monotonic() + LONGEST_COMMAND
            while True:
                has_ended = process.poll() is not None
                if found := re.search(pattern, log.read_text(), re.DOTALL):
                    return found
                if has_ended or time.monotonic() > deadline:
                    raise Broken(log.read_text())
                time.sleep(0.05)

        with (
            log.open("w") as file,
            started(self.bin / "skiplock", *arguments, stdout=file, **self.options) as process,
        ):
            yield wait_for


def fetch(url, token=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, None, 20
    ) as got:
        return got.read().decode()


def base(environment):
    def work():
        import sys

        from shop import double, jobs

        import skiplock
        from skiplock.testing import Kit

        assert skiplock.__file__.startswith(sys.prefix), skiplock.__file__
        for when in ("0 8 L * *", "FREQ=MONTHLY;BYDAY=-1FR"):
            assert jobs.schedule(when[0], when, double.prepare(1), tz="Asia/Bangkok").preview(1)
        with Kit(jobs) as kit:
            handle = double.enqueue(21)
            kit.drain()
            assert handle.result() == 42

    environment.call(work)
    demo(environment, "sqlite:///jobs.db")
    environment.skiplock("enqueue", "--app", "shop", "double", '{"number": 4}')
    expect("completed", environment.skiplock("worker", "shop", "--until-idle"))
    expect("double", environment.skiplock("jobs", "list", "--app", "shop"))


def demo(environment, url):
    (files := environment.folder / "files").mkdir(exist_ok=True)
    (files / "words.txt").write_text("words " * 100)
    environment.skiplock("migrate", "--url", url)
    environment.skiplock("demo", "files", "--url", url)
    environment.skiplock("queues", "list", "--url", url)


def postgres(environment):
    with fresh_database(environment.servers["postgres"]) as url:
        demo(environment, url)


def mysql(environment):
    with fresh_database(environment.servers["mysql"]) as url:
        demo(environment, url)


def pgmq(environment):
    def work(url):
        from skiplock import Job, Skiplock

        jobs = Skiplock(url)
        jobs.queue("orders", source="pgmq")

        @jobs.handler("orders")
        def ship(job: Job[int]) -> int:
            return job.data + 1

        handle = jobs.send("orders", 1)
        jobs.worker().run(until_idle=True)
        assert handle.result(10) == 2

    with fresh_database(environment.servers["postgres"]) as url:
        environment.call(work, url)


def encryption(environment):
    def work():
        from skiplock import Skiplock
        from skiplock.codecs import Encrypted

        jobs = Skiplock("sqlite:///sealed.db", codec=Encrypted(keys=[Encrypted.new_key()]))

        @jobs.task
        def echo(text: str) -> str:
            return text

        handle = echo.enqueue("in the clear")
        jobs.worker().run(until_idle=True)
        assert handle.result(10) == "in the clear"
        assert "in the clear" not in handle.get().payload

    environment.call(work)


def board(environment):
    pages = "", "queues", "jobs", "jobs/1", "failures", "workflows", "schedules", "workers"
    with environment.serving("board", "--app", "shop", "--port", "0") as wait_for:
        address, token = wait_for(r"(http://\S+)/#token=(\S+)\s").groups()
        shown = "".join(fetch(f"{address}/{page}", token) for page in pages)
        expect("double", shown)
        for file in (ROOT / "src/skiplock/board/static").iterdir():
            expect(f"/static/{file.name}", shown)
            fetch(f"{address}/static/{file.name}")


def prometheus(environment):
    def work():
        from shop import double, jobs

        from skiplock.telemetry.prometheus import register_queues, register_workers

        register_workers(jobs)
        register_queues(jobs)
        double.enqueue(1)
        jobs.worker().run(until_idle=True)

        from prometheus_client import generate_latest

        print(generate_latest().decode())

    metrics = environment.call(work)
    expect("skiplock_attempts_total{", metrics)
    expect("skiplock_database_up 1", metrics)
    with environment.serving("worker", "shop", "--listen", "0") as wait_for:
        address = wait_for(r"(http://[\d.]+:\d+)\D")[1]
        expect("skiplock_worker_live", fetch(f"{address}/metrics"))


def opentelemetry(environment):
    def work():
        from shop import jobs

        from skiplock.telemetry.opentelemetry import instrument

        instrument(jobs)

        from opentelemetry import baggage, context

        @jobs.task
        def tenant() -> str:
            return baggage.get_baggage("tenant")

        context.attach(baggage.set_baggage("tenant", "acme"))
        handle = tenant.enqueue()
        context.attach(context.Context())
        jobs.worker().run(until_idle=True)
        assert handle.result(10) == "acme"

    environment.call(work)


def reload(environment):
    with environment.serving("worker", "shop", "--reload") as wait_for:
        wait_for("runs up to")
        (environment.folder / "shop.py").write_text(APP)
        wait_for("runs up to.*runs up to")


def fastapi(environment):
    def work():
        import asyncio

        from shop import double, jobs

        from skiplock.integrations.fastapi import SkiplockDep, install

        assert SkiplockDep

        from fastapi import FastAPI

        async def serve(app):
            install(app, jobs)
            async with app.router.lifespan_context(app):
                assert await (await double.aenqueue(2)).aresult(10) == 4

        asyncio.run(serve(FastAPI()))

    environment.call(work)


def django(environment):
    def work():
        import django
        from django.conf import settings
        from django.core.management import call_command

        settings.configure(
            INSTALLED_APPS=["skiplock.integrations.django"],
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
        )
        django.setup()
        call_command("migrate")

        from skiplock.integrations.django import jobs

        @jobs.task
        def triple(number: int) -> int:
            return 3 * number

        handle = triple.enqueue(2)
        call_command("skiplock_worker", "--until-idle")
        assert handle.result(10) == 6

    environment.call(work)


FEATURES = postgres, mysql, pgmq, encryption, board, prometheus, opentelemetry, reload
# Whoever imports one of these has the framework already, so there is no error to check.
FRAMEWORKS = fastapi, django


def included(extra):
    """An extra, and those that it brings."""
    brought = re.findall(r"skiplock\[(.*?)]", " ".join(EXTRAS.get(extra, ())))
    return {extra}.union(*(included(name) for names in brought for name in names.split(",")))


def check(environment, extra):
    """Yield what is wrong."""
    has = included(extra) | {"base"}
    for feature in (base, *FEATURES, *FRAMEWORKS):
        name = feature.__name__
        if name not in has and feature in FRAMEWORKS:
            continue
        lacking = "postgres" if feature is pgmq and "postgres" not in has else name
        try:
            feature(environment)
        except (Broken, OSError, subprocess.TimeoutExpired) as error:
            if name in has or f"needs the {lacking!r} extra" not in str(error):
                yield f"{name}: {error}"
        else:
            # An extra may bring another's package along, as PyMySQL does cryptography.
            if name not in has and extra == "base":
                yield f"{name} worked without its extra."


def build(uv, folder):
    """Build the sdist and, from that, the wheel. Check what they hold, and return the wheel."""
    run(uv, "build", "--out-dir", folder)
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "src").split()
    source = {name.removeprefix("src/") for name in files if (ROOT / name).exists()}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if packed != source:
        raise Broken(f"The wheel and src/ differ in {sorted(packed ^ source)}")
    with tarfile.open(sdist) as archive:
        tops = sorted({name.split("/")[1] for name in archive.getnames()})
    print(f"wheel: {wheel.stat().st_size:,} bytes, with the {len(packed)} files of src/")
    print(f"sdist: {sdist.stat().st_size:,} bytes, with {', '.join(tops)}", flush=True)
    return wheel


def install(uv, environment, source, extra, *, lowest):
    python = "--python", environment.bin / "python"
    wanted = f"skiplock @ {source}" if extra == "base" else f"skiplock[{extra}] @ {source}"
    if lowest:
        # From pyproject.toml, since those of a wheel are not direct dependencies.
        extras = [f"--extra={name}" for name in included(extra) - {"base"}]
        lowest_direct = "--resolution=lowest-direct", "--requirements=pyproject.toml"
        run(uv, "pip", "install", "--compile-bytecode", *python, *lowest_direct, *extras)
        run(uv, "pip", "install", "--compile-bytecode", *python, "--no-deps", wanted)
    elif source.startswith("git+") and extra == "base":  # Once with pip, which is slower.
        run(sys.executable, "-m", "pip", *python, "install", wanted)
    else:
        run(uv, "pip", "install", "--compile-bytecode", *python, wanted)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.installs")
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help="base, or an extra. Default all")
    parser.add_argument("--lowest", action="store_true", help="the oldest versions allowed")
    parser.add_argument("--python", default=sys.executable, help="the Python to install for")
    options = parser.parse_args()
    if unknown := set(options.extras) - {"base", *FOR_USERS}:
        parser.error(f"no such extra: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    faults = 0
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="skiplock-installs-")))
        if not (uv := shutil.which("uv")):
            run(sys.executable, "-m", "pip", "install", "--target", scratch / "uv", "uv")
            uv = scratch / "uv/bin/uv"
        os.environ.setdefault("UV_CACHE_DIR", str(scratch / "cache"))
        servers = {
            name: os.environ.get(f"SKIPLOCK_TEST_{name.upper()}_URL")
            or stack.enter_context(server()).url
            for name, server in (("postgres", Postgres), ("mysql", MariaDB))
        }
        sources = {"wheel": build(uv, scratch / "dist").as_uri()}
        if not options.lowest:
            # pip 23 refuses a URL that has no host.
            repository = ROOT.as_uri().replace("file://", "git+file://localhost")
            sources["git"] = f"{repository}@{run('git', 'rev-parse', 'HEAD').strip()}"
        for kind, source in sources.items():
            for extra in options.extras or ["base", *FOR_USERS]:
                began, folder = time.monotonic(), scratch / f"{kind}-{extra}"
                environment = Environment(folder, servers)
                run(uv, "venv", "--python", options.python, folder / "venv")
                try:
                    install(uv, environment, source, extra, lowest=options.lowest)
                    wrong = list(check(environment, extra))
                except Broken as error:
                    wrong = [f"install: {error}"]
                shutil.rmtree(folder)
                faults += len(wrong)
                verdict, took = "FAILED" if wrong else "ok", time.monotonic() - began
                print(f"{kind:6}{extra:15}{verdict:7}{took:3.0f} s", *wrong, sep="\n", flush=True)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
