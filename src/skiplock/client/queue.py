"""`Queue`: reading and controlling one queue, for all workers."""

from dataclasses import dataclass
from functools import reduce
from typing import Unpack

from skiplock.client import manual_claims
from skiplock.client.client import Client
from skiplock.client.manual_claims import Claim
from skiplock.client.selection import FilterInQueue, Selection
from skiplock.errors import InvalidOption, UsageError
from skiplock.model import validation
from skiplock.model.limits import Limits
from skiplock.model.options import LARGEST_BATCH, QUEUE_CHECKS, Policy, QueueOverrides
from skiplock.model.validation import Duration
from skiplock.store import queues, subscriptions
from skiplock.store.limits import groups
from skiplock.store.metrics import statistics
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.source import STORE


@dataclass(frozen=True, slots=True)
class QueueSettings:
    """What is in force for a queue."""

    policy: Policy
    limits: Limits
    paused: bool


class Queue:
    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self.name = name

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    def settings(self) -> QueueSettings:
        stored = self._client.run(queues.read, [self.name])[self.name]
        return QueueSettings(Policy(**stored.policy()), stored.limits(), stored.paused)

    async def asettings(self) -> QueueSettings:
        return await self._client.off_loop(self.settings)

    def override(self, **options: Unpack[QueueOverrides]) -> None:
        """Set options that win over the declared ones, through restarts, until cleared."""
        checked = validation.check_all(f"queue {self.name!r}", options, QUEUE_CHECKS)
        self._client.sources.check_move("override", self.name, checked.get("dead_letter"))
        self._client.run(queues.override, self.name, checked)

    async def aoverride(self, **options: Unpack[QueueOverrides]) -> None:
        await self._client.off_loop(lambda: self.override(**options))

    def clear_overrides(self) -> None:
        self._client.run(queues.clear_overrides, self.name)

    async def aclear_overrides(self) -> None:
        await self._client.off_loop(self.clear_overrides)

    def pause(self) -> None:
        """Stop every worker from claiming this queue's jobs. Running ones go on."""
        self._client.run(queues.set_paused, self.name, True)

    async def apause(self) -> None:
        await self._client.off_loop(self.pause)

    def resume(self) -> None:
        self._client.run(queues.set_paused, self.name, False)

    async def aresume(self) -> None:
        await self._client.off_loop(self.resume)

    def stats(self) -> QueueStats:
        # A process that does not declare an external source stores its jobs in our own table.
        sources = {STORE, self._client.sources.of(self.name)}
        parts = [self._client.run(each.viewed(statistics.read), self.name)[0] for each in sources]
        return reduce(QueueStats._plus, parts)

    async def astats(self) -> QueueStats:
        return await self._client.off_loop(self.stats)

    def blocked_groups(self) -> dict[str, int]:
        """The ordered groups whose jobs wait behind one that failed or will retry, with its id."""
        self._client.sources.declared_for(self.name).check_feature("blocked_groups")
        return self._client.run(groups.held_up, self.name)

    async def ablocked_groups(self) -> dict[str, int]:
        return await self._client.off_loop(self.blocked_groups)

    def where(self, **filter: Unpack[FilterInQueue]) -> Selection:
        """This queue's jobs that match the filter."""
        if "queue" in filter:
            raise InvalidOption(f"where: the queue is {self.name!r} already, so leave out queue=.")
        return Selection(self._client, {**filter, "queue": self.name})

    def purge(self) -> int:
        """Delete the jobs that wait, and return how many there were."""
        return self.where(state="waiting").delete()

    async def apurge(self) -> int:
        return await self.where(state="waiting").adelete()

    def delete(self) -> int:
        """Delete the queue's jobs, settings, subscriptions and schedules. Return how many jobs."""
        if running := self.where(state="running").count():
            raise UsageError(
                f"The queue {self.name!r} has {running} running job(s), so nothing was deleted. "
                "Pause it, and cancel them or let them end."
            )
        connection = None if self._client.connector.is_callers else False
        deleted = self.where().delete(connection=connection)
        self._client.run(queues.remove, self.name)
        return deleted

    async def adelete(self) -> int:
        return await self._client.off_loop(self.delete)

    def subscribe(self, pattern: str) -> None:
        """Get what is published to these topics. `*` stands for one word, `**` for any number."""
        self._client.run(subscriptions.subscribe, self.name, _pattern(pattern))

    async def asubscribe(self, pattern: str) -> None:
        await self._client.off_loop(self.subscribe, pattern)

    def unsubscribe(self, pattern: str) -> None:
        self._client.run(subscriptions.unsubscribe, self.name, _pattern(pattern))

    async def aunsubscribe(self, pattern: str) -> None:
        await self._client.off_loop(self.unsubscribe, pattern)

    def subscriptions(self) -> list[str]:
        return self._client.run(subscriptions.patterns, self.name)

    async def asubscriptions(self) -> list[str]:
        return await self._client.off_loop(self.subscriptions)

    def fetch(self, count: int = 1, *, lease: Duration = 60) -> list[Claim]:
        """Claim up to `count` jobs without waiting for any, within the queue's limits."""
        self._client.sources.declared_for(self.name).check_feature("fetch")
        count = validation.integer(1, LARGEST_BATCH)("count", count)
        lease = validation.positive_duration("lease", lease)
        return manual_claims.fetch(self._client, self.name, count, lease)

    async def afetch(self, count: int = 1, *, lease: Duration = 60) -> list[Claim]:
        return await self._client.off_loop(self.fetch, count, lease=lease)


def all_stats(client: Client) -> list[QueueStats]:
    found = {each.name: each for each in client.run(statistics.read, None)}
    found |= {name: Queue(client, name).stats() for name in client.sources.external}
    return [found[name] for name in sorted(found)]


def _pattern(pattern: str) -> str:
    pattern = validation.name("pattern", pattern)
    if any(word == "#" or ("*" in word and word not in ("*", "**")) for word in pattern.split(".")):
        raise validation.refuse(
            "pattern", "words separated by dots, with * or ** as whole words", pattern
        )
    return pattern
