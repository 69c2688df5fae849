"""Skiplock's drain under limits and with unique keys."""

from contextlib import closing

from benchmarks.measures.drain import time_drain
from skiplock import Skiplock


def limited_drain(trial, saturated=0):
    """With `saturated` more jobs in one group, whose slots stay taken throughout."""
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs, before=saturated and (lambda: _saturate(trial, trial.scaled(saturated))))
    trial.database.settle()

    def unfinished():
        # From history, because the live table has blocked jobs that are to stay.
        return jobs - trial.database.value("SELECT count(*) FROM skiplock.history")

    return time_drain(trial, trial.start_workers(), jobs, unfinished=unfinished)


def _saturate(trial, count):
    with closing(Skiplock(trial.database.url)) as app:
        call = app.prepare("queue0", {"text": "x" * 100}, task="task0", group="saturated")
        app.enqueue_many([call] * count)
        queue = app.queue("queue0")
        while queue.where(state="ready").find(1):
            queue.fetch(5000, lease=3600)
        trial.held = queue.stats().running
