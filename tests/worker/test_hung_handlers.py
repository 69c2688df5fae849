"""Handlers that are far past their timeout and do not return."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest

from skiplock import Retry
from tests.support.waiting import until

AGAIN = {"timeout": 0.2, "retry": Retry(attempts=2, delay=0)}


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("is_async", [False, True], ids=["thread", "task"])
def test_hung_handlers_give_up_their_slots_and_fail_an_embedded_workers_liveness(jobs, is_async):
    release, running, most = threading.Event(), set(), []

    def hang() -> None:
        release.wait(60)

    async def ignore_cancels() -> None:
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    @jobs.task
    async def other(key: int) -> None:
        running.add(key)
        await asyncio.sleep(0.02)
        most.append(len(running))
        running.remove(key)

    def most_at_once():
        most.clear()
        for handle in jobs.enqueue_many(map(other.prepare, range(8))):
            handle.result(20)
        return max(most)

    hangs = jobs.task(ignore_cancels if is_async else hang, timeout=0.05, on_timeout="fail")
    hung = [hangs.enqueue() for _ in range(2)]
    with jobs.worker(concurrency=2, lease=1) as worker:
        try:
            until(lambda: worker.health().hung == 2)
            assert (most_at_once(), worker.live, worker.ready) == (2, False, True)
            assert [each.get().state for each in hung] == ["running"] * 2
            [status] = until(lambda: [each for each in jobs.workers() if each.overdue == 2])
            assert {job.id for job in status.jobs if job.overdue} == {each.id for each in hung}
        finally:
            release.set()
        until(lambda: worker.live and not worker.health().slots_used)
        assert most_at_once() == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--processes=1"]], ids=["alone", "supervised"])
def test_the_command_replaces_its_process_once_its_other_jobs_have_ended(fleet, options):
    healthy, hung = fleet.send("gated", 1), fleet.send("hangs_once", 2, options=AGAIN)
    worker = fleet.worker("--lease=1", *options)
    until(lambda: "is hung" in worker.log)
    fleet.send("quick", 3).result(20)
    assert "retires" not in worker.log

    fleet.open()
    assert (healthy.result(20) == hung.result(30)) == (not options), "exec keeps the process id"
    assert [error.type for error in hung.get().errors] == ["JobTimeout"]
    assert fleet.starts() == {1: 1, 2: 2, 3: 1}
    assert worker.log.count("runs up to") == 2
    worker.terminate()
    worker.succeeded()


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_worker_that_is_never_idle_finds_a_moment_to_be_replaced(fleet):
    hung = fleet.send("hangs_once", -1, options=AGAIN)
    fleet.send_many("nap", range(2_000), seconds=0.1)
    fleet.worker("--lease=1", "--concurrency=4")
    hung.result(30)
    assert {count for key, count in fleet.starts().items() if key >= 0} == {1}


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_signal_while_the_process_retires_ends_it(fleet):
    fleet.send("hangs_once", 1, options=AGAIN)
    worker = fleet.worker("--lease=1")
    until(lambda: "retires" in worker.log)
    worker.terminate()
    worker.wait(20)
    assert worker.log.count("runs up to") == 1


@pytest.mark.only("sqlite")
def test_every_job_of_an_overdue_batch_is_listed(jobs):
    release = threading.Event()
    jobs.handler("rows", batch_size=3, timeout=0.05)(lambda batch: release.wait(60))
    handles = jobs.enqueue_many(jobs.prepare("rows", n) for n in range(3))
    with jobs.worker(lease=1):
        try:
            [status] = until(lambda: [each for each in jobs.workers() if each.overdue])
        finally:
            release.set()
    assert (status.overdue, [job.id for job in status.jobs]) == (3, [each.id for each in handles])


@pytest.mark.slow
@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    ("task", "count"), [("hangs_once_in_transaction", 10), ("blocks_the_loop_once", 1)]
)
def test_a_job_that_waits_behind_hung_handlers_does_not_keep_the_process(fleet, sql, task, count):
    sql("CREATE TABLE ledger (entry integer)")
    hung = fleet.send_many(task, range(count), options=AGAIN)
    fleet.worker("--lease=2")
    fleet.wait_for(count)
    waiting = fleet.send("ledger" if count > 1 else "quick", -1)
    for handle in (waiting, *hung):
        handle.result(20)
    assert (fleet.starts()[-1], waiting.get().attempt) == (1, 1)


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_the_process_is_not_replaced_during_an_outage(private_server, fleet):
    hung = fleet.send("hangs_once", 1, options=AGAIN)
    worker = fleet.worker("--lease=3")
    fleet.wait_for(1)
    private_server.stop(crash=True)
    until(lambda: "is hung" in worker.log)
    time.sleep(1)
    assert "retires" not in worker.log
    private_server.start()
    assert hung.result(30) == worker.pid
