"""`Watch`: a job's emitted values, its progress and its ending, in order."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

import msgspec

from skiplock.client.client import Client
from skiplock.client.waiters import RECHECK_EVERY, Awaited
from skiplock.client.wakeup import Wakeup
from skiplock.codecs.codebook import UNSTORED
from skiplock.errors import ResultTimeout
from skiplock.model import validation
from skiplock.model.coroutines import finish_now
from skiplock.model.encryption import decrypt_report
from skiplock.model.job import Job
from skiplock.model.progress import Progress, Report
from skiplock.model.record import ENDED, Record
from skiplock.store import progress
from skiplock.store.durable import updates
from skiplock.store.source import Source

# Seconds between a watcher's own reads, until the shared poll is known to work.
FIRST_PAUSE = 0.1


@dataclass(frozen=True, slots=True)
class Update:
    """One thing that has happened to a job, as `handle.watch()` yields it.

    Attributes:
        offset: A number that rises with each update of the job, with gaps. Give it to `watch` as
            `after` to resume from here.
        kind: "value" for an emitted value, "progress" for a report, or how the job ended:
            "completed", "failed" or "cancelled".
        value: JSON values: what was emitted, a report's `done`, `total` and `message`, or a
            completed job's result. For a failed or cancelled job it is None.
    """

    offset: int
    kind: Literal["value", "progress", "completed", "failed", "cancelled"]
    value: Any

    def as_event(self) -> str:
        """Format this update as a server-sent event.

        Returns:
            The event's text, with `offset` as its id, `kind` as its type and `value` as its data.
        """
        data = msgspec.json.encode(self.value).decode()
        return f"id: {self.offset}\nevent: {self.kind}\ndata: {data}\n\n"


def check_offset(after: object) -> int:
    if (
        isinstance(after, str)
        and after.isascii()
        and (after or "0").isdecimal()
        and len(after) <= 30
    ):
        return int(after or 0)
    if after is None or (type(after) is int and 0 <= after < 10**30):
        return after or 0
    raise validation.refuse("watch: after", "the offset of an update, or None", after)


class Watch:
    """A job's updates, for `for` or `async for`. The last update is the job's ending."""

    def __init__(
        self,
        client: Client,
        source: Source,
        read: Callable[[], Record],
        after: int,
        timeout: float | None,
    ) -> None:
        self._client, self._source, self._read_job = client, source, read
        self._after, self._timeout = after, math.inf if timeout is None else timeout
        self._watched: updates.Watched | None = None
        self._has_ended = False

    def __iter__(self) -> Iterator[Update]:
        while not self._has_ended:
            yield from self._pass_on(finish_now(self._next(is_async=False)))

    async def __aiter__(self) -> AsyncIterator[Update]:
        while not self._has_ended:
            for update in self._pass_on(await self._next(is_async=True)):
                yield update

    def _pass_on(self, found: list[Update]) -> Iterator[Update]:
        for update in found:
            self._after, self._has_ended = update.offset, update.kind in ENDED
            yield update

    async def _next(self, *, is_async: bool) -> list[Update]:
        client, wakeup, began = self._client, Wakeup(is_async=is_async), monotonic()
        with ExitStack() as stack:
            is_pushed, may_push = (
                False,
                client.notifies and client.connector.features.pushed_updates,
            )
            while True:
                if self._watched and may_push and not is_pushed:  # Before the read.
                    stack.enter_context(client.update_listener.waking(self._watched.id, wakeup.set))
                    is_pushed = True
                is_first = not self._watched
                if found := await client.off_loop(self._read) if is_async else self._read():
                    return found
                if (left := began + self._timeout - monotonic()) <= 0:
                    raise ResultTimeout(f"The job has had no update for {self._timeout:g} s.")
                if not (is_first and may_push):
                    await self._wait(wakeup, began, left)

    async def _wait(self, wakeup: Wakeup, since: float, longest: float) -> None:
        assert self._watched
        # Workers announce the ending only of a job that has updates.
        if self._watched.last and self._client.update_listener.is_listening:
            since = -math.inf
        awaited = Awaited("Job", self._watched, self._source, updates.unchanged)
        with self._client.waiters.waking(awaited, wakeup.set, since) as is_polled:
            await wakeup.wait(min(longest, RECHECK_EVERY if is_polled else FIRST_PAUSE))

    def _read(self) -> list[Update]:
        # The job is read first, so that its ending cannot pass an update.
        record = self._read_job()
        job: Job[Any] = Job(record, self._client.codebook)
        page = self._client.run(updates.read, self._source, record, self._after)
        self._watched = updates.Watched(job.id, progress.key_of(self._source, record), page.last)
        found = [self._update(job, offset, stored) for offset, stored in page.updates]
        if job.state in ENDED and not page.has_more:
            result = None if record.result == UNSTORED else job.result
            found.append(Update(page.last + 1, job.state, result))  # type: ignore[arg-type]
        return found

    def _update(self, job: Job[Any], offset: int, stored: str | Report) -> Update:
        if isinstance(stored, str):
            return Update(
                offset, "value", job._decode("update", job._stored_json("update", stored))
            )
        report = dict(Progress(decrypt_report(stored, self._client.codebook), job._note))
        del report["written_at"]
        return Update(offset, "progress", report)
