"""An app whose module and tasks can run under `tests.support.windows`."""

from tests.support.apps.fleet import gated_thread, hangs_once, in_child, keep_gil, quick
from tests.support.on_pgmq import app_of_process

jobs = app_of_process()
for task in (gated_thread, hangs_once, keep_gil, quick):
    jobs.task(getattr(task, "__wrapped__", task))
jobs.task(in_child.__wrapped__, executor="process", queue="children")
