"""What a worker takes from its process and its database, and gives back."""

import asyncio
import logging
import threading
import time

import pytest

from skiplock import JobFailed, Retry, Transaction, current_job
from skiplock.store import records
from skiplock.worker.runtime import Runtime
from skiplock.worker.settings import TICK
from tests.support.waiting import until


@pytest.fixture
def work(jobs):
    return jobs.task(lambda: logging.getLogger("app").warning("hello"), name="work")


def test_logging_is_restored_when_the_last_worker_stops(jobs, work):
    original = logging.Logger.callHandlers
    with jobs.worker():
        with jobs.worker():
            pass
        assert logging.Logger.callHandlers is not original
    assert logging.Logger.callHandlers is original
    with jobs.worker(capture_logs=None):
        assert logging.Logger.callHandlers is original


def test_a_later_wrapper_of_another_library_is_kept_and_no_line_is_captured_twice(
    jobs, work, sql, table
):
    original = logging.Logger.callHandlers
    with pytest.MonkeyPatch.context() as patch:
        with jobs.worker():
            ours = logging.Logger.callHandlers
            patch.setattr(logging.Logger, "callHandlers", theirs := lambda *args: ours(*args))
        assert logging.Logger.callHandlers is theirs
        work.enqueue()
        jobs.worker().run(until_idle=True)
    assert str(sql(f"SELECT journal FROM {table('log')}")).count("hello") == 1
    jobs.worker().run(until_idle=True)
    assert logging.Logger.callHandlers is original


def test_jobs_are_claimed_while_all_shared_connections_are_in_use(jobs):
    started, release, holding = threading.Event(), threading.Event(), []
    task = jobs.task(started.set, name="work")

    async def slow_statistics(db):
        holding.append(await records.now(db))
        release.wait(60)

    with jobs.worker() as worker:
        run = worker._runtime._shared.run
        threads = [threading.Thread(target=run, args=[slow_statistics]) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            until(lambda: len(holding) == 2)
            handle = task.enqueue()
            assert started.wait(20)
        finally:
            release.set()
            for thread in threads:
                thread.join()
        handle.result(30)


@pytest.mark.parametrize("with_transaction", [False, True])
def test_a_stored_traceback_starts_at_the_handler(jobs, with_transaction):
    def plain():
        raise ValueError("mine")

    def transactional(db=Transaction()):
        raise ValueError("mine")

    handler = transactional if with_transaction else plain
    handle = jobs.task(handler, retry=Retry(1)).enqueue()
    jobs.worker().run(until_idle=True)
    with pytest.raises(JobFailed) as failure:
        handle.result(0)
    frames = failure.value.job.errors[0].traceback.split('File "')[1:]
    assert [frame.partition('"')[0] for frame in frames] == [__file__]


def test_a_hurried_stop_during_the_start_hands_a_running_job_back(jobs, monkeypatch):
    start, stopped = Runtime.start, threading.Event()

    def slow_start(runtime):
        start(runtime)
        stopped.wait(30)
        time.sleep(4 * TICK)  # For `arun` to see the stop while the start has not returned.

    @jobs.task
    async def work():
        current_job().worker.stop(hurry=True)
        stopped.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Runtime, "start", slow_start)
    handle = work.enqueue()
    worker = jobs.worker()
    worker.run()
    assert worker.wait(30)
    assert (handle.get().state, handle.get().errors) == ("ready", [])
