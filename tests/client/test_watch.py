"""Following a job's emitted values, progress and ending."""

import asyncio
import threading

import pytest

from skiplock import (
    Connection,
    InvalidOption,
    Job,
    JobNotFound,
    ResultTimeout,
    Retry,
    Transaction,
    current_job,
)
from skiplock.client import waiters, watch
from skiplock.store.durable import updates
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq


def seen(updates):
    return [(update.kind, update.value) for update in updates]


def test_updates_come_in_order_across_attempts_and_resume_from_any_offset(jobs, monkeypatch):
    monkeypatch.setattr(updates, "PAGE", 2)

    @jobs.task(retry=Retry(2, delay=0))
    def work() -> str:
        job = current_job()
        job.emit({"attempt": job.attempt})
        if job.attempt == 1:
            raise OSError("again")
        job.emit("é😀")
        job.progress(1, 2, "half")
        job.emit(None)
        return "done"

    handle = work.enqueue()
    jobs.worker().run(until_idle=True)
    every = list(handle.watch())
    assert seen(every) == [
        ("value", {"attempt": 1}),
        ("value", {"attempt": 2}),
        ("value", "é😀"),
        ("progress", {"done": 1, "total": 2, "message": "half"}),
        ("value", None),
        ("completed", "done"),
    ]
    for n, update in enumerate(every):
        assert list(handle.watch(after=str(update.offset))) == (every[n + 1 :] or every[-1:])
    assert every[2].as_event() == f'id: {every[2].offset}\nevent: value\ndata: "é😀"\n\n'


def test_a_watcher_gets_each_value_while_the_job_runs(jobs):
    turn = threading.Semaphore(0)

    @jobs.task(retry=Retry(1))
    def work() -> None:
        for n in range(3):
            current_job().emit(n)
            assert turn.acquire(timeout=10)
        raise OSError("not for browsers")

    async def follow(handle):
        found = []
        async for update in handle.watch(timeout=10):
            found.append(update)
            turn.release()
        return found

    with jobs.worker():
        found = asyncio.run(follow(work.enqueue()))
    assert seen(found) == [("value", 0), ("value", 1), ("value", 2), ("failed", None)]


@pytest.mark.only("postgresql")
def test_postgresql_pushes_updates_with_no_poll(jobs, monkeypatch):
    monkeypatch.setattr(waiters.Waiters, "_join", lambda self, waiter: True)
    monkeypatch.setattr(watch, "RECHECK_EVERY", 60)
    listener, waits, go = jobs._database.update_listener, [], threading.Semaphore(0)
    wait = watch.Watch._wait

    async def note_wait(self, *args):
        if listener.is_listening:
            waits.append(go.release())
        await wait(self, *args)

    monkeypatch.setattr(watch.Watch, "_wait", note_wait)

    @jobs.task
    def work() -> None:
        go.acquire(timeout=10)
        current_job().emit(1)
        go.acquire(timeout=10)

    with jobs.worker():
        assert seen(work.enqueue().watch(timeout=30)) == [("value", 1), ("completed", None)]
    assert waits


def test_values_emitted_in_a_transaction_or_a_batch_reach_their_own_jobs(jobs):
    @jobs.handler("default", batch_size=10)
    def work(batch: list[Job[int]], db: Connection = Transaction()) -> None:
        for job in batch * 2:
            job.emit(job.data)

    handles = [jobs.send("default", n) for n in range(3)]
    jobs.worker().run(until_idle=True)
    for n, handle in enumerate(handles):
        assert seen(handle.watch()) == [("value", n), ("value", n), ("completed", None)]


@pytest.mark.own_tables
def test_watching_a_job_that_waits_is_cancelled_or_is_gone(jobs):
    handle = jobs.send("default", {})
    with pytest.raises(ResultTimeout):
        list(handle.watch(timeout=0.01))
    handle.cancel()
    assert seen(handle.watch(after="")) == [("cancelled", None)]
    with pytest.raises(JobNotFound):
        list(jobs.handle(handle.id + 1).watch())
    for after in (-1, "abc", 1.5, "9" * 5000):
        with pytest.raises(InvalidOption, match="after"):
            handle.watch(after=after)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_checkpoint_can_be_stored_before_the_call_returns(jobs, sql, table, is_async):
    def stored():
        return [text for (text,) in sql(f"SELECT checkpoint FROM {table('progress')}")]

    def plain() -> list[str]:
        current_job().save_checkpoint(4, wait=True)
        return stored()

    async def awaiting() -> list[str]:
        await current_job().asave_checkpoint(4)
        return stored()

    handle = jobs.task(awaiting if is_async else plain).enqueue()
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == ["4"]


@pytest.mark.own_tables
@pytest.mark.parametrize("why", ["cancel", "timeout", "stop", "lost"])
def test_a_handler_can_tell_why_it_is_interrupted(jobs, sql, table, why):
    reasons = []

    @jobs.task(timeout=0.05 if why == "timeout" else None, on_timeout="fail")
    def work() -> None:
        reasons.append("began")
        reasons.append(until(lambda: current_job().interruption))

    with jobs.worker(lease=2, grace=0) as worker:
        handle = work.enqueue()
        until(lambda: reasons)
        if why == "cancel":
            handle.cancel()
        elif why == "stop":
            worker.stop()
        elif why == "lost":
            sql(f"DELETE FROM {table('job')}")
        until(lambda: len(reasons) == 2)
    assert reasons == ["began", why]
