"""Queues' stored settings. What code declares is kept apart from an operator's overrides."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import msgspec

from skiplock.db.connection import StoreConnection, decoded
from skiplock.db.dialects import galera
from skiplock.errors import DatabaseError, InvalidOption
from skiplock.model.limits import LIMIT_CHECKS, ByGroup, Limits, Window, strictest
from skiplock.model.options import (
    QUEUE_CHECKS,
    STORED_CHECKS,
    Policy,
    all_secret,
    check_together,
    dump_options,
    load_options,
    policy_part,
)
from skiplock.model.record import Record
from skiplock.store import records
from skiplock.store.limits import groups

# The policy options that this process's code declares for a queue and a task.
TaskPolicies = Callable[[str, str | None], Mapping[str, Any]]


class StoredSettings(NamedTuple):
    declared: str | None = None
    overrides: str | None = None
    paused: bool = False
    # Whether claims go through admission. This stays true until no job is left waiting for a limit.
    limited: bool = False
    # When its pause ends by itself, in seconds from the epoch. Otherwise 0.
    paused_until: float = 0

    def pausing(self, until: float, now: float) -> "StoredSettings":
        """These settings, with a pause that lasts until a time, which may be infinite."""
        if self.paused or until <= now:
            return self
        return self._replace(paused=True, paused_until=0 if math.isinf(until) else until)

    def overridden(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The overrides, with these added."""
        return _overlaid(self._overrides(), options)

    def options(self) -> dict[str, Any]:
        return _overlaid(load_options(self.declared, STORED_CHECKS), self._overrides())

    def _overrides(self) -> dict[str, Any]:
        return load_options(self.overrides, QUEUE_CHECKS)

    def policy(self) -> dict[str, Any]:
        options = self.options()
        # An external source keeps its archive for ever by default, and other programs may rely on
        # that.
        return ({"retention": None} if "source" in options else {}) | policy_part(options)

    def job_policy(self, of_task: Mapping[str, Any], stored: str | None) -> Policy:
        """Layer the queue's policy, a task's options and a job's stored options. The last wins.

        Options that cannot be read are left out, so that any job can be ended.
        """
        layers = [of_task]
        with suppress(InvalidOption):
            layers.insert(0, self.policy())
        with suppress(Exception):  # Plain SQL may have stored anything.
            layers.append(load_options(stored))
        return Policy.of(*layers)

    def limits(self) -> Limits:
        return _limits(self)

    def with_own(self, declared: str | None) -> "StoredSettings":
        """The stored settings, merged with this process's own declaration of the queue."""
        if declared in (None, self.declared):
            return self
        settings = self._replace(declared=merged(self.declared, declared))
        with suppress(InvalidOption):
            return settings._replace(limited=self.limited or settings.limits().any)
        return settings


@lru_cache(maxsize=256)
def merged(older: str | None, newer: str | None) -> str | None:
    """The newer declaration, with the stricter limits and the secret marks of both."""
    both = []
    for declared in (older, newer):
        try:
            both.append(load_options(declared, STORED_CHECKS))
        except InvalidOption:
            # A later release wrote it. It may have a limit that this release cannot enforce.
            return declared
    if both[0].get("source") != both[1].get("source"):
        return newer
    return dump_options(both[1] | strictest(*both) | _secret_marks(*both))


def keeping_marks(stored: str | None, declared: str | None) -> str | None:
    """Add the stored secret marks to a declaration. Only workers may remove a mark."""
    with suppress(InvalidOption):
        both = [load_options(each, STORED_CHECKS) for each in (stored, declared)]
        return dump_options(both[1] | _secret_marks(*both))
    return declared


def _secret_marks(*layers: Mapping[str, Any]) -> dict[str, Any]:
    return {"secret": marks} if (marks := all_secret(*layers)) else {}


@lru_cache(maxsize=256)
def _limits(settings: StoredSettings) -> Limits:
    options = settings.options()
    return Limits(**{key: value for key, value in options.items() if key in LIMIT_CHECKS})


def _overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge options. A limit for some groups keeps those of others; one for all replaces them."""
    by_group = {
        option: ByGroup(below[option] | value)
        for option, value in above.items()
        if isinstance(value, ByGroup) and "*" not in value and option in below
    }
    return {**below, **above, **by_group, **_secret_marks(below, above)}


async def read(db: StoreConnection, names: Collection[str]) -> dict[str, StoredSettings]:
    """The settings of each queue. A queue needs no row: without one it has the defaults."""
    d = db.dialect
    found = dict.fromkeys(names, StoredSettings())
    if names:
        rows = await db.execute(
            f"""SELECT {d.raw("name")}, declared, overrides, paused, limited, paused_until,
                       {d.epoch(d.now)}
                FROM {d.by_keys(d.queue, "name")}""",
            {"keys": d.pack(list(found))},
        )
        for name, declared, overrides, paused, limited, until, now in rows:
            settings = StoredSettings(declared, overrides, bool(paused), bool(limited))
            found[decoded(name)] = settings.pausing(until, now)
    return found


async def read_all(db: StoreConnection) -> dict[str, StoredSettings]:
    """The settings of every queue that has a row."""
    rows = await db.execute(f"SELECT name FROM {db.dialect.queue}")
    return await read(db, sorted(decoded(name) for (name,) in rows))


async def recent_starts(db: StoreConnection, name: str) -> Window:
    """The starts that count against a queue's rate."""
    select = f"SELECT admitted FROM {db.dialect.queue} WHERE name = :name"
    stored = next((text for (text,) in await db.execute(select, {"name": name})), None)
    return msgspec.json.decode(stored or "[]", type=list[tuple[float, float]])


async def declare(
    db: StoreConnection, name: str, decide: Callable[[str | None], Awaitable[str | None]]
) -> None:
    """Lock a queue's row, and replace its declaration with what `decide` returns for it."""
    async with db.transaction():
        stored = (await _lock(db, name)).declared
        if (declared := await decide(stored)) != stored:
            await _change(db, name, declared=declared)


async def read_restoring(
    db: StoreConnection, names: Collection[str], declared: Mapping[str, str | None]
) -> dict[str, StoredSettings]:
    """Read settings for a process that claims jobs, and restore the limits that it declares."""
    found = await read(db, names)
    for name in found.keys() & declared.keys():
        own, stored = declared[name], found[name].declared

        async def restored(stored: str | None, own: str | None = own) -> str | None:
            return merged(own, stored) if stored else own

        if stored != own and await restored(stored) != stored:
            await declare(db, name, restored)
            found |= await read(db, [name])
        found[name] = found[name].with_own(own)
    return found


async def override(db: StoreConnection, name: str, options: Mapping[str, Any]) -> None:
    """Add to a queue's overrides."""
    async with db.transaction():
        settings = await _lock(db, name)
        overrides = dump_options(settings.overridden(options))
        check_together(f"queue {name!r}", name, settings._replace(overrides=overrides).options())
        await _change(db, name, overrides=overrides)


async def clear_overrides(db: StoreConnection, name: str) -> None:
    await _change(db, name, overrides=None)


async def pause(db: StoreConnection, name: str, seconds: float | None = None) -> None:
    """Pause a queue for at least this long or, with None, until it is resumed."""
    if seconds is None:
        await _change(db, name, paused=True)
        return
    async with db.transaction():
        await _lock(db, name)
        await db.execute(
            f"""UPDATE {db.dialect.queue} SET paused_until = :until
                WHERE name = :name AND paused_until < :until""",
            {"name": name, "until": await records.now(db) + seconds},
        )


async def resume(db: StoreConnection, name: str) -> None:
    await _change(db, name, paused=False, paused_until=0.0)


async def create(db: StoreConnection, name: str) -> bool:
    """Give a queue a row if it has none, and return whether it had none."""
    if await db.execute(f"SELECT 1 FROM {db.dialect.queue} WHERE name = :name", {"name": name}):
        return False
    await _lock(db, name)
    return True


async def wake_all(db: StoreConnection) -> None:
    """Wake the resting groups of every queue, because a limiter has changed."""
    for name, settings in (await read_all(db)).items():
        if settings.limited:
            await _lock(db, name)
            await groups.wake(db, name)
            await galera.hold_queue(db, name)


async def policies(
    db: StoreConnection, found: Sequence[Record], declared: TaskPolicies
) -> list[Policy]:
    settings = await read(db, {record.queue for record in found})

    @cache
    def policy(queue: str, task: str | None, options: str | None) -> Policy:
        return settings[queue].job_policy(declared(queue, task), options)

    return [policy(record.queue, record.task, record.options) for record in found]


async def wake_groups(db: StoreConnection, ended: Sequence[Record]) -> None:
    """Wake the groups that these jobs blocked, after they ended or were deleted outside a claim."""
    # A caller's transaction must not lock the queue's row, so the group waits for its next check.
    held = [] if db.is_callers else [e for e in ended if e.claim or e.state == "blocked"]
    # The change is committed, so it must not be run again or reported as failed.
    with suppress(DatabaseError):
        for name, settings in sorted((await read(db, {each.queue for each in held})).items()):
            if settings.limited:
                async with db.transaction():
                    await _lock(db, name)
                    await groups.wake_for(db, name, [each for each in held if each.queue == name])


async def remove(db: StoreConnection, name: str) -> None:
    """Delete all that is stored about a queue, other than its jobs."""
    d = db.dialect
    async with db.transaction():
        await _lock(db, name)
        for table in (d.subscription, d.schedule):
            await db.execute(f"DELETE FROM {table} WHERE queue = :name", {"name": name})
        blocked = f"SELECT 1 FROM {d.job} WHERE state = 'blocked' AND queue = :name LIMIT 1"
        if await db.execute(blocked, {"name": name}):
            # A blocked job has arrived meanwhile, and it can be found only through its group's row.
            await _change(db, name, declared=None, overrides=None, paused=False, paused_until=0.0)
        else:
            await db.execute(f"DELETE FROM {d.group_state} WHERE queue = :name", {"name": name})
            await db.execute(f"DELETE FROM {d.queue} WHERE name = :name", {"name": name})


async def _lock(db: StoreConnection, name: str) -> StoredSettings:
    d = db.dialect
    # Writing the row locks it, whether or not it existed.
    insert = f"INSERT INTO {d.queue} (name) VALUES (:name) {d.on_duplicate('name', 'name = :name')}"
    await db.execute(insert, {"name": name})
    return (await read(db, [name]))[name]


async def _change(db: StoreConnection, name: str, **changes: Any) -> None:
    async with db.transaction():
        before = await _lock(db, name)
        # Workers do not claim from a queue whose settings they cannot read.
        with suppress(InvalidOption):
            limits = before._replace(**changes).limits()
            changes["limited"] = before.limited or limits.any
            if before.limited and limits.ordered and not before.limits().ordered:
                await groups.unpark_limited(db, name)
        sets = ", ".join(f"{column} = :{column}" for column in changes)
        update = f"UPDATE {db.dialect.queue} SET {sets} WHERE name = :name"
        await db.execute(update, changes | {"name": name})
        await groups.wake(db, name)
