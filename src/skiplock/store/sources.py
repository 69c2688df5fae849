"""Which source each of an app's queues has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from skiplock.codecs.codebook import Codebook
from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model.encryption import with_stored_key
from skiplock.model.options import Pgmq, check_for_pgmq, load_options
from skiplock.model.record import NewJob, Record
from skiplock.store import records, unique_keys
from skiplock.store.pgmq import messages
from skiplock.store.pgmq.source import PgmqSource
from skiplock.store.queues import TaskPolicies
from skiplock.store.source import STORE, Source

_options_of = lru_cache(maxsize=256)(load_options)


class Sources:
    def __init__(self, task_policies: TaskPolicies, codebook: Codebook) -> None:
        self._codebook = codebook
        self._task_policies = task_policies
        self.declared: dict[str, PgmqSource] = {}
        # The same, except in the test kit, which keeps every job in its own tables.
        self.pgmq = self.declared

    def declare(self, queue: str, options: Pgmq) -> None:
        new = PgmqSource(queue, options, self.declared)
        for name, other in self.declared.items():
            if other.tables.name == new.tables.name and name != queue:
                raise InvalidOption(f"queue {queue!r}: to pgmq it is the same queue as {name!r}.")
        if self.declared.setdefault(queue, new).options != options:
            raise InvalidOption(f"queue {queue!r}: it is already declared, with another source.")

    def of(self, queue: str | None) -> Source:
        return self.pgmq.get(queue or "", STORE)

    def all(self) -> list[Source]:
        return [STORE, *self.pgmq.values()]

    def for_ids(self, owner: str, queue: str | None) -> Source:
        if queue is None and self.declared:
            raise InvalidOption(
                f"{owner}: each pgmq queue counts its own ids, and this app has one. "
                "Pass queue= as well, or use the job's handle."
            )
        return self.of(queue)

    def check(self, owner: str, queue: str, options: Mapping[str, Any]) -> None:
        """Raise for options of a task or a job that do not suit its queue's source."""
        if queue in self.declared:
            check_for_pgmq(owner, queue, options)
            if headers := options.get("headers"):
                messages.check_headers(queue, headers)
        self.check_move(owner, queue, options.get("dead_letter"))

    def check_move(self, owner: str, queue: str, to: str | None) -> None:
        """A dead letter goes back under its old id, which means nothing in another source."""
        if to and (queue in self.declared) != (to in self.declared):
            raise InvalidOption(
                f"{owner}: dead letters stay in their source, so declare both of {queue!r} and "
                f"{to!r} with source='pgmq', or neither."
            )

    def check_job(self, job: NewJob) -> None:
        policy = self._task_policies(job.queue, job.task)
        if policy or job.options or job.priority or job.unique_key or job.headers:
            own = {"priority": job.priority, "unique": job.unique_key, "headers": job.headers}
            owner = f"task {job.task!r}" if job.task else f"sending to {job.queue!r}"
            self.check(owner, job.queue, {**policy, **_options_of(job.options), **own})
        if job.queue in self.declared:
            messages.check_body(job.queue, job.payload)

    async def put(
        self, db: StoreConnection, jobs: Sequence[NewJob], notification: str | None
    ) -> list[int]:
        """Store all of the jobs or none, each in its source, and return their ids in order."""
        if self._codebook.ciphers:
            keep_plain = db.dialect.has_old_workers
            jobs = [with_stored_key(job, self._codebook, keep_plain=keep_plain) for job in jobs]
        if not self.pgmq:
            return await unique_keys.put(db, jobs, notification)
        places: dict[Source, list[int]] = defaultdict(list)
        for place, job in enumerate(jobs):
            places[self.pgmq.get(job.queue, STORE)].append(place)
        if len(places) == 1:
            return await next(iter(places)).put(db, jobs, notification)
        ids: dict[int, int] = {}
        async with db.transaction():
            for source in filter(places.__contains__, self.all()):  # In one order, for the locks.
                stored = await source.put(
                    db, [jobs[place] for place in places[source]], notification
                )
                ids.update(zip(places[source], stored, strict=True))
        return [ids[place] for place in range(len(jobs))]

    async def live_job(self, db: StoreConnection, queue: str, job_id: int) -> Record | None:
        return next(iter(await self.of(queue).viewed(records.lock)(db, [job_id], "")), None)
