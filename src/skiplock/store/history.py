"""Moving jobs to history. Every write is fenced by the claim number, so it is safe to repeat."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, Dialect, insert_select
from skiplock.model.outcome import Ending, Outcome
from skiplock.store import logs
from skiplock.store.lists import PackedRows, batches, is_plain
from skiplock.store.records import STARTED_AT, standing_claims

Claims = set[tuple[int, int]]

CLAIM: Columns = {"id": "int", "claim": "int"}
_ENDING: Columns = {
    **CLAIM,
    "state": "text",
    "result": "text",
    "errors": "text",
    "retention": "float",
    "dead_letter": "text",
    "log": "text",
}
_ending_values = attrgetter(*_ENDING)
_LETTER: Columns = {**CLAIM, "errors": "text", "dead_letter": "text", "origin": "text"}
HELD = "ctid = ANY(ARRAY(SELECT place FROM held))"
KEPT = (  # noqa: SIM905
    "id queue task payload priority options headers claim created_at group_key origin key_seed "
    "limiters"
).split()


async def move(db: StoreConnection, endings: Sequence[Ending], lock: str) -> Claims:
    """Move jobs to history, and return the (id, claim) of those whose claim still held."""
    if len(endings) == 1 and (given := _as_parameters(db.dialect, endings[0], lock)):
        return _claims(endings) if await _move_one(db, given, lock) else set()
    step = _move_at_once if db.dialect.kind == "postgresql" else _move_in_steps
    written: Claims = set()
    for part in batches(endings, _size):
        if any(map(attrgetter("dead_letter"), part)):
            async with db.transaction():
                if part := await _send_dead_letters(db, part, lock):
                    written |= await step(db, part, lock)
        else:
            written |= await step(db, part, lock)
    return written


def _size(ending: Ending) -> int:
    return len(ending.result or "") + len(ending.errors or "") + len(ending.log or "")


async def _send_dead_letters(
    db: StoreConnection, endings: Sequence[Ending], lock: str
) -> list[Ending]:
    """Lock the jobs and insert their dead letters. Return the endings whose claims still hold."""
    d = db.dialect
    held = await lock_held(db, endings, PackedRows(d, endings, CLAIM), lock)
    cancelling = await standing_claims(db, [job_id for job_id, _ in held])
    # A job that someone has cancelled must not come back by a redrive.
    endings = [ending for ending in endings if (ending.id, ending.claim) in held]
    for ending in endings:
        if ending.dead_letter and cancelling[ending.id, ending.claim]:
            ending.state, ending.dead_letter = "cancelled", None
    if letters := [ending for ending in endings if ending.dead_letter]:
        r = PackedRows(d, letters, _LETTER)
        # A dead letter names no task. Otherwise a worker that has the task would run it again.
        values = {name: f"j.{name}" for name in ("payload", "priority", "headers", "group_key")}
        values |= {"state": "'ready'", "queue": r["dead_letter"], **d.stamps}
        values |= {"errors": r["errors"], "origin": r["origin"], "key_seed": str(d.key_seed)}
        await db.execute(insert_select(d.job, values, r.jobs(_fence(r))), r.params)
    return endings


def _fence(r: PackedRows | Mapping[str, str]) -> str:
    # The fence: a rescued job has no worker or a newer claim, so its old worker matches no row. The
    # state is left out, because naming it would offer the planner a second index.
    return f"j.claim = {r['claim']} AND j.worker <> 0"


def error_values(errors: str) -> dict[str, str]:
    return {
        "errors": f"COALESCE({errors}, j.errors)",
        "failures": f"j.failures + CASE WHEN {errors} IS NULL THEN 0 ELSE 1 END",
    }


def _history_values(d: Dialect, r: PackedRows | Mapping[str, str]) -> dict[str, str]:
    """Each column of history, from the job `j` and its ending."""
    return {column: f"j.{column}" for column in (*KEPT, "run_at")} | {
        **error_values(r["errors"]),
        "state": f"COALESCE({r['state']}, 'completed')",
        "result": r["result"],
        "log": r["log"],
        "dead_letter": r["dead_letter"],
        "started_at": STARTED_AT,
        "finished_at": d.now,
        "expires_at": d.after(r["retention"]),
    }


def _as_parameters(d: Dialect, ending: Ending, lock: str) -> dict[str, object] | None:
    """The values that an ending has, if `_move_one` can write it."""
    # PostgreSQL's DELETE cannot skip a locked row. Elsewhere, the INSERT checks the claim.
    fits = lock == d.lock if d.kind == "postgresql" else ending.retention != 0
    pairs = zip(_ENDING, _ending_values(ending), strict=True)
    given = {name: value for name, value in pairs if value is not None}
    return given if fits and not ending.dead_letter and all(map(is_plain, given.values())) else None


async def _move_one(db: StoreConnection, given: dict[str, object], lock: str) -> bool:
    """The usual case in a handler's transaction, where each job pays for every statement."""
    d = db.dialect
    sql = _move_one_sql(d, d.now, lock, given.get("retention") != 0, *given)
    if d.kind == "postgresql":
        return bool(await db.execute(sql, given))
    async with db.transaction():
        rows = await db.execute(sql, given)
        written = rows[0][1] if d.kind == "mysql" else len(rows)
        if written not in (0, 1):
            held = f"SELECT 1 FROM {d.job} AS j WHERE j.id = :id AND {_fence({'claim': ':claim'})}"
            written = len(await db.execute(f"{held} {lock}", given))
        if written:
            await db.execute(f"DELETE FROM {d.job} WHERE id = :id", given)
    return bool(written)


@lru_cache(maxsize=256)
def _move_one_sql(d: Dialect, now: str, lock: str, is_kept: bool, *given: str) -> str:
    """`now` is only for the cache, since a test may move the clock."""
    r = {name: d.typed(f":{name}" if name in given else "NULL", _ENDING[name]) for name in _ENDING}
    values, job = _history_values(d, r), f"FROM {d.job} AS j WHERE j.id = {r['id']} AND {_fence(r)}"
    if d.kind != "postgresql":
        return insert_select(d.history, values, f"{job} {lock}") + " RETURNING id" * (
            d.kind == "sqlite"
        )
    if not is_kept:
        return f"DELETE {job} RETURNING id"
    keep = insert_select(d.history, values, "FROM held AS j RETURNING id")
    return f"WITH held AS (DELETE {job} RETURNING *) {keep}"


async def _move_at_once(db: StoreConnection, endings: Sequence[Ending], lock: str) -> Claims:
    """Move jobs in one statement, on PostgreSQL."""
    d = db.dialect
    r = PackedRows(d, endings, _ENDING)
    delete = f"gone AS (DELETE FROM {d.job} WHERE {HELD})"
    if r.params.get("retention") == 0:
        return await write_held(db, endings, r, lock, {}, delete)
    values = _history_values(d, r)
    columns = ", ".join(values)
    writes = f"""{delete}, kept AS (
            INSERT INTO {d.history} ({columns})
            SELECT {columns} FROM held WHERE retention IS DISTINCT FROM 0
        )"""
    return await write_held(db, endings, r, lock, values | {"retention": r["retention"]}, writes)


async def write_held(
    db: StoreConnection,
    outcomes: Sequence[Outcome],
    r: PackedRows,
    lock: str,
    values: Mapping[str, str],
    writes: str,
) -> Claims:
    """Lock the jobs whose claims still hold and write them, in one statement on PostgreSQL.

    `writes` are WITH queries. They find the jobs by `HELD`, and their `values` in the table `held`.
    """
    d = db.dialect
    values = {"place": "j.ctid", "id": "j.id", "claim": "j.claim", **values}
    # Writing by ctid saves a second index lookup. But the write would not find a row that changed
    # after the statement began, so such a row is skipped like a locked row.
    [(missed_some, held)] = await db.execute(
        f"""WITH held ({", ".join(values)}) AS MATERIALIZED (
                SELECT {", ".join(values.values())} {d.jobs_beside(r.table, _fence(r), lock)}
                WHERE (SELECT TRUE FROM {d.job} WHERE ctid = j.ctid)
            ), {writes}
            SELECT count(*) < :count, CASE WHEN count(*) < :count THEN (
                SELECT CAST(json_agg(json_build_array(id, claim)) AS text) FROM held
            ) END FROM held""",
        r.params | {"count": len(outcomes)},
    )
    return msgspec.json.decode(held or "[]", type=Claims) if missed_some else _claims(outcomes)


async def _move_in_steps(db: StoreConnection, endings: Sequence[Ending], lock: str) -> Claims:
    """Lock, copy and delete jobs in one transaction, on MySQL and SQLite."""
    d = db.dialect
    async with db.transaction():
        r = PackedRows(d, endings, _ENDING)
        held = await lock_held(db, endings, r, lock)
        if len(held) < len(endings):
            endings = [ending for ending in endings if (ending.id, ending.claim) in held]
        if kept := [ending for ending in endings if ending.retention != 0]:
            r = r if len(kept) == r.length else PackedRows(d, kept, _ENDING)
            values = _history_values(d, r)
            await db.execute(insert_select(d.history, values, r.jobs(_fence(r))), r.params)
        if endings:
            ids = sorted([ending.id for ending in endings])
            await db.execute(d.delete_by_ids(d.job), {"ids": d.pack_ids(ids)})
    return held


async def lock_held(
    db: StoreConnection, outcomes: Sequence[Outcome], r: PackedRows, lock: str
) -> Claims:
    """Lock the jobs whose claims still hold, and return the (id, claim) of each."""
    held = r.jobs(_fence(r), lock)
    # Nearly always every claim holds, and a count is much cheaper to fetch than the rows.
    if r.length > 1 and (await db.execute(f"SELECT COUNT(*) {held}", r.params))[0][0] == r.length:
        return _claims(outcomes)
    return {(row[0], row[1]) for row in await db.execute(f"SELECT j.id, j.claim {held}", r.params)}


def _claims(outcomes: Sequence[Outcome]) -> Claims:
    return {(outcome.id, outcome.claim) for outcome in outcomes}


async def bring_back(db: StoreConnection, ids: Sequence[int], waits_for: str | None = None) -> None:
    """Make ended jobs live again under their ids, with a full set of attempts."""
    d = db.dialect
    values = d.stamps | {column: f"j.{column}" for column in (*KEPT, "errors")}
    values |= waiting_values(waits_for) | {"started_at": f"COALESCE(j.started_at, {d.now})"}
    if waits_for:  # A step that was skipped is still not due before its time.
        values["run_at"] = f"CASE WHEN j.claim = 0 THEN j.run_at ELSE {d.now} END"
    params = {"ids": d.pack_ids(ids)}
    await logs.copy_from_history(db, ids)
    await db.execute(insert_select(d.job, values, f"FROM {d.by_ids(d.history)}", d.own_id), params)
    await db.execute(d.delete_by_ids(d.history), params)


def waiting_values(waits_for: str | None) -> dict[str, str]:
    return (
        {"state": "'blocked'", "waits_for": f"'{waits_for}'"} if waits_for else {"state": "'ready'"}
    )
