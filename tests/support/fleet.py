"""Real worker processes, and the record that their tasks keep."""

import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.support.on_pgmq import VARIABLE
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


class Event(NamedTuple):
    name: str
    key: int
    pid: int
    at: float


class Process(subprocess.Popen):
    @property
    def log(self):
        return self.log_path.read_text()

    def started(self):
        until(lambda: "runs up to" in self.log or self.poll() is not None)
        assert self.poll() is None, self.log
        return self

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        # The signal only asks: a thread may still take a lock after it is sent.
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def succeeded(self, timeout=90):
        assert self.wait(timeout) == 0, self.log
        return self


class Fleet:
    def __init__(self, app, url, folder):
        self.app = app
        self.url = url
        self.folder = folder
        self.record = folder / "record"
        self.record.touch()
        self.processes = []

    def python(self, *arguments, url=None, **environment):
        log_path = self.folder / f"process{len(self.processes)}.log"
        environment |= {"SKIPLOCK_URL": url or self.url, "RECORD": str(self.record)}
        environment[VARIABLE] = " ".join(getattr(self.app, "queues", ()))
        with log_path.open("w") as log:
            process = Process(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        process.log_path = log_path
        self.processes.append(process)
        return process

    def worker(self, *options, app="tests.support.apps.fleet", url=None, **environment):
        return self.python("-m", "skiplock", "worker", app, *options, url=url, **environment)

    def call(self, task, key, queue="default", options=None, **arguments):
        return self.app.prepare(queue, {"key": key, **arguments}, task=task, **options or {})

    def send(self, *args, **kwargs):
        return self.app.enqueue_many([self.call(*args, **kwargs)])[0]

    def send_many(self, task, keys, *args, **kwargs):
        return self.app.enqueue_many(self.call(task, key, *args, **kwargs) for key in keys)

    def open(self, gate="gate"):
        Path(f"{self.record}.{gate}").touch()

    def events(self, name="start"):
        lines = self.record.read_text().split("\n")[:-1]
        return [
            Event(event, int(key), int(pid), float(at))
            for event, key, pid, at in map(str.split, lines)
            if event == name
        ]

    def starts(self):
        return Counter(event.key for event in self.events())

    def wait_for(self, count, name="start", timeout=30):
        until(lambda: len(self.events(name)) >= count, timeout)
        return self.events(name)

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- process {process.pid}\n{process.log[-3000:]}")  # Shown if the test fails.
