"""A reference to a stored job, typed by its result."""

import asyncio
import math
import time
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

from skiplock import checks
from skiplock.checks import Duration
from skiplock.client import Client
from skiplock.codecs import Codec
from skiplock.errors import JobCancelled, JobFailed, JobNotFound, ResultTimeout
from skiplock.job import Job, Record
from skiplock.store import records
from skiplock.store.cancel import cancel

R_co = TypeVar("R_co", covariant=True)

job_id = checks.integer(1, 2**63 - 1)


class Handle(msgspec.Struct, Generic[R_co], frozen=True, gc=False):
    _client: Client
    id: int
    _codec: Codec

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
        while self._client.run(records.is_live, self.id):
            time.sleep(next(pauses))
        return self._result_of(self._record())

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        client, pauses = self._client, self._pauses(timeout)
        while await client.off_loop(client.run, records.is_live, self.id):
            await asyncio.sleep(next(pauses))
        return self._result_of(await client.off_loop(self._record))

    def cancel(self, *, connection: object = None) -> bool:
        """Cancel the job if it waits, or ask it to stop if it runs. False if it had ended."""
        return self._client.run_on(connection, cancel, self.id) is not None

    async def acancel(self, *, connection: object = None) -> bool:
        return await self._client.arun_on(connection, cancel, self.id) is not None

    def _record(self) -> Record:
        record = self._client.run(records.get, self.id)
        if record is None:
            raise JobNotFound(
                f"There is no job {self.id}. Its enqueue was not committed, or it ended and its "
                "retention has run out."
            )
        return record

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
                raise ResultTimeout(f"Job {self.id} had not ended after {limit:g} s.")
            # In proportion, so that a quick job is seen quickly and a slow one costs little.
            return min(max(waited / 4, 0.002), 0.5, limit - waited)

        return iter(pause, None)
