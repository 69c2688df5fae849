"""What Windows can run, and what it is refused, in processes that imitate Windows."""

import ntpath
import os
import signal
from types import SimpleNamespace

import pytest

from skiplock import Retry
from skiplock.cli import loading
from skiplock.db import url as urls
from tests.support.fleet import ROOT
from tests.support.waiting import until
from tests.worker.test_companion import companions

slow = pytest.mark.slow
APP = "tests.support.apps.on_windows"


def python(fleet, *arguments):
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(ROOT))))
    return fleet.python("-P", ROOT / "tests/support/windows.py", *arguments, PYTHONPATH=path)


def worker(fleet, *options):
    return python(fleet, "-m", "skiplock", "worker", APP, "--except-queue=children", *options)


def run(fleet, source):
    script = fleet.folder / "script.py"
    script.write_text(source)
    return python(fleet, script).succeeded()


EMBEDDED = """
import asyncio, os
from skiplock import Skiplock, Transaction
from skiplock.testing import Kit

jobs = Skiplock(os.environ["SKIPLOCK_URL"])

@jobs.task
def double(n: int, db=Transaction()) -> int:
    return 2 * n

@jobs.task
async def size(text: str) -> int:
    return len(text)

async def main():
    async with jobs.worker():
        assert await (await size.aenqueue("x" * 3_000_000)).aresult(30) == 3_000_000

asyncio.run(main())
handle, worker = double.enqueue(21), jobs.worker(max_memory_mb=1)
worker.run()
assert (handle.result(0), worker.retired) == (42, True)

@jobs.task(executor="process")
def in_child() -> str:
    return "ran"

with Kit(jobs) as kit:
    handles = double.enqueue(1), in_child.enqueue()
    kit.drain()
    assert [each.result(0) for each in handles] == [2, "ran"]
"""


@pytest.mark.slow_except("sqlite")
def test_enqueuing_an_embedded_worker_and_the_test_kit(fleet):
    assert run(fleet, EMBEDDED).log == ""


@slow
@pytest.mark.only("sqlite")
def test_every_module_imports(fleet):
    run(
        fleet,
        """
import importlib, pkgutil, pytest_skiplock, skiplock
from skiplock.db import forks
assert forks.sys.platform == "win32" and not hasattr(forks.os, "register_at_fork")
for module in pkgutil.walk_packages(skiplock.__path__, "skiplock."):
    # Those of Django need its settings.
    if not module.name.endswith("__main__") and ".django" not in module.name:
        importlib.import_module(module.name)
""",
    )


@slow
@pytest.mark.parametrize("key", [signal.SIGINT, signal.SIGQUIT], ids=["Ctrl-C", "Ctrl-Break"])
@pytest.mark.only("sqlite")
def test_the_command_lets_a_running_job_end_before_it_stops(fleet, key):
    handle, process = fleet.send("gated_thread", 1), worker(fleet)
    fleet.wait_for(1)
    [companion] = companions(process.pid)
    os.killpg(process.pid, key)
    until(lambda: "Stopping: 1 job" in process.log)
    fleet.open()
    assert "companion" not in process.succeeded().log
    assert handle.result(0) == process.pid
    assert not companion.is_running()


@slow
@pytest.mark.only("postgresql", "sqlite")
def test_a_worker_whose_job_keeps_the_gil_is_not_taken_for_dead(fleet):
    rescuer = fleet.worker("--lease=8", "-qother").started()
    process = worker(fleet, "--lease=8")
    assert fleet.send("keep_gil", 1, seconds=13).result(40) == process.pid
    assert fleet.starts() == {1: 1}
    assert "Rescued" not in rescuer.log
    assert "Lost the claim" not in process.log


@slow
@pytest.mark.only("mysql", "sqlite")
def test_a_death_is_known_without_waiting_for_the_lease(fleet):
    fleet.send("gated_thread", 1)
    doomed = worker(fleet, "--lease=600")
    fleet.wait_for(1)
    doomed.kill()
    heir = worker(fleet, "--lease=600")
    assert fleet.wait_for(2)[1].pid == heir.pid


@slow
@pytest.mark.only("sqlite")
def test_a_worker_with_a_hung_handler_gives_up_the_job_and_exits(fleet):
    handle = fleet.send("hangs_once", 1, options={"timeout": 0.2, "retry": Retry(delay=0)})
    hung = worker(fleet, "--lease=1")
    assert hung.wait(30) == 75
    assert "cannot replace itself on Windows" in hung.log
    heir = worker(fleet)
    assert handle.result(30) == heir.pid


@slow
@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("option", "error"),
    [
        ("--processes=2", "--processes needs the supervisor, which does not run on Windows"),
        ("--reload", "--reload needs the supervisor"),
        ("--max-jobs=9", "--max-jobs needs the supervisor"),
        ("--queue=children", "task 'in_child': executor='process' is not available on Windows"),
    ],
)
def test_what_needs_posix_is_refused(fleet, option, error):
    process = python(fleet, "-m", "skiplock", "worker", APP, option)
    assert process.wait(30) == 1
    assert error in process.log
    assert "Traceback" not in process.log


@slow
@pytest.mark.only("sqlite")
def test_durable_steps_keep_their_order_on_a_clock_that_ticks_every_16_ms(fleet):
    tests = "tests/worker/durable/test_steps.py", "-k", "sqlite and failure"
    fleet.python("-m", "pytest", "-p", "tests.support.windows", *tests).succeeded()


@pytest.fixture
def drive_letters(monkeypatch):
    for module in (urls, loading):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath, sep="\\"))


@pytest.mark.parametrize(
    "path", ["C:/data/jobs.db", r"C:\data\jobs.db", "/C:/data/jobs.db", "C%3A%5Cdata/jobs.db"]
)
def test_an_sqlite_url_may_have_a_drive_letter(drive_letters, path):
    address = urls.parse_url(f"sqlite:///{path}")
    assert address.params == {"path": r"C:\data\jobs.db"}
    assert address.display == "sqlite:///C:/data/jobs.db"


@pytest.mark.parametrize(
    ("target", "parts"),
    [
        (r"C:\shop\jobs.py", (r"C:\shop\jobs.py", "")),
        ("C:/shop/jobs.py:app", ("C:/shop/jobs.py", "app")),
        ("m:jobs", ("m", "jobs")),
    ],
)
def test_an_app_may_be_a_file_with_a_drive_letter(drive_letters, target, parts):
    assert loading.split_target(target) == parts
