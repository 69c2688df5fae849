"""The durable calls that wait: sleeps, signals and joins. Each returns its last record."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from skiplock.client import notifications
from skiplock.client.signal import Signal
from skiplock.client.waiters import Awaited
from skiplock.db.connection import StoreConnection
from skiplock.model.durable.records import (
    FAILURE,
    JOIN,
    PUT_BACK,
    RESULT,
    WAIT,
    CallFailure,
    DurableRecord,
)
from skiplock.model.durable.waits import Wait, signal_address, signal_digest, workflow_address
from skiplock.model.workflows.builder import Composition
from skiplock.store import records
from skiplock.store.durable import joins, signals
from skiplock.store.durable import records as job_records
from skiplock.store.source import STORE
from skiplock.store.workflows import read
from skiplock.worker.durable.abandoning import AbandonedCalls
from skiplock.worker.durable.branches import Branches
from skiplock.worker.durable.journal import DurableCall, Journal
from skiplock.worker.durable.services import DurableServices


class WaitingCall:
    def __init__(
        self, services: DurableServices, journal: Journal, branches: Branches, call: DurableCall
    ) -> None:
        self._client, self._journal, self._branches, self._call = (
            services.client,
            journal,
            branches,
            call,
        )
        self._generation = f"/{journal.replay.generation(call.id)}"

    def recorded_failure(self) -> DurableRecord | None:
        return self._journal.replay.get(FAILURE, self._call.id + self._generation)

    async def _deadline(self, seconds: float | None, at: float | None = None) -> float | None:
        """The recorded end of the wait. The first run records it."""
        journal = self._journal
        if start := journal.replay.get(WAIT, self._call.id + self._generation):
            return float(start.value) if start.value else None
        if seconds is not None:
            self._branches.set_clock(now := await journal.run(records.now))
            at = now + seconds
        journal.add(
            journal.record(WAIT, self._call, self._generation, (at and repr(at)) or None), soon=True
        )
        return at

    async def sleep(self, seconds: float | None, at: float | None) -> DurableRecord:
        due_at = await self._deadline(seconds, at) or 0
        while due_at > self._branches.now():
            await self._branches.wait(Wait("sleep", "sleep", due_at))
        if self._branches.has_spawned:
            await self._branches.let_receivers_look()
        # Recorded, so that in a replay a sleep cannot end before a call that it had lost a race to.
        await self._journal.store(end := self._journal.record(RESULT, self._call))
        return end

    async def receive(
        self, signal: Signal[Any], key: str, timeout: float | None, abandoned: AbandonedCalls
    ) -> DurableRecord:
        journal, call, digest = self._journal, self._call, signal_digest(signal.name, key)
        due_at, address = await self._deadline(timeout), signal_address(digest)

        async def take(db: StoreConnection) -> DurableRecord | None:
            if call in abandoned or self._branches.is_closed:
                return None
            # An earlier `receive` may have taken a value just before it was cancelled.
            earlier = [journal.name(RESULT, id) for id in abandoned.just_before(call)]
            if taken := earlier and await job_records.named(db, journal.job, earlier):
                return journal.record(RESULT, call, "", taken.value)
            # The time is read first, so that a signal which is sent in time is not missed.
            is_over = due_at is not None and await records.now(db) >= due_at
            if (value := await signals.take(db, digest, due_at)) is not None:
                return journal.record(RESULT, call, "", journal.conceal(value))
            return (
                self._failure(CallFailure(f"no {call.titles[0]} was sent in time"))
                if is_over
                else None
            )

        wait = Wait("signal", call.titles[0], due_at, address, call.arguments, call.secret)
        return await self._until(take, wait, Awaited("Signal", address, STORE, signals.absent))

    async def put_back(self, signal: Signal[Any], key: str, cancelled: Sequence[str]) -> None:
        """If one of these cancelled calls had taken a value, store it again for other jobs."""
        journal, notification = self._journal, self._client.notification("")

        async def send(db: StoreConnection) -> DurableRecord | None:
            names = [journal.name(RESULT, id) for id in cancelled]
            if not (taken := await job_records.named(db, journal.job, names)):
                return None
            digest = signal_digest(signal.name, key)
            await signals.send(db, digest, taken.value or "null", signal._lifetime, notification)
            return journal.record(PUT_BACK, self._call)

        await journal.once([journal.name(PUT_BACK, self._call.id)], send)

    async def join(self, composition: Composition) -> DurableRecord:
        journal, call = self._journal, self._call
        start = journal.replay.get(JOIN, call.id) or await self._start_join(composition)
        workflow = int(start.value or 0)
        wait = Wait("join", call.titles[0], None, workflow_address(workflow))
        awaited = Awaited("Workflow", workflow, STORE, read.running_among)
        if (ended_at := journal.replay.ended_at_claim) >= start.claim:
            while not await self._restart_join(workflow, f"/{ended_at}"):
                await self._branches.wait(wait, awaited)

        async def collect(db: StoreConnection) -> DurableRecord | None:
            if isinstance(found := await joins.outcome(db, workflow), CallFailure):
                return self._failure(replace(found, reason=f"{call.titles[0]}: {found.reason}"))
            return None if found is None else journal.record(RESULT, call, "", found)

        return await self._until(collect, wait, awaited)

    async def _start_join(self, composition: Composition) -> DurableRecord:
        journal, client = self._journal, self._client
        name = f"join of job {journal.job.id}"
        build = partial(client.pipeline.graph, name=name, retention=None, failed_retention=None)
        in_loop = asyncio._get_running_loop()
        graph = await client.as_caller(build, composition) if in_loop else build(composition)
        for step in graph.steps:
            step.job = replace(step.job, payload=journal.conceal(step.job.payload))
        subject = notifications.subject([step.job for step in graph.steps if not step.parents])

        async def enqueue(db: StoreConnection) -> DurableRecord:
            workflow = await joins.start(db, graph, client.notification(subject))
            return journal.record(JOIN, self._call, "", str(workflow))

        start = await journal.once([journal.name(JOIN, self._call.id)], enqueue)
        assert start
        if subject is not None:
            client.wake_here(subject)
        return start

    async def _restart_join(self, workflow: int, suffix: str) -> bool:
        journal, id = self._journal, self._call.id + suffix

        async def retry(db: StoreConnection) -> DurableRecord | None:
            is_restarted = await joins.restart(db, journal.job.id, workflow)
            return journal.record(WAIT, self._call, suffix) if is_restarted else None

        if journal.replay.get(WAIT, id):
            return True
        restarted = await journal.once([journal.name(WAIT, id)], retry)
        self._client.wake_here("")
        return bool(restarted)

    def _failure(self, failure: CallFailure) -> DurableRecord:
        return self._journal.failure(self._call, self._generation, failure)

    async def _until(
        self,
        make: Callable[[StoreConnection], Awaitable[DurableRecord | None]],
        wait: Wait,
        awaited: Awaited,
    ) -> DurableRecord:
        name, id = self._journal.name, self._call.id
        names = name(RESULT, id), name(FAILURE, id + self._generation)
        while True:
            self._branches.looking += 1
            try:
                if end := await self._journal.once(names, make):
                    return end
            finally:
                self._branches.looking -= 1
            await self._branches.wait(wait, awaited)
