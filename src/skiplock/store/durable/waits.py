"""The rows that say what each parked job waits for. Whoever changes them has locked the job."""

from collections.abc import Collection, Sequence

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, Dialect, Reach, insert_select, listed
from skiplock.model.durable.waits import Wait
from skiplock.model.outcome import Parking
from skiplock.model.sentinels import DIVERGED, PARKED
from skiplock.store.lists import column_types, write_rows
from skiplock.store.maintenance import FIRST_CHECK

_WAIT: Columns = {"job": "int", "skiplock_slot": "int", "claim": "int", **column_types(Wait)}
_DUE: Columns = {"id": "int", "due_at": "float"}
# Whether the job `j` is still parked, given that it has the claim number of a wait.
IS_PARKED = f"(j.state = 'scheduled' OR COALESCE(j.waits_for, '') IN ('{PARKED}', '{DIVERGED}'))"


def of_jobs(d: Dialect) -> Reach:
    return d.by_column(d.job_wait, "job", "wait_job")


async def save(db: StoreConnection, parked: Sequence[Parking]) -> None:
    """Store the waits of jobs that this transaction has just parked."""
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    times = [
        {"id": each.id, "due_at": min((w.due_at for w in each.waits if w.due_at), default=None)}
        for each in parked
    ]
    # Once it has begun its work, a job no longer expires, and no later job supersedes it.
    begun = {"deadline": d.instant("NULL"), "yields_key": d.typed("NULL", "text")}
    due = {"run_at": f"COALESCE({d.instant('r.due_at')}, j.run_at)"}
    await write_rows(db, d.update_each(_DUE, begun | due), times)
    await delete(db, [each.id for each in parked])
    rows = [
        {"job": each.id, "skiplock_slot": slot, "claim": each.claim} | msgspec.structs.asdict(wait)
        for each in parked
        for slot, wait in enumerate(each.waits)
    ]
    # A wait for an address is checked at once, in case its signal came just before this commit.
    later = f"COALESCE(r.due_at, {now}) + {FIRST_CHECK}"
    check_at = f"CASE WHEN r.address IS NULL THEN {later} ELSE 0 END"
    values = listed(_WAIT) | {"written_at": now, "check_at": check_at}
    statement = insert_select(d.job_wait, values, f"FROM {d.rows(_WAIT)}")
    await write_rows(db, statement, rows, lambda row: len(str(row["detail"])))


async def delete(db: StoreConnection, jobs: Collection[int]) -> None:
    d = db.dialect
    if jobs:
        await db.execute(d.delete(*of_jobs(d)), {"ids": d.pack_ids(sorted(jobs))})


async def read(db: StoreConnection, job: int) -> list[Wait]:
    """What a job waits for. The list is empty unless the job is parked."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT {", ".join(Wait.__struct_fields__)} FROM {d.job_wait}
            WHERE job = :job
              AND claim = (SELECT j.claim FROM {d.job} AS j WHERE j.id = :job AND {IS_PARKED})
            ORDER BY skiplock_slot""",
        {"job": job},
    )
    return [Wait(*row) for row in rows]
