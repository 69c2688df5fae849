"""Looking at and steering one queue, across the whole fleet."""

from dataclasses import dataclass
from typing import Unpack

from skiplock import checks
from skiplock.client import Client
from skiplock.options import QUEUE_CHECKS, Policy, QueueOptions
from skiplock.store import queues


@dataclass(frozen=True, slots=True)
class QueueSettings:
    """What is in force for a queue."""

    policy: Policy
    paused: bool


class Queue:
    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self.name = name

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    def settings(self) -> QueueSettings:
        stored = self._client.run(queues.read, [self.name])[self.name]
        return QueueSettings(Policy(**stored.options()), stored.paused)

    async def asettings(self) -> QueueSettings:
        return await self._client.off_loop(self.settings)

    def override(self, **options: Unpack[QueueOptions]) -> None:
        """Set defaults that win over the declared ones, through restarts, until cleared."""
        checked = checks.check_all(f"queue {self.name!r}", options, QUEUE_CHECKS)
        self._client.run(queues.override, self.name, checked)

    async def aoverride(self, **options: Unpack[QueueOptions]) -> None:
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
