"""Compensations, and what is kept of a durable job."""

import asyncio
import time
from contextlib import suppress

import pytest

from skiplock import Fail, Retry, StepFailed, UsageError, current_job
from skiplock.codecs import Encrypted
from skiplock.store.durable import cleanup
from skiplock.store.source import STORE
from skiplock.store.workflows.maintenance import maintain
from tests.support.waiting import until

TABLES = "job", "history", "job_record", "job_wait", "job_signal", "job_cleanup", "workflow", "step"


@pytest.fixture
def saga(jobs):
    """A task that adds two compensations, waits for a signal, and ends as the signal says."""
    undone, verdict = [], jobs.signal("verdict", str)

    @jobs.task
    def undo(what: str) -> None:
        undone.append(what)
        if what == "second":
            raise Fail("the rest must still run")

    @jobs.task(durable=True, retry=Retry(2, delay=0))
    def order() -> None:
        for what in ("first", "second"):
            current_job().on_failure(undo.prepare(what))
        if verdict.receive(1) == "fail":
            raise OSError("no stock")

    return order, verdict, undone


@pytest.mark.parametrize("ending", ["complete", "fail", "cancel", "cancel its workflow"])
def test_compensations_run_once_and_last_first_unless_the_job_completes(jobs, drain, saga, ending):
    order, verdict, undone = saga
    workflow = jobs.enqueue_workflow(call := order.prepare()) if "workflow" in ending else None
    handle = workflow.handle(call) if workflow else order.enqueue()
    drain()
    assert undone == []
    if ending.startswith("cancel"):
        (workflow or handle).cancel()
    else:
        verdict.send(1, ending)
    drain()
    assert undone == ([] if ending == "complete" else ["second", "first"])
    if ending != "complete":
        with pytest.raises(UsageError, match="has had its on_failure calls run"):
            (workflow or jobs.where(ids=[handle.id])).retry(force=True)
        jobs._database.dialect.set_ahead(3600)  # Its old wait is checked again.
        drain()
        assert len(undone) == 2


@pytest.mark.only("mysql")
def test_a_cancel_under_an_older_snapshot_still_compensates(jobs, drain, saga, sql, table):
    order, _, undone = saga
    handle, connection = order.enqueue(), sql.connect()
    connection.cursor().execute(f"SELECT COUNT(*) FROM {table('job_record')}")
    drain()
    assert handle.cancel(connection=connection)
    connection.commit()
    drain()
    assert (handle.get().state, undone) == ("cancelled", ["second", "first"])


def test_compensations_run_even_if_the_cancelled_job_is_deleted_first(jobs, drain, saga):
    order, _, undone = saga
    handle = order.enqueue()
    drain()
    handle.cancel()
    jobs.where(ids=[handle.id]).delete()
    drain()
    assert undone == ["second", "first"]


def test_a_cancel_stops_the_joined_jobs_before_the_compensations_start(jobs):
    events = []

    @jobs.task
    async def ship() -> None:
        events.append("shipping")
        try:
            await asyncio.sleep(30)
        finally:
            events.append("stopped")

    @jobs.task
    def refund() -> None:
        events.append("refund")

    @jobs.task(durable=True)
    def order() -> None:
        current_job().on_failure(refund.prepare())
        current_job().join(ship.prepare())

    with jobs.worker(lease=2):
        handle = order.enqueue()
        until(lambda: events)
        handle.cancel()
        until(lambda: "refund" in events)
    assert events == ["shipping", "stopped", "refund"]


def test_a_retry_after_a_cancel_resumes_the_join(jobs, drain):
    @jobs.task(queue="later")
    def pack() -> int:
        return 1

    @jobs.task(durable=True)
    def order() -> int:
        return current_job().join(pack.prepare())

    handle = order.enqueue()
    drain(queues=["default"])
    handle.cancel()
    drain(queues=["default"])
    assert [job.state for job in jobs.where(task="pack")] == ["cancelled"]
    jobs.where(ids=[handle.id]).retry()
    drain()
    assert handle.result(0) == 1


@pytest.mark.parametrize("how", ["retention", "delete"])
def test_records_and_joined_jobs_are_kept_as_long_as_their_job(jobs, drain, store, sql, table, how):
    @jobs.task
    def work() -> None:
        current_job().emit(1)

    @jobs.task(durable=True, retention=30 * 86_400)
    def function() -> None:
        work.step()
        current_job().join(work.prepare())

    def left_after(days):
        jobs._database.dialect.set_ahead(days * 86_400)
        drain()
        store(cleanup.prune, {"": STORE})
        drain()
        store(maintain)
        return {name for name in TABLES if sql(f"SELECT 1 FROM {table(name)}")}

    handle = function.enqueue()
    drain()
    assert left_after(20) == {"history", "job_record", "workflow", "step"}
    if how == "delete":
        jobs.where(ids=[handle.id]).delete()
    else:
        left_after(31)
    left_after(33)
    assert left_after(35) == set()


@pytest.mark.parametrize("encrypted", ["job", "step"])
def test_nothing_of_an_encrypted_job_or_step_is_stored_in_the_clear(
    jobs, drain, sql, table, encrypted
):
    codec, word = {"codec": Encrypted(keys=[bytes(32)])}, "swordfish"
    go = jobs.signal("go", str)

    @jobs.task(**codec if encrypted == "step" else {})
    def echo(text: str, fails: bool = False) -> str:
        current_job().emit(text)
        current_job().progress(1, 2, text)
        if fails:
            raise Fail(text)
        return text

    @jobs.task(durable=True, **codec if encrypted == "job" else {})
    def function() -> None:
        job = current_job()
        job.on_failure(echo.prepare(word))
        assert echo.step(word) == job.join(echo.prepare(word)) == word
        assert echo.step(word * 2000) == word * 2000
        with suppress(StepFailed):
            echo.step(word, fails=True)
        if encrypted == "job":
            job.emit(word)
            assert go.receive(word) == word
        go.receive("never")

    if encrypted == "job":
        for _ in range(2):
            go.send(word, word)
    handle = function.enqueue()
    drain()
    assert (handle.get().state, handle.get().errors) == ("blocked", [])
    assert word not in str([sql(f"SELECT * FROM {table(name)}") for name in (*TABLES, "progress")])


def test_a_steps_secrets_stay_out_of_its_recorded_errors(jobs, drain, sql, table):
    @jobs.task(secret=["card"], retry=Retry(2, delay=0))
    def charge(card: str) -> None:
        raise OSError(f"{card} was declined")

    @jobs.task(durable=True)
    def function() -> None:
        charge.step("4242" * 4)

    handle = function.enqueue()
    drain()
    stored = str([sql(f"SELECT value FROM {table('job_record')}"), handle.get().errors])
    assert "was declined" in stored
    assert "4242" * 4 not in stored


@pytest.fixture
def slow_charge(jobs):
    """A task that goes on for a moment after a cancel, and a record of what has happened."""
    events = []

    @jobs.task
    def charge() -> None:
        events.append("charging")
        if events.count("charging") == 1:
            until(lambda: current_job().cancelled)
            time.sleep(0.4)
            events.append("stopped")
            raise OSError("cancelled")

    return charge, jobs.task(name="refund")(lambda: events.append("refund")), events


@pytest.mark.slow_except("sqlite")
@pytest.mark.parametrize("shape", ["nested join", "continuation", "declared"])
def test_no_refund_starts_while_the_charge_is_still_stopping(jobs, slow_charge, shape):
    charge, refund, events = slow_charge

    @jobs.task(durable=True)
    def child() -> None:
        current_job().join(charge.prepare())

    @jobs.task(durable=True)
    def function() -> None:
        if shape != "declared":
            current_job().on_failure(refund.prepare())
        if shape == "nested join":
            return current_job().join(child.prepare())
        return charge.prepare().output

    after = refund.prepare().after(function.prepare(), when="failed")
    started = jobs.enqueue_workflow(after) if shape == "declared" else function.enqueue()
    with jobs.worker(lease=3):
        until(lambda: events and jobs.where(state="running").count() == 1)
        started.cancel()
        until(lambda: "refund" in events)
    assert events == ["charging", "stopped", "refund"]


@pytest.mark.slow_except("sqlite")
def test_a_retry_waits_for_the_joined_jobs_that_a_cancel_is_stopping(jobs, slow_charge, sql, table):
    charge, _, events = slow_charge

    @jobs.task(durable=True)
    def function() -> None:
        current_job().join(charge.prepare())

    handle = function.enqueue()
    with jobs.worker(lease=3):
        until(lambda: events and handle.get().state == "blocked")
        handle.cancel()
        until(lambda: sql(f"SELECT 1 FROM {table('workflow')} WHERE cancelling <> 0"))
        jobs.where(ids=[handle.id]).retry()
        handle.result(20)
    assert events == ["charging", "stopped", "charging"]
