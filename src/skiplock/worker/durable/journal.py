"""One run's access to its job's records: finding a call's records, and storing new ones."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

import msgspec

from skiplock.codecs.codebook import names_in
from skiplock.db.connection import Operation, StoreConnection
from skiplock.errors import ClaimLost, DatabaseError, DataRejected, InvalidPayload, UsageError
from skiplock.model.coroutines import pause
from skiplock.model.durable import replay
from skiplock.model.durable.records import LONGEST_ARGUMENTS, DurableRecord, dump
from skiplock.model.durable.replay import DIGEST_LENGTH, KEYED, Replay
from skiplock.model.durable.waits import Wait
from skiplock.model.encryption import concealed_like, keyed_digests
from skiplock.model.outcome import summarise
from skiplock.outcome import Fail
from skiplock.store.durable import records
from skiplock.worker import log
from skiplock.worker.durable.branches import PARK_AFTER, Branches, Suspended
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.record_buffer import ordering

T = TypeVar("T")

_RESTART = Wait("restart", "")


class DurableCall(msgspec.Struct, eq=False, gc=False):
    """A call that the function is making."""

    # Its title, and then any titles that earlier releases recorded it under.
    titles: Sequence[str]
    # In a codec's stored form.
    arguments: str | None = None
    secret: str | None = None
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
        self.replay = Replay((), self.job.errors)
        self._keys: set[str] = set()
        self._last_began = 0.0
        # New calls that could not wait to learn whether they diverge, each with its record.
        self._doubtful: list[tuple[DurableCall, DurableRecord]] = []
        self._has_new_result = False
        # In a replay: for each digest, the branches that have replayed a call with it.
        self._replayed_by: dict[str, set[str]] | None = None

    async def load(self) -> None:
        if self.job.claim > 1:
            found = await self.run(records.read, self.job.id, self._tag)
            self.replay = Replay(found, self.job.errors)
            self._buffer.note_stored(self.job, found)
            self._replayed_by = defaultdict(set) if self._branches.is_async else None

    def digest(self, title: str, identity: object, stored: str | None = None) -> str:
        """For an encrypted job or step, a digest that no guess of the arguments can confirm."""
        plain = replay.digest(title, identity)
        if not self.codebook.ciphers:
            return plain
        keyed = keyed_digests(plain, self.codebook)
        names = f"{names_in(self.job.payload)}+{names_in(stored or '')}".split("+")
        return next((keyed[name][:DIGEST_LENGTH] for name in names if name in keyed), plain)

    def next_id(
        self, title: str, identity: object, key: str | None, stored: str | None = None
    ) -> str:
        if key is None:
            return self.replay.next_call(self.digest(title, identity, stored))
        if (id := f"{KEYED}{self.digest(title, key, stored)}") in self._keys:
            raise UsageError(
                f"{title}: this run has already used the key {key!r}. Give each call its own."
            )
        self._keys.add(id)
        return id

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

    def find(
        self,
        call: DurableCall,
        identity: object,
        key: str | None,
        reidentify: Callable[[str | bytes], object] | None = None,
    ) -> bool:
        """Give a call its id, and return whether an earlier run has made the call.

        `reidentify` gives what stored arguments mean under today's code.
        """
        self._branches.begin_call()
        call.id = self.next_id(call.titles[0], identity, key, call.arguments)
        call.began = self._last_began = max(self._branches.now(), self._last_began + 1e-6)
        is_known = self._take(call, reidentify)
        if self._replayed_by is not None:
            branches, path = self._replayed_by[call.id.partition(".")[0]], self._branches.path()
            if is_known:
                branches.add(path)
            else:
                call.may_be_swapped = len(branches) > (path in branches)
        return is_known

    def _take(self, call: DurableCall, reidentify: Callable[[str | bytes], object] | None) -> bool:
        title, found = call.titles[0], self.replay
        if not (other := found.unreplayed(call.titles)) and not found.take(call.id):
            return False
        if other and not found.take(call.id):
            earlier = None
            if reidentify:
                redigest = self._redigest(title, reidentify)
                wanted = redigest(call.arguments or "") or ""
                earlier = found.with_same_arguments(call.titles, wanted, redigest)
            if not (earlier or found.is_resolved(other)):
                return False
            found.take(earlier or other.call)
            call.id = earlier or other.call
        if not found.unreplayed(call.titles):
            self._branches.wake_all()
        return True

    def _redigest(
        self, title: str, reidentify: Callable[[str | bytes], object]
    ) -> Callable[[str], str | None]:
        def redigest(stored: str) -> str | None:
            with suppress(InvalidPayload):
                return replay.digest(title, reidentify(self.codebook.decode(stored)))
            return None

        return redigest

    async def confirm_new(self, call: DurableCall) -> None:
        """Wait until no record is left that this call might be a changed form of.

        Another branch may be about to replay such a record. If none does, the job is blocked.
        """
        while not call.may_be_swapped and (other := self.replay.unreplayed(call.titles)):
            pair = {
                "recorded": other.arguments,
                "new": call.arguments and self.brief(call.arguments),
            }
            # Each of the two is in its own stored form, which is JSON.
            detail = dump({name: msgspec.Raw(stored or "null") for name, stored in pair.items()})
            wait = Wait("divergence", other.title or "", detail=detail, secret=call.secret)
            await self._branches.wait(wait, is_over=lambda: not self.replay.unreplayed(call.titles))

    async def adopt_or_confirm(self, call: DurableCall) -> bool:
        """For a call that does no harm with another's record. Return whether it has taken one."""
        give_up = monotonic() + PARK_AFTER
        while other := self.replay.unreplayed(call.titles):
            if self._branches.is_alone() or monotonic() > give_up:
                call.id = other.call
                return self.replay.take(other.call)
            await self.while_busy(pause(0.01, is_async=self._branches.is_async))
        return False

    def add_if_confirmed(self, call: DurableCall, record: DurableRecord) -> None:
        self._doubtful.append((call, record))
        while self._doubtful and self._is_confirmed(self._doubtful[0][0]):
            self.add(self._doubtful.pop(0)[1], soon=True)

    async def confirm_doubtful(self) -> None:
        while self._doubtful:
            await self.confirm_new(self._doubtful[0][0])
            if self._doubtful and self._is_confirmed(self._doubtful[0][0]):
                self.add(self._doubtful.pop(0)[1])

    def _is_confirmed(self, call: DurableCall) -> bool:
        return call.may_be_swapped or not self.replay.unreplayed(call.titles)

    def must_prepare(self) -> bool:
        """Whether `prepare_to_act` has anything to do."""
        self._buffer.check_limits()
        return bool(self._doubtful or self._buffer.unwritten or self._must_restart())

    def _must_restart(self) -> bool:
        services = self._services
        return services.stopping or (
            self._has_new_result and services.client.connector.replays_always
        )

    async def prepare_to_act(self) -> None:
        """Store all that the next action may depend on, such as a `uuid()`, before that begins."""
        await self.confirm_doubtful()
        if self._buffer.unwritten:
            await self.flush()
        if self._must_restart():
            await self.restart()
        self._branches.check()

    async def restart(self) -> None:
        """Hand the job back, once no step is running."""
        while True:
            await self._branches.wait(_RESTART)

    async def after_result(self) -> None:
        self._has_new_result = True
        self._branches.note_activity()
        if self._services.client.connector.replays_always:
            await self.restart()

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

    def add(self, record: DurableRecord, *, soon: bool = False) -> None:
        with ordering:
            self._buffer.add(self.job, record)
        if soon:
            self._execution.claim.writer.write_soon(self._execution)

    def note_stored(self, record: DurableRecord) -> None:
        with ordering:
            self._buffer.note_stored(self.job, (record,))

    async def flush(self) -> None:
        execution, branches = self._execution, self._branches
        branches.busy += 1
        try:
            is_stored = await execution.claim.writer.flush(execution, is_async=branches.is_async)
        finally:
            branches.busy -= 1
        if refusal := self._buffer.refusal:
            raise _refused(refusal)
        if not is_stored:
            raise self._lost()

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
