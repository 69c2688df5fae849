"""Callers that wait for results share one poll."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from skiplock import JobCancelled, JobNotFound, ResultTimeout
from skiplock.client import waiters
from skiplock.store import records
from tests.support.waiting import until


@pytest.fixture
def double(jobs, monkeypatch):
    """A task whose waiters read nothing by themselves, once the shared poll works."""
    monkeypatch.setattr(waiters, "RECHECK_EVERY", 3600)

    @jobs.task
    def double(n: int) -> int:
        return 2 * n

    return double


def count_polls(monkeypatch):
    """Returns the number of ids in each shared poll, as a list that grows."""
    sizes, live_among = [], records.live_among

    async def counted(db, ids):
        sizes.append(len(ids))
        return await live_among(db, ids)

    monkeypatch.setattr(records, "live_among", counted)
    return sizes


def is_polling():
    return any(thread.name == "skiplock waits" for thread in threading.enumerate())


def test_one_poll_wakes_threads_tasks_and_waiters_for_workflows(jobs, double, monkeypatch):
    sizes = count_polls(monkeypatch)
    first, *others = jobs.enqueue_many(map(double.prepare, range(20)))
    workflow = jobs.enqueue_workflow(double.prepare(double.prepare(5).output))

    async def gather():
        return await asyncio.gather(workflow.aresult(), *(each.aresult() for each in others))

    with ThreadPoolExecutor(3) as threads:
        calls = first.result, workflow.result, lambda: asyncio.run(gather())
        results = [threads.submit(call) for call in calls]
        try:
            until(lambda: sizes.count(20) > 5)
        finally:
            jobs.worker().run(until_idle=True)
    assert [each.result() for each in results] == [0, 20, [20, *range(2, 40, 2)]]
    until(lambda: not is_polling())


@pytest.mark.only("sqlite")
def test_a_waiter_learns_of_a_cancel_a_deletion_and_its_timeout(jobs, double, monkeypatch):
    sizes = count_polls(monkeypatch)
    cancelled, deleted, waiting = jobs.enqueue_many(map(double.prepare, range(3)))
    with ThreadPoolExecutor(2) as threads:
        results = [threads.submit(each.result, 30) for each in (cancelled, deleted)]
        until(lambda: sizes.count(2) > 5)
        cancelled.cancel()
        jobs.where(ids=[deleted.id]).delete()
    assert [type(each.exception()) for each in results] == [JobCancelled, JobNotFound]
    with pytest.raises(ResultTimeout, match=f"Job {waiting.id} had not ended after 0.2 s"):
        waiting.result(0.2)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(waiting.aresult(), 0.2))
    until(lambda: not is_polling())


@pytest.mark.only("sqlite")
def test_waiters_poll_for_themselves_when_the_shared_poll_fails(jobs, double, monkeypatch):
    polls, live_among = [], records.live_among

    async def failing(db, ids):
        polls.append(ids)
        return await live_among(db, ids) if len(polls) < 10 else 1 / 0

    monkeypatch.setattr(records, "live_among", failing)
    handle = double.enqueue(4)
    with ThreadPoolExecutor(1) as threads:
        result = threads.submit(handle.result)
        try:
            until(lambda: len(polls) == 10 and not is_polling())
        finally:
            jobs.worker().run(until_idle=True)
    assert result.result() == 8
