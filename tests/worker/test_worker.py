"""One worker in the test's own process."""

import asyncio
import functools
import gc
import logging
import signal
import threading
import tracemalloc
from collections import Counter

import pytest

from skiplock import InvalidOption, JobFailed, JobNotFound, Retry, Skiplock, UsageError, current_job
from skiplock.errors import DatabaseUnavailable
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq


def test_an_async_worker_runs_handlers_on_the_callers_loop(jobs):
    @jobs.task
    async def which_loop() -> int:
        return id(asyncio.get_running_loop())

    async def main():
        async with jobs.worker():
            handle = await which_loop.aenqueue()
            assert await handle.aresult(20) == id(asyncio.get_running_loop())

    asyncio.run(main())


def test_a_worker_leaves_no_thread_row_or_signal_handler_behind(jobs, sql, table):
    before = set(threading.enumerate())
    seen = []

    @jobs.task
    def look() -> None:
        seen.append(signal.getsignal(signal.SIGTERM))

    look.enqueue()
    jobs.worker().run(until_idle=True)
    assert seen == [signal.SIG_DFL]
    assert sql(f"SELECT id FROM {table('worker')}") == []
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.pgmq("queue0", "queue1", "queue2")
def test_until_idle_runs_what_jobs_enqueue_and_leaves_what_is_due_later(jobs):
    ran = []

    @jobs.task
    def step(n: int) -> None:
        ran.append(n)
        if n < 3:
            step.using(queue=f"queue{n}").enqueue(n + 1)

    step.enqueue(0)
    later = step.using(delay=3600).enqueue(9)
    jobs.worker().run(until_idle=True)
    assert ran == [0, 1, 2, 3]
    assert later.get().state == "scheduled"


@pytest.mark.pgmq(*"abcde")
def test_a_worker_with_named_queues_leaves_the_others(jobs):
    @jobs.task
    async def noop() -> None: ...

    handles = {queue: noop.using(queue=queue).enqueue() for queue in "abcde"}
    jobs.worker(queues=["b", "d"]).run(until_idle=True)
    states = {queue: handle.get().state for queue, handle in handles.items()}
    assert states == dict.fromkeys("ace", "ready") | dict.fromkeys("bd", "completed")


def test_async_and_plain_handlers_together_fill_the_slots_and_no_more(jobs):
    lock, counts, full = threading.Lock(), Counter(), threading.Event()

    def step(by):
        with lock:
            counts["now"] += by
            counts["most"] = max(counts["most"], counts["now"])
            if counts["now"] == 5:
                full.set()

    @jobs.task
    def plain() -> None:
        step(1)
        full.wait(20)
        step(-1)

    @jobs.task
    async def awaited() -> None:
        step(1)
        await asyncio.sleep(0.001)
        step(-1)

    jobs.enqueue_many(task.prepare() for _ in range(500) for task in (plain, awaited, awaited))
    worker = jobs.worker(concurrency=5)
    worker.run(until_idle=True)
    assert (counts["most"], worker.counts["completed"]) == (5, 1500)


@pytest.mark.slow
@pytest.mark.pgmq("a", "b")
def test_a_backlog_in_one_queue_does_not_hold_up_another(jobs):
    order = []

    @jobs.task
    async def mark(queue: str) -> None:
        order.append(queue)

    jobs.enqueue_many(mark.using(queue="a").prepare("a") for _ in range(20_000))
    jobs.enqueue_many(mark.using(queue="b").prepare("b") for _ in range(10))
    jobs.worker().run(until_idle=True)
    assert order[:200].count("b") == 10


@pytest.mark.pgmq("slow", "quick")
def test_slow_jobs_leave_a_quick_queue_its_share_of_the_slots(jobs):
    release, slow_started = threading.Event(), []

    @jobs.task(queue="slow")
    def slow() -> None:
        slow_started.append(1)
        release.wait(60)

    @jobs.task(queue="quick")
    def quick() -> None: ...

    jobs.enqueue_many(slow.prepare() for _ in range(100))
    handles = jobs.enqueue_many(quick.prepare() for _ in range(3_000))
    with jobs.worker(concurrency=8):
        handles[-1].result(30)
        # Once the quick queue is empty, the slow one may have every slot.
        until(lambda: len(slow_started) == 8)
        release.set()


@pytest.mark.slow
@pytest.mark.own_tables
def test_an_urgent_job_passes_a_backlog_that_is_being_drained(jobs):
    order = []

    @jobs.task
    def work(n: int) -> None:
        order.append(n)
        if n == 20:
            work.using(priority=1).enqueue(-1)
        threading.Event().wait(0.005)

    jobs.enqueue_many(work.prepare(n) for n in range(200))
    jobs.worker(concurrency=1).run(until_idle=True)
    assert order.index(-1) < 100


def test_slow_jobs_are_spread_over_workers(jobs):
    together = threading.Barrier(3, timeout=20)

    @jobs.task(retry=Retry(attempts=1))
    def meet() -> str:
        together.wait()
        return current_job().worker.name

    handles = jobs.enqueue_many(meet.prepare() for _ in range(3))
    first, second, third = (jobs.worker(concurrency=1, name=name) for name in "abc")
    with first, second, third:
        assert {handle.result(30) for handle in handles} == set("abc")


def test_one_long_job_does_not_delay_short_ones(jobs):
    release = threading.Event()

    @jobs.task
    def work(long: bool) -> None:
        if long:
            release.wait(60)

    long, *short = jobs.enqueue_many(work.prepare(n == 0) for n in range(101))
    with jobs.worker(concurrency=4):
        for handle in short:
            handle.result(20)
        assert long.get().state == "running"
        release.set()


@pytest.mark.slow
def test_slow_jobs_claimed_after_quick_ones_are_handed_back(jobs):
    release, holders = threading.Event(), []

    @jobs.task
    async def instant() -> None: ...

    @jobs.task
    def slow() -> None:
        holders.append(current_job().worker.name)
        release.wait(60)

    jobs.enqueue_many(instant.prepare() for _ in range(10_000))
    handles = jobs.enqueue_many(slow.prepare() for _ in range(40))
    with jobs.worker(concurrency=4, name="first") as first:
        until(lambda: len(holders) == 4)
        with jobs.worker(concurrency=36, name="second"):
            until(lambda: len(holders) == 40)
            release.set()
    assert first.counts["handed back"] > 0
    assert Counter(holders) == {"first": 4, "second": 36}
    assert {handle.get().attempt for handle in handles} == {1}


def test_a_handler_can_stop_its_worker(jobs):
    @jobs.task
    async def halt() -> None:
        current_job().worker.stop()

    handle = halt.enqueue()
    jobs.worker().run()
    assert handle.get().state == "completed"


def test_cancelling_arun_lets_running_jobs_end(jobs):
    async def main():
        started, release = asyncio.Event(), asyncio.Event()

        @jobs.task
        async def work() -> str:
            started.set()
            await release.wait()
            return "whole"

        handle = await work.aenqueue()
        running = asyncio.create_task(jobs.worker().arun())
        await started.wait()
        running.cancel()
        asyncio.get_running_loop().call_later(0.2, release.set)
        with pytest.raises(asyncio.CancelledError):
            await running
        assert await handle.aresult(0) == "whole"

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.only("postgresql", "mysql")
def test_a_busy_worker_opens_at_most_five_connections(jobs, kind, sql):
    @jobs.task
    async def noop() -> None: ...

    count = {
        "postgresql": "SELECT COUNT(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND application_name = 'skiplock'",
        "mysql": "SELECT COUNT(*) - 1 FROM information_schema.processlist WHERE db = DATABASE()",
    }[kind]
    jobs.enqueue_many(noop.prepare() for _ in range(20_000))
    with jobs.worker() as worker:
        jobs.close()
        until(lambda: worker.counts["completed"] == 20_000)
        until(lambda: 3 <= sql(count)[0][0] <= 5)
    until(lambda: sql(count) == [(0,)])


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_memory_levels_off_when_jobs_fail_with_large_locals(jobs, caplog):
    caplog.set_level(logging.CRITICAL, "skiplock")

    def work(n):
        ballast = bytearray(1_000_000)
        if n % 2:
            raise ValueError(len(ballast))

    @jobs.task(retry=Retry(attempts=2, delay=0))
    async def awaited(n: int) -> None:
        work(n)

    plain = jobs.task(work, retry=Retry(attempts=2, delay=0))

    def use_after_a_round(worker, total):
        jobs.enqueue_many(task.prepare(n) for n in range(400) for task in (awaited, plain))
        until(lambda: worker.counts["completed"] + worker.counts["failed"] == total, 60)
        return tracemalloc.get_traced_memory()[0]

    # With the collector off, a reference cycle through a traceback shows as growth.
    gc.disable()
    tracemalloc.start()
    try:
        with jobs.worker(poll_interval=0.01) as worker:
            first = use_after_a_round(worker, 800)
            use_after_a_round(worker, 1600)
            assert use_after_a_round(worker, 2400) - first < 1_000_000
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.slow
def test_large_payloads_are_not_claimed_by_the_thousand(jobs, sql, table):
    release = threading.Event()
    started = []

    @jobs.task
    def work(text: str) -> None:
        if text:
            started.append(1)
            release.wait(60)

    jobs.enqueue_many(work.prepare("x" * 1_000_000 * (n >= 5_000)) for n in range(5_060))
    with jobs.worker(concurrency=2):
        until(lambda: started)
        [(claimed,)] = sql(
            f"SELECT COUNT(*) FROM {table('job')} WHERE claim > 0 AND LENGTH(payload) > 1000"
        )
        release.set()
    assert 1 <= claimed <= 22


def test_mistakes_in_running_a_worker_are_named(tmp_path):
    jobs = Skiplock(f"postgresql://app:hunter2@127.0.0.1:{free_port()}/shop")
    with pytest.raises(UsageError, match="no tasks and no handlers"):
        jobs.worker().run()
    jobs.task(lambda: None, name="noop")
    with pytest.raises(InvalidOption, match="Did you mean 'concurrency'"):
        jobs.worker(concurency=5)
    with pytest.raises(InvalidOption, match="queues must be a list"):
        jobs.worker(queues="email")
    with pytest.raises(InvalidOption, match="lease must be from 1"):
        jobs.worker(lease=0.1)
    worker = jobs.worker()
    with pytest.raises(DatabaseUnavailable, match=r"app:\*\*\*@127.0.0.1"), worker:
        pass
    with pytest.raises(UsageError, match="only once"):
        worker.run()

    async def block_the_loop():
        jobs.worker().run()

    with pytest.raises(UsageError, match="arun"):
        asyncio.run(block_the_loop())


@pytest.mark.own_tables
def test_a_strangers_job_does_not_hide_ours_in_an_undeclared_queue(jobs):
    @jobs.task
    def ours() -> None: ...

    handles = [jobs.send("q", {}, task=task) for task in ("typo", "ours")]
    handles.append(jobs.send("another/service", {}, task="theirs"))
    jobs.worker().run(until_idle=True)
    assert [each.get().state for each in handles] == ["blocked", "completed", "ready"]


@pytest.mark.only("sqlite")
def test_a_misspelt_queue_gets_a_warning(jobs, caplog):
    jobs.task(lambda: None, name="noop")
    jobs.worker(queues=["defualt"]).run(until_idle=True)
    assert "Did you mean 'default'?" in caplog.text


@pytest.mark.only("sqlite")
def test_a_plain_wrapper_must_run_the_async_def_that_it_wraps(jobs):
    async def double(n: int) -> int:
        return 2 * n

    runs = jobs.task(functools.wraps(double)(lambda n: asyncio.run(double(n))), name="runs")
    passes_on = jobs.task(functools.wraps(double)(lambda n: double(n)), name="passes_on")
    ran, not_run = runs.enqueue(21), passes_on.enqueue(21)
    jobs.worker().run(until_idle=True)
    assert ran.result(0) == 42
    with pytest.raises(JobFailed, match="returned a coroutine, which nothing ran"):
        not_run.result(0)


@pytest.mark.pgmq("q")
def test_the_handle_of_a_rolled_back_job_never_reaches_another(jobs, sql):
    connection = sql.connect()
    gone = jobs.send("q", "gone", connection=connection)
    connection.rollback()
    kept = jobs.send("q", "kept")
    for look in (gone.get, gone.result):
        with pytest.raises(JobNotFound):
            look()
    assert (gone.cancel(), kept.get().state) == (False, "ready")
