"""Recording outcomes. Every write is fenced by the claim number, so it is safe to repeat."""

from collections.abc import Sequence

from skiplock.outcome import Change, Ending, Outcome
from skiplock.store.batches import batches
from skiplock.store.connection import Connection
from skiplock.store.dialects.dialect import Columns, Dialect

Claims = set[tuple[int, int]]

_CLAIM: Columns = {"id": "int", "claim": "int"}
_ENDING: Columns = {
    **_CLAIM,
    "state": "text",
    "result": "text",
    "errors": "text",
    "retention": "float",
}
_CHANGE: Columns = {
    **_CLAIM,
    "state": "text",
    "open_starts": "int",
    "delay": "float",
    "errors": "text",
    "waits_for": "text",
}
_SPENT = "j.failures + CASE WHEN r.errors IS NULL THEN 0 ELSE 1 END"
_ERRORS = "COALESCE(r.errors, j.errors)"
_COPIED = "id queue task payload priority options headers claim created_at run_at started_at"


async def settle(db: Connection, outcomes: Sequence[Outcome]) -> Claims:
    """Record outcomes, and return the (id, claim) of those that were written.

    A row that someone has locked is passed over, so that it cannot hold up the rest.
    """
    written: Claims = set()
    endings = [outcome for outcome in outcomes if type(outcome) is Ending]
    if endings:
        written = await finish(db, endings, db.dialect.skip_locked)
    if len(endings) < len(outcomes):
        changes = [outcome for outcome in outcomes if type(outcome) is Change]
        for part in batches(changes, lambda change: len(change.errors or "")):
            written |= await _change(db, part)
    return written


async def finish(db: Connection, endings: Sequence[Ending], lock: str) -> Claims:
    """Move jobs to history, and return the (id, claim) of those whose claim still held."""
    step = _finish_at_once if db.dialect.kind == "postgresql" else _finish_in_steps
    written: Claims = set()
    for part in batches(endings, lambda end: len(end.result or "") + len(end.errors or "")):
        written |= await step(db, part, lock)
    return written


def history_values(d: Dialect) -> dict[str, str]:
    """Each column of history, from the job `j` and its ending `r`."""
    return {column: f"j.{column}" for column in _COPIED.split()} | {
        "state": "COALESCE(r.state, 'completed')",
        "result": "r.result",
        "errors": _ERRORS,
        "failures": _SPENT,
        "finished_at": d.now,
        "expires_at": d.after("r.retention"),
    }


async def _finish_at_once(db: Connection, endings: Sequence[Ending], lock: str) -> Claims:
    d = db.dialect
    values = history_values(d)
    columns = ", ".join(values)
    rows = await db.execute(
        f"""WITH held ({columns}, retention) AS MATERIALIZED (
                SELECT {", ".join(values.values())}, r.retention {d.jobs_beside(_ENDING, lock)}
            ), kept AS (
                INSERT INTO {d.history} ({columns})
                SELECT {columns} FROM held WHERE retention IS DISTINCT FROM 0
            )
            DELETE FROM {d.job} WHERE id = ANY(ARRAY(SELECT id FROM held)) RETURNING id, claim""",
        {"rows": d.pack(endings)},
    )
    return {(row[0], row[1]) for row in rows}


async def _finish_in_steps(db: Connection, endings: Sequence[Ending], lock: str) -> Claims:
    d = db.dialect
    async with db.transaction():
        held = await _lock(db, endings, lock)
        if kept := [e for e in endings if e.retention != 0 and (e.id, e.claim) in held]:
            values = history_values(d)
            await db.execute(
                f"""INSERT INTO {d.history} ({", ".join(values)})
                    SELECT {", ".join(values.values())} {d.jobs_beside(_ENDING)}""",
                {"rows": d.pack(kept)},
            )
        if held:
            ids = sorted([job_id for job_id, _ in held])
            await db.execute(d.delete_by_ids(d.job), {"ids": d.pack_ids(ids)})
    return held


async def _change(db: Connection, changes: Sequence[Change]) -> Claims:
    d = db.dialect
    # A job whose cancel arrived too late for its handler is made ready at once, and the next
    # claim ends it.
    goes_on = "NOT j.cancelling OR r.state = 'running'"
    assignments = {
        "state": f"CASE WHEN {goes_on} THEN r.state ELSE 'ready' END",
        "waits_for": f"CASE WHEN {goes_on} THEN r.waits_for END",
        "worker": "CASE WHEN r.state = 'running' THEN j.worker END",
        "run_at": f"COALESCE({d.after('r.delay')}, j.run_at)",
        "open_starts": "r.open_starts",
        "errors": _ERRORS,
        "failures": _SPENT,
    }
    async with db.transaction():
        held = await _lock(db, changes, d.skip_locked)
        if held:
            rows = d.pack([change for change in changes if (change.id, change.claim) in held])
            await db.execute(d.update_each(_CHANGE, assignments), {"rows": rows})
    return held


async def _lock(db: Connection, outcomes: Sequence[Outcome], lock: str) -> Claims:
    d = db.dialect
    claims = [{"id": outcome.id, "claim": outcome.claim} for outcome in outcomes]
    rows = await db.execute(
        f"SELECT j.id, j.claim {d.jobs_beside(_CLAIM, lock)}", {"rows": d.pack(claims)}
    )
    return {(row[0], row[1]) for row in rows}
