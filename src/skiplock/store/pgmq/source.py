"""One pgmq queue as a `Source`."""

from collections.abc import Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from skiplock.db.connection import Operation, StoreConnection
from skiplock.errors import InvalidOption, SchemaError, UsageError
from skiplock.model.options import Pgmq
from skiplock.model.outcome import Ending, Outcome, Success
from skiplock.model.record import ENDED, NewJob, Origin, Record
from skiplock.store import records
from skiplock.store.actions import cancel_one
from skiplock.store.edit import Edit
from skiplock.store.pgmq import chains, install, manage, messages, read, settle
from skiplock.store.pgmq.reader import PgmqReader
from skiplock.store.pgmq.send import send
from skiplock.store.pgmq.tables import PgmqTables, unviewed
from skiplock.store.queues import StoredSettings, TaskPolicies
from skiplock.store.reader import QueueReader
from skiplock.store.settle import Claims
from skiplock.store.source import HIDDEN_LEASES, STORE, Source

P = ParamSpec("P")
T = TypeVar("T")


_UNSUPPORTED = {
    "fetch": "has no fetch(): use pgmq's own client to read it.",
    "blocked_groups": "has no blocked_groups(): where(state='scheduled') finds the retries.",
    "graph": "takes only workflows that are one chain. "
    "Use a queue of Skiplock's own for a graph or a batch.",
}


class PgmqSource(Source):
    name: str

    def __init__(self, queue: str, options: Pgmq, siblings: Mapping[str, "PgmqSource"]) -> None:
        self.tables = PgmqTables(queue)
        self.name, self.place = queue, self.tables.name
        self.options = options
        self.channel = f"pgmq.q_{self.place}.INSERT" if options.notify else None
        self._siblings = siblings

    def reader(self, queue: str) -> QueueReader:
        return PgmqReader(self, queue)

    def check_options(self, owner: str, options: Mapping[str, Any]) -> None:
        for option in ("priority", "unique", "limiters", "durable"):
            if options.get(option):
                raise InvalidOption(
                    f"{owner}: {self.name!r} is a pgmq queue, which does not support {option}. "
                    "Remove the option, or use a queue of Skiplock's own."
                )
        for option in ("retention", "failed_retention"):
            if options.get(option, 0) != 0:
                raise InvalidOption(
                    f"{owner}: {self.name!r} is a pgmq queue, whose archive has one {option}. "
                    "Set it on the queue. Only 0, which deletes, can be set here."
                )
        if headers := options.get("headers"):
            messages.check_headers(self.name, headers)

    def check_payload(self, payload: str) -> None:
        messages.check_body(self.name, payload)

    def check_feature(self, feature: str) -> None:
        error = InvalidOption if feature == "graph" else UsageError
        raise error(f"{self.name!r} is a pgmq queue, which {_UNSUPPORTED[feature]}")

    async def exists(self, db: StoreConnection) -> bool:
        return await self.tables.exist(db)

    async def needs_install(self, db: StoreConnection, *, may_change: bool) -> bool:
        if not may_change:
            await self.tables.require(db)
        return may_change and await install.needed(db, self.tables, notify=self.options.notify)

    async def install(self, db: StoreConnection) -> None:
        await install.install(db, self.tables, notify=self.options.notify)

    async def renew(self, db: StoreConnection, held: Sequence[Record], lease: float) -> None:
        await read.renew(db, self.tables, held, lease, lease * HIDDEN_LEASES)

    async def forward(self, db: StoreConnection, steps: Sequence[tuple[Record, NewJob]]) -> None:
        await chains.forward(db, self.tables, steps)

    async def prune(self, db: StoreConnection, settings: StoredSettings) -> int:
        kept = map(settings.options().get, ("retention", "failed_retention"))
        return await manage.prune(db, self.tables, *kept)

    async def clear(self, db: StoreConnection) -> None:
        if await self.exists(db):
            for table in (self.tables.live, self.tables.archive):
                await db.execute(f"DELETE FROM {table}")

    def viewed(self, operation: Operation[P, T]) -> Operation[P, T]:
        async def in_view(db: StoreConnection, /, *args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return await operation(await self.tables.view(db), *args, **kwargs)
            except SchemaError as error:
                raise self.tables.explain(error) from error.__cause__

        return in_view

    async def put(
        self, db: StoreConnection, jobs: Sequence[NewJob], notification: str | None
    ) -> list[int]:
        try:
            return await send(db, self.tables, jobs, notification)
        except SchemaError as error:
            raise self.tables.explain(error) from error.__cause__

    async def settle(self, db: StoreConnection, outcomes: Sequence[Outcome]) -> Claims:
        try:
            if not any(getattr(each, "workflow", 0) for each in outcomes):
                return await settle.settle(db, self.tables, outcomes)
            steps = [each for each in outcomes if type(each) is Ending and each.step]
            others = [each for each in outcomes if not (type(each) is Ending and each.step)]
            written = await settle.settle(db, self.tables, others)
            async with db.transaction():
                return written | await self._finish(db, await chains.free(db, steps), skip=True)
        except SchemaError:
            return set()  # The queue was dropped, and its messages with it.

    async def standing(
        self, db: StoreConnection, ids: Sequence[int]
    ) -> dict[tuple[int, int], bool]:
        try:
            return await self.viewed(records.standing_claims)(db, ids)
        except SchemaError:
            return {}

    async def finish(self, db: StoreConnection, ended: Sequence[Success]) -> Claims:
        return await self._finish(db, [each for each in ended if type(each) is Ending], skip=False)

    async def _finish(self, db: StoreConnection, ended: Sequence[Ending], *, skip: bool) -> Claims:
        lock = db.dialect.skip_locked if skip else db.dialect.lock
        written = await settle.finish(db, self.tables, ended, lock)
        if steps := [each for each in ended if each.step and (each.id, each.claim) in written]:
            await chains.end_steps(db, steps)
        return written

    async def maintain_steps(self, db: StoreConnection, declared: TaskPolicies) -> set[str]:
        """Pass cancels on to messages, and end the steps whose messages ended without them.

        Return the queues that got work.
        """
        away = await chains.away(db, self.tables.queue)
        if not away:
            return set()
        try:
            ended = await self._ended_messages(await self.tables.view(db), away, declared)
        except SchemaError:  # The queue was dropped, and its messages with it.
            ended = [(step, None) for step, _ in away]
        endings = []
        for step, last in ended:
            ending = Ending(step.id, step.claim, None, "cancelled", workflow=step.workflow)
            if last:
                ending.state, ending.result = last.state, last.result  # type: ignore[assignment]
                ending.errors = last.errors if last.state == "failed" else None
            endings.append(ending)
        await STORE.settle(db, endings)
        return {queue for each in endings for queue in each.woke or ()}

    async def _ended_messages(
        self, view: StoreConnection, away: Sequence[tuple[Record, int]], declared: TaskPolicies
    ) -> list[tuple[Record, Record | None]]:
        """The steps whose messages are no longer live, each with its message if that is kept."""

        def by_step(messages: Sequence[Record]) -> dict[object, Record]:
            # Not by id, since a queue that was created again gives the same id to another message.
            return {Origin.load(each.origin).step: each for each in messages}

        live = by_step(await records.lock(view, [message for _, message in away], ""))
        for step, message in away:
            if step.cancelling and (step.id, step.claim) in live:
                await cancel_one(view, self, message, declared)
        rest = [(step, id) for step, id in away if (step.id, step.claim) not in live]
        found = by_step(await records.get_many(view, [id for _, id in rest]))
        pairs = [(step, found.get((step.id, step.claim))) for step, _ in rest]
        return [(step, last) for step, last in pairs if last is None or last.state in ENDED]

    async def guard(self, db: StoreConnection, held: Sequence[Record]) -> None:
        # Under a snapshot, a message cannot be deleted if a heartbeat has written it since. While
        # the message is locked, heartbeats and readers skip it. SHOW takes no snapshot.
        [(level,)] = await db.execute(db.dialect.isolation)
        if level not in ("read committed", "read uncommitted"):
            ours, params = self.tables.still_held(db.dialect, held, db.dialect.lock)
            await db.execute(f"SELECT 1 {ours}", params)

    async def edit(self, db: StoreConnection, edits: Sequence[Edit]) -> None:
        await manage.edit(db, self.tables, edits)

    async def cancel(
        self, db: StoreConnection, found: Sequence[Record], declared: TaskPolicies
    ) -> None:
        await manage.cancel(db, self.tables, found, declared)

    async def delete(self, db: StoreConnection, found: Sequence[Record]) -> None:
        await manage.delete(db, self.tables, found)

    async def retry(self, db: StoreConnection, found: Sequence[Record]) -> None:
        steps = await chains.ended_steps(unviewed(db), found)
        await manage.retry(db, self.tables, [each for each in found if each.id not in steps])
        # A step's workflow sends a new message for it.
        await manage.delete(db, self.tables, [each for each in found if each.id in steps])
        await STORE.retry(unviewed(db), list(steps.values()))

    async def outdated(self, db: StoreConnection, found: Sequence[Record]) -> set[int]:
        of_steps = {each.id for each in found if Origin.load(each.origin).step}
        return of_steps - (await chains.ended_steps(unviewed(db), found)).keys()

    async def redrive(self, db: StoreConnection, letters: Sequence[Record], to: str | None) -> None:
        known = {name: each.tables for name, each in self._siblings.items()}
        await manage.redrive(db, self.tables, letters, to, known)
