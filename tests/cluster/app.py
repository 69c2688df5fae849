"""The soak's app, with payments whose transaction is still open when their worker is struck."""

import time
from contextlib import contextmanager

from skiplock import Transaction
from tests.soak.app import jobs
from tests.soak.recording import ENTRY, PERSISTENT, record, recorded


@contextmanager
def paying(key, db):
    """Yield whether this is the first run."""
    with recorded(key):
        # Whoever runs it next needs this row, so it cannot end while this transaction stands.
        db.execute("UPDATE account SET paid = paid + 1")
        db.execute(ENTRY.format(key))
        first = not record.is_marked(key)
        record.mark(key)
        yield first


@jobs.task(retry=PERSISTENT)
def ledger_idle(key: int, seconds: float, db=Transaction()) -> None:
    with paying(key, db) as first:
        time.sleep(seconds * first)


@jobs.task(retry=PERSISTENT)
def ledger_in_statement(key: int, seconds: float, db=Transaction()) -> None:
    with paying(key, db) as first:
        db.execute(f"SELECT {'sleep' if db.kind == 'mysql' else 'pg_sleep'}({seconds * first})")
