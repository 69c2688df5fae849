"""A web application's definitions under `skiplock worker` and `skiplock migrate`."""

import runpy
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from starlette.testclient import TestClient

from tests.cli.test_main import COMMAND, assert_one_line, environment, skiplock, write
from tests.support.waiting import until

# Each test starts a process. The first one covers the command on each database in the fast tier.
pytestmark = pytest.mark.slow_except("sqlite")

DEFINITIONS = """
import asyncio, os
from pathlib import Path
from skiplock import Job, current_job
from skiplock.integrations.fastapi import WorkerDefinition, get_skiplock

def note(words):
    with open("notes", "a") as notes:
        print(words, file=notes)

def greeter(app):
    greeting = app.state.greeting
    return WorkerDefinition("greet", lambda job: f"{greeting}, {job.data}")

def relay(name, **options):
    def factory(app):
        async def handler(job: Job[list[str]]) -> int:
            if job.data:
                await get_skiplock(app).asend(job.data[0], job.data[1:])
            return os.getpid()
        return WorkerDefinition(name, handler, **options)
    return factory

def holder(name, **options):
    def factory(app):
        async def handler(job):
            note(f"{name} began")
            try:
                while not Path("gate").exists():
                    await asyncio.sleep(0.01)
                return await (await get_skiplock(app).asend("last", [])).aresult(10)
            finally:
                note(f"{name} ended")
        return WorkerDefinition(name, handler, **options)
    return factory

WORKERS = [
    greeter,
    relay("shared"),
    relay("apart", options={"concurrency": 2}),
    relay("last", stop="last"),
    holder("patient"),
    holder("hasty", stop="hurry"),
    WorkerDefinition("quit", lambda job: current_job().worker.stop()),
]
"""

# Starlette unless a test asks for FastAPI, which takes longer to import.
APP = """
import os
from contextlib import asynccontextmanager
from starlette.applications import Starlette as App
from skiplock.integrations.fastapi import install
from definitions import WORKERS, note

@asynccontextmanager
async def lifespan(app):
    note("up")
    try:
        await starting(app)
        yield {{"greeting": "Hello", "url": os.environ["DATABASE"]}}
    finally:
        note("down")

async def starting(app): ...

source = os.environ["DATABASE"]
options = {{"work": False}}
{before}
app = App(lifespan=lifespan)
plugin = install(app, source, workers=WORKERS, **options)
{after}
"""

FAILING = "async def starting(app): raise RuntimeError('no mail server')"


class Site:
    def __init__(self, folder, url, stack):
        self.folder, self.url, self.stack = folder, url, stack
        self.write()

    def write(self, before="", after=""):
        files = {"definitions.py": DEFINITIONS, "web.py": APP.format(before=before, after=after)}
        write(self.folder, files | {"notes": ""})

    @property
    def notes(self):
        return (self.folder / "notes").read_text().splitlines()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def open_gate(self):
        (self.folder / "gate").touch()

    def command(self, *arguments):
        return skiplock(self.folder, *arguments, DATABASE=self.url)

    def drain(self, *options):
        ran = self.command("worker", "web:app", "--until-idle", *options)
        assert ran.returncode == 0, ran.stderr
        assert "by force" not in ran.stderr
        return ran.stderr

    def start(self, *options):
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                [COMMAND, "worker", "web:app", *options],
                cwd=self.folder,
                env=environment(DATABASE=self.url),
                stderr=log,
            )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        self.stack.callback(self.open_gate)
        return process


@pytest.fixture
def site(tmp_path, url):
    with ExitStack() as stack:
        yield Site(tmp_path, url, stack)


def states(handles):
    return [handle.get().state for handle in handles]


@pytest.mark.slow_except("sqlite")
@pytest.mark.slow_except("postgresql", "mysql", "sqlite")
def test_the_same_definitions_run_in_the_web_process_and_in_a_worker(site, jobs, monkeypatch):
    site.write("from fastapi import FastAPI as App; options = {'work': 'WORK' in os.environ}")
    handle = jobs.send("greet", "worker")
    site.drain()
    assert handle.result(0) == "Hello, worker"

    monkeypatch.chdir(site.folder)
    monkeypatch.syspath_prepend(site.folder)
    monkeypatch.setenv("DATABASE", site.url)
    monkeypatch.setenv("WORK", "")
    site.stack.callback(sys.modules.pop, "definitions", None)
    with TestClient(runpy.run_path("web.py")["app"]):
        assert jobs.send("greet", "web").result(30) == "Hello, web"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "served"),
    [
        ("-q apart", {"apart"}),
        ("-q shared,last", {"shared", "last"}),
        ("-x apart,greet", {"shared", "last"}),
        ("", {"greet"}),
    ],
)
def test_the_commands_queues_replace_the_applications(site, jobs, options, served):
    site.write("options['worker_options'] = {'queues': ['greet']}")
    handles = {queue: jobs.send(queue, []) for queue in ("greet", "shared", "apart", "last")}
    site.drain(*options.split())
    assert {queue for queue, each in handles.items() if each.get().state == "completed"} == served


@pytest.mark.slow
def test_the_commands_options_win_over_the_plugins_and_a_definitions_over_both(site):
    site.write("options['worker_options'] = {'concurrency': 9, 'name': 'web'}")
    log = site.drain("-c", "5", "--name", "ann", "-q", "shared,apart,last")
    for name, slots in {"ann": 5, "last": 5, "apart": 2}.items():
        assert f"Worker {name} runs up to {slots} jobs" in log


def test_until_idle_follows_jobs_from_worker_to_worker_in_one_lifespan(site, jobs):
    jobs.send("shared", ["apart", "last", "shared"])
    site.drain()
    assert [job.state for job in jobs.where()] == ["completed"] * 4
    assert site.notes == ["up", "down"]


@pytest.mark.slow
def test_until_idle_keeps_an_idle_worker_for_a_job_that_will_need_it(site, jobs):
    (site.folder / "gate").touch()
    handle = jobs.send("patient", None)
    site.drain()
    assert (handle.get().state, handle.get().errors) == ("completed", [])


@pytest.mark.slow
def test_the_command_starts_and_stops_whatever_the_plugin_was_told(site, jobs):
    site.write(
        "options = {'start': False, 'stop_on_close': False}\n"
        "options['events'] = {'stopped': lambda app, event: note('closed')}\n"
        "async def starting(app):\n"
        "    app.state.greeting = 'Hi'\n"
        "    await plugin.start()\n"
        "    note(f'standalone: {plugin.is_standalone}, workers: {len(plugin.workers)}')"
    )
    handles = [jobs.send(queue, []) for queue in ("shared", "apart")]
    site.drain("-q", "shared")
    assert states(handles) == ["completed", "ready"]
    assert site.notes == ["up", "standalone: True, workers: 0", "down", "closed"]


@pytest.mark.slow
def test_a_router_included_after_install_has_its_services_up_first(site, jobs):
    site.write(
        "from fastapi import APIRouter, FastAPI\ndef App(lifespan): return FastAPI()",
        "app.include_router(APIRouter(lifespan=lifespan))",
    )
    handle = jobs.send("greet", "Ada")
    site.drain("-q", "greet")
    assert handle.result(0) == "Hello, Ada"


def test_sigterm_stops_each_worker_in_its_own_way_and_then_the_services(site, jobs):
    patient, hasty = jobs.send("patient", None), jobs.send("hasty", None)
    process = site.start()
    until(lambda: {"patient began", "hasty began"} <= set(site.notes))
    process.terminate()
    until(lambda: "Worker hasty stopped" in site.log)
    site.open_gate()
    assert process.wait(60) == 0
    assert patient.result(0) == process.pid  # From the worker that stops last.
    assert hasty.get().state == "ready"
    assert site.notes[-3:] == ["hasty ended", "patient ended", "down"]
    assert "by force" not in site.log


@pytest.mark.slow
def test_a_second_signal_hands_jobs_back_and_still_ends_the_lifespan(site, jobs):
    handle = jobs.send("patient", None)
    process = site.start("--grace", "1000")
    until(lambda: "patient began" in site.notes)
    process.send_signal(signal.SIGINT)
    until(lambda: "Stopping: 1 job" in site.log)
    process.terminate()
    assert (process.wait(60), handle.get().state) == (0, "ready")
    assert site.notes == ["up", "patient began", "patient ended", "down"]


@pytest.mark.slow
def test_a_signal_during_startup_ends_the_lifespan_without_taking_a_job(site, jobs):
    site.write("import signal\nasync def starting(app): signal.raise_signal(signal.SIGTERM)")
    handle = jobs.send("shared", [])
    assert site.start().wait(60) == 0
    assert (handle.get().state, site.notes) == ("ready", ["up", "down"])


@pytest.mark.slow
def test_a_handler_that_stops_its_worker_ends_the_process(site, jobs):
    jobs.send("quit", None)
    assert (site.start().wait(60), site.notes) == (0, ["up", "down"])


@pytest.mark.slow
def test_max_jobs_retires_every_worker_and_a_new_process_runs_the_lifespan(site, jobs):
    first = jobs.send("apart", [])
    supervisor = site.start("--max-jobs", "1")
    until(lambda: site.notes == ["up", "down", "up"])
    assert jobs.send("shared", []).result(30) != first.result(0)
    supervisor.terminate()
    assert supervisor.wait(60) == 0
    assert "died" not in site.log


@pytest.mark.slow
def test_each_of_several_processes_runs_the_lifespan(site, jobs):
    supervisor = site.start("-p", "2")
    until(lambda: site.notes == ["up", "up"])
    assert jobs.send("greet", "Ada").result(30) == "Hello, Ada"
    supervisor.terminate()
    assert (supervisor.wait(60), site.notes) == (0, ["up", "up", "down", "down"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-p", "1")])
def test_a_lifespan_that_raises_fails_the_command_with_its_traceback(site, jobs, options):
    site.write(FAILING)
    handle = jobs.send("shared", [])
    ran = site.command("worker", "web:app", *options)
    assert (ran.returncode, handle.get().state, site.notes) == (1, "ready", ["up", "down"])
    assert "in starting" in ran.stderr
    assert "RuntimeError: no mail server" in ran.stderr


@pytest.mark.slow
def test_a_worker_that_cannot_start_stops_the_others_and_the_services(site):
    site.write(
        "from skiplock import Inject\n"
        "from skiplock.integrations.fastapi import WorkerDefinition\n"
        "def broken(job, service=Inject(lambda: 1 / 0, scope='worker')): ...\n"
        "WORKERS.append(WorkerDefinition('broken', broken))"
    )
    ran = site.command("worker", "web:app")
    assert (ran.returncode, site.notes) == (1, ["up", "down"])
    assert "ZeroDivisionError" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", ["worker", "migrate"])
def test_a_disabled_plugin_is_a_mistake_of_one_line(site, command):
    site.write("options['enabled'] = False")
    assert_one_line(site.command(command, "web"), "enabled=False")


@pytest.mark.parametrize(
    ("source", "notes"),
    [("source", []), ("lambda app: app.state.url", ["up", "down"])],
    ids=["url", "factory"],
)
def test_migrate_runs_the_lifespan_only_for_a_factory_and_no_worker(
    site, sql, table, source, notes
):
    site.write(f"source = {source}; options = {{}}")
    ran = site.command("migrate", "web:app")
    assert (ran.returncode, ran.stderr, site.notes) == (0, "", notes)
    assert ran.stdout.startswith("Applied ")
    assert not sql(f"SELECT * FROM {table('job')}")
