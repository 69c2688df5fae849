"""Handlers that take a whole queue, and what a running job can see."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from functools import wraps

import pytest

from skiplock import Fail, Job, JobFailed, Retry, Snooze, UsageError, current_job

pytestmark = pytest.mark.pgmq

TWICE = Retry(2, delay=0)


@dataclass
class Order:
    total: Decimal


@pytest.fixture(params=["def", "async def"])
def styled(request):
    """Leaves a function as it is, or makes an async def of it."""

    def make_async(function):
        @wraps(function)
        async def wrapper(argument):
            await asyncio.sleep(0)
            return function(argument)

        return wrapper

    return make_async if request.param == "async def" else lambda function: function


@pytest.mark.own_tables
def test_a_handler_gets_every_job_of_its_queue_with_typed_data(jobs, make_app, styled):
    seen = {}

    @jobs.handler("shop/orders", retry=TWICE)
    @styled
    def receive(job: Job[Order]) -> Decimal:
        if job.attempt == 1:
            raise OSError("not yet")
        seen[job.id] = job
        return 2 * job.data.total

    sender = make_app()
    typed = sender.send("shop/orders", Order(Decimal("1.10")), priority=4, headers={"a": "b"})
    loose = sender.send("shop/orders", {"total": "3", "ignored": 1}, task="anything")
    elsewhere = sender.send("shop", Order(Decimal(1)))
    worker = jobs.worker(name="till")
    worker.run(until_idle=True)

    assert (typed.result(0), loose.result(0), elsewhere.get().state) == ("2.20", "6", "ready")
    job = seen[typed.id]
    assert (job.data, job.queue, job.task) == (Order(Decimal("1.10")), "shop/orders", None)
    assert (job.state, job.priority, job.headers) == ("running", 4, {"a": "b"})
    assert list(map(str, job.errors)) == ["OSError: not yet"]
    assert job.created_at <= job.run_at <= job.started_at
    assert (job.finished_at, job.cancelled, job.worker.name) == (None, False, "till")
    assert seen[loose.id].task == "anything"


@pytest.mark.pgmq("numbers")
def test_batches_are_full_and_in_order_and_a_last_few_do_not_wait(jobs, styled):
    batches = []

    @jobs.handler("numbers", batch_size=10)
    @styled
    def receive(batch: list[Job[int]]) -> None:
        batches.append([job.data for job in batch])

    handles = jobs.enqueue_many(jobs.prepare("numbers", n) for n in range(23))
    jobs.worker().run(until_idle=True)
    assert sorted(batches) == [list(range(10)), list(range(10, 20)), [20, 21, 22]]
    assert {each.get().state for each in handles} == {"completed"}


@pytest.mark.parametrize("then_raises", [False, True])
@pytest.mark.pgmq("mixed")
def test_single_jobs_of_a_batch_can_end_differently(jobs, then_raises):
    @jobs.handler("mixed", batch_size=10, retry=Retry(2, delay=3600))
    async def receive(batch: list[Job[str]]) -> None:
        job = {job.data: job for job in batch}
        job["retried"].fail(OSError("try again"))
        job["failed"].fail(Fail("never"))
        job["snoozed"].fail(Snooze(3600))
        job["succeeded"].succeed(Order(Decimal("1.5")))
        job["unstorable"].succeed(object())
        job["changed"].fail(Fail())
        job["changed"].succeed()
        if then_raises:
            raise ValueError("the rest")

    expected = {
        "retried": ("scheduled", ["OSError"], None),
        "failed": ("failed", ["Fail"], None),
        "snoozed": ("scheduled", [], None),
        "succeeded": ("completed", [], {"total": "1.5"}),
        "unstorable": ("failed", ["InvalidPayload"], None),
        "changed": ("completed", [], None),
        "unmarked": ("scheduled", ["ValueError"], None) if then_raises else ("completed", [], None),
    }
    handles = jobs.enqueue_many(jobs.prepare("mixed", name) for name in expected)
    jobs.worker().run(until_idle=True)
    ended = [each.get() for each in handles]
    assert {j.data: (j.state, [e.type for e in j.errors], j.result) for j in ended} == expected


@pytest.mark.pgmq("slow")
def test_a_batch_that_times_out_keeps_what_it_had_finished(jobs):
    @jobs.handler("slow", batch_size=10, timeout=0.05, on_timeout="fail")
    async def receive(batch: list[Job[int]]) -> None:
        batch[0].succeed("done")
        await asyncio.Event().wait()

    first, second = jobs.enqueue_many(jobs.prepare("slow", n) for n in range(2))
    jobs.worker().run(until_idle=True)
    assert first.result(0) == "done"
    with pytest.raises(JobFailed, match="JobTimeout"):
        second.result(0)


@pytest.mark.pgmq("doomed")
def test_jobs_of_a_batch_keep_their_own_options(jobs):
    @jobs.handler("doomed", batch_size=10, retry=TWICE)
    def receive(batch):
        raise ValueError

    options = [{}, {"retry": Retry(1)}, {"retry": Retry(4, delay=0)}, {}]
    handles = jobs.enqueue_many(jobs.prepare("doomed", None, **each) for each in options)
    jobs.worker().run(until_idle=True)
    assert [len(each.get().errors) for each in handles] == [2, 1, 4, 2]


@pytest.mark.own_tables
def test_an_undecodable_job_fails_without_reaching_the_handler(jobs, sql, table):
    calls = []

    @jobs.handler("mixed", batch_size=10)
    @jobs.handler("all-bad", batch_size=10)
    def receive(batch: list[Job[Order]]) -> None:
        calls.append([job.data.total for job in batch])

    @jobs.handler("single")
    def receive_one(job: Job[Order]) -> None:
        calls.append(job.data)

    good = [jobs.send("mixed", {"total": 1})]
    bad = [jobs.send(queue, {"total": []}) for queue in ("mixed", "all-bad", "single")]
    not_json = jobs.send("mixed", None)
    sql(f"UPDATE {table('job')} SET payload = '<order/>' WHERE id = {not_json.id}")
    good.append(jobs.send("mixed", {"total": 2}))
    jobs.worker().run(until_idle=True)

    assert calls == [[1, 2]]
    assert [each.get().state for each in good] == ["completed"] * 2
    for job in (each.get() for each in bad):
        assert (job.state, job.data, len(job.errors)) == ("failed", {"total": []}, 1)
        assert "`$.total`" in job.errors[0].message
    assert not_json.get().state == "failed"


@pytest.mark.pgmq("inbox")
def test_marking_a_job_wins_over_what_its_handler_does_next(jobs):
    @jobs.handler("inbox")
    def receive(job: Job[str]) -> str:
        if job.data == "fail":
            job.fail(Fail("marked"))
            return "returned"
        current_job().succeed("marked")
        raise ValueError

    failed, succeeded = jobs.send("inbox", "fail"), jobs.send("inbox", "succeed")
    jobs.worker().run(until_idle=True)
    assert succeeded.result(0) == "marked"
    with pytest.raises(JobFailed, match="Fail: marked"):
        failed.result(0)


@pytest.mark.pgmq("inbox")
def test_a_job_can_be_marked_only_while_its_handler_runs(jobs):
    escaped = []

    @jobs.handler("inbox", batch_size=2)
    def receive(batch):
        escaped.extend(batch)
        with pytest.raises(UsageError, match="takes an exception"):
            batch[0].fail("why")
        with pytest.raises(UsageError, match="A batch has no current job"):
            current_job()

    handle = jobs.send("inbox", None)
    with pytest.raises(UsageError, match="only for the handler that is running it"):
        handle.get().succeed()
    jobs.worker().run(until_idle=True)
    with pytest.raises(UsageError, match="too late"):
        escaped[0].fail(Fail())
    assert handle.result(0) is None


def test_current_job_is_each_job_s_own_also_in_what_it_starts(jobs):
    everyone = asyncio.Barrier(5)

    async def in_subtask():
        return current_job().id

    @jobs.task
    async def overlapping() -> set[int]:
        await everyone.wait()
        in_thread = await asyncio.to_thread(current_job)
        return {current_job().id, in_thread.id, await asyncio.create_task(in_subtask())}

    @jobs.task
    def plain() -> set[int]:
        return {current_job().id}

    handles = jobs.enqueue_many([overlapping.prepare(), plain.prepare()] * 5)
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in handles] == [{each.id} for each in handles]
    for outside in (current_job, plain):
        with pytest.raises(UsageError, match="outside a job"):
            outside()


@pytest.mark.pgmq("orders")
def test_current_job_has_the_same_data_as_the_job_that_the_handler_was_given(jobs):
    seen = []

    @jobs.handler("orders")
    def receive(job: Job[Order]) -> None:
        seen.extend([job.data, current_job().data])

    jobs.send("orders", Order(Decimal(1)))
    jobs.worker().run(until_idle=True)
    assert seen == [Order(Decimal(1))] * 2


@pytest.mark.pgmq("inbox")
def test_a_handler_can_stop_its_worker(jobs):
    @jobs.handler("inbox")
    async def receive(job: Job[None]) -> str:
        job.worker.stop()
        return "last"

    handle = jobs.send("inbox", None)
    jobs.worker().run()
    assert handle.result(0) == "last"


tenant = ContextVar("tenant", default="unset")


def test_jobs_inherit_the_worker_s_context_and_leak_nothing_into_it(jobs):
    def swap():
        before = tenant.get()
        tenant.set("leaked")
        return before

    async def aswap():
        return swap()

    plain, awaited = jobs.task(swap).prepare(), jobs.task(aswap).prepare()
    handles = jobs.enqueue_many([plain, plain, awaited, awaited] * 10)

    async def work():
        tenant.set("worker")
        await jobs.worker(concurrency=1).arun(until_idle=True)
        return tenant.get()

    assert asyncio.run(work()) == "worker"
    assert {each.result(0) for each in handles} == {"worker"}


@pytest.mark.own_tables
def test_a_handler_sees_the_start_time_that_is_stored(jobs):
    @jobs.task
    def started() -> float:
        return current_job().started_at.timestamp()

    handles = jobs.enqueue_many(started.prepare() for _ in range(50))
    with jobs.worker():
        seen = [handle.result(10) for handle in handles]
    assert seen == [handle.get().started_at.timestamp() for handle in handles]
