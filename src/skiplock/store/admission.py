"""Claiming from a queue that has limits.

Admissions to a queue take turns on its row. What is running is counted from the jobs themselves,
so a slot lasts exactly as long as its claim, and settling has nothing to release.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from skiplock.job import Record
from skiplock.limits import Window
from skiplock.store import groups, records
from skiplock.store.claim import claim, job_size, take
from skiplock.store.connection import Connection, Rows
from skiplock.store.lists import fetch
from skiplock.store.queues import Settings
from skiplock.store.rota import Holding, Parking, Rota

# How many ready jobs and rested groups one admission looks at, at the most.
MOST_SEEN = 5_000
MOST_RESTED = 1_000
# How many jobs a fair queue starts while it has yet to see whose the others are.
TRICKLE = 8
_BUSY_PAUSE = 0.004


class Admitted(NamedTuple):
    records: Sequence[Record] = ()
    # Seconds until another admission may get further, unless a job arrives or ends before.
    again_in: float = math.inf
    parked: int = 0


async def admit(
    db: Connection,
    worker: int,
    queue: str,
    count: int,
    size: int,
    positions: Mapping[int, int],
    look: int = 0,
) -> Admitted:
    """Claim as `claim` does, as far as the limits allow. Look at `look` ready jobs or more."""
    d = db.dialect
    async with db.transaction():
        # Not waited for: a frozen worker would hold up this one's other queues too.
        rows = await db.execute(
            f"""SELECT declared, overrides, paused, limited, admitted, {d.epoch(d.now)}
                FROM {d.queue} WHERE name = :queue {d.skip_locked}""",
            {"queue": queue},
        )
        if not rows:
            return Admitted(again_in=_BUSY_PAUSE)
        declared, overrides, paused, limited, stored_window, now = rows[0]
        if paused:
            return Admitted()
        limits = Settings(declared, overrides).limits()
        by_group = limits.by_group or await groups.exist(db, queue)
        running = await _running(db, queue) if limits.concurrency or by_group else Counter()
        window = msgspec.json.decode(stored_window or "[]", type=Window)
        rate = limits.rate
        room = min(count, (limits.concurrency or math.inf) - running.total())
        room = int(min(room, rate.room(window, now)) if rate else room)

        admitted = Admitted()
        if room > 0 and by_group:
            rota = Rota(limits, running, now)
            admitted = await _admit_by_group(db, worker, queue, rota, room, size, max(room, look))
        elif room > 0:
            found = await claim(db, worker, queue, room, size, positions, admitted=True)
            admitted = Admitted(found, 0 if found else math.inf)
        if (taken := len(admitted.records)) and rate:
            # Checked against a time before the claim, and counted from one after it.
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
    if rate and rate.room(window, now) <= 0:
        return admitted._replace(again_in=rate.opens_at(window) - now)
    if limits.concurrency and running.total() + taken >= limits.concurrency:
        return admitted._replace(again_in=math.inf)
    return admitted


async def _running(db: Connection, queue: str) -> Counter[str]:
    d = db.dialect
    rows = await fetch(
        db,
        "group_key",
        f"""FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND queue = :queue""",
        {"queue": queue},
    )
    return Counter([_name(group) for (group,) in rows])


def _name(group: str | None) -> str:
    # Jobs without a group are one group, so that forgetting it never escapes a limit.
    if group is None or group.isascii():
        return group or ""
    return group.encode(errors="backslashreplace").decode()[:255]


async def _admit_by_group(
    db: Connection, worker: int, queue: str, rota: Rota, count: int, size: int, look: int
) -> Admitted:
    limits = rota.limits
    look = MOST_SEEN if limits.fair else min(look, MOST_SEEN)
    ready = await _ready(db, queue, look)
    unseen = len(ready) == look
    wanted, count = count, min(count, TRICKLE) if unseen and limits.fair else count
    more_groups = await _read_groups(db, queue, rota, ready, count)
    await _read_lanes(db, rota, count)
    if limits.ordered:
        rota.horizon = await _horizon(db, queue, rota, ready, look)

    admit, park = await _choose_and_lock(db, rota, count, size)
    if park:
        await _park(db, rota, park)
    found = await take(db, worker, admit) if admit else []
    now = await records.now(db) if found and limits.group_rate else rota.now
    taken = [(record.id, _name(record.group)) for record in found]
    write, delete = rota.note(taken, park, now)
    await groups.save(db, queue, write, delete)

    has_room = any(
        entry.room > 0 and not entry.holding and (entry.group.lanes or entry.ready)
        for entry in rota.entries.values()
    )
    changed = found or park or write or delete
    if changed and (unseen or more_groups or has_room or len(found) == wanted):
        return Admitted(found, 0, len(park))
    due_at = await groups.next_due(db, queue) if limits.ordered or limits.group_rate else None
    return Admitted(found, math.inf if due_at is None else max(due_at - now, 0.001), len(park))


async def _ready(db: Connection, queue: str, count: int) -> Rows:
    d = db.dialect
    return await fetch(
        db,
        "id, priority, group_key",
        f"""FROM {d.job} AS j {d.using("job_ready")} WHERE state = 'ready' AND queue = :queue
            ORDER BY {d.claim_order} LIMIT :count""",
        {"queue": queue, "count": count},
    )


async def _read_groups(db: Connection, queue: str, rota: Rota, ready: Rows, count: int) -> bool:
    """Read the groups that are next, and those of `ready`. Return whether others are due too."""
    limits, now = rota.limits, rota.now
    # A group with no free slot keeps its turn, so the read reaches past all of those.
    reach = count + sum(running >= limits.slots(name) for name, running in rota.running.items())
    in_turn = await groups.due(db, queue, resting=False, now=now, count=reach)
    rested = await groups.due(db, queue, resting=True, now=now, count=MOST_RESTED)
    rota.add(in_turn + rested)
    names = [_name(group) for _, _, group in ready]
    if others := set(names) - rota.entries.keys():
        # A new one comes behind the groups that wait, and ahead of those that are served now.
        rota.add(await groups.named(db, queue, others, now - 1e-4))
    for (job_id, priority, _), name in zip(ready, names, strict=True):
        rota.entries[name].ready.append((0 if limits.ordered else -priority, job_id))
    if limits.ordered:
        await _read_holders(db, queue, rota)
    return len(in_turn) == reach or len(rested) == MOST_RESTED


async def _read_holders(db: Connection, queue: str, rota: Rota) -> None:
    d = db.dialect
    by_holder = {entry.group.holder: entry for entry in rota.entries.values() if entry.group.holder}
    if not by_holder:
        return
    # One statement, so that a job moving between the tables is seen in exactly one of them.
    rows = await db.execute(
        f"""SELECT j.id, j.group_key, j.state, j.waits_for FROM {" WHERE ".join(d.by_ids(d.job))}
                AND j.queue = :queue
            UNION ALL
            SELECT j.id, j.group_key, j.state, NULL FROM {" WHERE ".join(d.by_ids(d.history))}
                AND j.state = 'failed' AND j.dead_letter IS NULL""",
        {"ids": d.pack_ids(list(by_holder)), "queue": queue},
    )
    for job_id, group, state, waits_for in rows:
        entry = by_holder[job_id]
        holding: Holding = "running" if state == "running" else "away"
        if state == "ready" or (state == "blocked" and waits_for < groups.AFTER_LANES):
            holding = "waiting"
        if _name(group) == entry.group.name and (state != "failed" or rota.limits.failure_blocks):
            entry.holding = holding


async def _read_lanes(db: Connection, rota: Rota, count: int) -> None:
    lanes, depth = rota.lanes_to_read(count)
    if not lanes:
        return
    keys = [entry.group.lane(rank) for entry, rank in lanes]
    ids: dict[str, list[int]] = {key: [] for key in keys}
    for key, job_id in await db.execute(*db.dialect.first_blocked(keys, depth)):
        ids[key].append(job_id)
    for key, (entry, rank) in zip(keys, lanes, strict=True):
        entry.parked[rank] = sorted(ids[key])
        if len(ids[key]) < depth:
            entry.emptied.add(rank)


async def _horizon(db: Connection, queue: str, rota: Rota, ready: Rows, look: int) -> float:
    """The id up to which every ready job has been seen."""
    d = db.dialect
    horizon = math.inf
    if any(entry.parked for entry in rota.entries.values()):
        # An edit may have moved a job from a lane to the ready ones, between the two reads.
        seen = {row[0] for row in ready}
        ready = await _ready(db, queue, look)
        horizon = min((row[0] - 1 for row in ready if row[0] not in seen), default=horizon)
    if len(ready) < look:
        return horizon
    last_id, priority, _ = max(ready, key=lambda row: (-row[1], row[0]))
    less_urgent = await db.execute(
        f"""SELECT 1 FROM {d.job} AS j {d.using("job_ready")}
            WHERE state = 'ready' AND queue = :queue AND {d.less_urgent} LIMIT 1""",
        {"queue": queue, "priority": priority},
    )
    return 0 if less_urgent else min(horizon, last_id)


async def _choose_and_lock(
    db: Connection, rota: Rota, count: int, size: int
) -> tuple[list[int], list[Parking]]:
    """Choose again around any job that someone has locked, so that it holds up no other."""
    d = db.dialect
    source, condition = d.by_ids(d.job)
    sizes: dict[int, int] = {}
    locked: set[int] = set()
    for _ in range(3):
        admit, park = rota.choose(count, locked)
        if not (wanted := {*admit, *[job_id for job_id, _, _ in park]} - sizes.keys()):
            break
        rows = await fetch(
            db,
            f"j.id, j.state, {job_size(d)}",
            f"FROM {source} WHERE {condition} {d.skip_locked}",
            {"ids": d.pack_ids(sorted(wanted))},
        )
        sizes |= {row[0]: row[2] for row in rows if row[1] in ("ready", "blocked")}
        if not (missed := wanted - sizes.keys()):
            break
        locked |= missed
    fitting = []
    for job_id in admit:
        if job_id in sizes and size > 0:
            fitting.append(job_id)
            size -= sizes[job_id]
    return fitting, [each for each in park if each[0] in sizes]


async def _park(db: Connection, rota: Rota, park: Sequence[Parking]) -> None:
    d = db.dialect
    keys = {lane: rota.entries[lane[0]].group.lane(lane[1]) for lane in {each[1:] for each in park}}
    if len(keys) == 1:
        source, condition = d.by_ids(d.job)
        await db.execute(
            f"UPDATE {source} SET state = 'blocked', waits_for = :key WHERE {condition}",
            {"key": keys.popitem()[1], "ids": d.pack_ids([each[0] for each in park])},
        )
        return
    await db.execute(
        d.update_each({"id": "int", "lane": "text"}, {"state": "'blocked'", "waits_for": "r.lane"}),
        {"rows": d.pack([{"id": each[0], "lane": keys[each[1:]]} for each in park])},
    )
