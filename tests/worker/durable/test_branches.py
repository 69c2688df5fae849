"""An async function's branches take the same path in every run."""

import asyncio
import random
import threading
from contextlib import suppress
from itertools import count

import pytest

from skiplock import Fail, Retry, Snooze, Transaction, current_job
from skiplock.worker.durable import abandoning, waiting_calls
from skiplock.worker.execution.transactions import Transactions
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


def test_an_interrupted_step_does_not_take_the_result_of_an_identical_one(jobs):
    keys, recorded = [], threading.Event()

    @jobs.task
    async def new_account() -> str:
        keys.append(key := current_job().idempotency_key)
        if len(keys) == 1:
            await asyncio.sleep(60)
        return key

    @jobs.task(durable=True)
    async def function() -> list[str]:
        async def side():
            account = await new_account.astep()
            recorded.set()
            return account

        return await asyncio.gather(side(), side())

    handle = function.enqueue()
    with jobs.worker(grace=0):
        assert recorded.wait(30)
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == keys[:2]
    assert keys[2:] == keys[:1]


def test_identical_calls_that_begin_in_another_order_keep_their_branches(work, run_twice):
    async def after_a_step():
        await work.astep("slow", 0.2)
        return await work.astep("token", 0.2)

    async def after_a_pause():
        await asyncio.sleep(0.05)
        return await work.astep("token", 0.2)

    first, second = run_twice(lambda: asyncio.gather(after_a_step(), after_a_pause()))
    assert first == second == [3, 2]


def test_a_step_that_has_committed_is_not_reported_as_timed_out(jobs, sql, run_twice, monkeypatch):
    sql("CREATE TABLE ledger (entry INT)")
    timeouts = []

    @jobs.task
    async def pay(entry: int, db=Transaction()) -> None:
        await db.execute(f"INSERT INTO ledger VALUES ({entry})")

    @jobs.task
    async def report() -> str:
        return "late"

    async def expire_just_after(self, *arguments):
        await call(self, *arguments)
        timeouts[-1].reschedule(0)
        await asyncio.sleep(30)

    async def body():
        async with asyncio.timeout(60) as alone:
            timeouts.append(alone)
            await pay.astep(1)
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5) as of_two:
                timeouts.append(of_two)
                await pay.astep(2)
                await pay.astep(3)
                return "in time"
        return await report.astep()

    call = Transactions.call
    monkeypatch.setattr(Transactions, "call", expire_just_after)
    assert run_twice(body) == ["late", "late"]
    assert sql("SELECT entry FROM ledger") == [(1,), (2,)]


def test_a_step_that_was_in_time_does_not_time_out_while_it_waits_for_its_turn(work, run_twice):
    async def within(seconds, *arguments):
        with suppress(TimeoutError):
            return await asyncio.wait_for(work.astep(*arguments), seconds)

    async def stuck():
        return await within(1.2, "stuck", 30), await work.astep("fallback")

    async def steady():
        return [await within(1, label, 0.7) for label in "ab"]

    first, second = run_twice(lambda: asyncio.gather(stuck(), steady()))
    assert first == second


def test_a_timeout_around_two_steps_is_waited_for_in_a_replay(work, run_twice, monkeypatch):
    monkeypatch.setattr(abandoning, "PARK_AFTER", 0)

    async def body():
        with suppress(TimeoutError):
            async with asyncio.timeout(0.6):
                await work.astep("a", 0.4)
                await work.astep("b", 30)
        return await work.astep("fallback")

    first, second = run_twice(body)
    assert first == second


def test_a_step_that_was_cancelled_just_before_a_wait_does_not_start_again(jobs, work, ran, drain):
    go = jobs.signal("go")

    @jobs.task
    async def closes_slowly() -> None:
        ran.append("loser")
        try:
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.05)

    @jobs.task(durable=True)
    async def function() -> None:
        loser = asyncio.create_task(closes_slowly.astep())
        await work.astep("winner", 0.05)
        loser.cancel()
        await go.areceive(1)

    handle = function.enqueue()
    assert drain() == {"parked": 1}
    go.send(1, None)
    drain()
    assert (handle.get().state, sorted(ran)) == ("completed", ["loser", "winner"])


def test_a_signal_that_was_sent_in_time_wins_its_race_with_an_overdue_sleep(jobs, drain):
    approved = jobs.signal("approved", str)

    @jobs.task(durable=True)
    async def function(key: int) -> str:
        sleep = asyncio.create_task(current_job().asleep(3600))
        receive = asyncio.create_task(approved.areceive(key))
        done, _ = await asyncio.wait([sleep, receive], return_when=asyncio.FIRST_COMPLETED)
        return receive.result() if receive in done else "late"

    handles = jobs.enqueue_many(map(function.prepare, range(8)))
    drain(concurrency=8)
    for key in range(8):
        approved.send(key, "yes")
    jobs._database.dialect.set_ahead(7200)
    drain()
    assert [each.result(0) for each in handles] == ["yes"] * 8


def test_a_signal_that_a_cancelled_receive_had_taken_goes_to_another_job(jobs, drain, monkeypatch):
    approved, until_ended = jobs.signal("approved", int), waiting_calls.WaitingCall._until

    @jobs.task(durable=True)
    async def gives_up() -> None:
        has_taken = asyncio.Event()

        async def cancel_after_the_commit(self, *arguments):
            await until_ended(self, *arguments)
            has_taken.set()
            await asyncio.sleep(30)

        monkeypatch.setattr(waiting_calls.WaitingCall, "_until", cancel_after_the_commit)
        receive = asyncio.create_task(approved.areceive("key"))
        await has_taken.wait()
        receive.cancel()
        monkeypatch.undo()

    @jobs.task(durable=True)
    def receives() -> int:
        return approved.receive("key", timeout=0)

    approved.send("key", 7)
    handles = [gives_up.enqueue(), receives.enqueue(), receives.enqueue()]
    drain()
    assert (handles[1].result(0), handles[2].get().state) == (7, "failed")


@pytest.mark.parametrize("shape", ["sequence", "group", "semaphore"])
def test_what_followed_a_failure_is_no_divergence_after_a_retry(jobs, work, ran, drain, shape):
    @jobs.task
    async def fragile() -> None:
        if "mended" not in ran:
            raise Fail("down")

    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fragile.astep())
            tasks.create_task(work.astep("slow", 0.3))

    async def semaphore():
        one_at_a_time = asyncio.Semaphore(1)

        async def branch(label):
            async with one_at_a_time:
                await (fragile.astep() if label == "first" else asyncio.sleep(0))
                await work.astep(label)

        error, _ = await asyncio.gather(branch("first"), branch("second"), return_exceptions=True)
        if error:
            raise error

    @jobs.task(durable=True, retry=Retry(attempts=1))
    async def function() -> None:
        try:
            await {"sequence": fragile.astep, "group": group, "semaphore": semaphore}[shape]()
        except Exception:
            await work.astep("report the failure")
            raise
        await work.astep("report the success")

    handle = function.enqueue()
    drain()
    ran.append("mended")
    assert jobs.where(state="failed").retry() == 1
    drain()
    assert (handle.get().state, ran[-1], ran.count("second") <= 1) == (
        "completed",
        "report the success",
        True,
    )
