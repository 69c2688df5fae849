"""Heartbeats while a handler keeps the GIL, and the process that writes them."""

import ctypes
import sys
import time
from functools import partial

import psutil
import pytest

from skiplock import JobFailed, Retry
from skiplock.db.url import parse_url
from tests.support.waiting import until
from tests.worker.test_crashes import freeze_outside_sqlites_lock

slow = pytest.mark.slow


def companions(pid=None):
    children = psutil.Process(pid).children()
    return {each for each in children if "watch.py" in " ".join(each.cmdline())}


def with_rescuer(fleet, *options, lease=4):
    """Start a worker, and another that only rescues and has been up for long enough to do so."""
    workers = [fleet.worker(f"--lease={lease}", *more).started() for more in (options, ["-qother"])]
    time.sleep(lease)
    return workers


@slow
@pytest.mark.pgmq
@pytest.mark.parametrize(
    ("count", "seconds", "times"), [(1, 9, 1), (16, 0.4, 2)], ids=["one call", "many calls"]
)
def test_jobs_that_keep_the_gil_start_once_and_so_do_their_neighbours(fleet, count, seconds, times):
    _, rescuer = with_rescuer(fleet)
    handles = [fleet.send("gated", -1)]
    fleet.wait_for(1)
    handles += fleet.send_many("keep_gil", range(count), seconds=seconds, times=times)
    fleet.wait_for(count, "end")
    fleet.open()
    for handle in handles:
        handle.result(30)
    assert fleet.starts() == dict.fromkeys(range(-1, count), 1)
    assert "Rescued" not in rescuer.log


@slow
def test_keeping_the_gil_interrupts_no_job_under_a_cap(fleet):
    fleet.app.queue("default").override(concurrency=2)
    worker, _ = with_rescuer(fleet)
    handles = [fleet.send("gated", 1), fleet.send("keep_gil", 2, seconds=7)]
    handles[1].result(30)
    fleet.open()
    handles[0].result(30)
    assert fleet.starts() == {1: 1, 2: 1}
    assert "Interrupting" not in worker.log


@slow
@pytest.mark.only("postgresql")
def test_an_async_job_that_keeps_the_gil_is_covered_once_its_worker_has_stalled(fleet):
    worker, _ = with_rescuer(fleet)
    fleet.send("async_keep_gil", 1, seconds=1).result(20)
    fleet.send("async_keep_gil", 2, seconds=7).result(30)
    assert fleet.starts() == {1: 1, 2: 1}
    assert len(companions(worker.pid)) == 1


@slow
def test_a_frozen_worker_is_rescued_though_its_companion_runs(fleet, kind, sql, table):
    fleet.send("gated_thread", 1)
    frozen = fleet.worker("--lease=1.5")
    fleet.wait_for(1)
    [companion] = companions(frozen.pid)
    freeze_outside_sqlites_lock(frozen, kind, sql, table)
    heir = fleet.worker("--lease=1.5")
    assert fleet.wait_for(2)[1].pid == heir.pid
    assert companion.is_running()


@slow
@pytest.mark.only("postgresql", "sqlite")
def test_a_job_that_keeps_the_gil_far_past_its_timeout_is_rescued(fleet):
    _, rescuer = with_rescuer(fleet)
    options = {"timeout": 0.5, "retry": Retry(attempts=1)}
    handle = fleet.send("keep_gil", 1, options=options, seconds=100)
    fleet.wait_for(1)
    until(lambda: "Rescued 1 job" in rescuer.log)
    fleet.worker()
    with pytest.raises(JobFailed, match="Interrupted"):
        handle.result(20)


@slow
@pytest.mark.only("sqlite")
def test_a_supervised_worker_that_a_job_has_frozen_is_replaced(fleet):
    options = {"timeout": 0.5, "retry": Retry(attempts=1)}
    handle = fleet.send("keep_gil", 1, options=options, seconds=100)
    supervisor = fleet.worker("--lease=1", "--processes=1")
    with pytest.raises(JobFailed, match="Interrupted"):
        handle.result(30)
    assert "died (-9)" in supervisor.log


@slow
def test_a_death_is_known_without_waiting_for_the_lease(fleet):
    fleet.send("gated_thread", 1)
    doomed = fleet.worker("--lease=600")
    fleet.wait_for(1)
    [companion] = companions(doomed.pid)
    doomed.kill()
    heir = fleet.worker("--lease=600")
    assert fleet.wait_for(2)[1].pid == heir.pid
    until(lambda: not companion.is_running() or companion.status() == psutil.STATUS_ZOMBIE)


@slow
@pytest.mark.only("postgresql")
def test_a_companion_that_is_killed_is_replaced(fleet):
    worker, _ = with_rescuer(fleet)
    fleet.open()
    fleet.send("gated_thread", 1).result(20)
    [first] = companions(worker.pid)
    first.kill()
    until(lambda: "companion process has ended" in worker.log)
    fleet.send("keep_gil", 2, seconds=7).result(30)
    assert fleet.starts() == {1: 1, 2: 1}


@slow
@pytest.mark.only("mysql")
def test_the_companion_connects_with_the_password_that_a_function_gave(jobs, make_app, url, sql):
    address = parse_url(url).params
    user = f"user_{address['database'][-12:]}"
    sql(f"CREATE USER {user}@'{address['host']}' IDENTIFIED BY 'token'")
    sql(f"GRANT ALL ON {address['database']}.* TO {user}@'{address['host']}'")
    place = f"{address['host']}:{address['port']}/{address['database']}"
    app = make_app(f"mysql://{user}@{place}", password=lambda: "token")

    @app.task
    def hold() -> None:
        ctypes.PyDLL(None).usleep(6_000_000)

    with app.worker(lease=4) as worker:
        first = worker._runtime._heartbeat.lease
        hold.enqueue().result(30)
        until(lambda: worker.ready)
        assert worker._runtime._heartbeat.lease is first, "the lease expired"


@pytest.mark.only("sqlite")
def test_only_a_plain_def_starts_a_companion_and_it_ends_with_the_worker(jobs):
    async def awaited() -> None: ...

    def plain() -> None: ...

    awaited, plain = jobs.task(awaited), jobs.task(plain)
    before = companions()
    with jobs.worker(lease=600):
        awaited.enqueue().result(10)
        assert companions() <= before
        plain.enqueue().result(10)
        assert len(companions() - before) == 1
    assert companions() <= before


@pytest.mark.only("sqlite")
def test_jobs_run_where_no_companion_can_start(jobs, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    task = jobs.task(lambda: 1, name="one")
    with jobs.worker():
        assert [task.enqueue().result(10) for _ in range(2)] == [1, 1]
    assert caplog.text.count("not a Python interpreter") == 1


@slow
@pytest.mark.only("sqlite")
def test_a_job_with_a_short_timeout_does_not_limit_how_long_another_keeps_the_gil(fleet):
    short = {"timeout": 0.5}
    calls = [fleet.call("quick", 1, options=short), fleet.call("keep_gil", 2, seconds=9)]
    handles = fleet.app.enqueue_many(calls)
    supervisor = fleet.worker("--lease=4", "--processes=1")
    handles[1].result(60)
    assert (fleet.starts()[2], "died" in supervisor.log) == (1, False)


@pytest.mark.only("sqlite")
def test_a_hold_that_begins_as_the_companion_is_heard_does_not_end_the_lease(jobs, monkeypatch):
    jobs.task(lambda: None, name="work")
    with jobs.worker(lease=600) as worker:
        heartbeat, now = worker._runtime._heartbeat, time.monotonic()
        lease = heartbeat.lease
        with monkeypatch.context() as patch, heartbeat._extending:
            hold = partial(patch.setattr, "skiplock.worker.heartbeat.monotonic", lambda: now + 700)
            patch.setattr(heartbeat._companion, "beats", lambda: hold() or [])
            heartbeat.extend(now, 600)
            assert heartbeat.lease is lease


@slow
@pytest.mark.only("postgresql")
def test_a_worker_whose_jobs_keep_the_gil_still_rescues(fleet):
    fleet.send("gated", -1, "other")
    doomed = fleet.worker("--lease=4", "-qother")
    fleet.wait_for(1)
    fleet.send_many("keep_gil", range(30), seconds=2.5)
    survivor = fleet.worker("--lease=4", "--concurrency=1", "-qdefault")
    fleet.wait_for(2)
    doomed.kill()
    until(lambda: "Rescued 1 job" in survivor.log, timeout=45)


@slow
@pytest.mark.only("sqlite")
def test_an_interpreter_that_a_script_starts_takes_no_live_worker_for_dead(
    jobs, monkeypatch, tmp_path
):
    script = tmp_path / "python-wrapper"
    script.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    starts = []
    handle = jobs.task(lambda: starts.append(1) or time.sleep(4), name="work").enqueue()
    with jobs.worker():
        handle.result(20)
    assert starts == [1]
