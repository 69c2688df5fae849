"""Jobs in child processes, threads that outlive their timeout, and the supervisor."""

import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import Pipe

import pytest

from skiplock import JobCancelled, JobFailed, Retry, UsageError, current_job
from skiplock.worker.execution.process_pool import _START
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq

on_one_database = pytest.mark.only("sqlite")


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


@pytest.mark.slow
def test_a_child_is_killed_at_its_timeout_with_all_that_it_started(fleet):
    options = {"timeout": 0.5, "retry": Retry(attempts=2, delay=0)}
    handle = fleet.send("hog_child", 1, options=options)
    fleet.worker()
    first, second = fleet.wait_for(2)
    assert is_gone(first.pid)
    with pytest.raises(JobFailed, match="JobTimeout"):
        handle.result(20)
    assert is_gone(second.pid)
    for event in fleet.events("grandchild"):
        until(lambda: is_gone(event.key))  # noqa: B023


@pytest.mark.slow_except("sqlite")
def test_a_child_is_killed_on_cancel(fleet):
    handle = fleet.send("in_child", 1)
    fleet.worker()
    [start] = fleet.wait_for(1)
    handle.cancel()
    with pytest.raises(JobCancelled):
        handle.result(20)
    assert is_gone(start.pid)


@pytest.mark.slow
@on_one_database
@pytest.mark.parametrize(
    ("why", "state"), [("timeout", "failed"), ("cancel", "cancelled"), ("stop", "ready")]
)
def test_a_child_runs_its_finally_before_it_is_killed(fleet, why, state):
    options = {"timeout": 1, "on_timeout": "fail"} if why == "timeout" else {}
    handles = [
        fleet.send("tidy_child", 1, options=options),
        fleet.send("atidy_child", 2, options=options),
        fleet.send("tidy_child", 3, options=options, hangs=True),
        fleet.send("atidy_child", 4, options=options, hangs=True),
    ]
    worker = fleet.worker("--grace=0")
    starts = fleet.wait_for(4)
    if why == "cancel":
        fleet.app.where(state="running").cancel()
    elif why == "stop":
        worker.terminate()
    until(lambda: {each.get().state for each in handles} == {state})
    assert sorted(event.key for event in fleet.events("end")) == [1, 2, 3, 4]
    assert worker.log.count(f"tidied after a {why}") == 4
    assert [event.key for event in starts if not is_gone(event.pid)] == []
    errors = [error.type for each in handles for error in each.get().errors]
    assert errors == ["JobTimeout"] * 4 * (why == "timeout")


@pytest.mark.slow
@on_one_database
def test_a_child_that_logs_without_pause_is_stopped(fleet):
    handle = fleet.send("chatty_child", 1, options={"timeout": 0.2, "on_timeout": "fail"})
    fleet.worker("--until-idle").succeeded()
    assert [error.type for error in handle.get().errors] == ["JobTimeout"]
    assert len(fleet.events("end")) == 1


@pytest.mark.slow
def test_a_child_that_dies_fails_its_own_attempt_and_no_more(fleet):
    fleet.open()
    crash = fleet.send("crash_child", 1, options={"retry": Retry(attempts=2, delay=0)})
    others = fleet.send_many("in_child", range(2, 12))
    worker = fleet.worker("--until-idle", "--concurrency=2").succeeded()
    with pytest.raises(JobFailed, match=r"ProcessDied: .*signal 9"):
        crash.result(0)
    children = {each.result(0) for each in others}
    assert worker.pid not in children
    assert len(children) <= 4, "children are used again"
    assert all(map(is_gone, children))


def test_a_child_has_transactions_the_current_job_and_logs(fleet, sql):
    sql("CREATE TABLE ledger (entry integer)")
    good, bad = fleet.send_many("ledger_in_child", [1, -1])
    worker = fleet.worker("--until-idle", "--name=ada").succeeded()
    assert good.result(0) == "written"
    assert "no such order" in bad.get().errors[0].traceback
    assert (sql("SELECT entry FROM ledger"), fleet.starts()) == ([(1,)], {1: 1})
    assert worker.log.count("hello from ada") == 2


@pytest.mark.slow
@on_one_database
def test_a_child_does_not_outlive_its_worker(fleet):
    fleet.send("in_child", 1)
    worker = fleet.worker()
    [start] = fleet.wait_for(1)
    worker.kill()
    until(lambda: is_gone(start.pid))


def test_a_child_whose_worker_dies_before_greeting_it_ends_quietly():
    ours, theirs = Pipe()
    ours.close()
    lifeline = {"stdin": subprocess.PIPE, "start_new_session": True}
    command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
    with (
        theirs,
        subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stderr=subprocess.PIPE, **lifeline
        ) as child,
    ):
        assert (child.stderr.read(), child.wait(20)) == (b"", 0)


@on_one_database
def test_a_task_that_a_child_cannot_import_is_refused(jobs):
    jobs.task(lambda: None, name="local", executor="process")
    with pytest.raises(UsageError, match=r"task 'local'.*top level of a module"):
        jobs.worker().run()


@pytest.mark.slow
@pytest.mark.pgmq("other")
def test_a_thread_past_its_timeout_keeps_its_claim_and_for_a_lease_its_slot(jobs):
    events, release = [], threading.Event()

    @jobs.task(timeout=0.2, retry=Retry(attempts=2, delay=0))
    def stuck() -> None:
        events.append("start")
        release.wait(60)
        events.append("end")
        assert not current_job().cancelled

    @jobs.task(queue="other")
    def other() -> None: ...

    handle = stuck.enqueue()
    with jobs.worker(concurrency=1, lease=1.5):
        until(lambda: events)
        waiting = other.enqueue()
        with jobs.worker(queues=["default"], lease=1.5):
            time.sleep(3.5)
            waiting.result(20)
            began, held = waiting.get().started_at - waiting.get().created_at, list(events)
            release.set()
            handle.result(20)
    assert (held, began.total_seconds() > 1) == (["start"], True)
    assert events == ["start", "end"] * 2
    assert "release.wait(60)" in handle.get().errors[0].traceback


@pytest.mark.slow
@on_one_database
def test_the_supervisor_replaces_a_dead_worker_and_drains_all_on_sigterm(fleet):
    handles = fleet.send_many("gated", range(2))
    supervisor = fleet.worker("--processes=2", "--concurrency=1", "--lease=1")
    first, second = fleet.wait_for(2)
    os.kill(first.pid, signal.SIGKILL)
    third = fleet.wait_for(3)[-1]

    # As a service manager does it: to every process at once, which must not count as two.
    for pid in (supervisor.pid, second.pid, third.pid):
        os.kill(pid, signal.SIGTERM)
    until(lambda: supervisor.log.count("Stopping") == 2)
    time.sleep(0.5)
    fleet.open()
    supervisor.succeeded()
    assert {each.result(0) for each in handles} == {second.pid, third.pid}


@pytest.mark.slow
@on_one_database
def test_workers_stop_when_their_supervisor_dies(fleet):
    supervisor = fleet.worker("--processes=1")
    pid = fleet.send("quick", 1).result(20)
    supervisor.kill()
    until(lambda: is_gone(pid))


@pytest.mark.slow_except("sqlite")
@on_one_database
def test_the_supervisor_gives_up_on_an_app_that_cannot_start(fleet):
    supervisor = fleet.worker("--processes=2", app="no_such_app")
    assert supervisor.wait(30) == 1
    assert "There is no module 'no_such_app'" in supervisor.log


@pytest.mark.first_case_fast
@pytest.mark.slow_except("sqlite")
@on_one_database
@pytest.mark.parametrize("limit", ["--max-jobs=3", "--max-memory-mb=150"])
def test_a_worn_worker_is_replaced_without_cutting_a_job_short(fleet, limit):
    long = fleet.send("gated", 0)
    supervisor = fleet.worker(limit, "--grace=0")
    [start] = fleet.wait_for(1)
    for key in range(1, 6):
        if "retires" in supervisor.log:
            break
        last = fleet.send("hoard", key)
        until(lambda: last.get().state == "completed" or "retires" in supervisor.log)  # noqa: B023
    until(lambda: "retires" in supervisor.log)
    after = fleet.send("quick", 99)
    time.sleep(0.5)
    fleet.open()
    assert long.result(20) == start.pid
    assert after.result(20) != start.pid
    assert set(fleet.starts().values()) == {1}


@pytest.mark.slow_except("sqlite")
@on_one_database
def test_a_log_record_that_cannot_be_pickled_harms_no_job(fleet):
    handle = fleet.send("logs_in_child", 1)
    worker = fleet.worker("--until-idle").succeeded()
    assert (handle.get().state, fleet.starts()) == ("completed", {1: 1})
    assert "odd" in worker.log


@pytest.mark.slow
@on_one_database
def test_a_childs_death_is_noticed_though_it_has_forked(fleet):
    handle = fleet.send("forks_and_dies", 1, options={"retry": Retry(attempts=1)})
    fleet.worker()
    [grandchild] = fleet.wait_for(1, "grandchild")
    fleet.open()
    with pytest.raises(JobFailed, match=r"ProcessDied: .*status 3"):
        handle.result(20)
    until(lambda: is_gone(grandchild.key))


@pytest.mark.slow
@on_one_database
def test_workers_that_retire_quickly_still_rescue(fleet):
    orphan = fleet.send("gated", 0)
    doomed = fleet.worker("--lease=2")
    fleet.wait_for(1)
    doomed.kill()
    fleet.open()
    fleet.send_many("nap", range(1, 2_000), seconds=0.05)
    fleet.worker("--lease=2", "--max-jobs=1", "--concurrency=1")
    orphan.result(30)
