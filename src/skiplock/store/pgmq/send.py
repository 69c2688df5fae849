"""Storing new jobs as messages."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.model.record import NewJob
from skiplock.store.insert import notify
from skiplock.store.lists import PackedRows, batches, column_types
from skiplock.store.pgmq import messages
from skiplock.store.pgmq.tables import PgmqTables

_for_headers = attrgetter("headers", "group_key", "task", "options", "origin", "deadline")


class _Message(msgspec.Struct, omit_defaults=True, gc=False):
    body: str
    headers: str
    delay: float | None = None
    at: float | None = None
    expires: float | None = None


_COLUMNS = column_types(_Message)


async def send(
    db: StoreConnection, t: PgmqTables, jobs: Sequence[NewJob], notification: str | None
) -> list[int]:
    """Store all of the jobs or none, and return their ids in order."""
    parts = list(batches(_messages(jobs), lambda m: len(m.body) + len(m.headers)))
    if len(parts) == 1:
        return await _insert(db, t, parts[0], notification)
    async with db.transaction():
        return [id for part in parts for id in await _insert(db, t, part, notification)]


def _messages(jobs: Sequence[NewJob]) -> list[_Message]:
    # The jobs of a bulk enqueue mostly differ only in their payloads. This path avoids a Python
    # call for each job.
    if len(set(map(_for_headers, jobs))) == 1 and messages.are_bodies([j.payload for j in jobs]):
        headers = _message(jobs[0]).headers
        return [_Message(job.payload, headers, job.delay, job.at, job.expires) for job in jobs]
    return list(map(_message, jobs))


def _message(job: NewJob) -> _Message:
    body, codec = messages.body(job.payload)
    dump = _usual_headers if job.headers is None else _headers
    headers = dump(
        job.headers, job.group_key, job.task, codec, job.options, job.origin, job.deadline
    )
    return _Message(body, headers, job.delay, job.at, job.expires)


def _headers(theirs: str | None, group: str | None, *marks: str | float | None) -> str:
    names = "task", "codec", "options", "origin", "deadline"
    return messages.dump(theirs, group, **dict(zip(names, marks, strict=True)))


_usual_headers = lru_cache(maxsize=256)(_headers)


async def _insert(
    db: StoreConnection, t: PgmqTables, rows: Sequence[_Message], notification: str | None
) -> list[int]:
    d = db.dialect
    r = PackedRows(d, rows, _COLUMNS)
    deadline = f"CAST(extract(epoch FROM {d.after(r['expires'])}) AS text)"
    # pgmq.send_batch is not used: it takes one delay for all messages, and plans its insert each
    # time.
    stored = await db.execute(
        f"""INSERT INTO {t.live} (enqueued_at, vt, message, headers)
            SELECT {d.now}, COALESCE({d.after(r["delay"])}, {d.instant(r["at"])}, {d.now}),
                   CAST(r.body AS jsonb),
                   CASE WHEN {r["expires"]} IS NULL THEN CAST({r["headers"]} AS jsonb)
                        ELSE CAST({r["headers"]} AS jsonb)
                             || jsonb_build_object('{messages.PREFIX}deadline', {deadline}) END
            FROM {r.table}
            RETURNING msg_id{"" if notification is None else f", (SELECT {notify(d)})"}""",
        r.params | {"notification": notification},
    )
    return sorted([row[0] for row in stored])
