"""What the handlers in a worker process use to note their starts and make their effects."""

import os
from contextlib import contextmanager

from skiplock import Retry
from tests.soak.record import Record

record = Record(os.environ["RECORD"])
# A child process inherits this, so that its starts name the worker that holds the claim.
WORKER = os.environ.setdefault("SOAK_WORKER", str(os.getpid()))

# A handler's own SQL fails in an outage, and that rightly spends an attempt.
PERSISTENT = Retry(attempts=1000, delay=0.2, max_delay=2)
ENTRY = "INSERT INTO ledger (entry) VALUES ({})"


@contextmanager
def recorded(key):
    record.note("start", key, WORKER)
    try:
        yield
    except BaseException as error:
        record.note("raise", key, type(error).__name__)
        raise
    record.note("end", key)
