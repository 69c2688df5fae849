"""Skiplock's drain under limits and with unique keys."""

from contextlib import closing
from itertools import cycle, islice

from benchmarks.measures.drain import time_drain
from skiplock import Skiplock


def limited_drain(trial, saturated=0, waiting=0, **limits):
    """With `saturated` more jobs in one group, whose slots stay taken throughout.

    Or with `waiting` more jobs of 10,000 customers, which wait for one limiter with these `limits`.
    """
    jobs = trial.scaled(trial.system.jobs)
    blocked = trial.scaled(saturated or waiting)
    trial.load(jobs, before=(saturated or waiting) and (lambda: _saturate(trial, blocked, limits)))
    trial.database.settle()

    def unfinished():
        # From history, because the live table has blocked jobs that are to stay.
        return jobs - trial.database.value("SELECT count(*) FROM skiplock.history")

    return time_drain(trial, trial.start_workers(), jobs, unfinished=unfinished)


def _saturate(trial, count, limits):
    with closing(Skiplock(trial.database.url)) as app:
        options = [{"group": "saturated"}]
        if limits:
            vendor, customer = (
                app.limiter("vendor", **limits),
                app.limiter("customer", concurrency=2),
            )
            options = [{"limiters": [vendor, customer.use(key=n)]} for n in range(10_000)]
        calls = [
            app.prepare("queue0", {"text": "x" * 100}, task="task0", **each) for each in options
        ]
        app.enqueue_many(islice(cycle(calls), count))
        queue = app.queue("queue0")
        while queue.where(state="ready").find(1):
            queue.fetch(5000, lease=3600)
        trial.held = queue.stats().running
