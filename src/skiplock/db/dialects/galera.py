"""Making a row lock effective on every node of a Galera cluster.

In Galera, two transactions on different nodes conflict only if both change the same row. So a row
that is locked to keep others out also gets a change that has no meaning.
"""

from collections.abc import Collection, Sequence

from skiplock.db.connection import StoreConnection

# Gives a row on a node of a cluster, and none on any other MySQL or MariaDB server.
PROBE = "SHOW VARIABLES WHERE Variable_name = 'wsrep_on' AND Value = 'ON'"


async def hold_queue(db: StoreConnection, queue: str) -> None:
    if await is_galera(db):
        # The column holds JSON, in which a leading space has no meaning.
        await db.execute(
            f"""UPDATE {db.dialect.queue} SET admitted = IF(
                    LEFT(admitted, 1) = ' ', LTRIM(admitted), CONCAT(' ', COALESCE(admitted, '[]'))
                ) WHERE name = :queue""",
            {"queue": queue},
        )


async def hold_limiters(db: StoreConnection, names: Collection[str]) -> None:
    if names and await is_galera(db):
        d = db.dialect
        count = d.by_keys(d.limiter, "skiplock_name").update("j.changes = j.changes + 1")
        await db.execute(count, {"keys": d.pack(sorted(names))})


async def hold_jobs(db: StoreConnection, ids: Sequence[int]) -> None:
    if ids and await is_galera(db):
        d = db.dialect
        # Changing the tag is harmless, since only the insert that wrote the tag reads it.
        flip_tag = d.by_ids(d.job).update("j.insert_tag = COALESCE(j.insert_tag, 0) ^ 1")
        await db.execute(flip_tag, {"ids": d.pack_ids(ids)})


async def is_galera(db: StoreConnection) -> bool:
    d = db.dialect
    if d.galera is None:  # None of our own connections has checked yet.
        d.galera = d.kind == "mysql" and bool(await db.execute(PROBE))
    return d.galera
