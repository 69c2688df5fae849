"""`skiplock worker --reload`."""

import os
import signal
import subprocess

import pytest

from tests.cli.test_main import COMMAND, environment, write
from tests.cli.test_worker import read_until, send

APP = """
import logging, os, time
from skiplock import Skiplock
from words import WORD

jobs = Skiplock()

@jobs.task
def speak() -> str:
    logging.info("began")
    while not os.path.exists("open"):
        time.sleep(0.01)
    return WORD
"""

ENDLESS = """
import sys, time
print("importing", file=sys.stderr, flush=True)
time.sleep(1000)
"""


@pytest.mark.only("sqlite")
def test_it_follows_saves_through_a_mistake_and_leaves_no_process_behind(jobs, url, tmp_path):
    def save(text):
        write(tmp_path, {"next.tmp": text})
        os.replace(tmp_path / "next.tmp", tmp_path / "words.py")

    write(tmp_path, {"shop.py": APP, "words.py": "WORD = 'old'"})
    with subprocess.Popen(
        [COMMAND, "worker", "shop", "--reload"],
        cwd=tmp_path,
        env=environment(SKIPLOCK_URL=url),
        stderr=subprocess.PIPE,
        text=True,
    ) as reloader:
        try:
            running = send(jobs, "speak")
            read_until(reloader, "began")
            save("WORD = (")
            read_until(reloader, "words.py changed")
            read_until(reloader, "Stopping")
            (tmp_path / "open").touch()
            assert running.result(30) == "old"

            read_until(reloader, "SyntaxError")
            read_until(reloader, "Waiting for a file to change")
            save("WORD = 'the new one'")
            assert send(jobs, "speak").result(30) == "the new one"

            save(ENDLESS)
            read_until(reloader, "importing")
            reloader.send_signal(signal.SIGINT)
            # Its children share the pipe, which ends only when all of them have.
            assert "Traceback" not in reloader.communicate(timeout=30)[1]
            assert reloader.returncode == 0
        finally:
            reloader.kill()
