"""Signals: values that are kept under a key until a durable function receives them.

A sender only inserts, so its transaction locks nothing and may have any isolation level.
"""

from collections.abc import Collection

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect, insert_select
from skiplock.model.durable.waits import signal_address, workflow_address
from skiplock.store.insert import send_notification


def _values(d: Dialect, address: str, lifetime: str) -> dict[str, str]:
    now = d.epoch(d.now)
    # With this `check_at`, the next worker that sees the row wakes the jobs that wait for it.
    return {
        "address": address,
        "sent_at": now,
        "expires_at": f"{now} + {lifetime}",
        "check_at": "0",
    }


async def send(
    db: StoreConnection, digest: str, value: str, lifetime: float, notification: str | None
) -> bool:
    d = db.dialect
    values = _values(d, d.typed(":address", "int"), d.typed(":lifetime", "float"))
    values |= {"skiplock_digest": ":digest", "value": d.text(":value")}
    await db.execute(
        f"INSERT INTO {d.job_signal} ({', '.join(values)}) VALUES ({', '.join(values.values())})",
        {
            "address": signal_address(digest),
            "lifetime": lifetime,
            "digest": digest,
            "value": d.pack_text(value),
        },
    )
    if notification is not None:
        await send_notification(db, notification)
    return True


async def announce_endings(db: StoreConnection, workflows: Collection[int]) -> None:
    """Wake the jobs that have joined these workflows, by signals that have no value."""
    d = db.dialect
    if workflows:
        values, rows = _values(d, "r.address", "0"), d.list_of("address", "int")
        addresses = d.pack_ids(list(map(workflow_address, workflows)))
        await db.execute(insert_select(d.job_signal, values, f"FROM {rows}"), {"rows": addresses})


async def take(db: StoreConnection, digest: str, sent_by: float | None) -> str | None:
    """Delete the oldest signal with this digest that was sent by then, and return its value."""
    d = db.dialect
    # A locking read would wait, on MySQL, for a sender whose transaction is still open.
    while rows := await db.execute(
        f"""SELECT id FROM {d.job_signal} AS j {d.using("signal_address")}
            WHERE address = :address AND skiplock_digest = :digest
              AND expires_at > {d.epoch(d.now)} AND sent_at <= :sent_by
            ORDER BY address, id LIMIT 1""",
        {"address": signal_address(digest), "digest": digest, "sent_by": sent_by or 1e12},
    ):
        by_id = {"id": rows[0][0]}
        locked = f"SELECT value FROM {d.job_signal} AS j WHERE id = :id {d.lock}"
        if found := await db.execute(locked, by_id):
            await db.execute(f"DELETE FROM {d.job_signal} WHERE id = :id", by_id)
            return str(found[0][0])
    return None


async def absent(db: StoreConnection, addresses: Collection[int]) -> set[int]:
    """The addresses among these that have no signal to receive."""
    d = db.dialect
    if not addresses:
        return set()
    rows = await db.execute(
        f"""SELECT DISTINCT j.address FROM {d.by_column(d.job_signal, "address", "signal_address")}
            AND j.expires_at > {d.epoch(d.now)}""",
        {"ids": d.pack_ids(sorted(set(addresses)))},
    )
    return set(addresses) - {address for (address,) in rows}
