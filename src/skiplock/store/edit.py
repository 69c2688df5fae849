"""Changing waiting jobs. The caller has locked them."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from skiplock.db.connection import StoreConnection
from skiplock.model.options import all_secret, dump_options, load_options, policy_part, timing_part
from skiplock.model.propagated import keeping_context
from skiplock.model.record import NewJob, Record
from skiplock.model.sentinels import PARENTS
from skiplock.store.lists import column_types, write_rows


class Edit(msgspec.Struct, gc=False):
    id: int
    priority: int
    options: str | None
    deadline: float | None
    # For the remaining fields, None keeps the stored value.
    run_at: float | None = None
    payload: str | None = None
    headers: str | None = None
    group_key: str | None = None
    limiters: str | None = None


_COLUMNS = column_types(Edit)


def replacing(record: Record, job: NewJob, now: float) -> Edit:
    """Make a stored job what `job` would be if it were enqueued now."""
    run_at = now + (job.delay or 0) if job.at is None else job.at
    if job.unique_key and job.unique_key.max_wait:
        run_at = min(run_at, record.created_at + job.unique_key.max_wait)
    deadline = job.deadline if job.expires is None else now + job.expires
    given = (job.payload, job.headers or "{}", job.group_key or "", job.limiters or "")
    return Edit(record.id, job.priority, job.options, deadline, run_at, *given)


def updating(record: Record, changes: Mapping[str, Any], now: float) -> Edit:
    """Change only the options that are given."""
    options = record.options
    if policy := policy_part(changes):
        stored = load_options(options)
        secret = all_secret(stored, policy)
        options = dump_options(stored | policy | ({"secret": secret} if secret else {}))
    run_at = now + changes["delay"] if "delay" in changes else changes.get("at")
    deadline = record.deadline
    if "expires" in changes:
        due = max(record.run_at if run_at is None else run_at, now)
        deadline = timing_part({"at": due, "expires": changes["expires"]})[-1]
    priority = changes.get("priority", record.priority)
    if headers := changes.get("headers"):
        headers = keeping_context(record.headers, None, msgspec.json.decode(headers))
    return Edit(record.id, priority, options, deadline, run_at, headers=headers)


async def edit(db: StoreConnection, edits: Sequence[Edit]) -> None:
    d = db.dialect
    run_at = f"COALESCE({d.instant('r.run_at')}, j.run_at)"
    kept = ("payload", "headers", "group_key")
    assignments = {column: f"COALESCE(r.{column}, j.{column})" for column in kept} | {
        "limiters": "NULLIF(COALESCE(r.limiters, j.limiters), '')",
        "priority": "r.priority",
        "options": "r.options",
        "deadline": d.instant("r.deadline"),
        "run_at": run_at,
        # A blocked job is unblocked, so that admission finds the lane that it now belongs in. A
        # step that waits for its parents stays blocked.
        "state": f"""CASE WHEN j.waits_for = '{PARENTS}' THEN 'blocked'
            WHEN {run_at} > {d.now} THEN 'scheduled' ELSE 'ready' END""",
        "waits_for": f"CASE WHEN j.waits_for = '{PARENTS}' THEN j.waits_for END",
    }
    update = d.update_each(_COLUMNS, assignments)
    await write_rows(db, update, edits, lambda e: len(e.payload or "") + len(e.headers or ""))
