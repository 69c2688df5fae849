"""Manual claims, made by `Queue.fetch`. No heartbeat keeps them, so each has its own lease."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from skiplock.codecs.codebook import Codebook
from skiplock.db.connection import StoreConnection
from skiplock.model import outcome
from skiplock.model.options import Policy, dump_options, load_options
from skiplock.model.outcome import Outcome
from skiplock.model.record import Record
from skiplock.model.sentinels import FETCHED
from skiplock.model.serialization import ANY
from skiplock.outcome import Interrupted
from skiplock.store import claimed, queues, records
from skiplock.store.claim import claim
from skiplock.store.limits.admission import Request, admit
from skiplock.store.limits.candidates import any_with_limiters
from skiplock.store.maintenance import BATCH_SIZE
from skiplock.store.queues import TaskPolicies
from skiplock.store.settle import settle
from skiplock.store.source import STORE

_MOST_BYTES = 64 * 1024 * 1024


class Fetched(NamedTuple):
    jobs: list[tuple[Record, Policy]]
    # Seconds after which another fetch may get more.
    again_in: float
    # Whether some jobs were settled without running, which may have released other jobs.
    settled: bool


class FetchingCode(NamedTuple):
    """What a fetch needs to know of its process's code."""

    policy: TaskPolicies
    codebook: Codebook
    limiters: Mapping[str, str | None]
    lacks_keys: Callable[[Record], bool]
    # The outcome of a job that lacks its keys and costs, and so must not start. None for the rest.
    keys_outcome: Callable[[Record, Policy], Outcome | None]


async def fetch(
    db: StoreConnection,
    queue: str,
    count: int,
    lease: float,
    queue_options: Mapping[str, str | None],
    code: FetchingCode,
) -> Fetched:
    settings = (await queues.read_restoring(db, [queue], queue_options))[queue]
    async with db.transaction():
        if settings.limited or await any_with_limiters(db, queue, count):
            own = queue_options.get(queue), code.limiters, False, code.lacks_keys
            request = Request(FETCHED, queue, count, _MOST_BYTES, {}, 1000, math.inf, *own)
            found, again_in = (await admit(db, request))[:2]
        else:
            found, again_in = await claim(db, FETCHED, queue, count, _MOST_BYTES, {}), math.inf
        jobs, outcomes = [], []
        for record in await claimed.load_new(db, STORE, found, _MOST_BYTES):
            policy = settings.job_policy(code.policy(queue, record.task), record.options)
            end = outcome.without_running(record, policy, code.codebook, ANY, decodes=False)
            if end := end or code.keys_outcome(record, policy):
                outcomes.append(end)
            else:
                jobs.append((record, policy))
        await settle(db, outcomes)
        if jobs:
            await _start_leases(db, [record for record, _ in jobs], lease, code.policy)
    return Fetched(jobs, 0 if outcomes else again_in, bool(outcomes))


async def _start_leases(
    db: StoreConnection, found: Sequence[Record], lease: float, declared: TaskPolicies
) -> None:
    d = db.dialect
    # The process that ends a lease may lack the task, so the job gets the task's options for now.
    rows = []
    for each in found:
        options, own = each.options, None
        if of_task := declared(each.queue, each.task):
            options = dump_options({**of_task, **load_options(each.options)})
            own = f"{each.claim} {each.options or ''}"
        rows.append({"id": each.id, "options": options, "own": own})
    assignments = {"lease_until": d.after(":lease"), "options": "r.options", "own_options": "r.own"}
    update = d.update_each({"id": "int", "options": "text", "own": "text"}, assignments)
    await db.execute(update, {"rows": d.pack(rows), "lease": lease})


async def _read_own_options(
    db: StoreConnection, found: Sequence[Record], lock: str
) -> list[Record]:
    """Give the records back the options that they had before their lease. Return those changed."""
    d = db.dialect
    select = f"SELECT j.id, j.own_options FROM {d.by_ids(d.job)} AND j.own_options IS NOT NULL"
    rows = await db.execute(f"{select} {lock}", {"ids": d.pack_ids([each.id for each in found])})
    by_id, changed = {each.id: each for each in found}, []
    for job_id, stored in rows:
        number, _, own = stored.partition(" ")
        if by_id[job_id].claim == int(number):  # Release 0.1 leaves that of an earlier claim.
            by_id[job_id].options = own or None
            changed.append(by_id[job_id])
    return changed


async def _end_leases(db: StoreConnection, found: Sequence[Record]) -> None:
    """Take their tasks' options off these locked jobs, so that a later release's apply."""
    d = db.dialect
    # With a lock, since a caller's transaction may have a snapshot from before the fetch.
    changed = await _read_own_options(db, found, d.lock)
    if rows := [{"id": each.id, "options": each.options} for each in changed]:
        update = d.update_each({"id": "int", "options": "text"}, {"options": "r.options"})
        await db.execute(update, {"rows": d.pack(rows)})


async def resume(
    db: StoreConnection, job_id: int, number: int, declared: TaskPolicies
) -> tuple[Record, Policy] | None:
    """The job as `fetch` returned it, if that claim still holds."""
    record = await records.get(db, job_id)
    if record is None or (record.state, record.claim) != ("running", number):
        return None
    [policy] = await queues.policies(db, [record], declared)
    await _read_own_options(db, await claimed.load(db, STORE, [record], _MOST_BYTES), "")
    return record, policy


async def touch(db: StoreConnection, job_id: int, number: int, lease: float) -> Record | None:
    """Renew a lease, and return the job if the claim still held."""
    d = db.dialect
    async with db.transaction():
        if found := await held(db, [(job_id, number)]):
            update = f"UPDATE {d.job} SET lease_until = {d.after(':lease')} WHERE id = :id"
            await db.execute(update, {"id": job_id, "lease": lease})
    return found[0] if found else None


async def held(db: StoreConnection, claims: Sequence[tuple[int, int]]) -> list[Record]:
    """Lock the jobs whose (id, claim) still holds."""
    ids, wanted = list(dict(claims)), set(claims)
    found = await records.lock(db, ids, db.dialect.lock, f"j.worker = {FETCHED}")
    return [record for record in found if (record.id, record.claim) in wanted]


async def settle_all(db: StoreConnection, outcomes: Sequence[Outcome]) -> list[int]:
    """Record all of the outcomes or, if some claims are lost, none. Return the lost ids."""
    async with db.transaction():
        claims = [(each.id, each.claim) for each in outcomes]
        found = await held(db, claims)
        if not (lost := set(claims) - {(each.id, each.claim) for each in found}):
            await _end_leases(db, found)
            await settle(db, outcomes)
    return sorted(job_id for job_id, _ in lost)


async def reclaim(db: StoreConnection, declared: TaskPolicies) -> Counter[str]:
    """Fail the attempts whose lease has expired, and count them by queue."""
    d = db.dialect
    lapsed = f"j.worker = {FETCHED} AND j.lease_until < {d.now}"
    rows = await db.execute(
        f"""SELECT id FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND {lapsed} LIMIT {BATCH_SIZE}"""
    )
    if not rows:
        return Counter()
    error = Interrupted("The job was claimed by fetch(), and its lease ran out.")
    async with db.transaction():
        found = await records.lock(db, [row[0] for row in rows], d.skip_locked, lapsed)
        now, policies = await records.now(db), await queues.policies(db, found, declared)
        await _end_leases(db, found)
        outcomes = [
            outcome.cancelled(record, policy)
            if record.cancelling
            else outcome.raised(record, policy, error, now - (record.started_at or 0))
            for record, policy in zip(found, policies, strict=True)
        ]
        await settle(db, outcomes)
    return Counter(record.queue for record in found)
