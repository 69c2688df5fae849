"""Storing new jobs."""

import secrets
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Columns, Dialect, insert_select
from skiplock.model.record import NewJob
from skiplock.store.history import waiting_values
from skiplock.store.lists import PackedRows, batches, column_types

# The payload is first, as the column that differs most often. See `PackedRows`.
_COLUMNS: Columns = {"payload": "text", **column_types(NewJob, without="unique_key")}
_OPTIONAL = tuple(_COLUMNS)[4:]
_optional = attrgetter(*_OPTIONAL)
_COPIED = "queue task payload options headers group_key origin yields_key limiters".split()  # noqa: SIM905
_NONE_GIVEN = (None,) * len(_OPTIONAL)


async def insert(
    db: StoreConnection,
    jobs: Sequence[NewJob],
    notification: str | None = None,
    *,
    waits_for: str | None = None,
) -> list[int]:
    """Store all of the jobs or none, and return their ids in order.

    On PostgreSQL, `notification` is sent to the workers when the transaction commits. With
    `waits_for`, the jobs are stored as blocked.
    """
    if len(jobs) == 1 and not waits_for and _fits_parameters(db.dialect, jobs[0]):
        return [await _insert_one(db, jobs[0], notification)]
    parts = list(batches(jobs, _size))
    if len(parts) == 1 and db.dialect.kind != "mysql":
        return await _insert_many(db, jobs, notification, waits_for)
    ids = []
    async with db.transaction():
        for part in parts:
            ids += await _insert_many(db, part, notification, waits_for)
    return ids


def _size(job: NewJob) -> int:
    return len(job.payload) + len(job.headers or "") + 200


def _fits_parameters(dialect: Dialect, job: NewJob) -> bool:
    # A MySQL connection in latin1 or utf8mb3 would turn other characters into question marks.
    return dialect.kind != "mysql" or (
        job.payload.isascii()
        and f"{job.queue}{job.task}{job.headers}{job.group_key}{job.origin}".isascii()
        and (job.limiters or "").isascii()
    )


async def _insert_one(db: StoreConnection, job: NewJob, notification: str | None) -> int:
    # Only columns that are set are named: each parameter costs a driver a microsecond or more.
    params: dict[str, object] = {"queue": job.queue, "task": job.task, "payload": job.payload}
    params["key_seed"] = db.dialect.key_seed
    if job.priority:
        params["priority"] = job.priority
    if (given := _optional(job)) != _NONE_GIVEN:
        pairs = zip(_OPTIONAL, given, strict=True)
        params |= {name: value for name, value in pairs if value is not None}
    if notification is not None:
        params["notification"] = notification
    rows = await db.execute(_insert_one_sql(db.dialect, db.dialect.now, *params), params)
    return int(rows[0][0])


@lru_cache(maxsize=256)
def _insert_one_sql(d: Dialect, now: str, *given: str) -> str:
    """`now` is only for the cache, since a test may move the clock."""
    columns = [name for name in given if name not in ("delay", "at", "expires", "notification")]
    values = d.stamps | {name: f":{name}" for name in columns}
    if "expires" in given:
        values["deadline"] = d.after(":expires")
    elif "deadline" in given:
        values["deadline"] = d.instant(":deadline")
    if "delay" in given:
        values["run_at"] = d.after(":delay")
    elif "at" in given:
        values["run_at"] = d.instant(":at")
    else:
        values["state"] = "'ready'"
    sql = f"INSERT INTO {d.job} ({', '.join(values)}) VALUES ({', '.join(values.values())})"
    if d.kind == "mysql":
        return sql
    return f"{sql} RETURNING id, {notify(d)}" if "notification" in given else f"{sql} RETURNING id"


def _values(d: Dialect, r: PackedRows) -> dict[str, str]:
    """The SQL for each column of a job, from packed `NewJob` rows."""
    is_due = f"{r['delay']} IS NULL AND {r['at']} IS NULL"
    return {column: r[column] for column in _COPIED} | {
        "priority": f"COALESCE({r['priority']}, 0)",
        "state": f"CASE WHEN {is_due} THEN 'ready' ELSE 'scheduled' END",
        "run_at": f"COALESCE({d.after(r['delay'])}, {d.instant(r['at'])}, {d.now})",
        "deadline": f"COALESCE({d.after(r['expires'])}, {d.instant(r['deadline'])})",
    }


async def _insert_many(
    db: StoreConnection, jobs: Sequence[NewJob], notification: str | None, waits_for: str | None
) -> list[int]:
    d = db.dialect
    r = PackedRows(d, jobs, _COLUMNS)
    params, values = r.params, d.stamps | _values(d, r)
    values["key_seed"], params["key_seed"] = d.typed(":key_seed", "int"), d.key_seed
    if waits_for:
        values |= waiting_values(waits_for)
    if d.kind == "mysql":
        values["insert_tag"] = ":tag"
        params["tag"] = secrets.randbits(63)
    sql = insert_select(d.job, values, f"FROM {r.table}")

    if d.kind == "mysql":
        # The ids of one statement rise, but other inserts may take ids between them.
        [(first, _)] = await db.execute(sql, params)
        rows = await db.execute(
            f"""SELECT id FROM {d.job} FORCE INDEX (PRIMARY)
                WHERE id >= :first AND insert_tag = :tag ORDER BY id LIMIT :count""",
            {"first": first, "tag": params["tag"], "count": len(jobs)},
        )
    elif notification is None:
        rows = await db.execute(f"{sql} RETURNING id", params)
    else:
        rows = await db.execute(
            f"{sql} RETURNING id, (SELECT {notify(d)})", params | {"notification": notification}
        )
    # RETURNING promises no order, but ids are given out in the order of the list.
    return sorted([row[0] for row in rows])


def channel(d: Dialect) -> str:
    return f"{d.namespace}wake"


def notify(d: Dialect) -> str:
    return f"CAST(pg_notify('{channel(d)}', :notification) AS text)"


async def send_notification(db: StoreConnection, notification: str) -> None:
    await db.execute(f"SELECT {notify(db.dialect)}", {"notification": notification})
