"""Earlier releases of Skiplock, and processes that run `apps.upgrade` on a chosen release."""

import json
import multiprocessing
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

import skiplock
from tests.support.fleet import ROOT
from tests.support.waiting import until


class Release(NamedTuple):
    name: str
    commit: str | None
    schema_version: int


# Add each release here. Tests that are not about one release run on all of them.
FIRST = Release("0.1.0", "26c5d1e", schema_version=1)
RELEASES = [FIRST]
CURRENT = Release("current", None, schema_version=2)


def unpack(release, folder):
    """Return the folder to import the release from."""
    if release is CURRENT:
        return Path(skiplock.__file__).parent.parent
    try:
        command = ["git", "archive", release.commit, "src"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        missing = f"Release {release.name} needs git, and a clone that has {release.commit}."
    else:
        subprocess.run(["tar", "-xf", "-"], input=archive.stdout, cwd=folder, check=True)
        return folder / "src"
    if os.environ.get("CI"):
        pytest.fail(missing, pytrace=False)
    pytest.skip(missing)


class AppProcess:
    """`process.name(...)` calls the function of that name in the process's `apps.upgrade`."""

    def __init__(self, source, environment, log_path):
        self.source = source
        self.log_path = log_path
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, log_path.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.apps.upgrade", str(theirs.fileno())],
                cwd=ROOT,
                env=environment,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self.process.pid

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, /, *args, **kwargs):
        __tracebackhide__ = True
        self._pipe.send((name, args, kwargs))
        imported, error, value = self._pipe.recv()
        assert Path(imported) == self.source / "skiplock" / "__init__.py"
        if error:
            pytest.fail(f"{name}() raised in {self.source}:\n{error}")
        return value

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


class Attempt(NamedTuple):
    label: str
    pid: int
    key: str
    headers: dict


class Deployment:
    """The processes on one database, and the record that their tasks keep."""

    def __init__(self, url, folder, source_of):
        self.url = url
        self.folder = folder
        self.source_of = source_of
        self.processes = []
        (folder / "record").touch()

    def _environment(self, release, url=None):
        return os.environ | {
            "PYTHONPATH": str(self.source_of(release)),
            "SKIPLOCK_URL": url or self.url,
            "FOLDER": str(self.folder),
        }

    def start(self, release, *, pgmq=False, url=None):
        environment = self._environment(release, url) | {"WITH_PGMQ": "1" if pgmq else ""}
        log_path = self.folder / f"process{len(self.processes)}-{release.name}.log"
        self.processes.append(AppProcess(self.source_of(release), environment, log_path))
        return self.processes[-1]

    def doctor(self, release):
        """The status of each check."""
        command = [sys.executable, "-m", "skiplock", "doctor", "--json"]
        done = subprocess.run(command, env=self._environment(release), capture_output=True)
        assert done.stdout, done.stderr
        return {each["check"]: each["status"] for each in json.loads(done.stdout)["checks"]}

    def open(self, gate):
        (self.folder / gate).touch()

    def _lines(self):
        return map(json.loads, (self.folder / "record").read_text().split("\n")[:-1])

    def attempts(self, prefix=""):
        """Those whose label starts so, in the order in which they started."""
        started = [Attempt(*rest) for event, *rest in self._lines() if event == "start"]
        return [each for each in started if each.label.startswith(prefix)]

    def wait_for(self, count, prefix=""):
        until(lambda: len(self.attempts(prefix)) >= count)
        return self.attempts(prefix)

    def most_at_once(self):
        running = most = 0
        for event, *_ in self._lines():
            running += 1 if event == "start" else -1
            most = max(most, running)
        return most

    def close(self):
        for each in self.processes:
            each.kill()
            print(f"--- {each.log_path.name}\n{each.log_path.read_text()[-3000:]}")
