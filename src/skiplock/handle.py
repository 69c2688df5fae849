"""A reference to a stored job, typed by its result."""

import asyncio
import math
import time
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

import msgspec

from skiplock import checks
from skiplock.checks import Duration
from skiplock.client import Client
from skiplock.codecs import Codec
from skiplock.errors import JobCancelled, JobFailed, JobNotFound, ResultTimeout
from skiplock.job import ENDED, Job, NewJob, Record
from skiplock.store import records
from skiplock.store.cancel import cancel
from skiplock.store.connection import Connection

R_co = TypeVar("R_co", covariant=True)

job_id = checks.integer(1, 2**63 - 1)


class Handle(msgspec.Struct, Generic[R_co], frozen=True, gc=False):
    _client: Client
    id: int
    _codec: Codec
    _sent: NewJob | None = None

    @classmethod
    def of(cls, client: Client, id: int, codec: Codec, job: NewJob, connection: object) -> Self:
        # SQLite gives the id of a job that was rolled back to the next one.
        doubtful = connection is not None and client.target.address.kind == "sqlite"
        return cls(client, id, codec, job if doubtful else None)

    def __repr__(self) -> str:
        return f"<Handle of job {self.id}>"

    def get(self) -> Job[Any]:
        """The job as it stands now."""
        return Job(self._record())

    async def aget(self) -> Job[Any]:
        return await self._client.off_loop(self.get)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end, and return its result or raise `JobFailed`."""
        pauses = self._pauses(timeout)
        while self._client.run(self._is_live):
            time.sleep(next(pauses))
        return self._result_of(self._record())

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        client, pauses = self._client, self._pauses(timeout)
        while await client.off_loop(client.run, self._is_live):
            await asyncio.sleep(next(pauses))
        return self._result_of(await client.off_loop(self._record))

    def cancel(self, *, connection: object = None) -> bool:
        """Cancel the job if it waits, or ask it to stop if it runs. False if it had ended."""
        return self._client.run_on(connection, self._cancel)

    async def acancel(self, *, connection: object = None) -> bool:
        return await self._client.arun_on(connection, self._cancel)

    def _record(self) -> Record:
        record = self._client.run(records.get, self.id)
        if record is None or not self._is_ours(record):
            raise JobNotFound(
                f"There is no job {self.id}. Its enqueue was not committed, or it ended and its "
                "retention has run out."
            )
        return record

    def _is_ours(self, record: Record) -> bool:
        sent = self._sent
        stored = (record.queue, record.task, Job(record).payload)
        return sent is None or (sent.queue, sent.task, sent.payload) == stored

    async def _is_live(self, db: Connection) -> bool:
        if self._sent is None:
            return await records.is_live(db, self.id)
        record = await records.get(db, self.id)
        return record is not None and self._is_ours(record) and record.state not in ENDED

    async def _cancel(self, db: Connection) -> bool:
        if self._sent is None:
            return await cancel(db, self.id) is not None
        async with db.transaction():
            return await self._is_live(db) and await cancel(db, self.id) is not None

    def _result_of(self, record: Record) -> R_co:
        if record.state != "completed":
            raise (JobCancelled if record.state == "cancelled" else JobFailed)(Job(record))
        return self._codec.decode(record.result or "null")  # type: ignore[no-any-return]

    def _pauses(self, timeout: Duration | None) -> Iterator[float]:
        limit = math.inf if timeout is None else checks.duration("timeout", timeout)
        began = time.monotonic()

        def pause() -> float:
            waited = time.monotonic() - began
            if waited >= limit:
                raise ResultTimeout(
                    f"Job {self.id} had not ended after {limit:g} s. Is a worker running its queue?"
                )
            # In proportion, so that a quick job is seen quickly and a slow one costs little.
            return min(max(waited / 4, 0.002), 0.5, limit - waited)

        return iter(pause, None)
