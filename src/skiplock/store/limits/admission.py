"""Admission: claiming from a queue that has limits.

Each admission locks the queue's row, so only one runs at a time. Running jobs are counted from the
job table, so a slot lasts exactly as long as its claim, and settling has nothing to release.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects import galera
from skiplock.model.limits import Window
from skiplock.model.record import Record
from skiplock.model.sentinels import PARENTS, lane
from skiplock.store import records
from skiplock.store.claim import claim, job_size, take
from skiplock.store.limits import candidates, groups
from skiplock.store.limits.selection import Choice, JobSelector
from skiplock.store.lists import fetch
from skiplock.store.queues import StoredSettings

# How many extra jobs to read on each try, when locked jobs leave an admission with too few.
_SPARE_COUNTS = (0, 32, 512, 5_000)
# How many jobs a fair queue starts while it has not yet read the groups of all ready jobs.
FAIR_CLAIM_SIZE = 8
_BUSY_PAUSE_SECONDS = 0.004


class Admitted(NamedTuple):
    records: Sequence[Record] = ()
    # Seconds until another admission may claim more, unless a job arrives or ends sooner.
    again_in: float = math.inf
    parked: int = 0


async def admit(
    db: StoreConnection,
    worker: int,
    queue: str,
    count: int,
    size: int,
    positions: Mapping[int, int],
    look: int = 0,
    own: str | None = None,
) -> Admitted:
    """Claim as `claim` does, as far as the limits allow. Read at least `look` ready jobs.

    `own` is the caller's declaration of the queue, whose limits apply as well as the stored limits.
    """
    d = db.dialect
    async with db.transaction():
        # The lock is not waited for: a frozen worker would then block this worker's other queues
        # too.
        rows = await db.execute(
            f"""SELECT declared, overrides, paused, limited, admitted, {d.epoch(d.now)}
                FROM {d.queue} AS j WHERE name = :queue {d.skip_locked}""",
            {"queue": queue},
        )
        if not rows:
            return Admitted(again_in=_BUSY_PAUSE_SECONDS)
        declared, overrides, paused, limited, stored_window, now = rows[0]
        if paused:
            return Admitted()
        limits = StoredSettings(declared, overrides).with_own(own).limits()
        by_group = limits.by_group or await groups.exist(db, queue)
        has_cap = limits.concurrency or by_group
        running = await candidates.running(db, queue) if has_cap else Counter()
        window = msgspec.json.decode(stored_window or "[]", type=Window)
        rate = limits.rate
        room = min(count, (limits.concurrency or math.inf) - running.total())
        room = int(min(room, rate.room(window, now)) if rate else room)

        admitted = Admitted()
        if room > 0 and by_group:
            selector = JobSelector(limits, running, now)
            admit, park = await _choose(db, queue, selector, room, size, look)
            admitted = await _apply_choice(db, worker, queue, selector, admit, park)
        elif room > 0:
            found = await claim(db, worker, queue, room, size, positions, admitted=True)
            admitted = Admitted(found, 0 if found else math.inf)
        if (taken := len(admitted.records)) and rate:
            # To be safe, the rate is checked at a time before the claim, and the jobs are recorded
            # at a time after it.
            window = rate.record(window, taken, now := await records.now(db))
        if taken or (limited and not (limits.any or by_group)):
            await db.execute(
                f"UPDATE {d.queue} SET admitted = :window, limited = :limited WHERE name = :queue",
                {
                    "queue": queue,
                    "window": msgspec.json.encode(window).decode(),
                    "limited": limits.any or by_group,
                },
            )
            await galera.hold_queue(db, queue)
    if rate and rate.room(window, now) <= 0:
        return admitted._replace(again_in=rate.opens_at(window) - now)
    if limits.concurrency and running.total() + taken >= limits.concurrency:
        return admitted._replace(again_in=math.inf)
    return admitted


async def _choose(
    db: StoreConnection, queue: str, selector: JobSelector, count: int, size: int, look: int
) -> tuple[list[int], list[Choice]]:
    """Lock and return the jobs to admit and to park. A locked job blocks no other job."""
    for spare in _SPARE_COUNTS:
        selector.entries.clear()
        await candidates.read(db, queue, selector, count, look, spare)
        takes_turns = selector.more_ready and selector.limits.fair
        wanted = min(count, FAIR_CLAIM_SIZE) if takes_turns else count
        admit, park = selector.choose(wanted, ())
        if len(sizes := await _lock(db, queue, selector, admit + park)) == len(admit + park):
            break
        seen = selector.seen()
        sizes = await _lock(db, queue, selector, seen)
        admit, park = selector.choose(wanted, {job_id for job_id, _, _ in seen} - sizes.keys())
        if len(admit) == wanted or not selector.may_have_more():
            break
    fitting = []
    for job_id, _, _ in admit:
        if size > 0:
            fitting.append(job_id)
            size -= sizes[job_id]
    return fitting, park


async def _lock(
    db: StoreConnection, queue: str, selector: JobSelector, jobs: Sequence[Choice]
) -> dict[int, int]:
    """Lock the jobs that are free, and return the size of each that is unchanged since the read."""
    d = db.dialect
    if not (places := {job_id: (group, rank) for job_id, group, rank in jobs}):
        return {}
    rows = await fetch(
        db,
        f"j.id, {job_size(d)}, j.group_key, j.priority, j.waits_for",
        f"""FROM {d.by_ids(d.job)}
            AND CASE WHEN j.queue = :queue THEN j.state END IN ('ready', 'blocked')
            {d.skip_locked}""",
        {"ids": d.pack_ids(sorted(places)), "queue": queue},
    )
    ordered = selector.limits.ordered
    return {
        job_id: size
        for job_id, size, group, priority, lane in rows
        if lane != PARENTS
        and places[job_id][0] == candidates.group_name(group)
        and (ordered or lane or places[job_id][1] == -priority)
    }


async def _apply_choice(
    db: StoreConnection,
    worker: int,
    queue: str,
    selector: JobSelector,
    admit: list[int],
    park: list[Choice],
) -> Admitted:
    limits = selector.limits
    if park:
        await _park(db, selector, park)
    found = await take(db, worker, admit) if admit else []
    now = await records.now(db) if found and limits.group_rate else selector.now
    started: dict[str, list[Record]] = {}
    for record in found:
        started.setdefault(candidates.group_name(record.group), []).append(record)
    write, delete = selector.note(started, park, now)
    await groups.save(db, queue, write, delete)
    if (park or write or delete) and not found:
        await galera.hold_queue(db, queue)
    if (found or park or write or delete) and selector.may_have_more():
        return Admitted(found, 0, len(park))
    due_at = await groups.next_due(db, queue) if limits.ordered or limits.has_rate else None
    return Admitted(found, math.inf if due_at is None else max(due_at - now, 0.001), len(park))


async def _park(db: StoreConnection, selector: JobSelector, park: Sequence[Choice]) -> None:
    d = db.dialect
    lanes = {each[1:] for each in park}
    keys = {(name, rank): lane(selector.entries[name].group.digest, rank) for name, rank in lanes}
    if len(keys) == 1:
        await db.execute(
            d.by_ids(d.job).update("state = 'blocked', waits_for = :key"),
            {"key": keys.popitem()[1], "ids": d.pack_ids([each[0] for each in park])},
        )
        return
    await db.execute(
        d.update_each({"id": "int", "lane": "text"}, {"state": "'blocked'", "waits_for": "r.lane"}),
        {"rows": d.pack([{"id": each[0], "lane": keys[each[1:]]} for each in park])},
    )
