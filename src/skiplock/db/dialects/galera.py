"""Making a lock hold on every node of a Galera cluster.

There, two transactions on different nodes conflict only if both change one row. So a row that is
locked to keep others out is also given a change that means nothing.
"""

from collections.abc import Sequence

from skiplock.db.connection import StoreConnection

# Gives a row on a node of a cluster, and none on any other MySQL or MariaDB server.
PROBE = "SHOW VARIABLES WHERE Variable_name = 'wsrep_on' AND Value = 'ON'"


async def hold_queue(db: StoreConnection, queue: str) -> None:
    if await is_galera(db):
        # The column is JSON, to which a leading space is nothing.
        await db.execute(
            f"""UPDATE {db.dialect.queue} SET admitted = IF(
                    LEFT(admitted, 1) = ' ', LTRIM(admitted), CONCAT(' ', COALESCE(admitted, '[]'))
                ) WHERE name = :queue""",
            {"queue": queue},
        )


async def hold_jobs(db: StoreConnection, ids: Sequence[int]) -> None:
    if ids and await is_galera(db):
        d = db.dialect
        # Only the insert that wrote a tag reads it.
        flip_tag = d.by_ids(d.job).update("j.insert_tag = COALESCE(j.insert_tag, 0) ^ 1")
        await db.execute(flip_tag, {"ids": d.pack_ids(ids)})


async def is_galera(db: StoreConnection) -> bool:
    d = db.dialect
    if d.galera is None:  # No connection of our own has said.
        d.galera = d.kind == "mysql" and bool(await db.execute(PROBE, {}))
    return d.galera
