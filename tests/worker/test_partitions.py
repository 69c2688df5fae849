"""Workers that are cut off, or whose heartbeats wait in a full pooler, while others are not."""

import time
from contextlib import ExitStack

import pytest

from skiplock import ConnectionLost, Fail, JobFailed, Rate, Retry, current_job, events
from tests.conftest import started
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer
from tests.support.waiting import until

pytestmark = pytest.mark.slow

servers = pytest.mark.only("postgresql", "mysql")
LIMITS = {"ordered": True, "concurrency": 1, "group_concurrency": 1}


def cut_off_and_replace(fleet, url):
    """Cut off the worker that runs job 1, and return it once another has started that job."""
    with Proxy(url) as proxy:
        first = fleet.worker("--lease=3", url=proxy.url)
        fleet.wait_for(1)
        fleet.worker("--lease=3").started()
        proxy.blackout()
        fleet.wait_for(2)
    return first


@servers
@pytest.mark.parametrize("limit", [*LIMITS, "limiter"])
def test_a_capped_job_is_interrupted_before_it_is_rescued(fleet, url, limit):
    options = {"group": "one"}
    if limit == "limiter":
        options["limiters"] = [fleet.app.limiter("vendor", concurrency=1)]
    else:
        fleet.app.queue("default").override(**{limit: LIMITS[limit]})
    handles = fleet.send_many("gated", [1, 2], options=options)
    cut_off_and_replace(fleet, url)
    [interrupted], [_, again] = fleet.events("cancelled"), fleet.events()
    assert interrupted.at < again.at
    fleet.open()
    assert [(each.result(20), each.get().attempt) for each in handles] == [(again.pid, 1)] * 2
    assert [each.key for each in fleet.events("end")] == [1, 2]


@pytest.mark.only("postgresql")
@pytest.mark.pgmq
@pytest.mark.parametrize("task", ["gated", "gated_thread", "in_child"])
def test_no_kind_of_handler_takes_effect_out_of_order(fleet, url, task):
    fleet.app.queue("default").override(ordered=True, failure_blocks=False)
    handles = fleet.send_many(task, [1, 2], options={"group": "one"})
    first = cut_off_and_replace(fleet, url)
    fleet.open()
    handles[1].result(20)
    assert [(each.key, each.pid == first.pid) for each in fleet.events("end")] == [
        (1, False),
        (2, False),
    ]


@servers
def test_an_outage_interrupts_only_capped_jobs_and_spends_no_attempt(fleet, url):
    fleet.app.queue("capped").override(concurrency=5)
    fleet.app.queue("rated").override(rate=Rate(100))
    handles = [fleet.send("gated", *each) for each in enumerate(["default", "rated", "capped"])]
    once = fleet.send("gated", 3, "capped", options={"retry": Retry(attempts=1)})
    with Proxy(url) as proxy:
        fleet.worker("--lease=2", url=proxy.url)
        fleet.wait_for(4)
        proxy.blackout()
        fleet.wait_for(2, "cancelled")
        time.sleep(1)
        proxy.restore()
        proxy.drop()
        fleet.wait_for(5)
        fleet.open()
        assert [(each.result(20) > 0, each.get().attempt) for each in handles] == [(True, 1)] * 3
        with pytest.raises(JobFailed, match="lost its lease"):
            once.result(20)
    assert fleet.starts() == {0: 1, 1: 1, 2: 2, 3: 1}


@pytest.mark.only("sqlite")
def test_a_locked_file_interrupts_no_capped_job(fleet, sql):
    fleet.app.queue("default").override(concurrency=1)
    handle = fleet.send("gated", 1)
    fleet.worker("--lease=2")
    fleet.wait_for(1)
    hog = sql.connect()
    hog.execute("BEGIN IMMEDIATE")
    time.sleep(4)
    hog.rollback()
    fleet.open()
    handle.result(20)
    assert fleet.starts() == {1: 1}


@servers
@pytest.mark.pgmq
@pytest.mark.parametrize("ending", ["completed", "retried", "failed"])
@pytest.mark.parametrize("is_stored", [False, True], ids=["lost", "stored"])
def test_a_worker_that_comes_back_announces_only_what_was_stored(
    jobs, make_app, url, monkeypatch, ending, is_stored
):
    def work() -> None:
        if current_job().worker.name == "first":
            began.append(True)
            if not is_stored:
                proxy.blackout()
            if ending != "completed":
                raise Fail if ending == "failed" else ValueError

    async def settle_and_go_dark(source, db, outcomes):
        written = await settle(source, db, outcomes)
        if is_stored and written and not cut:
            cut.append(proxy.blackout())
            raise ConnectionLost("The reply was lost.")
        return written

    began, cut, announced = [], [], []
    source = type(jobs._database.sources.of("default"))
    settle = source.settle
    monkeypatch.setattr(source, "settle", settle_and_go_dark)
    with Proxy(url) as proxy:
        app = make_app(proxy.url)
        app.on(events.Settled, announced.append)
        handle = jobs.task(work, retry=Retry(2, delay=3600, max_delay=3600)).enqueue()
        app.task(work, retry=Retry(2, delay=3600, max_delay=3600))
        with app.worker(lease=1, name="first") as first:
            until(lambda: began and not first.ready)
            if not is_stored:
                with jobs.worker(lease=1):
                    handle.result(20)
            proxy.restore()
            proxy.drop()
            until(lambda: not first._runtime.in_flight)
    assert first.counts == ({ending: 1} if is_stored else {})
    assert [type(each).__name__.lower() for each in announced] == [ending] * is_stored


@pytest.fixture
def other_pooler(url):
    with ExitStack() as stack:
        yield started(stack, PgBouncer(url)).url


@pytest.mark.pgmq
def test_jobs_that_fill_their_workers_pooler_start_once(fleet, pooled_url, other_pooler):
    fleet.worker("--lease=2", url=pooled_url).started()
    rescuer = fleet.worker("--lease=2", "-qother", url=other_pooler).started()
    time.sleep(2)
    for handle in fleet.send_many("long_query", range(4), seconds=4):
        handle.result(60)
    assert fleet.starts() == dict.fromkeys(range(4), 1)
    assert "Rescued" not in rescuer.log


def test_a_worker_behind_a_pooler_with_room_is_rescued(fleet, pooled_url):
    fleet.send("gated", 1)
    doomed = fleet.worker("--lease=1", url=pooled_url)
    fleet.wait_for(1)
    doomed.kill()
    heir = fleet.worker("--lease=1")
    assert fleet.wait_for(2)[1].pid == heir.pid


@pytest.mark.parametrize("is_new", [False, True], ids=["old rescuer", "new rescuer"])
def test_a_pooler_that_is_slow_to_reconnect_after_a_restart_repeats_no_job(
    private_server, fleet, pooled_url, sql, is_new
):
    handle = fleet.send("gated", 1)
    pooled = fleet.worker("--lease=4", url=pooled_url)
    fleet.wait_for(1)
    direct = is_new or fleet.worker("--lease=4").started()
    private_server.stop()
    until(lambda: "The heartbeat failed" in pooled.log)
    time.sleep(2)
    private_server.start()
    direct = fleet.worker("--lease=4") if is_new else direct
    sums = []

    def is_back():
        # A worker behind the same pooler would compare the sum with one lease.
        sums.extend(sql("SELECT COALESCE(MAX(silent_for), 0) FROM skiplock.worker")[0])
        return "The heartbeat works again" in pooled.log

    until(is_back)
    assert max(sums) < 4
    fleet.open()
    assert handle.result(30) == pooled.pid
    assert (fleet.starts(), "Rescued" in direct.log) == ({1: 1}, False)


def test_capped_jobs_that_fill_a_pooler_still_end(fleet, pooled_url):
    fleet.app.queue("default").override(concurrency=2)
    handles = fleet.send_many("long_query", range(2), seconds=4)
    fleet.worker("--lease=2", url=pooled_url)
    for handle in handles:
        handle.result(60)
    assert max(fleet.starts().values()) <= 2


def test_a_lengthened_lease_ends_though_capped_jobs_go_on(make_app, pooled_url, monkeypatch):
    monkeypatch.setattr("skiplock.worker.heartbeat.LENGTHENED_FOR", 0.25)
    app = make_app(pooled_url)
    app.queue("default", concurrency=4)
    work = app.task(lambda seconds: time.sleep(seconds), name="work")
    app.enqueue_many(work.prepare(0.3 + n % 7 / 20) for n in range(1_000))
    with app.worker(lease=2) as worker:
        worker._runtime._heartbeat.lengthen_lease()
        for length in (8, 2):
            until(lambda length=length: [each.lease for each in app.workers()] == [length])
