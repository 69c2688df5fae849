"""What operators change, what they are told of it, and what the activity log keeps."""

import threading
from datetime import timedelta

import pytest

from skiplock import InvalidOption, Retry, UsageError
from skiplock.monitor import Operator, Query
from skiplock.monitor.monitor import NotFound
from skiplock.monitor.query import CHANGES
from skiplock.store import activity, workers
from skiplock.store.activity import ActivityEntry
from skiplock.store.claim import claim
from tests.support.waiting import until

sqlite = pytest.mark.only("sqlite")
ONCE = Retry(attempts=1)


@pytest.fixture
def operator(monitor):
    return Operator(monitor, "ana 🙂")


def logged(monitor):
    return [(each.actor, each.action, each.outcome) for each in monitor.activity(None, 100)]


def change(operator, name, query):
    made = [operator.monitor.where(query)]
    with operator.changing(name, str(query), made):
        made[0].change(name, None)
    return CHANGES[name].summary(made)


def test_each_change_is_logged_with_who_made_it_and_a_refused_one_is_not(jobs, monitor, operator):
    jobs.send("q", 1)
    operator.override_queue("q", {"concurrency": 2})
    with pytest.raises(InvalidOption):
        operator.override_queue("q", {"concurrency": -1})
    until(lambda: monitor.now() > monitor.activity(None, 1)[0].at + 0.002)
    change(operator, "delete", Query("ready", "q"))
    assert logged(monitor) == [
        ("ana 🙂", "delete jobs: state ready; queue q", "Deleted 1 job."),
        ("ana 🙂", "override the queue q", "q now has concurrency 2."),
    ]


@sqlite
def test_a_change_is_logged_before_it_is_made(monitor, operator):
    with pytest.raises(KeyboardInterrupt), operator.recording("delete jobs: all"):  # noqa: PT012
        assert logged(monitor) == [("ana 🙂", "delete jobs: all", None)]
        raise KeyboardInterrupt
    assert logged(monitor)[0][2] == "It was stopped by KeyboardInterrupt."


def test_the_log_is_bounded_in_length_and_age(monitor, store, sql, table, monkeypatch):
    monkeypatch.setattr(activity, "MOST_ENTRIES", 3)
    for n in range(1, 6):
        store(activity.write, ActivityEntry("ana", "x" * 10_000 + "\0", id=n))
    sql(f"UPDATE {table('activity')} SET written_at = written_at - 100 + id")
    store(activity.prune)
    assert [each.id for each in monitor.activity(None, 9)] == [5, 4, 3]
    sql(f"UPDATE {table('activity')} SET written_at = 1 WHERE id = 4")
    store(activity.prune)
    newest, oldest = monitor.activity(None, 9)
    assert len(newest.action) < 2_100
    assert monitor.activity(newest.at, 9) == [oldest]


def test_a_dead_worker_and_its_rescued_jobs_are_logged_once(jobs, make_app, monitor, store):
    rescued, other = jobs.send("q", 1), jobs.send("q", 2)
    store(workers.beat, 7, "ann", 0.05, "{}", "")
    store(claim, 7, "q", 1, 10**6, {})
    jobs.handler("q")(lambda job: None)
    with jobs.worker(lease=1), jobs.worker(lease=1):
        rescued.result(30)
        until(lambda: 7 not in store(workers.last_heartbeats)[1])
    assert sorted(logged(monitor)) == [
        ("worker ann", "died", "It stopped sending heartbeats."),
        ("worker ann", "lost its claims", "Rescued 1 job that the worker had claimed."),
    ]
    assert [each.jobs for each in monitor.job(rescued.id).rescues] == [[rescued.id]]
    assert monitor.job(other.id).rescues == []


def test_a_worker_is_paused_resumed_and_stopped(jobs, operator):
    jobs.handler("q")(lambda job: job.data)
    with jobs.worker(name="ann", lease=2) as ann, jobs.worker(name="bob", queues=["x"]) as bob:
        with pytest.raises(NotFound, match="Did you mean 'ann'"):
            operator.command_workers(["anne"], "pause")
        operator.command_workers(["ann"], "pause")
        until(lambda: ann.paused)
        handle = jobs.send("q", 1)
        [status] = until(lambda: [each for each in jobs.workers() if each.paused])
        assert handle.get().state == "ready"
        operator.command_workers([str(status.id)], "resume")
        assert handle.result(30) == 1
        operator.command_workers(["ann"], "stop")
        assert ann.wait(30)
        assert (bob.paused, bob.wait(0)) == (False, False)


@sqlite
def test_a_stop_is_not_replaced_and_an_old_worker_takes_no_command(operator, store):
    for id in (7, new := workers.new_id()):
        store(workers.beat, id, str(id), 60, "{}", "")
    with pytest.raises(UsageError, match=r"release 0\.1 take no commands: 7"):
        operator.command_workers(None, "pause")
    for command in ("stop", "resume"):
        operator.command_workers([str(new)], command)
    assert store(workers.last_heartbeats)[1][new].command == "stop"


@sqlite
def test_a_running_job_is_not_said_to_be_cancelled(jobs, operator):
    started, release = threading.Event(), threading.Event()
    jobs.handler("q")(lambda job: started.set() or release.wait(60))
    running = jobs.send("q", 1)
    jobs.send("q", 2, delay=3600)
    with jobs.worker():
        assert started.wait(30)
        report = change(operator, "cancel", Query(queue="q"))
        release.set()
        assert running.result(30) is True
    assert report.startswith("Cancelled 1 job. Asked 1 running job to stop.")


def test_dead_letters_are_told_apart_by_origin_and_a_deleted_one_is_not_offered(
    jobs, monitor, operator
):
    for queue in ("a", "é"):
        jobs.queue(queue, dead_letter="dead", retry=ONCE)
        jobs.handler(queue)(lambda job: 1 / 0)
    first, *_ = [jobs.send(queue, 0) for queue in "a" + "é" * 10]
    workflow = jobs.enqueue_workflow(jobs.prepare("a", 0))
    jobs.worker().run(until_idle=True)
    assert monitor.letter_origins("dead") == {"a": 2, "é": 10}
    with pytest.raises(UsageError, match=r"No step was retried.*needs a redrive, from dead"):
        operator.retry_workflow(workflow.id)
    letter = monitor.job(first.id).letter
    assert monitor.job(letter).job.original.id == first.id
    change(operator, "delete", Query(ids=(letter,)))
    assert monitor.job(first.id).letter is None
    assert change(operator, "redrive", Query(failed_in="é")) == "Redrove 10 jobs."
    assert monitor.letter_origins("dead") == {"a": 1}
    change(operator, "delete", Query(queue="dead"))
    with pytest.raises(UsageError, match=r"retried\. A step whose dead letter was deleted"):
        operator.retry_workflow(workflow.id)


def test_jobs_are_found_by_copied_text_by_header_and_by_when_they_ended(jobs, monitor):
    @jobs.task
    def ship(order: int, to: str): ...

    headers = {"tenant": "acme", "token": "hunter2"}
    first = ship.using(headers=headers).enqueue(31337, "Ann Lee")
    jobs.worker().run(until_idle=True)
    ended = first.get().finished_at
    second = ship.using(headers={"tenant": "acme-2"}).enqueue(3, "Bo")

    def found(**filters):
        return [job.id for job in monitor.page(Query(**filters), seconds=5).jobs]

    for text in ("order=31337", 'order=31337, to="Ann Lee"', '"order": 31337', "ann lee"):
        assert found(search=text) == [first.id]
    assert found(header="tenant=acme") == [first.id]
    assert found(header=("tenant=acme", "tenant=acme-2"), search="order=3,") == [second.id]
    assert found(header="token=hunter2") == []  # A secret cannot be guessed.
    with pytest.raises(InvalidOption, match="as in tenant=acme"):
        found(header="tenant")
    before, after = ended - timedelta(seconds=1), ended + timedelta(seconds=1)
    assert found(finished_after=before, finished_before=after) == [first.id]
    assert found(finished_after=after) == found(finished_before=before) == []
    assert found(state="ready", finished_before=after) == []
    assert jobs.where(finished_before=after).count() == 1
