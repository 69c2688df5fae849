"""Queues' stored settings. What code declares is kept apart from an operator's overrides."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from skiplock.options import dump_policy, load_policy
from skiplock.store.connection import Connection


class Settings(NamedTuple):
    declared: str | None = None
    overrides: str | None = None
    paused: bool = False

    def options(self) -> dict[str, Any]:
        return load_policy(self.declared) | load_policy(self.overrides)


async def read(db: Connection, names: Collection[str]) -> dict[str, Settings]:
    """The settings of each queue. A queue needs no row: without one it has the defaults."""
    found = dict.fromkeys(names, Settings())
    if names:
        # One range, rather than a list, keeps this the same statement for any number of queues.
        rows = await db.execute(
            f"""SELECT name, declared, overrides, paused FROM {db.dialect.queue}
                WHERE name BETWEEN :first AND :last""",
            {"first": min(names), "last": max(names)},
        )
        found |= {row[0]: Settings(row[1], row[2], bool(row[3])) for row in rows if row[0] in found}
    return found


async def declare(db: Connection, declared: Mapping[str, str | None]) -> None:
    for name, settings in (await read(db, declared)).items():
        if settings.declared != declared[name]:
            await _set(db, name, "declared", declared[name])


async def override(db: Connection, name: str, options: Mapping[str, Any]) -> None:
    """Add to a queue's overrides."""
    d = db.dialect
    async with db.transaction():
        # Writing the row first locks it, whether or not it existed.
        await _set(db, name, "name", name)
        [(stored,)] = await db.execute(
            f"SELECT overrides FROM {d.queue} WHERE name = :name", {"name": name}
        )
        await _set(db, name, "overrides", dump_policy(load_policy(stored) | dict(options)))


async def clear_overrides(db: Connection, name: str) -> None:
    await _set(db, name, "overrides", None)


async def set_paused(db: Connection, name: str, paused: bool) -> None:
    await _set(db, name, "paused", paused)


async def _set(db: Connection, name: str, column: str, value: object) -> None:
    d = db.dialect
    values = {"name": ":name", column: ":value"}
    await db.execute(
        f"""INSERT INTO {d.queue} ({", ".join(values)}) VALUES ({", ".join(values.values())})
            {d.on_duplicate("name", f"{column} = :value")}""",
        {"name": name, "value": value},
    )
