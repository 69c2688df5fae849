"""A real worker with a handler that does not return at its timeout."""

import threading
from contextlib import contextmanager

from tests.support.waiting import until


@contextmanager
def overdue_job(jobs, **options):
    """Yield the job's handle once a heartbeat has reported it. A lease later, the job is hung."""
    release = threading.Event()

    @jobs.task(name="sync", timeout=0.05)
    def sync():
        release.wait(60)

    handle = sync.enqueue()
    with jobs.worker(**{"name": "ann", "lease": 1} | options):
        try:
            until(lambda: any(each.overdue for each in jobs.workers()))
            yield handle
        finally:
            release.set()
