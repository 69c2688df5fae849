"""Stored manifests, and the declarations that follow from those of the running workers."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption, UsageError
from skiplock.model.manifest import Declared, Fleet, Manifest
from skiplock.model.options import STORED_CHECKS, load_options
from skiplock.store import queues
from skiplock.store.limits import limiters

# A worker counts as running until it stops or is found dead, since after an outage no worker has a
# recent heartbeat. If no other worker finds it dead, it counts for this many seconds.
LONGEST_SILENCE = 600
# Seconds for which a manifest that no worker runs is kept, if it is from an earlier release of this
# app, and if it is from another app.
RELEASE_KEPT_FOR = 60
APP_KEPT_FOR = 30 * 86400

_STORES: dict[Declared, tuple[Any, Any]] = {
    "queues": (queues.read, queues.declare),
    "limiters": (limiters.read, limiters.declare),
}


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
    """At a process's first use, store what it declares and no running worker declares.

    Return whether the process's app has tasks but no stored manifest yet.
    """
    if not (own.tasks or own.queues or own.limiters):
        return False
    fleet = await read_fleet(db)
    for kind in _STORES:
        declared = getattr(own, kind)
        unowned = {name: declared[name] for name in declared if not fleet.declarations(kind, name)}
        await _declare(db, kind, unowned, fleet)
    return fleet.lacks(own)


async def reconcile(db: StoreConnection, own: Manifest, fleet: Fleet) -> None:
    """For a worker: update each queue and limiter that it declares to agree with the others."""
    for kind in _STORES:
        await _declare(db, kind, getattr(own, kind), fleet)


async def clear_declaration(db: StoreConnection, queue: str) -> None:
    async def decide(stored: str | None) -> None:
        fleet = await read_fleet(db)
        if fleet.declarations("queues", queue) or fleet.has_old_workers:
            raise UsageError(
                f"A running worker {'may declare' if fleet.has_old_workers else 'declares'} the "
                f"queue {queue!r}, so its options were kept. Change its code, or override them."
            )
        with suppress(InvalidOption):
            if "source" in load_options(stored, STORED_CHECKS):
                raise UsageError(f"{queue!r} is a pgmq queue, which needs its declaration.")

    await queues.declare(db, queue, decide)


async def _declare(
    db: StoreConnection, kind: Declared, declared: Mapping[str, str | None], fleet: Fleet
) -> None:
    read, declare = _STORES[kind]
    found = await read(db, declared)
    for name, own in declared.items():

        async def decide(stored: str | None, name: str = name) -> str | None:
            # Read the fleet again. Otherwise a worker that has started meanwhile would lose its
            # limits.
            return _agreed(await read_fleet(db, fleet.stored), kind, name, stored, declared[name])

        stored = found[name].declared if name in found else None
        if _agreed(fleet, kind, name, stored, own) != stored:
            await declare(db, name, decide)


def _agreed(
    fleet: Fleet, kind: Declared, name: str, stored: str | None, own: str | None
) -> str | None:
    # The stored declaration of a queue is all that is known of an old worker's declaration.
    declarations = [stored] * bool(fleet.has_old_workers and stored and kind == "queues")
    declarations += fleet.declarations(kind, name) or [queues.keeping_marks(stored, own)]
    return reduce(queues.merged, declarations)
