"""What a worker takes from its process and its database, and gives back."""

import asyncio
import logging
import threading
import time

import pytest

from skiplock import DatabaseBusy, JobFailed, Retry, Transaction, current_job, events
from skiplock.store import history
from skiplock.store.workflows import advance
from skiplock.worker.claiming.discovery import Discovery
from skiplock.worker.runtime import Runtime
from skiplock.worker.settings import TICK
from skiplock.worker.watchdog import Watchdog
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
    assert str(sql(f"SELECT log FROM {table('history')}")).count("hello") == 1
    jobs.worker().run(until_idle=True)
    assert logging.Logger.callHandlers is original


def test_counting_the_queues_takes_no_connection_from_jobs(jobs, work, monkeypatch):
    release, waiting = threading.Event(), set()

    def block(name):
        async def slow(db, *args):
            waiting.add(name)
            release.wait(60)
            raise DatabaseBusy("locked")

        monkeypatch.setattr(f"skiplock.store.{name}", slow)

    monkeypatch.setattr("skiplock.worker.reporting.metrics.SHORTEST", 0.01)
    monkeypatch.setattr("skiplock.worker.reporting.metrics.SPREAD", 0.1)
    # The other two take two of the three connections that claims use.
    for name in ("metrics.queue_counts.take", "schedules.upcoming", "endings.expire"):
        block(name)
    with jobs.worker():
        try:
            until(lambda: len(waiting) == 3)
            assert work.enqueue().result(20) is None
        finally:
            release.set()


def test_no_start_is_stored_before_an_earlier_jobs_outcome(jobs, monkeypatch):
    """Otherwise a job that crashes its worker would have the job before it run again."""
    move, seen = history.move, []

    async def slow_move(*args):
        time.sleep(0.05)
        return await move(*args)

    @jobs.task(retry=Retry(1))
    def work():
        seen.append(jobs.where(state="completed").count())

    monkeypatch.setattr(history, "move", slow_move)
    jobs.enqueue_many([work.prepare()] * 6)
    jobs.worker(concurrency=1).run(until_idle=True)
    assert seen == list(range(6))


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


def test_a_worker_is_not_idle_while_its_maintenance_advances_a_workflow(jobs, work, monkeypatch):
    follow, is_idle, advancing = advance.follow, Discovery.is_idle, threading.Event()

    async def slow_follow(*args):
        if "maintenance" in threading.current_thread().name:
            advancing.set()
            time.sleep(0.2)
        return await follow(*args)

    def late_is_idle(discovery):
        if first_handle.get().state == "failed":
            advancing.wait(30)
        return is_idle(discovery)

    monkeypatch.setattr(advance, "DEEPEST", 2)
    monkeypatch.setattr(advance, "follow", slow_follow)
    monkeypatch.setattr(Discovery, "is_idle", late_is_idle)
    first = call = jobs.task(lambda: 1 / 0, name="fail", retry=Retry(1)).prepare()
    for _ in range(12):
        call = work.prepare().after(call)
    workflow = jobs.enqueue_workflow(call)
    first_handle = workflow.handle(first)
    jobs.worker(lease=1).run(until_idle=True)
    counts = workflow.get().counts
    assert (counts["failed"], counts["skipped"], sum(counts.values())) == (1, 12, 13)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("name", ["skiplock", "skiplock the heartbeat", "skiplock claiming"])
def test_a_worker_that_cannot_start_a_thread_raises_and_leaves_none(jobs, work, monkeypatch, name):
    handle, before = work.enqueue(), set(threading.enumerate())
    refuse_threads(monkeypatch, name)
    worker = jobs.worker()
    with pytest.raises(RuntimeError, match="can't start"):
        worker.run()
    assert (worker.live, handle.get().state, jobs.workers()) == (False, "ready", [])
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.only("sqlite")
def test_with_no_thread_for_handlers_or_events_jobs_wait_and_the_worker_stops(jobs, work, caplog):
    jobs.on(events.Event, lambda event: None)
    handle = work.enqueue()
    with pytest.MonkeyPatch.context() as patch:
        refuse_threads(patch, "skiplock job", "skiplock events")
        with jobs.worker() as worker:
            until(lambda: "No thread can be started for job" in caplog.text)
            patch.undo()
            handle.result(20)
    assert worker.counts == {"handed back": 1, "completed": 1}


def refuse_threads(monkeypatch, *names):
    start = threading.Thread.start

    def refusing(thread):
        if thread.name in names:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refusing)


@pytest.mark.only("sqlite")
def test_an_error_in_the_workers_own_supervision_is_raised(jobs, work, monkeypatch):
    monkeypatch.setattr(Watchdog, "_note_hung", lambda *_: worker.ready and 1 / 0)
    worker = jobs.worker()
    with pytest.raises(ZeroDivisionError):
        worker.run()
    assert not worker.live


@pytest.mark.only("postgresql")
def test_a_worker_keeps_no_connection_of_the_apps_pool(jobs, make_app):
    app = make_app()
    app.task(lambda: None, name="work")
    with app.worker():
        assert app._database.connector.pool._pool._idle == []
