"""One run's access to its job's records: reading them, and making and storing new ones."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from skiplock.codecs.codebook import names_in
from skiplock.db.connection import Operation, StoreConnection
from skiplock.errors import ClaimLost, DatabaseError, DataRejected
from skiplock.model.coroutines import pause
from skiplock.model.durable import replay
from skiplock.model.durable.records import (
    FAILURE,
    LONGEST_ARGUMENTS,
    ORDER,
    CallFailure,
    DurableRecord,
    Returned,
    dump,
)
from skiplock.model.durable.replay import Replay
from skiplock.model.encryption import concealed_like
from skiplock.model.outcome import summarise
from skiplock.outcome import Fail
from skiplock.store.durable import records
from skiplock.worker import log
from skiplock.worker.durable.branches import Branches, Suspended
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.record_buffer import ordering

T = TypeVar("T")


class DurableCall(msgspec.Struct, eq=False, gc=False):
    """A call that the function is making."""

    # Its title, and then any titles that earlier releases recorded it under.
    titles: Sequence[str]
    # In a codec's stored form.
    arguments: str | None = None
    secret: str | None = None
    # The titles of the records that it may be a changed form of, if there are more than its own.
    related: Sequence[str] = ()
    id: str = ""
    began: float = 0
    # Whether another branch has replayed an identical call, whose record may have been this one's.
    may_be_swapped: bool = False


class Journal:
    def __init__(self, execution: Execution, services: DurableServices, branches: Branches) -> None:
        self._execution, self._services, self._branches = execution, services, branches
        self.job, self.codebook = execution.records[0], execution.codebook
        self._buffer = execution.record_buffer()
        self._tag = self._buffer.tag(self.job)
        self.check_limits = self._buffer.check_limits
        self.replay = Replay((), self.job.errors)
        # How many records this run has added, and how many of those are known to be stored.
        self._added = self._flushed = 0
        self._last_began = 0.0
        # These go in one record, before any record that may depend on their order.
        self.returned: list[Returned] = []

    async def load(self) -> None:
        if self.job.claim > 1:
            found = await self.run(records.read, self.job.id, self._tag)
            self.replay = Replay(found, self.job.errors)
            for record in found:
                self._buffer.note_stored(self.job, record)

    def next_time(self) -> float:
        """The time, but never the same twice, since a run's records are sorted by it."""
        now, least = self._branches.now(), self._last_began + 1e-6
        self._last_began = now if now > least else least
        return self._last_began

    def conceal(self, stored: str) -> str:
        return concealed_like(self.job, self.codebook, stored) if self.codebook.ciphers else stored

    def brief(self, stored: str) -> str:
        """Arguments as they are recorded. Long ones are replaced by a summary."""
        if len(stored) <= LONGEST_ARGUMENTS:
            return stored

        def summary(raw: msgspec.Raw) -> object:
            return raw if len(raw) < 200 else f"({len(raw):,} bytes, {replay.digest('', raw)[:8]})"

        whole, parts = msgspec.Raw(self.codebook.decode(stored)), None
        with suppress(msgspec.DecodeError):
            parts = msgspec.json.decode(whole, type=dict[str, msgspec.Raw])
        short = {k: summary(v) for k, v in parts.items()} if parts and len(parts) < 40 else None
        return self.codebook.encrypt_like(names_in(stored), dump(short or summary(whole)))

    def name(self, kind: str, id: str) -> str:
        return kind + self._tag + id

    def record(
        self, kind: str, call: DurableCall, suffix: str = "", value: str | None = None
    ) -> DurableRecord:
        job, arguments = self.job, call.arguments and self.brief(call.arguments)
        name = f"{kind}{self._tag}{call.id}{suffix}"
        made = DurableRecord(
            job.id, job.claim, name, call.began, call.titles[0], arguments, value, call.secret
        )
        self._buffer.prepare(job, made, self._execution.policy, "")
        return made

    def failure(self, call: DurableCall, suffix: str, failure: CallFailure) -> DurableRecord:
        failure.at = self.next_time()
        return self.record(FAILURE, call, suffix, dump(failure))

    def add(self, record: DurableRecord, *, soon: bool = False) -> None:
        if self.returned:
            self.add_order()
        self._added += 1
        with ordering:
            self._buffer.add(self.job, record)
        if soon:
            self._execution.claim.writer.write_soon(self._execution)

    def add_order(self) -> None:
        returned, self.returned = self.returned, []
        if returned:
            order = DurableCall(("order",), id=f"{self.job.claim}.{self._added}")
            order.began = self.next_time()
            self.add(self.record(ORDER, order, "", dump(returned)))

    @property
    def must_flush(self) -> bool:
        return self._flushed < self._added or bool(self.returned or self._buffer.unwritten)

    def note_stored(self, record: DurableRecord) -> None:
        with ordering:
            self._buffer.note_stored(self.job, record)

    async def store(self, record: DurableRecord | None = None) -> None:
        """Add a record, if one is given, and wait until all records so far are stored."""
        if record:
            self.add(record)
        elif self.returned:
            self.add_order()
        execution, branches, added = self._execution, self._branches, self._added
        branches.busy += 1
        try:
            is_stored = await execution.claim.writer.flush(execution, is_async=branches.is_async)
        finally:
            branches.busy -= 1
        if refusal := self._buffer.refusal:
            raise _refused(refusal)
        if not is_stored:
            raise self._lost()
        self._flushed = max(self._flushed, added)

    async def once(
        self,
        names: Sequence[str],
        make: Callable[[StoreConnection], Awaitable[DurableRecord | None]] | None = None,
    ) -> DurableRecord | None:
        """See `records.once`."""
        if record := await self.run(records.once, self.job, names, make):
            self.note_stored(record)
        return record

    async def run(self, operation: Operation[..., T], *args: object) -> T:
        """Run an operation that is safe to repeat, until the database answers."""
        return await self.while_busy(self._run(operation, args))

    async def _run(self, operation: Operation[..., T], args: Sequence[object]) -> T:
        is_async, seconds = self._branches.is_async, 0.01
        while True:
            try:
                return await self._services.run(operation, *args, is_async=is_async)
            except ClaimLost:
                raise self._lost() from None
            except DataRejected as refusal:
                raise _refused(refusal) from None
            except DatabaseError as error:
                if seconds == 0.01:
                    log.error(f"{self._execution} is waiting for the database", error)
            if self._execution.notice_interruption():
                raise Suspended
            await pause(seconds := min(2 * seconds, 1), is_async=is_async)

    async def while_busy(self, work: Awaitable[T]) -> T:
        self._branches.busy += 1
        try:
            return await work
        finally:
            self._branches.busy -= 1

    def _lost(self) -> Suspended:
        self._execution.interrupt("lost", force=True)
        self._branches.wake_all()
        return Suspended()

    def decode(self, shape: Any, stored: str | None) -> Any:
        return shape.decode(self.codebook.decode(stored or "null"))


def _refused(refusal: Exception) -> Fail:
    return Fail(f"The database has refused one of the job's records: {summarise(refusal)}")
