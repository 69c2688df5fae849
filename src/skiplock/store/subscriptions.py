"""Subscriptions of queues to topics, and publishing to them."""

from collections.abc import Callable

from msgspec.structs import replace

from skiplock.db.connection import StoreConnection, decoded
from skiplock.model.record import NewJob
from skiplock.model.unique import digest
from skiplock.store.unique_keys import Put


def matches(pattern: str, topic: str) -> bool:
    """`*` stands for one of the words between full stops, and `**` for any number of them."""
    words = topic.split(".")
    reached = {0}
    for wanted in pattern.split("."):
        if wanted == "**" and reached:
            reached = set(range(min(reached), len(words) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(words) and wanted in ("*", words[at])}
    return len(words) in reached


async def subscribe(db: StoreConnection, queue: str, pattern: str) -> None:
    d = db.dialect
    await db.execute(
        f"""INSERT INTO {d.subscription} (queue, pattern) VALUES (:queue, :pattern)
            {d.on_duplicate("pattern, queue", "queue = :queue")}""",
        {"queue": queue, "pattern": pattern},
    )


async def unsubscribe(db: StoreConnection, queue: str, pattern: str) -> None:
    delete = f"DELETE FROM {db.dialect.subscription} WHERE pattern = :pattern AND queue = :queue"
    await db.execute(delete, {"queue": queue, "pattern": pattern})


async def patterns(db: StoreConnection, queue: str) -> list[str]:
    rows = await db.execute(
        f"SELECT pattern FROM {db.dialect.subscription} WHERE queue = :queue", {"queue": queue}
    )
    return sorted(pattern for (pattern,) in rows)


async def publish(
    db: StoreConnection,
    topic: str,
    job: NewJob,
    encode: Callable[[NewJob], NewJob],
    put: Put,
    notification: str | None,
) -> list[tuple[NewJob, int]]:
    """Store a copy of `job` in every queue that subscribes to `topic`, or in none."""
    d = db.dialect
    rows = await db.execute(
        f"""SELECT {d.raw("pattern")}, {d.raw("queue")} FROM {d.subscription}
            WHERE pattern = {d.text(":topic")} OR REPLACE(pattern, '*', '') <> pattern""",
        {"topic": d.pack_text(topic)},
    )
    queues = sorted({decoded(queue) for pattern, queue in rows if matches(decoded(pattern), topic)})
    jobs = [encode(_copy_for(queue, job)) for queue in queues]
    return list(zip(jobs, await put(db, jobs, notification), strict=True)) if jobs else []


def _copy_for(queue: str, job: NewJob) -> NewJob:
    if not job.unique_key:
        return replace(job, queue=queue, unique_key=None, yields_key=None)
    key = replace(job.unique_key, digest=digest(queue, None, [job.unique_key.digest]))
    return replace(job, queue=queue, unique_key=key, yields_key=job.yields_key and key.digest)
