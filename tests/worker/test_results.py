"""Results that nobody reads: ignored ones, and those of functions with no return annotation."""

import asyncio
import gc
from decimal import Decimal

import pytest

from skiplock import InvalidPayload, Transaction, WorkflowFailed

on_one_database = pytest.mark.only("sqlite")


def drain(jobs):
    jobs.worker().run(until_idle=True)


@pytest.mark.pgmq
def test_a_function_with_no_annotation_completes_whatever_it_returns(jobs):
    values = [(3, {"shop.Order": 3}), Decimal(1), object(), "x" * 5_000_000, [3]]

    @jobs.task
    def purge(index: int):
        return values[index]

    *unstored, stored = [purge.enqueue(index) for index in range(len(values))]
    drain(jobs)
    assert stored.result(0) == [3]
    for handle in unstored:
        assert (handle.get().state, handle.get().errors) == ("completed", [])
        with pytest.raises(InvalidPayload, match="not stored, though its job completed"):
            handle.result(0)
        assert [(each.kind, each.value) for each in handle.watch()] == [("completed", None)]


def test_such_a_function_commits_its_transaction(jobs, sql):
    sql("CREATE TABLE ledger (entry integer)")

    @jobs.task
    def book(db=Transaction()):
        return db.execute("INSERT INTO ledger VALUES (1)")

    book.enqueue()
    drain(jobs)
    assert sql("SELECT entry FROM ledger") == [(1,)]


@on_one_database
def test_only_a_step_that_needs_the_missing_result_fails(jobs):
    purge = jobs.task(lambda: (3, {}), name="purge")
    report = jobs.task(lambda counts: None, name="report")
    workflow = jobs.enqueue_workflow(report.prepare(purge.prepare().output))
    continuing = jobs.task(lambda: purge.prepare().output, name="continuing").enqueue()
    drain(jobs)
    with pytest.raises(WorkflowFailed, match="A result was not stored"):
        workflow.result(0)
    assert continuing.get().state == "completed"


@on_one_database
def test_text_that_looks_like_the_marker_is_a_result_like_any_other(jobs):
    handle = jobs.task(lambda: "skiplock:unstored", name="echo").enqueue()
    drain(jobs)
    assert handle.result(0) == "skiplock:unstored"


@on_one_database
def test_an_ignored_result_is_none(jobs):
    ran = []

    @jobs.task(ignore_result=True)
    def call() -> type(pytest):  # A type that could not be stored.
        return pytest

    @jobs.task(ignore_result=True)
    def continuing():
        return [following.prepare().output]

    following = jobs.task(lambda: ran.append(1) or 7, name="following")
    handles = call.enqueue(), continuing.enqueue()
    with jobs.worker():
        assert [each.result(30) for each in handles] == [None, None]
    assert (ran, call()) == ([1], pytest)


@on_one_database
@pytest.mark.parametrize("ignore_result", [False, True])
@pytest.mark.filterwarnings("ignore:coroutine 'sleep' was never awaited")
def test_a_result_that_stands_for_undone_work_fails_the_job(jobs, ignore_result):
    child = jobs.task(lambda: None, name="child")
    makers = [
        lambda: [child.prepare(), child.prepare()],
        lambda: (child.prepare().output for _ in range(2)),
        lambda: {"first": (object(), child.prepare().output)},
        lambda: [asyncio.sleep(0)],
    ]
    parent = jobs.task(lambda index: makers[index](), name="parent", ignore_result=ignore_result)
    handles = [parent.enqueue(index) for index in range(len(makers))]
    drain(jobs)
    gc.collect()
    assert [each.get().state for each in handles] == ["failed"] * len(makers)
    assert all("output" in each.get().errors[0].message for each in handles)
