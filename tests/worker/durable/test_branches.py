"""An async function's branches take the same path in every run."""

import asyncio
import random
from itertools import count

import pytest

from skiplock import Retry, Snooze, current_job
from skiplock.worker.durable import abandoning, waiting_calls
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def work(jobs, ran):
    @jobs.task
    async def work(label: str, seconds: float = 0) -> int:
        ran.append(label)
        number = len(ran)
        await asyncio.sleep(seconds)
        return number

    return work


@pytest.fixture
def run_twice(jobs, drain):
    """Runs a durable function, replays it, and returns what each of the two runs gave."""

    def run(body):
        results = []

        @jobs.task(durable=True)
        async def function() -> None:
            results.append(await body())
            if len(results) == 1:
                raise Snooze(0)

        handle = function.enqueue()
        drain()
        assert (handle.get().state, handle.get().errors) == ("completed", [])
        return results

    return run


@pytest.mark.parametrize("seed", range(8))
def test_shared_state_and_races_come_out_the_same_in_a_replay(jobs, run_twice, seed):
    chance, numbers = random.Random(seed), count()

    @jobs.task
    async def token() -> int:
        await asyncio.sleep(chance.choice([0, 0, chance.random() / 100]))
        return next(numbers)

    async def body():
        items, seen, semaphore = iter(range(12)), [], asyncio.Semaphore(2)

        async def consume(name):
            for item in items:
                async with semaphore:
                    seen.append((name, item, current_job().uuid(), await token.astep()))

        async def race():
            pending = {asyncio.create_task(token.astep(), name=str(n)) for n in range(4)}
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                seen.append(sorted((task.get_name(), task.result()) for task in done))

        await asyncio.gather(race(), *map(consume, "abcd"))
        return seen

    first, second = run_twice(body)
    assert first == second
    assert next(numbers) == 16


def test_a_step_that_timed_out_does_not_run_in_a_replay(work, ran, run_twice):
    async def body():
        try:
            async with asyncio.timeout(0.2):
                return await work.astep("card", 30)
        except TimeoutError:
            return await work.astep("bank")

    assert run_twice(body) == [2, 2]
    assert ran == ["card", "bank"]


@pytest.mark.parametrize(("use", "steps"), [("recorded", []), ("new", ["card"])])
def test_a_call_that_is_no_longer_cancelled_diverges(
    jobs, work, ran, drain, monkeypatch, use, steps
):
    monkeypatch.setattr(abandoning, "PARK_AFTER", 0)

    @jobs.task(durable=True, retry=Retry(2, delay=0))
    async def function() -> None:
        is_first = current_job().attempt == 1
        try:
            async with asyncio.timeout(0.1 if is_first else None):
                await work.using(key="card").astep("card", 30 * is_first)
        except TimeoutError:
            await work.astep("bank")
        if is_first:
            raise OSError("crash")

    handle = function.enqueue()
    assert (drain()["diverged"], ran) == (1, ["card", "bank"])
    handle.resolve(use)
    drain()
    assert (handle.get().state, ran) == ("completed", ["card", "bank", *steps])


def test_steps_that_a_failure_cancelled_run_in_the_next_attempt(jobs, work, ran, drain):
    @jobs.task(durable=True, retry=Retry(2, delay=0))
    async def function() -> None:
        is_first = current_job().attempt == 1
        async with asyncio.TaskGroup() as group:
            group.create_task(work.using(key="slow").astep("slow", 30 * is_first))
            await work.astep("quick")
            if is_first:
                raise OSError("crash")

    handle = function.enqueue()
    drain()
    assert (handle.get().state, sorted(ran)) == ("completed", ["quick", "slow", "slow"])


def test_a_receive_that_lost_a_race_takes_no_later_signal(jobs, work, drain):
    approved = jobs.signal("approved", str)

    @jobs.task(durable=True)
    async def function() -> str:
        receiving = asyncio.create_task(approved.areceive(1))
        await current_job().asleep(0.05)
        receiving.cancel()
        await work.astep("remind")
        return await approved.areceive(1)

    handle = function.enqueue()
    drain()
    approved.send(1, "late")
    drain()
    assert handle.result(0) == "late"


def test_a_signal_that_a_cancelled_receive_had_taken_goes_to_the_next(jobs, run_twice, monkeypatch):
    approved, tasks = jobs.signal("approved", int), []
    until_ended = waiting_calls.WaitingCall._until

    async def cancel_after_the_commit(self, *arguments):
        end = await until_ended(self, *arguments)
        if asyncio.current_task() in tasks:
            await asyncio.sleep(30)
        return end

    async def body():
        tasks.append(asyncio.create_task(approved.areceive("key")))
        await current_job().asleep(0.3)
        tasks[-1].cancel()
        return [await approved.areceive("key"), await approved.areceive("key")]

    monkeypatch.setattr(waiting_calls.WaitingCall, "_until", cancel_after_the_commit)
    approved.send("key", 1)
    approved.send("key", 2)
    assert run_twice(body) == [[1, 2], [1, 2]]


def test_a_branch_that_awaits_something_else_keeps_the_job_from_parking(jobs, work, ran, drain):
    approved = jobs.signal("approved")

    async def ask():
        await asyncio.sleep(1.3)
        await work.astep("ask")

    @jobs.task(durable=True)
    async def function() -> None:
        await asyncio.gather(approved.areceive(1), ask())

    function.enqueue()
    assert (drain()["parked"], ran) == (1, ["ask"])


def test_a_stop_fails_no_step_that_was_waiting_for_a_thread(jobs, drain):
    paid = []

    @jobs.task(retry=Retry(1))
    def pay(n: int) -> None:
        paid.append(n)
        if len(paid) <= 32:
            until(current_job()._execution.parent.function.services.is_stopping)

    @jobs.task(durable=True)
    async def function() -> None:
        await asyncio.gather(*map(pay.astep, range(40)))

    handle = function.enqueue()
    with jobs.worker():
        until(lambda: len(paid) == 32)
    assert len(paid) == 32
    drain()
    assert (handle.get().state, sorted(paid)) == ("completed", list(range(40)))
