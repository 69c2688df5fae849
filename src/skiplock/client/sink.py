"""`Sink`: enqueues any number of calls in batches, with bounded memory."""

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
    """Enqueues any number of calls in order, in batches, with bounded memory.

    Get a sink from `jobs.sink()`, and use it in a `with` or `async with` block. Leaving the block
    flushes the sink, also after an exception. Several threads may push to the same sink.

    A background thread writes one batch while the next batch gathers, and each batch commits by
    itself. There is no timer, so a single call is written at once. On the caller's connection,
    and in Django, there is no thread: a batch is written when it is full, so flush before you
    commit.

    After a write fails, nothing more is written, and the next push, flush or exit raises
    `SinkError`.

    Attributes:
        written: How many calls have been stored, including those found to be duplicates.
    """

    def __init__(self, client: Client, batch_size: int, connection: object) -> None:
        self._client = client
        self._batch_size = batch_size
        self._inline = client.is_callers(connection)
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
        """Add a call to the next batch, and wait if that batch is full.

        The call is not durable until it has been written: see `flush`. A call that is refused here
        does not stop the sink.

        Args:
            call: The call to enqueue, from `prepare`.

        Raises:
            SinkError: A write has failed. The error lists the calls that were not stored.
            InvalidOption: The value is not a call from `prepare`, depends on other calls, or has
                an option that its queue does not support.
            InvalidPayload: The queue's codec or source cannot store the call's data.
            UsageError: The sink is used outside its `with` block.
        """
        if self._add(call):
            self._catch_up(False)

    async def apush(self, call: Call[Any]) -> None:
        """Add a call to the next batch, and wait if that batch is full.

        The call is not durable until it has been written: see `aflush`. A call that is refused here
        does not stop the sink.

        Args:
            call: The call to enqueue, from `prepare`.

        Raises:
            SinkError: A write has failed. The error lists the calls that were not stored.
            InvalidOption: The value is not a call from `prepare`, depends on other calls, or has
                an option that its queue does not support.
            InvalidPayload: The queue's codec or source cannot store the call's data.
            UsageError: The sink is used outside its `with` block.
        """
        if self._client.remote_tasks.in_use:
            await self._client.remote_tasks.refresh()
        job = None
        if self._client.hooks_need_thread:
            job = await self._client.as_caller(self._job_of, call)
            self._check_open()  # Another task may have left the block meanwhile.
        if self._add(call, job):
            await self._acatch_up(False)
        elif not next(self._until_yield):
            await asyncio.sleep(0)  # Let other tasks run, even if no push ever has to wait.

    def push_all(self, calls: Iterable[Call[Any]]) -> None:
        """Push each call in order, and wait whenever the next batch is full.

        The calls are not durable until they have been written: see `flush`. After an error, an
        iterator keeps the calls that were not yet taken from it.

        Args:
            calls: An iterable of calls from `prepare`, read one at a time.

        Raises:
            SinkError: A write has failed. The error lists the calls that were not stored.
            InvalidOption: An item is not a call from `prepare`, depends on other calls, or has
                an option that its queue does not support.
            InvalidPayload: The queue's codec or source cannot store a call's data.
            UsageError: The sink is used outside its `with` block.
        """
        for call in calls:
            if self._add(call):
                self._catch_up(False)

    async def apush_all(self, calls: Iterable[Call[Any]] | AsyncIterable[Call[Any]]) -> None:
        """Push each call in order, and wait whenever the next batch is full.

        The calls are not durable until they have been written: see `aflush`. After an error, an
        iterator keeps the calls that were not yet taken from it.

        Args:
            calls: An iterable or async iterable of calls from `prepare`, read one at a time.

        Raises:
            SinkError: A write has failed. The error lists the calls that were not stored.
            InvalidOption: An item is not a call from `prepare`, depends on other calls, or has
                an option that its queue does not support.
            InvalidPayload: The queue's codec or source cannot store a call's data.
            UsageError: The sink is used outside its `with` block.
        """
        if isinstance(calls, AsyncIterable):
            async for call in calls:
                await self.apush(call)
        else:
            for call in calls:
                await self.apush(call)

    def flush(self) -> None:
        """Wait until every call that was pushed has been written.

        On the caller's connection, the calls are durable only once the caller commits.

        Raises:
            SinkError: A write has failed. The error lists the calls that were not stored.
            UsageError: In Django, the flush is inside an `atomic()` block that began after the
                sink's own block.
        """
        if self._open and self._client.connector.nesting() != self._nesting:
            raise UsageError("flush() in this atomic() block would make earlier calls part of it.")
        self._catch_up(True)

    async def aflush(self) -> None:
        """Wait until every call that was pushed has been written.

        On the caller's connection, the calls are durable only once the caller commits.

        Raises:
            SinkError: A write has failed. The error lists the calls that were not stored.
        """
        await self._acatch_up(True)

    def _stop(self, reason: BaseException) -> None:
        """Start no more writes. A write in progress still finishes, and `flush` waits for it."""
        with self._lock:
            self._failure = self._failure or reason

    def _counts(self) -> tuple[int, int, int]:
        """Return the written, duplicate and unconfirmed counts, all read at the same moment."""
        with self._lock:
            return self.written, self._duplicates, self._unconfirmed

    def _job_of(self, call: Call[Any]) -> NewJob:
        if not isinstance(call, Call):
            raise InvalidOption(f"A sink takes calls from prepare(...), got {call!r}.")
        self._check_open()
        return self._client.pipeline.job(call)

    def _check_open(self) -> None:
        if not self._open:
            raise UsageError("Push inside `with jobs.sink() as sink:`, whose end writes the rest.")

    def _add(self, call: Call[Any], job: NewJob | None = None) -> bool:
        """Add a call to the batch. Return whether the batch is full or a write has failed."""
        job = job or self._job_of(call)
        if self._inline and not self._failure and self._client.connector.nesting() != self._nesting:
            # This call belongs to an inner atomic() block, and the earlier calls do not.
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

    def _catch_up(self, drain: bool) -> None:
        if self._inline:
            self._write(self._take())
        else:
            self._wait(drain)
        self._raise_failure()

    async def _acatch_up(self, drain: bool) -> None:
        if not self._inline:
            await self._client.off_loop(self._wait, drain)
        elif batch := self._take():
            try:
                ids = await self._client.awrite([job for _, job in batch], self._connection)
            except BaseException as error:
                self._failed(batch, error)
            else:
                self._stored(ids)
        self._raise_failure()

    def _wait(self, drain: bool) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._writing and (drain or self._is_full())))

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
            # Another library's error, or a cancellation, leaves the outcome unknown.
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
