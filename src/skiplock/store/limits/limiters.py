"""The stored settings of limiters. What code declares is kept apart from an operator's overrides.

A limiter's row is its lock. Only a transaction that holds that lock writes the rows of its keys.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from skiplock.db.connection import StoreConnection, decoded
from skiplock.model.options import dump_options
from skiplock.store import queues, records
from skiplock.store.limits import limiter_keys
from skiplock.store.limits.limiter_keys import FOREVER, KeyState
from skiplock.store.queues import StoredSettings


async def read(
    db: StoreConnection, names: Collection[str] | None, lock: str = ""
) -> dict[str, StoredSettings]:
    """The settings of those of these limiters that have a row, or of all."""
    d = db.dialect
    if names is not None and not names:
        return {}
    source = f"{d.limiter} AS j" if names is None else d.by_keys(d.limiter, "skiplock_name")
    rows = await db.execute(
        f"""SELECT {d.raw("skiplock_name")}, declared, overrides, paused_until, {d.epoch(d.now)}
            FROM {source} {lock}""",
        {"keys": d.pack(sorted(names or ()))},
    )
    return {
        decoded(name): StoredSettings(declared, overrides).pausing(
            math.inf if until >= FOREVER else until, now
        )
        for name, declared, overrides, until, now in rows
    }


async def declare(
    db: StoreConnection, name: str, decide: Callable[[str | None], Awaitable[str | None]]
) -> None:
    """Lock a limiter's row, and replace its declaration with what `decide` returns for it."""
    async with db.transaction():
        stored = (await lock(db, name)).declared
        if (declared := await decide(stored)) != stored:
            await _change(db, name, "declared", declared)


async def override(db: StoreConnection, name: str, options: Mapping[str, Any] | None) -> None:
    """Add to a limiter's overrides or, with None, clear them."""
    async with db.transaction():
        settings = await lock(db, name)
        overrides = None if options is None else dump_options(settings.overridden(options))
        await _change(db, name, "overrides", overrides)


async def pause(db: StoreConnection, name: str, key: str | None, seconds: float | None) -> None:
    """Pause a limiter, or one key, for at least this long or, with None, until it is resumed."""
    d = db.dialect
    async with db.transaction():
        await lock(db, name)
        until = FOREVER if seconds is None else await records.now(db) + seconds
        if key is None:
            await db.execute(
                f"""UPDATE {d.limiter} SET paused_until = :until
                    WHERE skiplock_name = :name AND paused_until < :until""",
                {"name": name, "until": until},
            )
            return
        stored = (await limiter_keys.read(db, [(name, key)])).get((name, key))
        state = stored or KeyState(name, key)
        state.paused_until = max(state.paused_until, until)
        await limiter_keys.save(db, [state])


async def resume(db: StoreConnection, name: str, key: str | None) -> None:
    """End the pause of one key or, with None, of the limiter and all of its keys."""
    async with db.transaction():
        await lock(db, name)
        await limiter_keys.resume(db, name, key)
        if key is None:
            await _change(db, name, "paused_until", 0.0)
        else:
            await queues.wake_all(db)


async def lock(db: StoreConnection, name: str) -> StoredSettings:
    d = db.dialect
    # Writing the row locks it, whether or not it existed, and on Galera too.
    again = d.on_duplicate("skiplock_name", f"changes = {d.limiter}.changes + 1")
    insert = f"INSERT INTO {d.limiter} (skiplock_name) VALUES (:name) {again}"
    await db.execute(insert, {"name": name})
    return (await read(db, [name]))[name]


async def _change(db: StoreConnection, name: str, column: str, value: object) -> None:
    update = f"UPDATE {db.dialect.limiter} SET {column} = :value WHERE skiplock_name = :name"
    await db.execute(update, {"name": name, "value": value})
    await queues.wake_all(db)


async def prune(db: StoreConnection, most: int) -> int:
    """Delete up to `most` rows of each limiter's keys that no longer matter, and count them."""
    count = 0
    # A plain read comes first, so that an idle worker takes no lock and writes nothing.
    for name in await limiter_keys.limiters_with_expired(db):
        async with db.transaction():
            if await read(db, [name], db.dialect.skip_locked):
                count += await limiter_keys.prune(db, name, most)
    return count
