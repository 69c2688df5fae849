"""Skiplock, through its public API."""

import asyncio
import itertools
import os
import random
import time

from skiplock import Job, Rate, Skiplock


class Adapter:
    def __init__(
        self,
        url,
        seen,
        *,
        handler="async",
        sleep=0,
        queues=1,
        priorities=1,
        groups=0,
        together=1,
        uneven=False,
        limits=None,
        limiters=None,
        unique=False,
        blocking=True,
        queue=None,
        app=None,
        task=None,
        worker=None,
    ):
        self.jobs = jobs = Skiplock(url, **app or {})
        self.worker_options = worker or {}

        async def async_task(text: str) -> None:
            seen(text)
            if sleep:
                await asyncio.sleep(sleep)

        def plain_task(text: str) -> None:
            seen(text)
            if sleep:
                time.sleep(sleep)

        async def batch_handler(batch: list[Job[str]]) -> None:
            for job in batch:
                seen(job.data)

        if queue:
            jobs.queue("queue0", **queue)
        if handler == "batch":
            # pg-boss's tuned batch size.
            jobs.handler("queue0", batch_size=5000)(batch_handler)
            self.preparers = itertools.repeat(lambda text: jobs.prepare("queue0", text))
            return
        function = {"async": async_task, "def": plain_task}[handler]
        if unique:
            counter = itertools.count()
            task = {"unique": lambda: f"{os.getpid()} {next(counter)}"}
        if limiters:
            vendor = jobs.limiter("vendor", rate=Rate(10**9))
            customer = jobs.limiter("customer", concurrency=limiters)
        tasks = [
            jobs.task(function, name=f"task{n}", queue=f"queue{n}", **task or {})
            for n in range(queues)
        ]
        places = [each.using(priority=n) for each in tasks for n in range(priorities)]
        if groups:
            places = [tasks[0].using(group=n) for n in range(groups) for _ in range(together)]
        if uneven:
            if limiters:
                tokens = vendor.use(cost=lambda text: len(text) + random.randrange(1000))
                places = [
                    tasks[0].using(limiters=[tokens, customer.use(key=n)]) for n in range(groups)
                ]
            # The largest group has about 11 times the jobs of the smallest.
            weights = [1 / (150 + n) for n in range(groups)]
            places = random.Random(1).choices(places, weights, k=200_000)
        if limits:
            rates = {option: Rate(*limits[option]) for option in limits if "rate" in option}
            jobs.queue("queue0", **limits | rates)
        self.preparers = itertools.cycle([place.prepare for place in places])
        self.aenqueue = tasks[0].aenqueue
        if blocking:
            self.enqueue = tasks[0].enqueue

    def install(self):
        self.jobs.migrate()

    def enqueue_many(self, texts):
        pairs = zip(texts, self.preparers, strict=False)
        self.jobs.enqueue_many(prepare(text) for text, prepare in pairs)

    def work(self):
        self.jobs.worker(**self.worker_options).run()
