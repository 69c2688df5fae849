"""`skiplock worker`: its options, its log, and how it stops."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.cli.test_main import COMMAND, environment, skiplock, write

APP = """
import asyncio, atexit, contextlib, logging, multiprocessing, sqlite3, sys, threading, time
from skiplock import Fail, Skiplock, current_job

jobs = Skiplock()
log = logging.getLogger("shop")

@jobs.task
def say(text: str):
    log.info("%s", text)

@jobs.task
def fail(text: str):
    raise Fail(text)

@jobs.task
def wait_for_input():
    log.info("began")
    sys.stdin.readline()

@jobs.task
async def sleep():
    log.info("began")
    await asyncio.sleep(100)

@jobs.task
async def block_the_loop():
    log.info("began")
    time.sleep(100)

@jobs.task
async def block_the_loop_in_c():
    holder, waiter = (sqlite3.connect("lock.db", timeout=100) for _ in range(2))
    holder.execute("BEGIN IMMEDIATE")
    log.info("began")
    waiter.execute("BEGIN IMMEDIATE")

@jobs.task
async def swallow_cancellation():
    log.info("began")
    for _ in range(100):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1)

@jobs.task
def block_a_thread():
    log.info("began")
    time.sleep(100)

@jobs.task
def leave_a_thread():
    threading.Thread(target=time.sleep, args=[100], daemon=False).start()
    print("unflushed")

@jobs.task
def terminate_a_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
    child.start()
    child.terminate()
    child.join()
    return child.exitcode
"""

# For a test that would otherwise sit out the seconds that a stop allows.
HASTE = """
import skiplock.cli.process, skiplock.worker.runtime
skiplock.worker.runtime.UNWIND_TIMEOUT = skiplock.cli.process.EXIT_TIMEOUT = 0.75
"""

on_sqlite = pytest.mark.only("sqlite")


@pytest.fixture
def drain(tmp_path, url):
    """Run a worker until it is idle. `setup` is added to the app's module."""

    def drain(*options, setup=""):
        write(tmp_path, {"shop.py": APP + setup})
        ran = skiplock(tmp_path, "worker", "shop", "--until-idle", *options, SKIPLOCK_URL=url)
        assert ran.returncode == 0, ran.stderr
        return ran

    return drain


@pytest.fixture
def start(tmp_path, url):
    with ExitStack() as stack:

        def start(*options, setup="", stderr=subprocess.PIPE):
            write(tmp_path, {"shop.py": APP + setup})
            process = subprocess.Popen(
                [COMMAND, "worker", "shop", *options],
                cwd=tmp_path,
                env=environment(SKIPLOCK_URL=url),
                stdin=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def send(jobs, task, queue="default", **arguments):
    return jobs.send(queue, arguments, task=task)


def read_until(process, words):
    assert any(words in line for line in process.stderr)


@pytest.mark.slow_except("sqlite")
def test_it_works_on_the_named_queues_with_the_given_options(jobs, drain):
    handles = [send(jobs, "say", queue, text="hello") for queue in "abcd"]
    options = "-q a,b --queue c -c 3 --name ann --poll-interval 0.5 --lease 20 --grace 5"
    log = drain(*options.split()).stderr
    assert [handle.get().state == "completed" for handle in handles] == [True, True, True, False]
    assert "ann runs up to 3 jobs at a time from a, b, c" in log
    assert re.search(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO +shop: hello$", log, re.MULTILINE)


@on_sqlite
def test_a_jobs_text_stays_text(jobs, drain):
    for task in ("say", "fail"):
        send(jobs, task, text="[/red] :smile: \x1b[2J\r\x9b\u202e\nforged")
    log = drain().stderr
    assert log.count(r"[/red] :smile: \x1b[2J\r\x9b\u202e" + "\n    forged") == 3
    assert "\x1b" not in log


@pytest.mark.slow
@on_sqlite
@pytest.mark.parametrize(
    "setup",
    [
        "logging.basicConfig(level='INFO')",
        "logging.basicConfig(); log.setLevel('INFO')",
        "logging.basicConfig(level='INFO', filename='shop.log')",
        "log.addHandler(logging.StreamHandler())",
        "log.addHandler(logging.NullHandler())",
        "logging.getLogger('skiplock').addHandler(logging.StreamHandler())",
        "import logging.config; logging.config.dictConfig({'version': 1, 'loggers': {'shop': {}}})",
    ],
)
def test_each_line_shows_once_whatever_logging_the_app_set_up(jobs, drain, setup):
    send(jobs, "say", text="hello")
    send(jobs, "fail", text="\x1b[2J")
    log = drain(setup=setup).stderr
    assert [log.count(words) for words in ("hello", "stopped.", "failed for good")] == [1, 1, 1]
    assert "\x1b" not in log


@on_sqlite
def test_the_log_level_applies_to_the_worker_and_to_handlers(jobs, drain):
    send(jobs, "say", text="hello")
    assert drain("--log-level", "WARNING").stderr == ""


@on_sqlite
def test_a_terminal_gets_colour(start):
    screen, terminal = pty.openpty()
    try:
        assert start("--until-idle", stderr=terminal).wait(60) == 0
        assert b"\x1b[32mINFO" in os.read(screen, 1000)
    finally:
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_jobs_end(jobs, start, number):
    handle = send(jobs, "wait_for_input")
    worker = start()
    read_until(worker, "began")
    worker.send_signal(number)
    read_until(worker, "Stopping")
    _, log = worker.communicate("go on\n", timeout=60)
    assert (worker.returncode, handle.get().state) == (0, "completed")
    assert "by force" not in log


@pytest.mark.slow
@on_sqlite
@pytest.mark.parametrize(
    ("task", "forced"),
    [
        ("sleep", False),
        ("block_a_thread", False),
        ("block_the_loop", True),
        ("block_the_loop_in_c", True),
        ("swallow_cancellation", True),
    ],
)
def test_a_second_signal_hands_jobs_back_whatever_they_do(jobs, start, task, forced):
    handle = send(jobs, task)
    worker = start("--grace", "100", setup=HASTE * (task != "sleep"))
    read_until(worker, "began")
    worker.terminate()
    read_until(worker, "Stopping")
    worker.terminate()
    _, log = worker.communicate(timeout=60)
    job = handle.get()
    assert (worker.returncode, job.state, job.attempt) == (0, "ready", 1)
    assert ("by force" in log) == forced


@on_sqlite
def test_a_thread_that_a_job_left_does_not_keep_the_process(jobs, drain):
    send(jobs, "leave_a_thread")
    ran = drain(setup=HASTE)
    assert "by force" in ran.stderr
    assert ran.stdout == "unflushed\n"


@on_sqlite
def test_a_forced_exit_keeps_the_status_of_a_failed_start(tmp_path, url):
    write(tmp_path, {"shop.py": APP + HASTE + "leave_a_thread(); bare = Skiplock()"})
    ran = skiplock(tmp_path, "worker", "shop:bare", SKIPLOCK_URL=url)
    assert ran.returncode == 1
    assert "no tasks" in ran.stderr


@on_sqlite
def test_slow_atexit_handlers_run_to_their_end(drain):
    setup = HASTE + "atexit.register(lambda: (time.sleep(1.25), print('tidied')))"
    assert drain(setup=setup).stdout == "tidied\n"


@on_sqlite
def test_a_process_that_a_job_forks_can_be_terminated(jobs, drain):
    handle = send(jobs, "terminate_a_child")
    drain()
    assert handle.result(0) == -signal.SIGTERM


@pytest.mark.slow
@on_sqlite
def test_an_app_that_applies_gevents_patches_is_refused(tmp_path, url):
    write(tmp_path, {"shop.py": f"from gevent import monkey; monkey.patch_all()\n{APP}"})
    ran = skiplock(tmp_path, "worker", "shop", "--until-idle", SKIPLOCK_URL=url)
    assert (ran.returncode, "gevent or eventlet patched threads" in ran.stderr) == (1, True)


@pytest.mark.slow
@on_sqlite
def test_a_worker_runs_if_gevents_patches_came_first(jobs, tmp_path, url):
    handle = jobs.send("default", {"text": "hello"}, task="say")
    write(tmp_path, {"shop.py": APP})
    command = ["-m", "gevent.monkey", "--module", "skiplock", "worker", "shop", "--until-idle"]
    variables = environment(SKIPLOCK_URL=url)
    subprocess.run([sys.executable, *command], cwd=tmp_path, env=variables, timeout=60, check=True)
    assert handle.get().state == "completed"
