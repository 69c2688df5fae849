"""The task descriptions that workers publish, for tools that lack the application's code."""

from collections.abc import Sequence

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, listed
from skiplock.model.manifest import TaskInfo
from skiplock.store.lists import write_rows

_ROW: Columns = {"name": "text", "about": "text"}


async def publish(db: StoreConnection, tasks: Sequence[TaskInfo]) -> None:
    d = db.dialect
    by_name = {each.key: msgspec.json.encode(each).decode() for each in tasks}
    rows = [{"name": name, "about": by_name[name]} for name in sorted(by_name)]
    upsert = d.upsert(d.task, "name", listed(_ROW), d.rows(_ROW))
    await write_rows(db, upsert, rows, lambda row: len(row["about"]))


async def known(db: StoreConnection) -> list[TaskInfo]:
    rows = await db.execute(f"SELECT about FROM {db.dialect.task} ORDER BY name")
    return [msgspec.json.decode(info, type=TaskInfo) for (info,) in rows]
