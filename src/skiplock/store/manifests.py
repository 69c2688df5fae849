"""Stored manifests, and the queue declarations that follow from those of the running workers."""

from collections.abc import Mapping
from functools import reduce

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.model.manifest import Fleet, Manifest
from skiplock.store import queues

# A worker counts as running until it stops or is found dead, since after an outage no worker has a
# recent heartbeat. If no other worker finds it dead, it counts for this many seconds.
LONGEST_SILENCE = 600
# Seconds for which a manifest that no worker runs is kept, if it is from an earlier release of this
# app, and if it is from another app.
RELEASE_KEPT_FOR = 60
APP_KEPT_FOR = 30 * 86400


async def read_fleet(db: StoreConnection, known: Mapping[str, Manifest] = {}) -> Fleet:
    """Manifests that are `known` are not read again."""
    d = db.dialect
    digests = await _running(db)
    rows = await db.execute(
        f"""SELECT skiplock_digest,
                   CASE WHEN NOT {d.among("skiplock_digest", ":known")} THEN {d.raw("body")} END
            FROM {d.manifest} ORDER BY stored_at""",
        {"known": d.pack(list(known))},
    )
    stored = {
        digest: known.get(digest) or msgspec.json.decode(body, type=Manifest)
        for digest, body in rows
    }
    return Fleet(stored, [stored[each] for each in digests if each in stored], None in digests)


async def has_old_workers(db: StoreConnection) -> bool:
    return None in await _running(db)


async def _running(db: StoreConnection) -> list[str | None]:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT manifest FROM {d.worker} WHERE seen_at > {d.after(f"-{LONGEST_SILENCE}")}
            GROUP BY manifest ORDER BY MAX(started_at), manifest"""
    )
    return [digest for (digest,) in rows]


async def store(db: StoreConnection, manifest: Manifest) -> None:
    d, now = db.dialect, db.dialect.epoch(db.dialect.now)
    await db.execute(
        f"""INSERT INTO {d.manifest} (skiplock_digest, stored_at, body)
            VALUES (:digest, {now}, {d.text(":body")})
            {d.on_duplicate("skiplock_digest", f"stored_at = {now}")}""",
        {"digest": manifest.digest, "body": d.pack_text(manifest.body)},
    )


async def forget_unused(db: StoreConnection, fleet: Fleet, own: Manifest) -> None:
    d = db.dialect
    for digest, manifest in fleet.stored.items():
        if manifest not in (own, *fleet.running):
            replaced = own.is_same_app(manifest) or not manifest.tasks
            age = RELEASE_KEPT_FOR if replaced else APP_KEPT_FOR
            await db.execute(
                f"""DELETE FROM {d.manifest}
                    WHERE skiplock_digest = :digest AND stored_at < {d.epoch(d.now)} - {age}""",
                {"digest": digest},
            )


async def introduce(db: StoreConnection, own: Manifest) -> bool:
    """At a process's first use, store its declarations of queues that no running worker declares.

    Return whether the process's app has tasks but no stored manifest yet.
    """
    if not (own.tasks or own.queues):
        return False
    fleet = await read_fleet(db)
    unowned = {name: own.queues[name] for name in own.queues if not fleet.declarations(name)}
    await _declare(db, unowned, fleet)
    return fleet.lacks(own)


async def reconcile(db: StoreConnection, own: Manifest, fleet: Fleet) -> None:
    """For a worker: update each queue that it declares to agree with the running workers."""
    await _declare(db, own.queues, fleet)


async def _declare(db: StoreConnection, declared: Mapping[str, str | None], fleet: Fleet) -> None:
    for name, settings in (await queues.read(db, declared)).items():

        async def decide(stored: str | None, name: str = name) -> str | None:
            # Read the fleet again. Otherwise a worker that has started meanwhile would lose its
            # limits.
            return _agreed(await read_fleet(db, fleet.stored), name, stored, declared[name])

        if _agreed(fleet, name, settings.declared, declared[name]) != settings.declared:
            await queues.declare(db, name, decide)


def _agreed(fleet: Fleet, queue: str, stored: str | None, own: str | None) -> str | None:
    # The stored declaration is all that is known of an old worker's declaration.
    declarations = [stored] * bool(fleet.has_old_workers and stored)
    declarations += fleet.declarations(queue) or [queues.keeping_marks(stored, own)]
    return reduce(queues.merged, declarations)
