"""The stored state of limiters' keys.

A key has a row only while it has recent admissions under a rate, a pause or a reservation.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType

import msgspec

from skiplock.db.connection import Params, StoreConnection, decoded
from skiplock.db.dialects.dialect import Columns, Dialect, listed
from skiplock.model.limiters import LimiterKey, keys_of
from skiplock.model.limits import Window
from skiplock.store.limits.gates import Reservation
from skiplock.store.lists import fetch, write_rows

# Stands for a time that never comes, since MySQL cannot store infinity.
FOREVER = 1e15

_COLUMNS: Columns = {
    "skiplock_digest": "text",
    "limiter": "text",
    "name": "text",
    "admitted": "text",
    "reservations": "text",
    "paused_until": "float",
    "expires_at": "float",
}
_encode = msgspec.json.encode
_decode_window = msgspec.json.Decoder(Window).decode
_decode_reservations = msgspec.json.Decoder(dict[str, Reservation]).decode


class KeyState(msgspec.Struct, gc=False):
    limiter: str
    key: str
    admitted: Window = ()
    # By the name of the queue.
    reservations: Mapping[str, Reservation] = MappingProxyType({})
    paused_until: float = 0
    # When nothing but a pause is left of it.
    expires_at: float = 0

    def paused_after(self, now: float) -> float:
        """When its pause ends, or 0 if it is not paused."""
        if self.paused_until <= now:
            return 0
        return math.inf if self.paused_until >= FOREVER else self.paused_until


@lru_cache(maxsize=16_384)
def _digest(limiter: str, key: str) -> str:
    return hashlib.blake2b(f"{limiter} {key}".encode(), digest_size=12).hexdigest()


def _expired(d: Dialect) -> str:
    return f"expires_at <= {d.epoch(d.now)} AND paused_until <= {d.epoch(d.now)}"


async def read(db: StoreConnection, keys: Iterable[LimiterKey]) -> dict[LimiterKey, KeyState]:
    d = db.dialect
    source = f"FROM {d.by_keys(d.limiter_key, 'skiplock_digest')}"
    found = await _read(db, source, {"keys": d.pack([_digest(*each) for each in keys])})
    return {(each.limiter, each.key): each for each in found}


async def read_all(db: StoreConnection, limiter: str) -> list[KeyState]:
    d = db.dialect
    source = f"FROM {d.limiter_key} AS j WHERE limiter = :name AND NOT ({_expired(d)})"
    return await _read(db, source, {"name": limiter})


async def _read(db: StoreConnection, source: str, params: Params) -> list[KeyState]:
    columns = ", ".join(f"j.{column}" for column in list(_COLUMNS)[1:])
    return [
        KeyState(limiter, key, _decode_window(window), _decode_reservations(reserved), *times)
        for limiter, key, window, reserved, *times in await fetch(db, columns, source, params)
    ]


async def save(db: StoreConnection, states: Sequence[KeyState]) -> None:
    d = db.dialect
    rows = [
        {
            "skiplock_digest": _digest(each.limiter, each.key),
            "limiter": each.limiter,
            "name": each.key,
            "admitted": _encode(each.admitted).decode(),
            "reservations": _encode(dict(each.reservations)).decode(),
            "paused_until": each.paused_until,
            "expires_at": each.expires_at,
        }
        for each in states
    ]
    upsert = d.upsert(d.limiter_key, "skiplock_digest", listed(_COLUMNS), d.rows(_COLUMNS))
    await write_rows(db, upsert, rows, lambda row: len(str(row["admitted"])) + 500)


async def resume(db: StoreConnection, limiter: str, key: str | None) -> None:
    which = "limiter = :name" if key is None else "skiplock_digest = :digest"
    await db.execute(
        f"UPDATE {db.dialect.limiter_key} SET paused_until = 0 WHERE {which} AND paused_until > 0",
        {"name": limiter, "digest": _digest(limiter, key or "")},
    )


async def running(db: StoreConnection) -> Counter[LimiterKey]:
    """How many running jobs use each key, in all queues."""
    d = db.dialect
    rows = await fetch(
        db,
        "limiters",
        f"""FROM {d.job} AS j {d.using("job_running")}
            WHERE state = 'running' AND limiters IS NOT NULL""",
        {},
    )
    return Counter([key for (stored,) in rows for key in keys_of(stored)])


async def limiters_with_expired(db: StoreConnection) -> list[str]:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT {d.raw("skiplock_name")} FROM {d.limiter} AS l WHERE (
                SELECT 1 FROM {d.limiter_key} WHERE limiter = l.skiplock_name AND {_expired(d)}
                ORDER BY expires_at LIMIT 1
            ) = 1"""
    )
    return [decoded(name) for (name,) in rows]


async def prune(db: StoreConnection, limiter: str, most: int) -> int:
    d = db.dialect
    rows = await db.execute(
        f"""SELECT skiplock_digest FROM {d.limiter_key}
            WHERE limiter = :name AND {_expired(d)} LIMIT {most}""",
        {"name": limiter},
    )
    keys = d.pack([digest for (digest,) in rows])
    await db.execute(d.delete_by_keys(d.limiter_key, "skiplock_digest"), {"keys": keys})
    return len(rows)
