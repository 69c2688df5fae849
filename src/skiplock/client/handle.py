"""`Handle`: a reference to a stored job, typed by its result."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar, Unpack

import msgspec

from skiplock.client.client import Client
from skiplock.client.waiters import Awaited
from skiplock.client.watch import Watch, check_offset
from skiplock.db.connection import Operation, StoreConnection
from skiplock.errors import InvalidOption, JobCancelled, JobFailed, JobNotFound
from skiplock.model import validation
from skiplock.model.call import Call
from skiplock.model.job import Job
from skiplock.model.options import EditOptions, check_edit
from skiplock.model.propagated import keeping_context
from skiplock.model.record import ENDED, Existing, NewJob, Record
from skiplock.model.serialization import Shape
from skiplock.model.validation import Duration
from skiplock.store import records
from skiplock.store.actions import cancel_one
from skiplock.store.durable import divergence
from skiplock.store.edit import Edit, replacing, updating
from skiplock.store.queries import details
from skiplock.store.source import STORE, Source
from skiplock.store.workflows.step_inputs import has_inputs

R_co = TypeVar("R_co", covariant=True)

# An operation, and its one argument.
_EditOperation = tuple[Operation[..., bool], object]

job_id = validation.integer(1, 2**63 - 1)
_check_use = validation.one_of("recorded", "new")


class Handle(msgspec.Struct, Generic[R_co], frozen=True, eq=False, gc=False):
    """A reference to a stored job, typed by the job's result.

    `get` and `result` do not use your connection, so call them after the enqueue has committed.

    Attributes:
        id: The job's id.
        created: False if the enqueue was a duplicate, so that this handle is for the existing job.
    """

    _client: Client
    id: int
    _shape: Shape
    _source: Source = STORE
    # What was enqueued, kept only where the id might come to mean another job. See `of`.
    _sent: NewJob | None = None
    created: bool = True
    # The queue that the caller named with the id.
    _queue: str | None = None

    @classmethod
    def of(cls, client: Client, id: int, shape: Shape, job: NewJob, connection: object) -> Self:
        created, sent = type(id) is not Existing, None
        # After a rollback, SQLite reuses the job's id for the next job.
        if client.dialect.kind == "sqlite" and client.is_callers(connection):
            # A job with a unique key may have another call's arguments.
            sent = NewJob(job.queue, job.task, "" if job.unique_key else job.payload)
        source = client.sources.of(job.queue)
        return cls(client, id if created else int(id), shape, source, sent, created)

    def __eq__(self, other: object) -> bool:
        ours = self._client, self._source, self.id
        return isinstance(other, Handle) and ours == (other._client, other._source, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Handle of job {self.id}>"

    def get(self) -> Job[Any]:
        """Read the job.

        Returns:
            A snapshot of the job.

        Raises:
            JobNotFound: The job's enqueue was not committed, or it has been deleted.
        """
        self._client.run(details.attach, self._source, [record := self._record()])
        return Job(record, self._client.codebook)

    async def aget(self) -> Job[Any]:
        """Read the job.

        Returns:
            A snapshot of the job.

        Raises:
            JobNotFound: The job's enqueue was not committed, or it has been deleted.
        """
        return await self._client.off_loop(self.get)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end, and return its result.

        Args:
            timeout: The longest time to wait, as seconds or a timedelta. None waits without a
                limit.

        Returns:
            The value that the job's handler returned.

        Raises:
            JobFailed: The job failed.
            JobCancelled: The job was cancelled. This is a subclass of `JobFailed`.
            ResultTimeout: The job did not end in time. The job itself is not affected.
            JobNotFound: The job's enqueue was not committed, or it has been deleted.
            InvalidPayload: The stored result cannot be decoded.
        """
        return self._result_of(self._client.waiters.wait(self._awaited(), self._ended, timeout))

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end, and return its result.

        Args:
            timeout: The longest time to wait, as seconds or a timedelta. None waits without a
                limit.

        Returns:
            The value that the job's handler returned.

        Raises:
            JobFailed: The job failed.
            JobCancelled: The job was cancelled. This is a subclass of `JobFailed`.
            ResultTimeout: The job did not end in time. The job itself is not affected.
            JobNotFound: The job's enqueue was not committed, or it has been deleted.
            InvalidPayload: The stored result cannot be decoded.
        """
        read = partial(self._client.off_loop, self._ended)
        return self._result_of(await self._client.waiters.await_end(self._awaited(), read, timeout))

    def watch(self, *, after: int | str | None = None, timeout: Duration | None = None) -> Watch:
        """Follow the job's emitted values, progress and ending, with `for` or `async for`.

        Every emitted value comes once, in order. Of the progress reports, only the latest is kept,
        so earlier reports may be left out. The ending always comes, and comes last.

        Args:
            after: The `offset` of the last update that you have, or its text as in a browser's
                `Last-Event-ID` header. None starts from the first update.
            timeout: The longest time to wait for each update, as seconds or a timedelta. None waits
                without a limit.

        Returns:
            An iterable of `Update`s, both blocking and async.

        Raises:
            InvalidOption: `after` or `timeout` is not valid.
            ResultTimeout: While iterating, no update came in time.
            JobNotFound: While iterating, the job does not exist.
        """
        timeout = validation.optional(validation.duration)("watch: timeout", timeout)
        return Watch(self._client, self._source, self._record, check_offset(after), timeout)

    def resolve(self, use: Literal["recorded", "new"], *, connection: object = None) -> bool:
        """Let a durable job go on, after it was blocked because its calls and its records differ.

        Args:
            use: With "recorded", each new call of that task takes the oldest record that nothing
                has replayed, and does not run. With "new", each new call runs.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job is not blocked for that reason.

        Raises:
            InvalidOption: `use` is neither "recorded" nor "new".
        """
        return self._client.change(connection, self._resolve, _check_use("use", use))

    async def aresolve(self, use: Literal["recorded", "new"], *, connection: object = None) -> bool:
        """Let a durable job go on, after it was blocked because its calls and its records differ.

        Args:
            use: With "recorded", each new call of that task takes the oldest record that nothing
                has replayed, and does not run. With "new", each new call runs.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job is not blocked for that reason.

        Raises:
            InvalidOption: `use` is neither "recorded" nor "new".
        """
        return await self._client.achange(connection, self._resolve, _check_use("use", use))

    def cancel(self, *, connection: object = None) -> bool:
        """Cancel the job if it is waiting, or ask it to stop if it is running.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job had already ended or does not exist.
        """
        return self._client.change(connection, self._source.viewed(self._cancel))

    async def acancel(self, *, connection: object = None) -> bool:
        """Cancel the job if it is waiting, or ask it to stop if it is running.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job had already ended or does not exist.
        """
        return await self._client.achange(connection, self._source.viewed(self._cancel))

    def update(self, *, connection: object = None, **options: Unpack[EditOptions]) -> bool:
        """Change some options of the job, if it is waiting.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.
            **options: The options to change: `priority`, `delay`, `at`, `expires`, `headers`, or a
                queue default such as `retry` or `timeout`. `EditOptions` lists them all.

        Returns:
            False if the job is running, has ended or does not exist.

        Raises:
            InvalidOption: No option is given, or an option is invalid or not supported by the
                queue.
        """
        return self._client.change(connection, *self._updating(options))

    async def aupdate(self, *, connection: object = None, **options: Unpack[EditOptions]) -> bool:
        """Change some options of the job, if it is waiting.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.
            **options: The options to change: `priority`, `delay`, `at`, `expires`, `headers`, or a
                queue default such as `retry` or `timeout`. `EditOptions` lists them all.

        Returns:
            False if the job is running, has ended or does not exist.

        Raises:
            InvalidOption: No option is given, or an option is invalid or not supported by the
                queue.
        """
        return await self._client.achange(connection, *self._updating(options))

    def replace(self, call: Call[Any], *, connection: object = None) -> bool:
        """Give the job the arguments, options and due time of another call, if it is waiting.

        The job keeps only its id, its unique key, its failed attempts and its propagated values.

        Args:
            call: A call from `prepare`, of the same task and queue.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job is running, has ended or does not exist.

        Raises:
            InvalidOption: The call is of another task or queue or depends on other calls, or the
                job takes the outputs of other steps.
        """
        return self._client.change(connection, *self._replacing(call))

    async def areplace(self, call: Call[Any], *, connection: object = None) -> bool:
        """Give the job the arguments, options and due time of another call, if it is waiting.

        The job keeps only its id, its unique key, its failed attempts and its propagated values.

        Args:
            call: A call from `prepare`, of the same task and queue.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job is running, has ended or does not exist.

        Raises:
            InvalidOption: The call is of another task or queue or depends on other calls, or the
                job takes the outputs of other steps.
        """
        await self._client.remote_tasks.refresh()
        edit = await self._client.as_caller(self._replacing, call)
        return await self._client.achange(connection, *edit)

    def _awaited(self) -> Awaited:
        return Awaited("Job", self.id, self._source, records.live_among)

    def _ended(self) -> Record | None:
        if self._client.run(self._source.viewed(self._is_live)):
            return None
        record = self._record()
        return record if record.state in ENDED else None  # It may just have been retried.

    def _record(self) -> Record:
        record = self._client.run(self._source.viewed(records.get), self.id)
        if record is None or not self._is_ours(record):
            raise JobNotFound(
                f"There is no job {self.id}{f' in {self._queue!r}' if self._queue else ''}. Its "
                "enqueue was not committed, or it ended and its retention has expired."
            )
        return record

    def _is_ours(self, record: Record) -> bool:
        if self._queue not in (None, record.queue):
            return False
        sent = self._sent
        return sent is None or (
            (sent.queue, sent.task) == (record.queue, record.task)
            and sent.payload in ("", Job(record, self._client.codebook).payload)
        )

    async def _is_live(self, db: StoreConnection) -> bool:
        if not (self._sent or self._queue):
            return await records.is_live(db, self.id)
        record = await records.get(db, self.id)
        return record is not None and self._is_ours(record) and record.state not in ENDED

    async def _cancel(self, db: StoreConnection) -> bool:
        args = self._source, self.id, self._client.task_policies
        if not (self._sent or self._queue):
            return await cancel_one(db, *args)
        async with db.transaction():
            return await self._is_live(db) and await cancel_one(db, *args)

    async def _resolve(self, db: StoreConnection, use: str) -> bool:
        return self._source is STORE and await divergence.resolve(db, self.id, use)

    def _updating(self, options: EditOptions) -> _EditOperation:
        changes = check_edit(options)

        def change(record: Record, now: float) -> Edit:
            self._client.sources.check("update", record.queue, changes)
            return updating(record, changes, now)

        return self._source.viewed(self._edit), change

    def _replacing(self, call: Call[Any]) -> _EditOperation:
        if not isinstance(call, Call):
            raise InvalidOption(f"replace takes a call from prepare(...), got {call!r}.")
        job = self._client.pipeline.job(call)

        def change(record: Record, now: float) -> Edit:
            if (record.queue, record.task) != (job.queue, job.task):
                raise InvalidOption(
                    f"{Job(record, self._client.codebook)!r} can only be replaced by a call of the "
                    f"same task and queue, got {call!r}. Cancel it and enqueue the call instead."
                )
            if has_inputs(record):
                raise InvalidOption(
                    f"Job {record.id} takes outputs of other steps, so only update() can change it."
                )
            headers = keeping_context(record.headers, job.headers, call.headers)
            return replacing(record, msgspec.structs.replace(job, headers=headers), now)

        return self._source.viewed(self._edit), change

    async def _edit(self, db: StoreConnection, change: Callable[[Record, float], Edit]) -> bool:
        async with db.transaction():
            found = await records.lock(db, [self.id], db.dialect.lock, "j.state <> 'running'")
            if not found or ((self._sent or self._queue) and not await self._is_live(db)):
                return False
            await self._source.edit(db, [changed := change(found[0], await records.now(db))])
        if self._sent and changed.payload:
            self._sent.payload = ""
        return True

    def _result_of(self, record: Record) -> R_co:
        job: Job[Any] = Job(record, self._client.codebook)
        if record.state != "completed":
            raise (JobCancelled if record.state == "cancelled" else JobFailed)(job)
        return self._shape.decode(job._stored_json("result", record.result or "null"))  # type: ignore[no-any-return]


def handles(
    client: Client, calls: list[Call[R_co]], jobs: list[NewJob], ids: list[int], connection: object
) -> list[Handle[R_co]]:
    """Call `Handle.of` for each job, with a fast path for the usual case."""
    each = zip(calls, jobs, ids, strict=True)
    plain = not (client.is_callers(connection) or client.sources.external)
    if plain and Existing not in set(map(type, ids)):
        return [Handle(client, id, call._result) for call, _, id in each]
    return [Handle.of(client, id, call._result, job, connection) for call, job, id in each]
