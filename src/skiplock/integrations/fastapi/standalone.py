"""An application's workers inside its lifespan, with no server: for `skiplock worker`."""

import asyncio
import math
import threading
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from starlette.applications import Starlette

from skiplock import Worker
from skiplock.integrations.fastapi.definitions import Stop
from skiplock.worker import WorkerOptions
from skiplock.worker.reporting.health import Health

if TYPE_CHECKING:
    from skiplock.integrations.fastapi.plugin import Plugin

# Seconds that the lifespan gets to end, once the workers have stopped.
TEARDOWN_TIMEOUT = 15
_POLL_INTERVAL = 0.05


class Standalone:
    def __init__(
        self, app: Starlette, plugin: "Plugin", options: WorkerOptions, *, hurry: bool
    ) -> None:
        self._app = app
        self._plugin = plugin
        self._options = options
        self._workers: dict[Worker, Stop] = {}
        self._idle_after: dict[Worker, tuple[int, ...]] = {}
        self._always_hurry = hurry
        self._stopping = self._hurried = False
        self._done = threading.Event()

    @property
    def retired(self) -> bool:
        return any(worker.retired for worker in self._workers)

    @property
    def needs_new_process(self) -> bool:
        return any(worker.needs_new_process for worker in self._workers)

    def health(self) -> Health:
        return Health.of_all([worker.health() for worker in self._workers])

    def run(self, *, until_idle: bool) -> None:
        asyncio.run(self._serve(until_idle))

    def stop(self, *, hurry: bool = False) -> None:
        self._stopping, self._hurried = True, self._hurried or hurry
        # Here, and not on the loop, which a handler may be blocking.
        for worker, stop in self._workers.items():
            if hurry or stop != "last":
                worker.stop(hurry=hurry or self._always_hurry or stop == "hurry")

    def wait_until_started(self) -> bool:
        while not self._workers:
            if self._done.wait(_POLL_INTERVAL):
                return False
        return all(worker.wait_until_started() for worker in self._workers)

    def wait(self) -> bool:
        deadline = math.inf
        while not self._done.wait(_POLL_INTERVAL) and monotonic() < deadline:
            self._coordinate()
            if self._stopping and all(worker.wait(0) for worker in self._workers):
                deadline = min(deadline, monotonic() + (0 if self._hurried else TEARDOWN_TIMEOUT))
        return True

    def abandon(self) -> None:
        for worker in self._workers:
            worker.abandon()

    def _coordinate(self) -> None:
        """Retire all workers when one retires, and stop the "last" workers after the others."""
        workers = self._workers
        if self.retired:
            for worker in workers:
                worker.retire()
        if self._stopping and all(w.wait(0) for w, stop in workers.items() if stop != "last"):
            for worker in workers:
                worker.stop(hurry=self._always_hurry)

    async def _serve(self, until_idle: bool) -> None:
        try:
            async with self._app.router.lifespan_context(self._app):
                self._workers = self._plugin.make_workers(self._options)
                if self._stopping:
                    self._workers = {}
                runs = [self._run(worker, until_idle) for worker in self._workers]
                for outcome in await asyncio.gather(*runs, return_exceptions=True):
                    if outcome:
                        raise outcome
        finally:
            self._done.set()

    async def _run(self, worker: Worker, until_idle: bool) -> None:
        try:
            await worker.arun(until_idle=until_idle and partial(self._all_idle, worker))
        finally:
            if not (worker.retired or self._stopping):
                self.stop()

    def _all_idle(self, worker: Worker) -> bool:
        """Whether every worker has polled twice since the last job, which may have enqueued."""
        ran = sum(each.counts.total() for each in self._workers)
        self._idle_after[worker] = (*self._idle_after.get(worker, ())[-1:], ran)
        return all(self._idle_after.get(each) == (ran, ran) for each in self._workers)
