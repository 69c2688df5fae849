"""Storing jobs that have unique keys.

A key's row names the last job that took the key, and only enqueues lock the row. Whether that job
still holds the key is read from the job itself. So workers never write a key, no change of state
can fail because of a key, and a caller's open transaction blocks only enqueues of the same key.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from operator import attrgetter

from skiplock.db.connection import Rows, StoreConnection
from skiplock.db.dialects import galera
from skiplock.db.dialects.dialect import Columns, listed
from skiplock.model.record import Existing, NewJob, Record, UniqueKey
from skiplock.store import records
from skiplock.store.edit import edit, replacing
from skiplock.store.insert import insert
from skiplock.store.lists import batches, write_rows
from skiplock.store.maintenance import BATCH_SIZE

# Seconds before pruning first checks whether a key's job is still live, and between later checks.
FIRST_CHECK = 60
LATER_CHECKS = 600

_COLUMNS: Columns = {"digest": "text", "job": "int", "held": "text", "check_in": "float"}

Put = Callable[[StoreConnection, Sequence[NewJob], str | None], Awaitable[list[int]]]


async def put(
    db: StoreConnection, jobs: Sequence[NewJob], notification: str | None = None
) -> list[int]:
    """Store jobs as `insert` does. For a duplicate, the id is that of the `Existing` job."""
    if not any(map(attrgetter("unique_key"), jobs)):
        return await insert(db, jobs, notification)
    # Of several jobs with the same key the first is stored, unless a later job replaces it.
    wanted: dict[str, tuple[UniqueKey, NewJob]] = {}
    for job in jobs:
        if (key := job.unique_key) and (key.replace or key.digest not in wanted):
            wanted[key.digest] = key, job
    async with db.transaction():
        holders: dict[str, int] = {}
        # Keys are always locked in the same order, so that two calls cannot deadlock.
        for part in batches(sorted(wanted), len):
            holders |= await _lock_keys(db, {digest: wanted[digest] for digest in part})
        new: dict[int | str, NewJob] = {}
        for index, job in enumerate(jobs):
            if not job.unique_key:
                new[index] = job
            elif job.unique_key.digest not in holders:
                new.setdefault(job.unique_key.digest, wanted[job.unique_key.digest][1])
        new_ids = await insert(db, list(new.values()), notification) if new else []
        made = dict(zip(new, new_ids, strict=True))
        await _take(db, [(*wanted[key], made[key]) for key in wanted if key in made])
    ids: list[int] = []
    for index, job in enumerate(jobs):
        if not job.unique_key:
            ids.append(made[index])
        elif (digest := job.unique_key.digest) in holders:
            ids.append(Existing(holders[digest]))
        else:
            ids.append(holders.setdefault(digest, made[digest]))
    return ids


async def _lock_keys(
    db: StoreConnection, wanted: dict[str, tuple[UniqueKey, NewJob]]
) -> dict[str, int]:
    """Lock keys, and return the job that holds each. Replace that job first if the key says so."""
    d = db.dialect
    # Maps the digest of each row that may hold a key to the key's digest in `wanted`.
    keys = {
        row: key for key, (unique_key, _) in wanted.items() for row in (key, *unique_key.aliases)
    }
    # An encrypted job's digest is made with a secret key, and its plain digest is then `former`.
    # Every process locks those digests before plain ones, so that no two deadlock.
    plain = {key for key, (unique_key, _) in wanted.items() if not unique_key.former}
    await _lock_rows(db, keys.keys() - plain)
    if former := {row: key for key, (unique_key, _) in wanted.items() for row in unique_key.former}:
        # Lock only the former rows that exist, since a new row would reveal the plain digest.
        former = {row: former[row] for row, *_ in await _read(db, former)}
    await _lock_rows(db, plain | former.keys())
    keys |= former
    holders: dict[str, int] = {}
    by_state: dict[str, tuple[int, str]] = {}
    rows = await _read(db, keys, d.lock)
    for digest, job_id, held, in_period in rows:
        if wanted[keys[digest]][0].replace:
            by_state[digest] = job_id, "started"
        elif held != "period":
            by_state[digest] = job_id, held
        elif in_period:
            holders[keys[digest]] = job_id
    if by_state:
        live = {keys[row]: job for row, job in (await _live_holders(db, by_state)).items()}
        holders |= {key: record.id for key, record in live.items()}
        replaced = [(live[key], wanted[key][1]) for key in live if wanted[key][0].replace]
        if replaced:
            now = await records.now(db)
            await edit(db, [replacing(record, job, now) for record, job in replaced])
    # Without its row, a job that may be replaced counts as superseded. See `cancel_superseded`.
    if outdated := [row for row, *_ in rows if row in former and keys[row] not in holders]:
        await db.execute(d.delete_by_keys(d.unique_key, "digest"), {"keys": d.pack(outdated)})
    return holders


async def _lock_rows(db: StoreConnection, digests: Collection[str]) -> None:
    """Lock keys' rows. If another transaction has one, wait until it commits or rolls back."""
    if digests:
        d = db.dialect
        await db.execute(
            d.upsert(d.unique_key, "digest", {"digest": "r.digest"}, d.list_of("digest", "text")),
            {"rows": d.pack(sorted(digests))},
        )


async def _read(db: StoreConnection, digests: Collection[str], lock: str = "") -> Rows:
    d = db.dialect
    return await db.execute(
        f"""SELECT j.digest, j.job, j.held, j.check_at > {d.epoch(d.now)}
            FROM {d.by_keys(d.unique_key, "digest")} AND j.job <> 0 {lock}""",
        {"keys": d.pack(list(digests))},
    )


async def _live_holders(db: StoreConnection, keys: dict[str, tuple[int, str]]) -> dict[str, Record]:
    d = db.dialect
    found = {each.id: each for each in await records.lock(db, [id for id, _ in keys.values()], "")}
    # A job that has not started is locked, so that it cannot start before the caller's changes
    # are committed. Otherwise it would run without them, and no other job would follow.
    until_started = {job_id for job_id, until in keys.values() if until == "started"}
    to_lock = await records.never_started(db, [found[id] for id in until_started & found.keys()])
    unstarted: set[int] = set()
    if d.kind == "mysql" and db.is_callers:
        # Under REPEATABLE READ, only a locking read sees a job that is newer than the snapshot.
        visible = {row[1] for row in await _read(db, keys)}
        to_lock |= {job_id for job_id, _ in keys.values()} - visible
    if to_lock:
        found = {job_id: found[job_id] for job_id in found.keys() - to_lock}
        locked = await records.lock(db, list(to_lock), d.lock)
        found |= {each.id: each for each in locked}
        unstarted = await records.never_started(db, locked, d.lock)
        if db.is_callers:
            await galera.hold_jobs(db, sorted(unstarted))
    return {
        digest: found[job_id]
        for digest, (job_id, until) in keys.items()
        if job_id in found and (until == "finished" or job_id in unstarted)
    }


async def _take(db: StoreConnection, taken: Sequence[tuple[UniqueKey, NewJob, int]]) -> None:
    d = db.dialect
    rows = []
    for key, job, id in taken:
        if isinstance(key.until, float):
            held, check_in = "period", key.until
        else:
            held, check_in = key.until, FIRST_CHECK + (job.delay or 0)
        for digest in (key.digest, *key.aliases):
            rows.append({"digest": digest, "job": id, "held": held, "check_in": check_in})
    values = listed(("digest", "job", "held")) | {"check_at": f"{d.epoch(d.now)} + r.check_in"}
    await write_rows(db, d.upsert(d.unique_key, "digest", values, d.rows(_COLUMNS)), rows)


async def cancel_superseded(db: StoreConnection, claimed: Sequence[Record]) -> None:
    """Mark as cancelled the jobs that a later job has replaced since their first start.

    Running such a job again would undo the later job's work.
    """
    d = db.dialect
    # A key's row stays for as long as the job that it names is live.
    rows = await db.execute(
        f"""SELECT j.id FROM {d.by_ids(d.job)} AND j.yields_key IS NOT NULL
            AND j.id <> COALESCE((
                SELECT k.job FROM {d.unique_key} AS k WHERE k.digest = j.yields_key
            ), 0)""",
        {"ids": d.pack_ids([record.id for record in claimed])},
    )
    superseded = {job_id for (job_id,) in rows}
    for record in claimed:
        record.cancelling = record.cancelling or record.id in superseded


async def release(db: StoreConnection, digest: str) -> None:
    """Release a key that is held for a period."""
    delete = f"DELETE FROM {db.dialect.unique_key} WHERE digest = :digest AND held = 'period'"
    await db.execute(delete, {"digest": digest})


async def prune(db: StoreConnection) -> Counter[str]:
    """Delete keys that no job holds any more, and count the keys that were checked."""
    d = db.dialect
    select = f"""SELECT digest, job, held FROM {d.unique_key} AS j {d.using("unique_due")}
        WHERE check_at <= {d.epoch(d.now)} ORDER BY check_at"""
    if not await db.execute(f"{select} LIMIT 1"):
        return Counter()
    async with db.transaction():
        rows = await db.execute(f"{select} LIMIT {BATCH_SIZE} {d.skip_locked}")
        live = await records.live_among(db, [id for _, id, held in rows if held != "period"])
        by_keys = d.by_keys(d.unique_key, "digest")
        later = by_keys.update(f"check_at = {d.epoch(d.now)} + {LATER_CHECKS}")
        for sql, is_live in ((later, True), (d.delete(*by_keys), False)):
            if digests := [digest for digest, id, _ in rows if (id in live) == is_live]:
                await db.execute(sql, {"keys": d.pack(digests)})
    return Counter(row[2] for row in rows)
