"""Sleeps, signals and joins, and parking a job while they last."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from skiplock import (
    Fail,
    InvalidPayload,
    JobFailed,
    Retry,
    SignalTimeout,
    StepFailed,
    current_job,
)
from skiplock.model.durable.waits import Wait, signal_address, signal_digest
from skiplock.store.durable import waits, waking
from tests.support.waiting import until

DAY = 86_400


@dataclass
class Approval:
    ok: bool


@pytest.fixture
def travel(jobs):
    return jobs._database.dialect.set_ahead


def test_a_parked_sleep_takes_no_attempt_keeps_its_key_and_cannot_be_swallowed(
    jobs, style, drain, travel
):
    ran = []

    @jobs.task
    def work(what: str) -> None:
        ran.append(what)

    @style.durable(unique=True, retry=Retry(1), expires=60)
    async def function() -> str:
        try:
            await style.sleep(timedelta(days=7))
        except BaseException:
            try:
                await style.step(work, "too early")
            except BaseException:
                return "swallowed"
        await style.step(work, "on time")
        return "slept"

    handle = function.enqueue()
    assert drain() == {"parked": 1}
    job = handle.get()
    assert (job.state, job.attempt, job.expires_at, ran) == ("scheduled", 1, None, [])
    assert 0 < (job.run_at - job.created_at).total_seconds() - 7 * DAY < 30
    assert not function.enqueue().created
    travel(3 * DAY)
    handle.update(delay=0)
    drain()
    assert handle.get().run_at == job.run_at
    travel(8 * DAY)
    drain()
    assert (handle.result(0), ran) == ("slept", ["on time"])


def test_a_short_sleep_stays_in_memory(jobs, style, drain):
    @style.durable
    async def function() -> float:
        began = current_job().now()
        await style.sleep(0.05)
        await style.sleep(datetime(2020, 1, 1, tzinfo=UTC))
        return (current_job().now() - began).total_seconds()

    handle = function.enqueue()
    assert drain() == {"completed": 1}
    assert handle.result(0) >= 0.05


def test_a_sleep_whose_length_changes_keeps_its_recorded_end(jobs, style, drain):
    lengths = [DAY, 2 * DAY]

    @style.durable
    async def function() -> None:
        await style.sleep(lengths.pop(0))

    handle = function.enqueue()
    drain()
    due = handle.get().run_at
    handle.update(delay=0)
    assert drain() == {"parked": 1}
    assert handle.get().run_at == due


def test_signals_sent_before_during_and_after_the_wait_come_once_and_in_order(jobs, style, drain):
    numbered = jobs.signal("numbered", int)

    @jobs.task
    def send_meanwhile() -> None:
        numbered.send("order", 2)

    @style.durable
    async def function() -> list[int]:
        await style.step(send_meanwhile)
        return [await style.receive(numbered, "order") for _ in range(4)]

    numbered.send("order", 1)
    numbered.send("another", 9)
    handle = function.enqueue()
    drain()
    assert handle.get().state == "blocked"
    assert jobs.queue("default").stats().oldest_wait == 0
    for number in (3, 4, 5):
        numbered.send("order", number)
        drain()
    assert handle.result(0) == [1, 2, 3, 4]


def test_a_signal_exists_only_if_its_transaction_commits(jobs, style, sql, kind):
    approved = jobs.signal("approved", Approval)

    @style.durable
    async def function(order: int) -> Approval:
        return await style.receive(approved, order)

    with jobs.worker(concurrency=1):
        handle, connection = function.enqueue(42), sql.connect()
        approved.send(42, Approval(False), connection=connection)
        connection.rollback()
        approved.send("42", Approval(True), connection=connection)
        if kind != "sqlite":  # The job parks while the signal is not yet visible.
            until(lambda: handle.get().state == "blocked")
        connection.commit()
        assert handle.result(10) == Approval(True)
    with pytest.raises(InvalidPayload, match="signal 'approved'"):
        approved.send(1, "yes")


def test_a_signal_that_was_checked_before_the_job_parked_still_wakes_it(jobs, style, drain, store):
    go = jobs.signal("go")

    @jobs.middleware
    def send_as_it_parks():
        try:
            yield
        except Exception:
            go.send(1, None)
            store(waking.check_signals)
            raise

    @style.durable
    async def function() -> None:
        await style.receive(go, 1)

    handle = function.enqueue()
    assert drain() == {"parked": 1, "completed": 1}
    assert handle.get().state == "completed"


def test_a_signal_that_comes_soon_is_received_without_parking(jobs, style):
    go, runs = jobs.signal("go"), []

    @style.durable
    async def function() -> None:
        runs.append(1)
        current_job().emit("waiting")
        await style.receive(go, 1)

    with jobs.worker():
        handle = function.enqueue()
        next(iter(handle.watch()))
        go.send(1, None)
        handle.result(10)
    assert runs == [1]


def test_a_timeout_is_recorded_and_a_late_signal_is_kept_for_the_next_wait(
    jobs, style, drain, travel, store
):
    approved = jobs.signal("approved", Approval)

    @style.durable(retry=Retry(2, delay=0))
    async def function() -> list[bool | None]:
        answers = []
        for timeout in (DAY, 0):
            try:
                answers.append((await style.receive(approved, 7, timeout=timeout)).ok)
            except SignalTimeout:
                answers.append(None)
        if current_job().attempt == 1:
            raise OSError("crash")
        return answers

    handle = function.enqueue()
    drain()
    address, due_at = (
        signal_address(signal_digest("approved", "7")),
        handle.get().run_at.timestamp(),
    )
    wanted = Wait(
        "signal", "signal approved", pytest.approx(due_at, abs=0.001), address, '{"key":"7"}'
    )
    assert store(waits.read, handle.id) == [wanted]
    travel(2 * DAY)
    approved.send(7, Approval(True))
    drain()
    assert handle.result(0) == [None, True]


def test_a_signal_expires_and_a_retry_after_a_timeout_waits_again(jobs, drain, travel, sql, table):
    go = jobs.signal("go", int, expires=60)

    @jobs.task(durable=True)
    def function() -> int:
        return go.receive(1, timeout=0)

    go.send(1, 1)
    travel(61)
    handle = function.enqueue()
    drain()
    assert str(handle.get().errors[-1]) == "SignalTimeout: no signal go was sent in time"
    assert sql(f"SELECT id FROM {table('job_signal')}") == []
    go.send(1, 2)
    jobs.where(ids=[handle.id]).retry()
    drain()
    assert handle.result(0) == 2


def test_each_signal_goes_to_one_of_several_jobs(jobs, drain):
    ticket = jobs.signal("ticket", int)

    @jobs.task(durable=True)
    def function() -> int:
        return ticket.receive("pool")

    handles = [function.enqueue() for _ in range(5)]
    drain()
    for number in range(5):
        ticket.send("pool", number)
    drain(concurrency=5)
    assert sorted(handle.result(0) for handle in handles) == list(range(5))


def test_a_join_enqueues_once_and_returns_typed_results_in_order(jobs, style, drain):
    ran = []

    @jobs.task
    def pack(n: int) -> Approval:
        ran.append(n)
        return Approval(n > 0)

    @jobs.task(durable=True)
    def nested() -> list[Approval]:
        return current_job().join([pack.prepare(5)])

    @style.durable(retry=Retry(2, delay=0))
    async def function() -> tuple[list[Approval], list[Approval], list[int]]:
        many = await style.join(pack.prepare(n) for n in range(3))
        assert many[0] == Approval(False)
        one = await style.join(nested.prepare())
        if current_job().attempt == 1:
            raise OSError("crash")
        return many, one, await style.join([])

    handle = function.enqueue()
    drain()
    assert handle.result(0) == ([Approval(n > 0) for n in range(3)], [Approval(True)], [])
    assert ran == [0, 1, 2, 5]


def test_a_failed_join_names_its_job_and_a_retry_runs_only_that_job_again(jobs, style, drain):
    ran, failures = [], []

    @jobs.task
    def pack(n: int) -> int:
        ran.append(n)
        if ran == [0, 1]:
            raise Fail("no box")
        return n

    @style.durable
    async def function() -> list[int]:
        try:
            return await style.join([pack.prepare(n) for n in range(3)])
        except StepFailed as failure:
            failures.append(failure)
            raise

    handle = function.enqueue()
    drain()
    [child] = jobs.where(task="pack", state="failed")
    with pytest.raises(
        JobFailed, match=rf"join pack: job {child.id} \(pack\) failed: Fail: no box"
    ):
        handle.result(0)
    assert (failures[0].job_id, failures[0].error) == (child.id, child.errors[-1])
    jobs.where(ids=[handle.id]).retry()
    drain()
    assert (handle.result(0), ran) == ([0, 1, 2], [0, 1, 2, 1])


def test_a_durable_function_can_be_a_step_of_a_workflow(jobs, drain):
    go = jobs.signal("go", int)

    @jobs.task
    def double(n: int) -> int:
        return 2 * n

    @jobs.task(durable=True)
    def function(n: int) -> int:
        return double.step(n) + go.receive(n) + current_job().join(double.prepare(100))

    workflow = jobs.enqueue_workflow(
        double.prepare(function.prepare(double.prepare(1).output).output)
    )
    drain()
    go.send(2, 10)
    drain()
    assert workflow.result(0) == 2 * (4 + 10 + 200)


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("combine", ["gather", "group"])
def test_a_job_parks_only_once_every_branch_waits(jobs, drain, travel, store, combine):
    go, ran = jobs.signal("go", str), []

    @jobs.task
    async def work(what: str) -> str:
        await asyncio.sleep(0.05)
        ran.append(what)
        return what

    async def signalled():
        return await work.astep(await go.areceive(1))

    async def sleepy():
        await work.astep("before")
        await current_job().asleep(DAY)
        return await work.astep("after")

    @jobs.task(durable=True)
    async def function() -> list[str]:
        if combine == "gather":
            return await asyncio.gather(signalled(), sleepy())
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(branch()) for branch in (signalled, sleepy)]
        return [task.result() for task in tasks]

    handle = function.enqueue()
    assert drain() == {"parked": 1}
    assert sorted(wait.kind for wait in store(waits.read, handle.id)) == ["signal", "sleep"]
    go.send(1, "signalled")
    travel(2 * DAY)
    drain()
    assert handle.result(0) == ["signalled", "after"]
    assert sorted(ran) == ["after", "before", "signalled"]
