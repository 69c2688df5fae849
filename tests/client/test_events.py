"""Events: what an application hears of its workers and jobs."""

import asyncio
import threading

import pytest

from skiplock import Fail, InvalidOption, Retry, SchemaError, Snooze, events
from skiplock.client import event_bus
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")


def listen(jobs, kind):
    heard = []
    jobs.on(kind, heard.append)
    return heard


@pytest.mark.only("postgresql", "mysql", "sqlite")
def test_each_outcome_is_told_once_it_is_recorded(jobs):
    steps = [Snooze(0), ValueError("no"), None, Fail("never")]

    @jobs.task(retry=Retry(attempts=2, delay=0.001, jitter=0))
    def step() -> int:
        if error := steps.pop(0):
            raise error
        return 7

    heard, stored = listen(jobs, events.JobEvent), []
    jobs.on(events.Completed, lambda event: stored.append(jobs.get(event.job.id).result))
    with jobs.worker() as worker:
        first = step.enqueue()
        first.result(10)
        second = step.enqueue()
        until(lambda: second.get().state == "failed")
    assert {event.worker for event in heard} == {worker}
    assert [type(e) for e in heard if isinstance(e, events.Started)] == [events.Started] * 4
    settled = [event for event in heard if isinstance(event, events.Settled)]
    assert [(type(e), e.job.id, e.job.state, e.job.attempt) for e in settled] == [
        (events.Snoozed, first.id, "ready", 1),
        (events.Retried, first.id, "scheduled", 2),
        (events.Completed, first.id, "completed", 2),
        (events.Failed, second.id, "failed", 1),
    ]
    assert (str(settled[1].error), settled[1].delay) == ("ValueError: no", 0.001)
    assert (settled[2].job.result, stored, str(settled[3].error)) == (7, [7], "Fail: never")


def test_a_workers_life_is_told_in_order(jobs, monkeypatch):
    monkeypatch.setattr("skiplock.worker.reporting.events.PROGRESS_EVERY", 0.01)

    @jobs.task
    async def wait():
        await asyncio.sleep(60)

    heard = listen(jobs, events.Event)
    cancelled, cut_short = wait.enqueue(), wait.enqueue()
    with jobs.worker(grace=0, lease=1):
        until(lambda: any(len(getattr(event, "running", ())) == 2 for event in heard))
        cancelled.cancel()
        until(lambda: any(getattr(event, "counts", None) == {"cancelled": 1} for event in heard))
    jobs.close()
    told = [e for e in heard if not isinstance(e, events.WorkInProgress)]
    assert [type(event).__name__ for event in told] == [
        *("WorkerStarted", "Started", "Started", "Cancelled", "WorkerStopping", "Warning"),
        *("HandedBack", "WorkerStopped", "Closed"),
    ]
    assert f"job {cut_short.id}" in told[5].message


def test_an_idle_worker_tells_of_no_progress(jobs):
    jobs.task(lambda: None, name="nothing")
    heard = listen(jobs, events.WorkInProgress)
    jobs.worker().run(until_idle=True)
    assert heard == []


@pytest.mark.parametrize("log_errors", [True, False])
def test_an_error_is_told_to_its_own_app_and_logged_unless_that_is_off(
    make_app, sql, caplog, log_errors
):
    jobs, other = make_app(log_errors=log_errors), make_app(prefix="other_")
    for app in (jobs, other):
        app.task(lambda: None, name="nothing")
    heard, overheard = listen(jobs, events.Error), listen(other, events.Error)
    with jobs.worker(lease=1), other.worker(lease=1):
        sql("DROP TABLE skiplock_worker")
        until(lambda: heard)
    assert isinstance(heard[0].exception, SchemaError)
    assert overheard == []
    logged = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert (heard[0].message in logged) is log_errors


def test_migrations_tell_of_their_progress(make_app, sql):
    jobs = make_app()
    heard = listen(jobs, events.Migration)
    sql("CREATE TABLE skiplock_job (id INTEGER)")
    with pytest.raises(SchemaError):
        jobs.migrate()
    sql("DROP TABLE skiplock_job")
    jobs.migrate()
    jobs.migrate()
    statuses = ["started", "failed", "started", "completed"]
    assert heard == [events.Migration(1, status) for status in statuses] + [
        events.Migration(2, status) for status in statuses[2:]
    ]


def test_a_handler_that_raises_is_logged_and_harms_nothing(jobs, caplog):
    @jobs.on(events.Completed)
    def plain(event):
        raise SystemExit

    @jobs.on(events.Completed)
    async def awaited(event):
        raise KeyboardInterrupt

    heard = listen(jobs, events.Completed)
    nothing = jobs.task(lambda: None, name="nothing")
    handles = jobs.enqueue_many([nothing.prepare()] * 2)
    jobs.worker().run(until_idle=True)
    assert {event.job.id for event in heard} == {handle.id for handle in handles}
    assert caplog.text.count("A handler of the event Completed raised.") == 4


def test_an_async_handler_runs_on_the_workers_loop_or_else_on_its_own(jobs):
    loops = []

    @jobs.task
    async def note():
        loops.append(asyncio.get_running_loop())

    for kind in (events.WorkerStopped, events.Closed):
        jobs.on(kind, lambda event: note())
    note.enqueue()
    jobs.worker().run(until_idle=True)
    jobs.close()
    assert [loop is loops[0] for loop in loops] == [True, True, False]


def test_a_slow_handler_holds_back_claims_and_never_outcomes(jobs, monkeypatch):
    monkeypatch.setattr(event_bus, "BACKLOG", 5)
    monkeypatch.setattr(event_bus, "HANDLER_TIMEOUT", 60)
    release, heard, ran = threading.Event(), [], []
    jobs.on(events.Completed, lambda event: heard.append(release.wait(60)))
    jobs.enqueue_many([jobs.task(lambda: ran.append(1), name="note").prepare()] * 2000)
    with jobs.worker():
        until(jobs._database.event_bus.is_backlogged)
        until(lambda: jobs.where(state="completed").count() == len(ran))
        assert jobs.where(state="ready").count() > 1000
        release.set()
        until(lambda: len(ran) == 2000)
    assert len(heard) == 2000


def test_a_handler_that_hangs_costs_events_and_no_jobs(jobs, monkeypatch, caplog):
    monkeypatch.setattr(event_bus, "BACKLOG", 5)
    monkeypatch.setattr(event_bus, "HANDLER_TIMEOUT", 0.05)
    release = threading.Event()
    jobs.on(events.Completed, lambda event: release.wait(60))
    jobs.enqueue_many([jobs.task(lambda: None, name="nothing").prepare()] * 200)
    with jobs.worker() as worker:
        until(lambda: worker.counts["completed"] == 200)
        until(lambda: "Events are dropped" in caplog.text)
        assert len(jobs._database.event_bus._backlog) < 200
        release.set()


def test_a_handler_can_be_removed_and_mistakes_are_named(jobs):
    heard = listen(jobs, events.Closed)
    jobs.close()
    jobs.off(events.Closed, heard.append)
    jobs.close()
    assert len(heard) == 1
    with pytest.raises(InvalidOption, match="no handler"):
        jobs.off(events.Closed, heard.append)
    for wrong in ("error", print, Warning):
        with pytest.raises(InvalidOption, match=r"skiplock\.events"):
            jobs.on(wrong)


def test_a_handler_can_be_for_one_task(jobs):
    @jobs.task(aliases=["bill"])
    def charge() -> None:
        raise Fail("declined")

    @jobs.task
    def other() -> None:
        raise Fail("not the one")

    heard, by_name = [], []
    jobs.on(events.Failed, task=charge)(heard.append)
    jobs.on(events.Failed, by_name.append, task="charge")
    other.enqueue()
    ids = [charge.enqueue().id, jobs.send("default", {}, task="bill").id]
    jobs.worker().run(until_idle=True)
    assert sorted((each.job.id, each.error.message) for each in heard) == [
        (id, "declined") for id in ids
    ]
    assert by_name == heard
    with pytest.raises(InvalidOption, match="the name of a declared task, got 'chrage'"):
        jobs.on(events.Failed, print, task="chrage")
    with pytest.raises(InvalidOption, match="WorkerStarted is not about a job"):
        jobs.on(events.WorkerStarted, print, task=charge)
