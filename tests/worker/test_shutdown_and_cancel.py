"""Shutdown, cancel and pause."""

import asyncio
import threading
import time

import pytest

from skiplock import JobCancelled, JobFailed, Retry, Transaction, current_job
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq


@pytest.mark.slow
@pytest.mark.pgmq(*(f"queue{n}" for n in range(10)))
def test_sigterm_drains_what_ends_in_time_and_hands_back_the_rest(fleet):
    short, long = [], []
    for n in range(10):
        short.append(fleet.send("gated", n, f"queue{n}", gate="short"))
        long.append(fleet.send("gated_thread" if n % 2 else "gated", 100 + n, f"queue{n}"))
    once = fleet.send("gated", 200, options={"retry": Retry(attempts=1)})
    worker = fleet.worker("--grace=3")
    fleet.wait_for(21)

    worker.terminate()
    until(lambda: "Stopping" in worker.log)
    late = fleet.send("quick", 300)
    fleet.open("short")
    worker.succeeded(20)

    assert {each.result(0) for each in short} == {worker.pid}
    waiting = [each.get() for each in [*long, late]]
    assert {(job.state, job.attempt) for job in waiting} == {("ready", 1)}
    assert 300 not in fleet.starts()
    with pytest.raises(JobFailed, match=r"worker stopped.*only one attempt"):
        once.result(0)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["gated", "block_loop", "in_child"])
def test_a_second_signal_hurries_the_stop(fleet, task):
    handle = fleet.send(task, 1)
    worker = fleet.worker("--grace=300")
    fleet.wait_for(1)
    worker.terminate()
    until(lambda: "Stopping" in worker.log)
    worker.terminate()
    worker.succeeded(20)
    assert (handle.get().state, handle.get().attempt) == ("ready", 1)


@pytest.mark.slow
def test_stopping_at_full_speed_repeats_nothing(fleet):
    fleet.send_many("quick", range(30_000))
    worker = fleet.worker()
    fleet.wait_for(3_000)
    worker.terminate()
    worker.succeeded()
    assert len(fleet.events()) < 30_000
    fleet.worker("--until-idle", "--lease=300").succeeded()
    assert fleet.starts() == dict.fromkeys(range(30_000), 1)


@pytest.mark.slow
def test_an_embedded_worker_keeps_the_claim_of_a_thread_that_outlives_it(jobs):
    starts, release = [], threading.Event()

    @jobs.task
    def stubborn() -> str:
        starts.append(1)
        release.wait(60)
        return "whole"

    handle = stubborn.enqueue()
    with jobs.worker(grace=0, lease=1.5):
        until(lambda: starts)
    with jobs.worker(lease=1.5):
        time.sleep(3.5)
        release.set()
        assert handle.result(20) == "whole"
    assert starts == [1]


@pytest.mark.pgmq("q")
def test_a_waiting_job_is_cancelled_at_once(jobs):
    handles = [jobs.send("q", 1), jobs.send("q", 2, delay=3600)]
    for handle in handles:
        assert jobs.cancel(handle.id, queue="q")
        with pytest.raises(JobCancelled):
            handle.result(0)
        assert not handle.cancel()
    assert not jobs.cancel(10**9, queue="q")


def test_running_jobs_are_cancelled_from_another_app_without_notify(make_app):
    jobs, started = make_app(notify=False), []

    @jobs.task
    async def awaiting() -> None:
        started.append(1)
        await asyncio.sleep(60)

    @jobs.task
    def polling() -> None:
        started.append(1)
        until(lambda: current_job().cancelled)

    handles = [awaiting.enqueue(), polling.enqueue()]
    with jobs.worker(poll_interval=300):
        until(lambda: len(started) == 2)
        assert all(make_app().cancel(handle.id, queue="default") for handle in handles)
        for handle in handles:
            with pytest.raises(JobCancelled):
                handle.result(10)
    assert len(started) == 2


@pytest.mark.parametrize(("fails", "state"), [(False, "completed"), (True, "cancelled")])
def test_a_cancel_too_late_for_the_handler_still_prevents_a_retry(jobs, fails, state):
    starts = []

    @jobs.task(retry=Retry(delay=3600))
    def work() -> None:
        starts.append(1)
        jobs.cancel(current_job().id, queue="default")
        if fails:
            raise ValueError

    handle = work.enqueue()
    jobs.worker().run(until_idle=True)
    assert (handle.get().state, starts) == (state, [1])


@pytest.mark.slow
@pytest.mark.pgmq("other")
def test_a_pause_holds_across_the_fleet_and_through_restarts(fleet):
    queue = fleet.app.queue("default")
    first = fleet.worker("--poll-interval=300")
    fleet.send("quick", 1).result(20)
    queue.pause()
    held = fleet.send("quick", 2)
    fleet.send("quick", 3, "other").result(20)
    fleet.worker("--until-idle").succeeded()
    time.sleep(1.5)
    assert (held.get().state, queue.settings().paused) == ("ready", True)

    queue.resume()
    assert held.result(10) == first.pid


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
def test_a_handler_that_raises_a_base_exception_fails_alone(jobs, error):
    def plain(bad: bool) -> None:
        if bad:
            raise error

    async def awaited(bad: bool) -> None:
        plain(bad)

    tasks = [jobs.task(each, retry=Retry(attempts=2, delay=0)) for each in (plain, awaited)]
    handles = jobs.enqueue_many(task.prepare(n == 0) for n in range(20) for task in tasks)
    worker = jobs.worker(concurrency=2)
    worker.run(until_idle=True)
    assert worker.counts == {"completed": 38, "retried": 2, "failed": 2}
    assert [each.get().errors[-1].type for each in handles[:2]] == [error.__name__] * 2


def test_a_stop_hands_back_single_attempt_jobs_that_were_waiting_for_a_transaction(make_app):
    jobs, started = make_app(pool_size=1), []

    @jobs.task(retry=Retry(attempts=1))
    async def pay(db=Transaction()) -> None:
        started.append(1)
        await asyncio.sleep(60)

    handles = jobs.enqueue_many(pay.prepare() for _ in range(4))
    with jobs.worker(grace=0):
        until(lambda: started)
    assert sorted(each.get().state for each in handles) == ["failed", "ready", "ready", "ready"]


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_thread_keeps_its_claim_through_the_applications_exit_handlers(fleet):
    handle = fleet.send("gated_thread", 1)
    worker = fleet.worker("--grace=0", SLOW_EXIT="1")
    fleet.wait_for(1)
    worker.terminate()
    fleet.wait_for(2)
    assert handle.get().state == "running"
    fleet.open("exit")
    worker.succeeded()
    assert handle.get().state == "ready"


@pytest.mark.only("sqlite")
def test_a_job_whose_task_is_cancelled_before_its_first_step_is_handed_back(jobs):
    @jobs.task
    async def work(n: int) -> None:
        if n == 0:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                if task.get_name() == "skiplock job":
                    task.cancel()

    jobs.enqueue_many(map(work.prepare, range(5)))
    worker = jobs.worker()
    worker.run(until_idle=True)
    assert worker.counts == {"completed": 5, "handed back": 4}
