"""Writing any number of calls in batches, with bounded memory."""

import asyncio
import threading
from collections.abc import AsyncIterable, Iterable
from itertools import cycle
from operator import countOf
from typing import Any, Self

from skiplock.client.client import Client
from skiplock.errors import ConnectionLost, InvalidOption, SinkError, SkiplockError, UsageError
from skiplock.model.call import Call
from skiplock.model.record import Existing, NewJob

MOST_CHARACTERS = 4 * 1024 * 1024

_Batch = list[tuple[Call[Any], NewJob]]


class Sink:
    """Holds at most two batches: one that is being written, and one that gathers meanwhile.

    There is no timer, so a lone call is written at once. On the caller's connection there is no
    thread either, and a batch is written when it is full.
    """

    def __init__(self, client: Client, batch_size: int, connection: object) -> None:
        self._client = client
        self._batch_size = batch_size
        self._inline = client.is_borrowing(connection)
        self._connection = connection if self._inline else False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._gathered: _Batch = []
        self._characters = 0
        self._until_yield = cycle(range(500))
        self._open = self._writing = self._reported = False
        self._failure: BaseException | None = None
        self._nesting: object = None
        self._uncertain: _Batch = []
        # How many calls have been stored, or found to be duplicates.
        self.written = 0
        self._duplicates = 0
        # How many calls were sent, and are not known to be either stored or refused.
        self._unconfirmed = 0

    def __enter__(self) -> Self:
        self._open, self._nesting = True, self._client.connector.nesting()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        if not self._reported:
            self.flush()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self._open = False
        if not self._reported:
            await self.aflush()

    def push(self, call: Call[Any]) -> None:
        """Take a call, and wait if the database has fallen behind. It is not yet durable."""
        if self._add(call):
            self._catch_up(False)

    async def apush(self, call: Call[Any]) -> None:
        if self._client.remote_tasks.in_use:
            await self._client.remote_tasks.refresh()
        if self._add(call):
            await self._acatch_up(False)
        elif not next(self._until_yield):
            await asyncio.sleep(0)  # A database that keeps up must not leave the loop blocked.

    def push_all(self, calls: Iterable[Call[Any]]) -> None:
        for call in calls:
            if self._add(call):
                self._catch_up(False)

    async def apush_all(self, calls: Iterable[Call[Any]] | AsyncIterable[Call[Any]]) -> None:
        if isinstance(calls, AsyncIterable):
            async for call in calls:
                await self.apush(call)
        else:
            for call in calls:
                await self.apush(call)

    def flush(self) -> None:
        """Wait until all that was pushed is written."""
        if self._open and self._client.connector.nesting() != self._nesting:
            raise UsageError("flush() in this atomic() block would make earlier calls part of it.")
        self._catch_up(True)

    async def aflush(self) -> None:
        await self._acatch_up(True)

    def _stop(self, reason: BaseException) -> None:
        """Start no more writes. A write in progress still finishes, and `flush` waits for it."""
        with self._lock:
            self._failure = self._failure or reason

    def _counts(self) -> tuple[int, int, int]:
        """Return the written, duplicate and unconfirmed counts, all read at the same moment."""
        with self._lock:
            return self.written, self._duplicates, self._unconfirmed

    def _add(self, call: Call[Any]) -> bool:
        """Return whether the caller has to catch up."""
        if not isinstance(call, Call):
            raise InvalidOption(f"A sink takes calls from prepare(...), got {call!r}.")
        if not self._open:
            raise UsageError("Push inside `with jobs.sink() as sink:`, whose end writes the rest.")
        job = self._client.pipeline.job(call)
        if self._inline and not self._failure and self._client.connector.nesting() != self._nesting:
            # It belongs to this atomic() block, and those that gathered before it do not.
            self._duplicates += type(self._client.write([job], self._connection)[0]) is Existing
            self.written += 1
            return False
        with self._lock:
            self._gathered.append((call, job))
            self._characters += len(job.payload) + len(job.headers or "")
            if not (self._writing or self._inline or self._failure):
                writer = threading.Thread(
                    target=self._write_all, name="skiplock sink", daemon=False
                )
                try:
                    writer.start()
                    self._writing = True
                except RuntimeError as error:
                    self._failure = error
            return self._is_full() or self._failure is not None

    def _is_full(self) -> bool:
        return len(self._gathered) >= self._batch_size or self._characters >= MOST_CHARACTERS

    def _catch_up(self, wholly: bool) -> None:
        if self._inline:
            self._write(self._take())
        else:
            self._wait(wholly)
        self._raise_failure()

    async def _acatch_up(self, wholly: bool) -> None:
        if not self._inline:
            await self._client.off_loop(self._wait, wholly)
        elif batch := self._take():
            try:
                ids = await self._client.awrite([job for _, job in batch], self._connection)
            except BaseException as error:
                self._failed(batch, error)
            else:
                self._stored(ids)
        self._raise_failure()

    def _wait(self, wholly: bool) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._writing and (wholly or self._is_full())))

    def _write_all(self) -> None:
        while batch := self._take():
            self._write(batch)

    def _take(self) -> _Batch:
        with self._changed:
            batch: _Batch = []
            if not self._failure:
                batch, self._gathered, self._characters = self._gathered, [], 0
            self._writing = bool(batch)
            self._unconfirmed += len(batch)
            self._changed.notify_all()
            return batch

    def _write(self, batch: _Batch) -> None:
        try:
            ids = self._client.write([job for _, job in batch], self._connection)
        except BaseException as error:
            self._failed(batch, error)
        else:
            self._stored(ids)

    def _stored(self, ids: list[int]) -> None:
        with self._lock:
            self.written += len(ids)
            self._duplicates += countOf(map(type, ids), Existing)
            self._unconfirmed -= len(ids)

    def _failed(self, batch: _Batch, error: BaseException) -> None:
        with self._lock:
            self._failure = error
            # Another library's error, or a cancellation, does not say whether the write went in.
            if isinstance(error, ConnectionLost) or not isinstance(error, SkiplockError):
                self._uncertain += batch
            else:
                self._gathered[:0] = batch
                self._unconfirmed -= len(batch)
        if self._inline and not isinstance(error, Exception):
            self._reported = True
            raise error

    def _raise_failure(self) -> None:
        with self._lock:
            if failure := self._failure:
                self._reported = True
                reason = f"{str(failure).rstrip('.') or type(failure).__name__}."
                left = ([call for call, _ in part] for part in (self._gathered, self._uncertain))
                raise SinkError(reason, self.written, *left) from failure
