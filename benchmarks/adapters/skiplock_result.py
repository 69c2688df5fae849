"""Skiplock, with a caller that waits for each job's result."""

import asyncio
import time

from skiplock import Skiplock


class Adapter:
    def __init__(self, url, seen):
        self.jobs = Skiplock(url)

        @self.jobs.task(name="task")
        async def task(seconds: float) -> float:
            seen(seconds)
            await asyncio.sleep(seconds)
            return time.monotonic()

        self.task = task

    def install(self):
        self.jobs.migrate()

    def lateness(self, seconds):
        """The time from the end of a job's handler until its caller has the result."""
        ended = self.task.enqueue(seconds).result(timeout=30)
        return time.monotonic() - ended

    def work(self):
        self.jobs.worker().run()
