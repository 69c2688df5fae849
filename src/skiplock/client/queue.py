"""`Queue`: reading and controlling one queue, for all workers."""

from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from typing import Unpack

from skiplock.client import manual_claims
from skiplock.client.client import Client
from skiplock.client.manual_claims import Claim
from skiplock.client.selection import FilterInQueue, Selection
from skiplock.errors import InvalidOption, UsageError
from skiplock.model import validation
from skiplock.model.job import to_datetime
from skiplock.model.limits import Limits
from skiplock.model.options import LARGEST_BATCH, QUEUE_CHECKS, Policy, QueueOverrides
from skiplock.model.validation import Duration
from skiplock.store import manifests, queues, subscriptions
from skiplock.store.limits import groups
from skiplock.store.metrics import statistics
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.source import STORE


@dataclass(frozen=True, slots=True)
class QueueSettings:
    """The settings that apply to a queue: its stored declaration, with any overrides.

    Attributes:
        policy: The defaults for the queue's jobs, such as `retry` and `timeout`.
        limits: The queue's limits, such as `concurrency` and `rate`.
        paused: Whether the queue is paused.
        paused_until: When the pause ends by itself, or None.
    """

    policy: Policy
    limits: Limits
    paused: bool
    paused_until: datetime | None = None


class Queue:
    """A queue, from `Skiplock.queue`. Changes are stored, so they apply to all workers.

    Attributes:
        name: The queue's name.
    """

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self.name = name

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    def settings(self) -> QueueSettings:
        """Read the settings that apply to the queue now.

        Returns:
            The queue's job defaults and limits, and whether it is paused.
        """
        stored = self._client.run(queues.read, [self.name])[self.name]
        until = to_datetime(stored.paused_until or None)
        return QueueSettings(Policy(**stored.policy()), stored.limits(), stored.paused, until)

    async def asettings(self) -> QueueSettings:
        """Read the settings that apply to the queue now.

        Returns:
            The queue's job defaults and limits, and whether it is paused.
        """
        return await self._client.off_loop(self.settings)

    def override(self, **options: Unpack[QueueOverrides]) -> None:
        """Set options that take priority over the declared options, until `clear_overrides`.

        Overrides add to earlier overrides, and survive restarts.

        Args:
            **options: Job defaults such as `retry` and `timeout`, and limits such as `concurrency`
                and `rate`. `QueueOverrides` lists them all.

        Raises:
            InvalidOption: An option is invalid, or conflicts with the queue's other options.
        """
        checked = validation.check_all(f"queue {self.name!r}", options, QUEUE_CHECKS)
        self._client.sources.check_move("override", self.name, checked.get("dead_letter"))
        self._client.run(queues.override, self.name, checked)

    async def aoverride(self, **options: Unpack[QueueOverrides]) -> None:
        """Set options that take priority over the declared options, until `clear_overrides`.

        Overrides add to earlier overrides, and survive restarts.

        Args:
            **options: Job defaults such as `retry` and `timeout`, and limits such as `concurrency`
                and `rate`. `QueueOverrides` lists them all.

        Raises:
            InvalidOption: An option is invalid, or conflicts with the queue's other options.
        """
        await self._client.off_loop(lambda: self.override(**options))

    def clear_overrides(self) -> None:
        """Remove all overrides, so that the declared options apply again."""
        self._client.run(queues.clear_overrides, self.name)

    async def aclear_overrides(self) -> None:
        """Remove all overrides, so that the declared options apply again."""
        await self._client.off_loop(self.clear_overrides)

    def clear_declaration(self) -> None:
        """Remove the stored declaration, which otherwise stays after it is removed from the code.

        Overrides stay. Code that still declares the queue stores it again when it next starts.

        Raises:
            UsageError: A running worker declares the queue, or it is a pgmq queue.
        """
        self._client.run(manifests.clear_declaration, self.name)

    async def aclear_declaration(self) -> None:
        """Remove the stored declaration, which otherwise stays after it is removed from the code.

        Overrides stay. Code that still declares the queue stores it again when it next starts.

        Raises:
            UsageError: A running worker declares the queue, or it is a pgmq queue.
        """
        await self._client.off_loop(self.clear_declaration)

    def pause(self, duration: Duration | None = None) -> None:
        """Stop all claims of this queue's jobs. Claimed jobs continue.

        A pause never shortens an earlier one.

        Args:
            duration: How long the pause lasts, as seconds or a timedelta. With None, it lasts until
                `resume`.

        Raises:
            InvalidOption: `duration` is not a duration.
        """
        seconds = validation.optional(validation.duration)("pause: duration", duration)
        self._client.control(queues.pause, self.name, seconds, joins=seconds is None)

    async def apause(self, duration: Duration | None = None) -> None:
        """Stop all claims of this queue's jobs. Claimed jobs continue.

        A pause never shortens an earlier one.

        Args:
            duration: How long the pause lasts, as seconds or a timedelta. With None, it lasts until
                `resume`.

        Raises:
            InvalidOption: `duration` is not a duration.
        """
        await self._client.acontrol(lambda: self.pause(duration))

    def resume(self) -> None:
        """Undo `pause`, so that this queue's jobs are claimed again."""
        self._client.run(queues.resume, self.name)

    async def aresume(self) -> None:
        """Undo `pause`, so that this queue's jobs are claimed again."""
        await self._client.off_loop(self.resume)

    def stats(self) -> QueueStats:
        """Count the queue's jobs.

        Returns:
            The counts by state, and how long the oldest due job has waited.
        """
        # A process that does not declare an external source stores its jobs in our own table.
        sources = {STORE, self._client.sources.of(self.name)}
        parts = [self._client.run(each.viewed(statistics.read), self.name)[0] for each in sources]
        return reduce(QueueStats._plus, parts)

    async def astats(self) -> QueueStats:
        """Count the queue's jobs.

        Returns:
            The counts by state, and how long the oldest due job has waited.
        """
        return await self._client.off_loop(self.stats)

    def blocked_groups(self) -> dict[str, int]:
        """Find the ordered groups whose jobs wait behind a job that failed or will be retried.

        Returns:
            The id of the blocking job, by group.

        Raises:
            UsageError: This is a pgmq queue.
        """
        self._client.sources.declared_for(self.name).check_feature("blocked_groups")
        return self._client.run(groups.held_up, self.name)

    async def ablocked_groups(self) -> dict[str, int]:
        """Find the ordered groups whose jobs wait behind a job that failed or will be retried.

        Returns:
            The id of the blocking job, by group.

        Raises:
            UsageError: This is a pgmq queue.
        """
        return await self._client.off_loop(self.blocked_groups)

    def where(self, **filter: Unpack[FilterInQueue]) -> Selection:
        """Select this queue's jobs that match a filter, without any I/O.

        Args:
            **filter: Conditions that must all match, such as `task`, `state` and `ids`. They are
                those of `JobFilter`, except `queue`.

        Returns:
            A selection, to find, count, cancel, retry, update, redrive or delete the jobs.

        Raises:
            InvalidOption: A filter is unknown, invalid or None.
        """
        if "queue" in filter:
            raise InvalidOption(f"where: the queue is {self.name!r} already, so leave out queue=.")
        return Selection(self._client, {**filter, "queue": self.name})

    def purge(self) -> int:
        """Delete the queue's waiting jobs.

        Returns:
            The number of jobs that were deleted.
        """
        return self.where(state="waiting").delete()

    async def apurge(self) -> int:
        """Delete the queue's waiting jobs.

        Returns:
            The number of jobs that were deleted.
        """
        return await self.where(state="waiting").adelete()

    def delete(self) -> int:
        """Delete the queue's jobs, history, settings, subscriptions and schedules.

        A worker that still declares the queue or a schedule stores it again.

        Returns:
            The number of jobs that were deleted.

        Raises:
            UsageError: A job is running, so nothing was deleted.
        """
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
        """Delete the queue's jobs, history, settings, subscriptions and schedules.

        A worker that still declares the queue or a schedule stores it again.

        Returns:
            The number of jobs that were deleted.

        Raises:
            UsageError: A job is running, so nothing was deleted.
        """
        return await self._client.off_loop(self.delete)

    def subscribe(self, pattern: str) -> None:
        """Give this queue a job for each `publish` to a matching topic, until `unsubscribe`.

        Args:
            pattern: Words separated by dots, such as "order.*". `*` matches one word, and `**`
                matches any number of words.

        Raises:
            InvalidOption: The pattern is invalid.
        """
        self._client.run(subscriptions.subscribe, self.name, _pattern(pattern))

    async def asubscribe(self, pattern: str) -> None:
        """Give this queue a job for each `publish` to a matching topic, until `unsubscribe`.

        Args:
            pattern: Words separated by dots, such as "order.*". `*` matches one word, and `**`
                matches any number of words.

        Raises:
            InvalidOption: The pattern is invalid.
        """
        await self._client.off_loop(self.subscribe, pattern)

    def unsubscribe(self, pattern: str) -> None:
        """Remove a subscription, if the queue has it.

        Args:
            pattern: The exact pattern that was given to `subscribe`.

        Raises:
            InvalidOption: The pattern is invalid.
        """
        self._client.run(subscriptions.unsubscribe, self.name, _pattern(pattern))

    async def aunsubscribe(self, pattern: str) -> None:
        """Remove a subscription, if the queue has it.

        Args:
            pattern: The exact pattern that was given to `subscribe`.

        Raises:
            InvalidOption: The pattern is invalid.
        """
        await self._client.off_loop(self.unsubscribe, pattern)

    def subscriptions(self) -> list[str]:
        """List the queue's subscriptions.

        Returns:
            The patterns that were given to `subscribe`.
        """
        return self._client.run(subscriptions.patterns, self.name)

    async def asubscriptions(self) -> list[str]:
        """List the queue's subscriptions.

        Returns:
            The patterns that were given to `subscribe`.
        """
        return await self._client.off_loop(self.subscriptions)

    def fetch(self, count: int = 1, *, lease: Duration = 60) -> list[Claim]:
        """Claim ready jobs, within the queue's limits, to run them without a worker.

        This does not wait for jobs to arrive. The leases start together, so fetch only as many jobs
        as you can finish or `touch` in time.

        Args:
            count: The most jobs to claim, up to 10,000.
            lease: How long each claim lasts unless it is renewed, as seconds or a timedelta.

        Returns:
            A claim for each job. The list is empty if no job can start.

        Raises:
            InvalidOption: An argument is invalid.
            UsageError: This is a pgmq queue.
        """
        self._client.sources.declared_for(self.name).check_feature("fetch")
        count = validation.integer(1, LARGEST_BATCH)("count", count)
        lease = validation.positive_duration("lease", lease)
        return manual_claims.fetch(self._client, self.name, count, lease)

    async def afetch(self, count: int = 1, *, lease: Duration = 60) -> list[Claim]:
        """Claim ready jobs, within the queue's limits, to run them without a worker.

        This does not wait for jobs to arrive. The leases start together, so fetch only as many jobs
        as you can finish or `touch` in time.

        Args:
            count: The most jobs to claim, up to 10,000.
            lease: How long each claim lasts unless it is renewed, as seconds or a timedelta.

        Returns:
            A claim for each job. The list is empty if no job can start.

        Raises:
            InvalidOption: An argument is invalid.
            UsageError: This is a pgmq queue.
        """
        return await self._client.off_loop(self.fetch, count, lease=lease)


def all_stats(client: Client) -> list[QueueStats]:
    declared = client.declared.keys() | client.manifest().task_queues
    found = {name: QueueStats(name) for name in declared}
    found |= {each.name: each for each in client.run(statistics.read, None)}
    found |= {name: Queue(client, name).stats() for name in client.sources.external}
    return [found[name] for name in sorted(found)]


def _pattern(pattern: str) -> str:
    pattern = validation.name("pattern", pattern)
    if any(word == "#" or ("*" in word and word not in ("*", "**")) for word in pattern.split(".")):
        raise validation.refuse(
            "pattern", "words separated by dots, with * or ** as whole words", pattern
        )
    return pattern
