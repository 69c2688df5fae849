"""Jobs that are fetched by hand. With no worker to keep them alive, each has a lease of its own."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model import outcome
from skiplock.model.options import Policy, dump_options, load_options
from skiplock.model.outcome import Outcome
from skiplock.model.record import Record
from skiplock.model.sentinels import FETCHED
from skiplock.outcome import Interrupted
from skiplock.store import queues, records, unique_keys
from skiplock.store.claim import claim
from skiplock.store.limits.admission import admit
from skiplock.store.maintenance import BATCH_SIZE
from skiplock.store.queues import TaskPolicies
from skiplock.store.settle import settle
from skiplock.store.workflows import step_inputs

_MOST_BYTES = 64 * 1024 * 1024


async def fetch(
    db: StoreConnection,
    queue: str,
    count: int,
    lease: float,
    queue_options: Mapping[str, str | None],
    declared: TaskPolicies,
) -> tuple[list[tuple[Record, Policy]], float]:
    """Claim jobs, and return them with the seconds after which another try may get more."""
    d = db.dialect
    limited = (await queues.read_restoring(db, [queue], queue_options))[queue].limited
    async with db.transaction():
        if limited:
            own = queue_options.get(queue)
            found, again_in, _ = await admit(db, FETCHED, queue, count, _MOST_BYTES, {}, 1000, own)
        else:
            found, again_in = await claim(db, FETCHED, queue, count, _MOST_BYTES, {}), math.inf
        if again := [record for record in found if record.claim > 1]:
            await unique_keys.cancel_superseded(db, again)
        if any(map(step_inputs.has_inputs, found)):
            found = await step_inputs.attach_within(db, found, _MOST_BYTES)
        pairs = list(zip(found, await queues.policies(db, found, declared), strict=True))
        refusals = {record.id: outcome.refusal(record, policy) for record, policy in pairs}
        if refused := [each for each in refusals.values() if each]:
            await settle(db, refused)
        if pairs := [(record, policy) for record, policy in pairs if not refusals[record.id]]:
            # Whoever finds the lease run out may lack the task, so its options go with the job.
            rows = [{"id": each.id, "options": _options(each, declared)} for each, _ in pairs]
            assignments = {"lease_until": d.after(":lease"), "options": "r.options"}
            await db.execute(
                d.update_each({"id": "int", "options": "text"}, assignments),
                {"rows": d.pack(rows), "lease": lease},
            )
    return pairs, 0 if refused else again_in


def _options(record: Record, declared: TaskPolicies) -> str | None:
    with suppress(InvalidOption, RecursionError):
        if of_task := declared(record.queue, record.task):
            return dump_options({**of_task, **load_options(record.options)})
    return record.options


async def touch(db: StoreConnection, job_id: int, number: int, lease: float) -> Record | None:
    """Renew a lease, and return the job if the claim still held."""
    d = db.dialect
    async with db.transaction():
        if found := await held(db, [(job_id, number)]):
            await db.execute(
                f"UPDATE {d.job} SET lease_until = {d.after(':lease')} WHERE id = :id",
                {"id": job_id, "lease": lease},
            )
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
        if not (lost := set(claims) - {(each.id, each.claim) for each in await held(db, claims)}):
            await settle(db, outcomes)
    return sorted(job_id for job_id, _ in lost)


async def reclaim(db: StoreConnection, declared: TaskPolicies) -> Counter[str]:
    """Fail the attempts whose lease has run out, and count them by queue."""
    d = db.dialect
    lapsed = f"j.worker = {FETCHED} AND j.lease_until < {d.now}"
    rows = await db.execute(
        f"""SELECT id FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND {lapsed} LIMIT {BATCH_SIZE}""",
        {},
    )
    if not rows:
        return Counter()
    error = Interrupted("It was fetched by hand, and its lease ran out.")
    async with db.transaction():
        found = await records.lock(db, [row[0] for row in rows], d.skip_locked, lapsed)
        now, policies = await records.now(db), await queues.policies(db, found, declared)
        outcomes = [
            outcome.cancelled(record, policy)
            if record.cancelling
            else outcome.raised(record, policy, error, now - (record.started_at or 0))
            for record, policy in zip(found, policies, strict=True)
        ]
        await settle(db, outcomes)
    return Counter(record.queue for record in found)
