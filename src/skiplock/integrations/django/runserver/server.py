"""The server's side: keeps one worker process running for as long as the server's process.

The worker is a process of its own because the autoreloader kills the server at Ctrl-C, which
would leave running jobs to be rescued. The worker stops when its standard input is closed.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.management.commands.runserver import Command
from django.utils import autoreload

from skiplock.integrations.django.runserver import child

# Seconds until a worker that has stopped or died is replaced.
RESTART_DELAY = 1


def install() -> None:
    """Wrap the method that the `runserver` commands of staticfiles, daphne and others inherit.

    A `runserver` command of our own would replace theirs, or be replaced, by the order of the apps.
    """
    run = Command.run

    @wraps(run)
    def run_with_worker(self: Command, **options: Any) -> None:
        if options["use_reloader"] and os.environ.get(autoreload.DJANGO_AUTORELOAD_ENV) != "true":
            return run(self, **options)  # This process only restarts the server's process.
        with _development_worker():
            return run(self, **options)

    Command.run = run_with_worker  # type: ignore[method-assign]


@contextmanager
def _development_worker() -> Iterator[None]:
    worker = DevelopmentWorker()

    def on_change(file_path: Path, **_: object) -> None:
        # The server only clears its own caches for a template or a translation.
        if file_path.suffix != ".py":
            worker.restart()

    autoreload.autoreload_started.connect(_watch_project_modules)
    autoreload.file_changed.connect(on_change)
    worker.start()
    try:
        yield
    finally:
        worker.stop()


def _watch_project_modules(sender: autoreload.BaseReloader, **_: object) -> None:
    """The server watches only what it has imported, and a job may import more."""
    for app in apps.get_app_configs():
        if {"site-packages", "dist-packages"}.isdisjoint(Path(app.path).parts):
            for folder, subfolders, files in os.walk(app.path):
                sender.extra_files.update(Path(folder, f) for f in files if f.endswith(".py"))
                subfolders[:] = [s for s in subfolders if Path(folder, s, "__init__.py").exists()]


class DevelopmentWorker:
    """Its thread starts each process. The lock guards `_process` and `_stopping`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run, name="skiplock runserver", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def restart(self) -> None:
        self._close_pipe()
        self._wanted.set()

    def _close_pipe(self) -> None:
        with self._lock:
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def stop(self) -> None:
        """Wait for the process to end, so that a reload never has two workers."""
        with self._lock:
            self._stopping = True
        self.restart()
        self._thread.join()

    def _run(self) -> None:
        # manage.py and --pythonpath have changed the path.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # Some projects start their own background work in the process that has this variable.
        environment.pop(autoreload.DJANGO_AUTORELOAD_ENV, None)
        command = [sys.executable, "-m", child.__name__]
        while True:
            with self._lock:
                if self._stopping:
                    return
                self._wanted.clear()
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
            status = self._process.wait()
            self._close_pipe()
            self._wanted.wait(None if status == child.CANNOT_START else RESTART_DELAY)
