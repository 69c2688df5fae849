"""Which source each of an app's queues has."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from skiplock.codecs.codebook import Codebook
from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model.encryption import with_stored_key
from skiplock.model.limiters import PENDING_GROUP
from skiplock.model.options import Pgmq, load_options
from skiplock.model.record import NewJob, Record
from skiplock.store import queues, records, unique_keys
from skiplock.store.pgmq.source import PgmqSource
from skiplock.store.queues import TaskPolicies
from skiplock.store.source import STORE, Source

_options_of = lru_cache(maxsize=256)(load_options)


class Sources:
    def __init__(self, task_policies: TaskPolicies, codebook: Codebook) -> None:
        self._codebook = codebook
        self._task_policies = task_policies
        self._declared: dict[str, PgmqSource] = {}
        # The queues that the app declares with an external source.
        self.declared: Mapping[str, Source] = self._declared
        # The queues whose jobs really go to that source: all of them, unless the connector uses no
        # external source.
        self.external: Mapping[str, Source] = self._declared

    def declare(
        self, queue: str, options: Pgmq, tasks: Iterable[tuple[str, Mapping[str, Any]]] = ()
    ) -> None:
        """Give a queue an external source.

        `tasks` has the title and options of each of its tasks.
        """
        new = PgmqSource(queue, options, self._declared)
        for title, task_options in tasks:
            new.check_options(title, task_options)
        for name, other in self.declared.items():
            if other.place == new.place and name != queue:
                raise InvalidOption(f"queue {queue!r}: to pgmq it is the same queue as {name!r}.")
        if self._declared.setdefault(queue, new).options != options:
            raise InvalidOption(f"queue {queue!r}: it is already declared, with another source.")

    def follow(self, names: Collection[str]) -> None:
        """For a tool that lacks the apps' code: treat exactly these queues as external."""
        if set(names) != self.declared.keys():
            # A new mapping, because other threads may be iterating over the old one.
            found: dict[str, PgmqSource] = {}
            found.update({name: PgmqSource(name, Pgmq(), found) for name in sorted(names)})
            self.declared = self.external = found

    def of(self, queue: str | None) -> Source:
        return self.external.get(queue or "", STORE)

    def declared_for(self, queue: str) -> Source:
        """The source whose rules a queue's jobs must follow, wherever they are kept."""
        return self.declared.get(queue, STORE)

    def all(self) -> list[Source]:
        return [STORE, *self.external.values()]

    def for_ids(self, owner: str, queue: str | None) -> Source:
        if queue is None and self.declared:
            raise InvalidOption(
                f"{owner}: each pgmq queue counts its own ids, and this app has one. "
                "Pass queue= as well, or use the job's handle."
            )
        return self.of(queue)

    def check(self, owner: str, queue: str, options: Mapping[str, Any]) -> None:
        """Raise for options of a task or a job that do not suit its queue's source."""
        self.declared_for(queue).check_options(owner, options)
        self.check_move(owner, queue, options.get("dead_letter"))

    def check_move(self, owner: str, queue: str, to: str | None) -> None:
        """Refuse to move dead letters between sources, where their old ids would mean nothing."""
        if to and (queue in self.declared) != (to in self.declared):
            raise InvalidOption(
                f"{owner}: dead letters stay in their source, so declare both of {queue!r} and "
                f"{to!r} with source='pgmq', or neither."
            )

    def check_job(self, job: NewJob) -> None:
        policy = self._task_policies(job.queue, job.task)
        # A step that only lacks its group is given one before it is forwarded.
        own = {"priority": job.priority, "unique": job.unique_key, "headers": job.headers}
        own["limiters"] = job.limiters != PENDING_GROUP and job.limiters
        if policy or job.options or any(own.values()):
            owner = f"task {job.task!r}" if job.task else f"sending to {job.queue!r}"
            self.check(owner, job.queue, {**policy, **_options_of(job.options), **own})
        self.declared_for(job.queue).check_payload(job.payload)

    async def put(
        self, db: StoreConnection, jobs: Sequence[NewJob], notification: str | None
    ) -> list[int]:
        """Store all of the jobs or none, each in its source, and return their ids in order."""
        if self._codebook.ciphers:
            keep_plain = db.dialect.has_old_workers
            jobs = [with_stored_key(job, self._codebook, keep_plain=keep_plain) for job in jobs]
        if not self.external:
            return await unique_keys.put(db, jobs, notification)
        places: dict[Source, list[int]] = defaultdict(list)
        for place, job in enumerate(jobs):
            places[self.external.get(job.queue, STORE)].append(place)
        if len(places) == 1:
            return await next(iter(places)).put(db, jobs, notification)
        ids: dict[int, int] = {}
        async with db.transaction():
            # Always in the same order, so that two calls cannot deadlock.
            for source in filter(places.__contains__, self.all()):
                its_jobs = [jobs[place] for place in places[source]]
                stored = await source.put(db, its_jobs, notification)
                ids.update(zip(places[source], stored, strict=True))
        return [ids[place] for place in range(len(jobs))]

    async def live_job(self, db: StoreConnection, queue: str, job_id: int) -> Record | None:
        return next(iter(await self.of(queue).viewed(records.lock)(db, [job_id], "")), None)


async def stored_external(db: StoreConnection) -> dict[str, Source]:
    """The external source of each queue that any process has declared with one."""
    found: dict[str, Source] = {}
    for name, settings in (await queues.read_all(db)).items():
        with suppress(InvalidOption):
            if "source" in settings.options():
                found[name] = PgmqSource(name, Pgmq(), {})
    return found
