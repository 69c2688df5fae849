"""The test kit, and its pytest plugin."""

import asyncio
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from time import sleep
from unittest.mock import ANY

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from skiplock import (
    DatabaseError,
    Fail,
    Inject,
    Rate,
    Retry,
    Skiplock,
    Unique,
    UsageError,
    current_job,
)
from skiplock.integrations.fastapi import install
from skiplock.testing import Kit
from tests.cli.test_main import skiplock, write
from tests.support.waiting import until

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)


@dataclass
class Order:
    id: int
    at: datetime


@pytest.fixture
def app(tmp_path):
    """Its own database must never be touched."""
    app = Skiplock(f"sqlite:///{tmp_path}/real.db")
    yield app
    assert not (tmp_path / "real.db").exists()


@pytest.fixture
def kit(app):
    with Kit(app, now=NOON) as kit:
        yield kit


def test_it_tells_what_was_enqueued(app, kit):
    @app.task
    def ship(order: Order, express: bool = False, carrier=Inject(list)): ...

    first, _, sent = ship.enqueue(Order(1, NOON)), ship.enqueue(Order(2, NOON)), app.send("q", 1)
    assert kit.assert_enqueued(ship, order=Order(1, ANY), express=False).id == first.id
    assert [len(kit.enqueued(ship)), len(kit.enqueued())] == [2, 3]
    assert [job.id for job in kit.enqueued("q")] == [sent.id]
    with pytest.raises(AssertionError, match=r"found 0. Enqueued:\n  ship\(order=Order\(id=1"):
        kit.assert_enqueued(ship, Order(1, NOON), True)
    with pytest.raises(AssertionError, match="found 2"):
        kit.assert_enqueued(ship, ANY)


def test_a_drain_runs_what_jobs_enqueue_and_raises_what_they_raise(app, kit):
    @app.task
    def count_down(n: int):
        count_down.enqueue(n - n // n)

    count_down.enqueue(2)
    with pytest.raises(AssertionError, match=r"(?s)1 attempt.*ZeroDivisionError"):
        kit.drain()
    assert kit.drain() == {}
    assert kit.run_for(60, allow_failures=True) == {"retried": 1, "failed": 1}


@pytest.mark.parametrize("limit", ["rate", "group_rate", "limiter"])
def test_a_drain_leaves_what_a_rate_holds_and_run_for_runs_it_in_time(app, kit, limit):
    rate, minutes = Rate(2, per=60), []
    app.queue("default", **({} if limit == "limiter" else {limit: rate}))
    limiters = [app.limiter("vendor", rate=rate)] if limit == "limiter" else []

    @app.task(group="g", limiters=limiters)
    def call(n: int):
        minutes.append(round((current_job().started_at - NOON).total_seconds() / 60))

    app.enqueue_many(map(call.prepare, range(7)))
    assert kit.drain() == {"completed": 2}
    kit.advance(61)
    assert kit.drain() == {"completed": 2}
    assert kit.run_for(3600) == {"completed": 3}
    assert minutes == [0, 0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("paused", ["queue", "limiter"])
def test_run_for_runs_jobs_when_their_pause_ends(app, kit, paused):
    vendor = app.limiter("vendor", concurrency=1)
    handle = app.task(lambda: None, name="call", limiters=[vendor]).enqueue()
    (vendor if paused == "limiter" else app.queue("default")).pause(600)
    assert kit.drain() == {}
    assert kit.run_for(3600) == {"completed": 1}
    assert 600 <= (handle.get().started_at - NOON).total_seconds() < 660


def test_a_drain_runs_a_new_job_that_passes_the_ones_that_a_rate_holds(app, kit):
    vendor, ran = app.limiter("vendor", rate=Rate(1, per=60)), []

    @app.task(limiters=[vendor.use(key=lambda key: key)])
    def call(key: int):
        sleep(0.1)  # So that the worker has found the duplicate held before the next job exists.
        ran.append(key)
        if key < 3:
            app.enqueue_many([call.prepare(key + 1)] * 2)

    app.enqueue_many([call.prepare(0)] * 2)
    kit.drain(concurrency=4)
    assert ran == [0, 1, 2, 3]


def test_a_drain_that_would_not_end_names_the_job(app, kit):
    @app.task
    async def hang():
        await asyncio.sleep(60)

    hang.enqueue()
    with pytest.raises(AssertionError, match="task='hang'"):
        kit.drain(timeout=0.2)


def test_a_drain_under_frozen_timers_is_refused(app, kit, monkeypatch):
    monkeypatch.setattr("skiplock.testing.kit.monotonic", lambda: 0)
    with pytest.raises(UsageError, match="freeze_time"):
        kit.drain()


def test_the_clock_moves_everything_that_waits_for_time(app, url):
    app.queue("default", dead_letter="dead")

    @app.task(retry=Retry(attempts=2, delay=600, jitter=0), unique=Unique.throttle(3600))
    def fail():
        raise ValueError

    nothing = app.task(lambda: None, name="nothing")
    with Kit(app, url=url, now=NOON) as kit:
        failing = fail.enqueue()
        delayed, timed = app.enqueue_many(
            [nothing.using(delay=900).prepare(), nothing.using(at=NOON + timedelta(1)).prepare()]
        )
        assert kit.drain(allow_failures=True) == {"retried": 1}
        kit.advance(590)
        assert (kit.drain(), fail.enqueue().created) == ({}, False)
        kit.advance(timedelta(seconds=310))
        assert delayed.get().state == "ready"
        assert kit.drain(allow_failures=True) == {"completed": 1, "failed": 1}
        [letter] = kit.enqueued("dead")
        for moment in (letter.created_at, failing.get().finished_at, kit.now):
            assert NOON + timedelta(seconds=900) < moment < NOON + timedelta(seconds=1000)
        kit.advance(NOON + timedelta(1))
        assert timed.get().state == "ready"
        assert fail.enqueue().get().created_at > NOON + timedelta(1)
        with pytest.raises(UsageError, match="cannot go back"):
            kit.advance(NOON)


def test_a_jump_misses_ticks_and_running_for_a_time_misses_none(app, kit):
    ticks = []
    note = app.task(lambda: ticks.append(current_job().tick.isoformat()), name="note")
    app.schedule("daily", "0 8 * * *", note.prepare(), tz="Asia/Bangkok")
    kit.advance(timedelta(days=3))
    kit.assert_enqueued(note)
    kit.run_for(timedelta(days=2))
    assert ticks == [f"2031-03-0{day}T08:00:00+07:00" for day in (4, 5, 6)]


def test_moving_the_clock_under_a_running_worker_doubles_nothing(app, kit):
    release, starts = threading.Event(), []

    @app.task
    def hold():
        starts.append(current_job().id)
        release.wait(30)

    held, later = hold.enqueue(), hold.using(delay=3600).enqueue()
    with app.worker(lease=1) as worker:
        until(lambda: worker._runtime and worker._runtime._heartbeat.steady_for() > 1)
        kit.advance(3600)
        worker._runtime._rescuer._rescue()
        kit.wait_for(later, "running")
        release.set()
        assert kit.wait_for(held).state == kit.wait_for(held.id, "running").state == "completed"
    assert starts == [held.id, later.id]


@pytest.mark.parametrize("how", ["spin", "block", "await"])
def test_a_task_for_a_child_process_is_stopped_at_its_timeout(app, kit, how):
    release = threading.Event()

    def plain() -> None:
        while not release.is_set():
            if how == "block":
                release.wait(30)

    async def awaited() -> None:
        plain()

    options = {"executor": "process", "timeout": 0.05, "on_timeout": "fail"}
    handle = app.task(awaited if how == "await" else plain, **options).enqueue()
    try:
        assert kit.drain(allow_failures=True, timeout=10) == {"failed": 1}
    finally:
        release.set()
    assert [error.type for error in handle.get().errors] == ["JobTimeout"]


def test_a_wait_that_cannot_succeed_says_why(app, kit):
    @app.task
    def fail():
        raise Fail("for good")

    handle = fail.enqueue()
    with pytest.raises(AssertionError, match="No worker is running"):
        kit.wait_for(handle, timeout=0)
    with app.worker(), pytest.raises(AssertionError, match=r"(?s)never be completed.*for good"):
        kit.wait_for(handle)


def test_async_jobs_keep_to_one_loop(app, kit):
    loops = []

    @app.task
    async def note():
        loops.append(asyncio.get_running_loop())

    for _ in range(2):
        note.enqueue()
        kit.drain()

    async def test():
        handle = await note.using(delay=60).aenqueue()
        with pytest.raises(UsageError, match="adrain"):
            kit.drain()
        await kit.arun_for(60)
        await kit.await_for(handle)
        async with app.worker(queues=["idle"]):
            await note.aenqueue()
            await asyncio.to_thread(kit.drain)
        return asyncio.get_running_loop()

    own = asyncio.run(test())
    assert loops == [loops[0], loops[0], own, own]


def test_a_process_task_stays_where_its_services_are_replaced(app, kit):
    @app.task(executor="process")
    async def work(word=Inject(str)) -> tuple[int, str]:
        return os.getpid(), word

    kit.override(str, lambda: "fake")
    handle = work.enqueue()
    kit.drain()
    assert handle.result(0) == (os.getpid(), "fake")


def test_it_leaves_the_app_and_its_database_as_they_were(jobs, url, sql, kind):
    nothing = jobs.task(lambda: None, name="nothing")
    real = nothing.using(delay=60).enqueue()
    tables = "sqlite_master" if kind == "sqlite" else "information_schema.tables"
    count = f"SELECT COUNT(*) FROM {tables}" + " WHERE table_schema = DATABASE()" * (
        kind == "mysql"
    )
    before = sql(count)
    with Kit(jobs, url=url) as kit:
        assert kit.enqueued() == []
        with (connection := sql.connect()):
            nothing.using(connection=connection).enqueue()
            connection.commit()
        kit.override(list, dict)
        kit.advance(3600)
        assert kit.drain() == {"completed": 1}
        forgotten = jobs.worker().__enter__()
    assert (forgotten.wait(0), jobs.overrides, sql(count)) == (True, {}, before)
    with jobs.worker(), pytest.raises(UsageError, match="Enter the Kit first"):
        Kit(jobs).__enter__()
    assert [(job.id, job.state) for job in jobs.where()] == [(real.id, "scheduled")]


def test_a_job_that_outlasts_its_test_cannot_reach_the_real_database(app, monkeypatch):
    monkeypatch.setattr("skiplock.testing.kit.LINGER", 0)
    release, done = threading.Event(), threading.Event()

    @app.task
    def linger():
        release.wait(30)
        with suppress(DatabaseError):
            app.send("late", 1)
        done.set()

    kit = Kit(app).__enter__()
    handle = linger.enqueue()
    app.worker().__enter__()
    kit.wait_for(handle, "running")
    until(lambda: kit._started)
    with pytest.raises(UsageError, match="still running"):
        kit.__exit__()
    release.set()
    assert done.wait(30)


def test_the_plugin_uses_what_its_factory_made_for_the_kit(tmp_path):
    web = Starlette()
    plugin = install(web, lambda web: f"sqlite:///{tmp_path}/real.db")
    with Kit(plugin.skiplock()) as kit, TestClient(web):
        web.state.skiplock.send("q", 1)
        assert len(kit.enqueued()) == 1
    assert not (tmp_path / "real.db").exists()


def test_a_connection_to_the_real_database_gets_no_job(jobs, sql):
    with Kit(jobs), pytest.raises(UsageError, match="skiplock_url"):
        jobs.send("q", 1, connection=sql.connect())


def test_the_plugin_gives_each_test_a_store_of_its_own(tmp_path):
    files = {
        "pytest.ini": "[pytest]\nskiplock_app = shop:jobs\npythonpath = .",
        "shop.py": """
            from skiplock import Skiplock
            jobs = Skiplock()

            @jobs.task
            def ping(): ...
        """,
        "test_shop.py": """
            import pytest
            from datetime import UTC, datetime
            from shop import ping

            @pytest.mark.skiplock(now=datetime(2001, 1, 1, tzinfo=UTC))
            @pytest.mark.parametrize("again", range(2))
            def test_ping(skiplock_kit, again):
                ping.enqueue()
                assert skiplock_kit.assert_enqueued(ping).created_at.year == 2001
        """,
    }
    write(tmp_path, files)
    command = sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:django"
    assert "2 passed" in skiplock(tmp_path, command=command).stdout
