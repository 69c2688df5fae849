"""Finding a queue's dead letters by the queue and the job that they came from."""

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.model.record import Origin
from skiplock.store.metrics.statistics import LETTER

_QUEUES = """'"queues":["'"""
_REST = f"SUBSTR(origin, INSTR(origin, {_QUEUES}) + {len(_QUEUES) - 2})"
# Not by JSON functions, since one origin that is not JSON would fail the statement.
_FAILED_IN = {
    "postgresql": f"""split_part(split_part(origin, {_QUEUES}, 2), '"', 1)""",
    "mysql": f"""SUBSTRING_INDEX({_REST}, '"', 1)""",
    "sqlite": f"""SUBSTR({_REST}, 1, INSTR({_REST}, '"') - 1)""",
}


def _letters(d: Dialect, only_ready: bool) -> str:
    rows = f"{d.using('job_ready')} WHERE state = 'ready' AND" if only_ready else "WHERE"
    return f"FROM {d.job} AS j {rows} queue = {d.text(':queue')} AND origin LIKE :letter"


async def by_origin(db: StoreConnection, queue: str, only_ready: bool) -> dict[str, int]:
    """Count the letters by the queue that each first failed in. `only_ready` uses an index."""
    d = db.dialect
    rows = await db.execute(
        f"SELECT {_FAILED_IN[d.kind]}, COUNT(*) {_letters(d, only_ready)} GROUP BY 1 ORDER BY 1",
        {"queue": d.pack_text(queue), "letter": LETTER},
    )
    return {row[0]: row[1] for row in rows}


async def find(
    db: StoreConnection, queue: str, failed_in: str, job: int, only_ready: bool
) -> int | None:
    """The id of the live letter for the job that failed with this id."""
    d = db.dialect
    params = {"queue": d.pack_text(queue), "letter": LETTER}
    rows = await db.execute(
        f"""SELECT id, origin {_letters(d, only_ready)}
              AND (origin LIKE :inner OR origin LIKE :last)""",
        params | {"inner": f'%"id":{job},%', "last": f'%"id":{job}}}'},
    )
    origins = {id: Origin.load(origin) for id, origin in rows}
    return next(
        (id for id, e in origins.items() if (e.id, *e.queues[:1]) == (job, failed_in)), None
    )
