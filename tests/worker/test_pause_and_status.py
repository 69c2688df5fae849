"""A handler's view of its worker, pausing one worker, and the list of live workers."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest

from skiplock import Fail, Retry, Transaction, UsageError, current_job
from skiplock.store import workers
from tests.support.waiting import until

on_one_database = pytest.mark.only("sqlite")


def status_of(jobs, condition):
    return until(lambda: next(filter(condition, jobs.workers()), None))


@pytest.mark.pgmq
def test_a_paused_worker_hands_back_its_claims_and_goes_on_when_resumed(jobs):
    ran = []

    @jobs.task(retry=Retry(2))
    async def step(number: int) -> None:
        ran.append(number)
        if len(ran) == 30:
            current_job().worker.pause()

    jobs.enqueue_many(step.prepare(number) for number in range(100))
    with jobs.worker(concurrency=1, lease=1) as worker:
        status_of(jobs, lambda each: each.paused and each.counts.get("completed") == 30)
        until(lambda: jobs.where(state="running").count() == 0)
        assert (worker.paused, len(ran)) == (True, 30)
        worker.resume()
        until(lambda: worker.counts["completed"] == 100)
    assert sorted(ran) == list(range(100))
    assert not any(job.errors for job in jobs.where())


@on_one_database
def test_a_running_job_outlasts_a_pause_and_other_workers_take_the_rest(jobs):
    paused, gate = threading.Event(), threading.Event()

    @jobs.task
    def hold() -> list[bool]:
        job = current_job()
        job.worker.pause()
        paused.set()
        gate.wait(30)
        states = [job.worker.paused, job.cancelled]
        job.worker.resume()
        return [*states, job.worker.paused]

    name = jobs.task(lambda: current_job().worker.name, name="name")
    with jobs.worker(name="first"):
        held = hold.enqueue()
        assert paused.wait(30)
        handles = jobs.enqueue_many(name.prepare() for _ in range(10))
        with jobs.worker(name="second"):
            names = {each.result(30) for each in handles}
        gate.set()
        assert (names, held.result(30)) == ({"second"}, [True, False, False])
        assert name.enqueue().result(30) == "first"


@on_one_database
def test_a_worker_that_is_paused_before_it_runs_claims_nothing_and_can_stop(jobs, sql, table):
    jobs.task(lambda: None, name="nothing").enqueue()
    worker = jobs.worker(lease=1)
    worker.pause()
    with worker:
        first = status_of(jobs, lambda each: each.paused)
        status_of(jobs, lambda each: each.seen_at > first.seen_at + timedelta(seconds=0.1))
    assert sql(f"SELECT state, claim FROM {table('job')}") == [("ready", 0)]


@on_one_database
def test_a_pause_also_holds_back_jobs_that_wait_for_their_transaction(jobs):
    waiting, started = threading.Semaphore(0), []

    def arrive():
        waiting.release()
        yield

    @jobs.task(middleware=[arrive])
    def book(db=Transaction()) -> None:
        started.append(current_job().id)
        if len(started) == 1:
            assert all(waiting.acquire(timeout=30) for _ in range(4))
            current_job().worker.pause()

    jobs.enqueue_many(book.prepare() for _ in range(4))
    with jobs.worker(concurrency=4) as worker:
        until(lambda: worker.counts.total() >= 4)
    assert len(started) == 1


@on_one_database
def test_pausing_and_resuming_without_rest_loses_and_repeats_no_job(jobs):
    ran = []

    @jobs.task
    async def on_loop(number: int) -> None:
        ran.append(number)

    @jobs.task
    def on_thread(number: int) -> None:
        ran.append(number)
        if number % 10 == 1:
            (worker := current_job().worker).pause()
            worker.resume()

    jobs.enqueue_many((on_loop, on_thread)[n % 2].prepare(n) for n in range(600))
    with jobs.worker(concurrency=4) as worker:
        until(lambda: worker.pause() or worker.resume() or worker.counts["completed"] == 600)
    assert sorted(ran) == list(range(600))
    assert set(worker.counts) <= {"completed", "handed back"}


@on_one_database
def test_a_handler_reads_a_copy_of_the_counts_and_can_stop_its_worker(jobs):
    @jobs.task
    def doomed() -> None:
        raise Fail

    @jobs.task
    def last() -> int:
        worker = current_job().worker
        until(lambda: worker.counts["failed"] == 2)
        worker.counts.clear()
        worker.stop()
        return worker.counts["failed"]

    *_, handle = jobs.enqueue_many([doomed.prepare(), doomed.prepare(), last.prepare()])
    jobs.worker().run()
    assert handle.result(0) == 2
    with pytest.raises(UsageError, match="only for the handler"):
        _ = handle.get().worker


@on_one_database
def test_a_child_process_steers_its_worker(jobs, fleet):
    def steer(*actions):
        return jobs.send("default", {"actions": list(actions)}, task="steer")

    process = fleet.worker(
        "--name", "parent", "--lease", 2, app="tests.support.apps.child_processes"
    )
    seen = steer("pause", "resume").result(30)
    assert seen == {"name": "parent", "paused": [False, True, False], "counts": {}}
    status_of(jobs, lambda each: each.counts)
    assert steer("pause", "stop").result(30) == {
        "name": "parent",
        "paused": [False, True, True],
        "counts": {"completed": 1},
    }
    process.succeeded()


def test_workers_lists_each_live_worker_as_of_its_last_heartbeat(jobs, make_app):
    gate = threading.Event()
    hold = jobs.task(lambda: gate.wait(30), name="hold", queue="slow")
    quick = jobs.task(lambda: None, name="quick", queue="é🦊")
    watcher = make_app()
    assert watcher.workers() == []

    jobs.enqueue_many([hold.prepare(), hold.prepare(), quick.prepare()])
    with jobs.worker(name="busy-🦊", concurrency=5, lease=2) as worker:
        busy = status_of(watcher, lambda each: "completed" in each.counts and each.running == 2)
        with jobs.worker(name="picky", queues=["other"]):
            listed = asyncio.run(watcher.aworkers())
        worker.stop()
        stopping = status_of(watcher, lambda each: each.stopping)
        gate.set()
    assert (busy.name, busy.queues, busy.concurrency) == ("busy-🦊", ("slow", "é🦊"), 5)
    assert (busy.lease, busy.paused, busy.stopping) == (2, False, False)
    assert busy.counts["completed"] == 1
    assert stopping.started_at == busy.started_at <= busy.seen_at < stopping.seen_at
    assert abs(datetime.now(UTC) - busy.seen_at) < timedelta(minutes=5)
    assert [(each.name, each.queues) for each in listed][1:] == [("picky", ("other",))]
    assert watcher.workers() == []


def test_a_worker_whose_lease_has_run_out_is_not_listed(jobs, store, sql, table):
    store(workers.beat, 1, "alive", 3600, '{"concurrency": 3, "from_a_newer_release": 1}', "")
    store(workers.beat, 2, "silent", 0.05, "{}", "")
    until(lambda: [(each.name, each.concurrency) for each in jobs.workers()] == [("alive", 3)])
    assert sql(f"SELECT COUNT(*) FROM {table('worker')}") == [(2,)]


@pytest.mark.only("mysql")
def test_a_worker_of_very_many_queues_can_say_so(jobs):
    jobs.task(lambda: None, name="nothing")
    queues = [f"{number:03}" + "🦊" * 100 for number in range(60)]
    worker = jobs.worker(queues=queues)
    worker.pause()
    with worker:
        assert list(jobs.workers()[0].queues) == queues
