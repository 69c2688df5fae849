"""Workers that die, freeze or are merely slow."""

import itertools
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from skiplock import JobFailed, Retry
from skiplock.model.outcome import FAIL_AT, slots_while_running
from tests.support.proxy import Proxy
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.pgmq]

ONCE = {"retry": Retry(attempts=1)}


def test_a_killed_workers_jobs_are_running_again_within_15_s_by_default(fleet):
    fleet.send_many("gated", range(5))
    doomed = fleet.worker()
    fleet.wait_for(5)
    survivor = fleet.worker().started()
    doomed.kill()
    killed_at = time.monotonic()

    again = fleet.wait_for(10)[5:]
    assert {event.pid for event in again} == {survivor.pid}
    assert max(event.at for event in again) - killed_at < 15


@pytest.mark.parametrize("task", ["gated", "gated_thread", "block_loop"])
def test_a_healthy_job_that_lasts_many_leases_starts_once(fleet, task):
    handle = fleet.send(task, 1)
    workers = [fleet.worker("--lease=1.5").started() for _ in range(2)]
    fleet.wait_for(1)
    time.sleep(5)
    fleet.open()
    handle.result(20)
    assert fleet.starts() == {1: 1}
    warned = any(f"by job {handle.id} (task '{task}')" in worker.log for worker in workers)
    assert warned == (task == "block_loop")


@pytest.mark.only("postgresql", "mysql")
def test_jobs_that_hold_every_connection_start_once(make_app, sql, kind):
    jobs, starts = make_app(pool_size=2), Counter()
    sleep = "SELECT pg_sleep(5)" if kind == "postgresql" else "SELECT SLEEP(5)"

    async def hog(db):
        await db.execute(sleep, {})

    @jobs.task
    def work(key: int) -> None:
        starts[key] += 1
        jobs._database.run(hog)

    handles = jobs.enqueue_many(map(work.prepare, range(2)))
    with jobs.worker(lease=1.5), jobs.worker(lease=1.5):
        for handle in handles:
            handle.result(30)
    assert starts == {0: 1, 1: 1}


def freeze_outside_sqlites_lock(worker, kind, sql, table):
    while True:
        worker.freeze()
        if kind != "sqlite":
            return
        connection = sql.connect()
        connection.execute("PRAGMA busy_timeout = 200")
        try:
            connection.execute(f"DELETE FROM {table('job')} WHERE FALSE")
            return
        except connection.OperationalError:
            worker.thaw()
            time.sleep(0.01)
        finally:
            connection.close()


def test_a_frozen_worker_loses_its_claims_and_cannot_write_their_outcomes(fleet, kind, sql, table):
    ends_first = fleet.send("gated_thread", 1, gate="one")
    keeps_going = fleet.send("gated", 2, gate="two")
    frozen = fleet.worker("--lease=1")
    fleet.wait_for(2)
    freeze_outside_sqlites_lock(frozen, kind, sql, table)
    heir = fleet.worker("--lease=2")
    fleet.wait_for(4)
    fleet.open("one")
    assert ends_first.result(20) == heir.pid

    frozen.thaw()
    assert [event.pid for event in fleet.wait_for(1, "cancelled")] == [frozen.pid]
    until(lambda: "came after the claim was lost" in frozen.log)
    fleet.open("two")
    assert (ends_first.result(0), keeps_going.result(20)) == (heir.pid, heir.pid)
    assert fleet.starts() == {1: 2, 2: 2}


def test_a_thawed_worker_does_not_start_what_it_had_claimed_ahead(fleet, kind, sql, table):
    fleet.send_many("quick", range(40_000))
    frozen = fleet.worker("--lease=1", "--concurrency=4")
    fleet.wait_for(5_000)
    freeze_outside_sqlites_lock(frozen, kind, sql, table)
    before = len(fleet.events())
    fleet.worker("--lease=2", "--until-idle").succeeded()
    everything = len(fleet.events())
    assert before < everything

    frozen.thaw()
    frozen.terminate()
    frozen.succeeded()
    assert len(fleet.events()) - everything <= 1  # One may have been frozen as it began.
    assert fleet.starts().keys() == set(range(40_000))


@pytest.mark.only("postgresql")
@pytest.mark.own_tables
def test_a_worker_that_was_cut_off_does_not_start_what_it_was_preparing(fleet, url):
    fleet.open()
    with Proxy(url) as proxy:
        handles = [fleet.send("in_child", 1), fleet.send("slow_to_connect", 2)]
        first = fleet.worker(
            "--lease=1.5", "--concurrency=2", url=proxy.url, SLOW_IMPORT="1", SLOW_START=url
        )
        fleet.wait_for(2, "preparing")
        handles.append(fleet.send("slow_to_connect_in_child", 3))
        second = fleet.worker("--lease=1.5", url=proxy.url, SLOW_START=url)
        fleet.wait_for(3, "preparing")
        proxy.blackout()
        fleet.worker("--lease=2")
        for handle in handles:
            handle.result(20)

        fleet.open("prepared")
        time.sleep(0.5)  # Each is ready to start before its heartbeat can bring the news.
        proxy.restore()
        proxy.drop()
        first.terminate()
        second.terminate()
        first.succeeded()
        second.succeeded()
    assert fleet.starts() == {1: 1, 2: 1, 3: 1}


@pytest.mark.only("postgresql")
def test_a_job_whose_claim_outlives_a_freeze_starts_without_being_prepared_again(fleet, url):
    fleet.open()
    handles = [
        fleet.send("in_child", 1, options=ONCE),
        fleet.send("slow_to_connect", 2, options=ONCE),
    ]
    worker = fleet.worker("--lease=1", SLOW_IMPORT="1", SLOW_START=url)
    fleet.wait_for(2, "preparing")
    worker.freeze()
    time.sleep(1)
    fleet.open("prepared")
    worker.thaw()
    for handle in handles:
        handle.result(20)
    assert fleet.starts() == {1: 1, 2: 1}
    assert len(fleet.events("preparing")) == 2


@pytest.mark.only("postgresql")
@pytest.mark.own_tables
def test_a_child_that_takes_a_lease_to_connect_gets_an_untouched_transaction(fleet, url):
    fleet.open()
    handle = fleet.send("slow_to_connect_in_child", 1, options=ONCE)
    fleet.worker("--lease=1", SLOW_START=url)
    fleet.wait_for(1, "preparing")
    time.sleep(1)
    fleet.open("prepared")
    handle.result(20)
    assert fleet.starts() == {1: 1}


@pytest.mark.only("sqlite")
def test_a_worker_that_is_starved_of_sqlites_lock_keeps_its_jobs_until_it_dies(fleet, url):
    def knocks():
        return list(Path(url.removeprefix("sqlite:///")).parent.glob("*-worker-*"))

    fleet.send("starves_its_worker", 1)
    starved = fleet.worker("--lease=1.5")
    fleet.wait_for(1)
    heir = fleet.worker("--lease=1.5").started()
    time.sleep(3)
    assert fleet.starts() == {1: 1}
    assert len(knocks()) == 1

    starved.kill()
    fleet.open()
    assert fleet.wait_for(2)[1].pid == heir.pid
    until(lambda: not knocks())


@pytest.mark.only("sqlite")
def test_a_worker_that_cannot_write_to_sqlite_at_all_loses_its_jobs(fleet):
    handle = fleet.send("stops_its_worker_writing", 1)
    fleet.worker("--lease=1")
    fleet.wait_for(1)
    fleet.open()
    heir = fleet.worker("--lease=1")
    assert handle.result(20) == heir.pid


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.own_tables
def test_a_worker_frozen_before_its_commit_holds_nobody_up(fleet):
    handle = fleet.send("quick", 1)
    frozen = """
import os, signal
from skiplock.db.database import Database
from skiplock.store.claim import claim
from tests.support.apps.fleet import jobs, note

async def claim_and_freeze(db):
    async with db.transaction():
        note("claimed", len(await claim(db, 1, "default", 10, 1000, {})))
        os.kill(os.getpid(), signal.SIGSTOP)

Database(jobs._database.connector.target, size=1, deadline=6).run(claim_and_freeze)
"""
    fleet.python("-c", frozen)
    assert fleet.wait_for(1, "claimed")[0].key == 1
    worker = fleet.worker()
    assert handle.result(30) == worker.pid


def test_a_job_that_kills_its_worker_fails_and_its_neighbours_do_not(fleet):
    good = fleet.send_many("nap", range(10), seconds=0.2)
    culprit = fleet.send("crash", 99)
    good += fleet.send_many("nap", range(10, 20), seconds=0.2)
    fleet.worker("--processes=1", "--lease=1", "--until-idle").succeeded()

    with pytest.raises(JobFailed, match="crashes its worker: 7 starts"):
        culprit.result(0)
    assert fleet.starts()[99] == 7
    assert {(job.state, job.attempt) for job in (each.get() for each in good)} == {("completed", 1)}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("position", [0, 13, 31])
def test_the_neighbours_of_a_job_that_kills_its_worker_are_not_run_one_at_a_time(fleet, position):
    calls = [fleet.call("nap", key, seconds=1) for key in range(31)]
    calls.insert(position, fleet.call("crash", 99, after=0.3))
    handles = fleet.app.enqueue_many(calls)
    fleet.worker("--processes=1", "--lease=2", "--until-idle").succeeded()

    assert Counter(each.get().state for each in handles) == {"completed": 31, "failed": 1}
    ends = [event.at for event in fleet.events("end")]
    rounds = 1 + sum(later - earlier > 0.5 for earlier, later in itertools.pairwise(ends))
    assert (len(ends), rounds <= 7) == (31, True)


@pytest.mark.parametrize(
    ("concurrency", "slots"), [(1, [1] * 5), (32, [16, 8, 4, 2, 1]), (1000, [251, 63, 16, 4, 1])]
)
def test_a_suspect_leaves_fewer_slots_at_each_crash(concurrency, slots):
    suspects = [SimpleNamespace(open_starts=count) for count in range(1, FAIL_AT)]
    assert [slots_while_running(each, concurrency, False) for each in suspects] == slots
    cleared = [slots_while_running(each, concurrency, True) for each in suspects]
    assert cleared == [concurrency] * 4 + [1]


def test_workers_that_each_live_for_less_than_a_lease_rescue(fleet, jobs):
    handle = fleet.send("gated", 1)
    doomed = fleet.worker("--lease=3")
    fleet.wait_for(1)
    doomed.kill()
    jobs.task(lambda key: 0, name="gated")
    for _ in range(20):
        with jobs.worker(lease=3), suppress(TimeoutError):
            handle.result(0.7)
    assert handle.result(0) == 0


def test_a_single_attempt_job_is_never_started_twice(fleet):
    # The quick ones teach the worker to claim far ahead of its slots.
    fleet.send_many("quick", range(100, 3_100))
    once = fleet.send_many("gated", range(50), options=ONCE)
    doomed = fleet.worker("--lease=1", "--concurrency=3")
    until(lambda: sum(key < 50 for key in fleet.starts()) == 3)
    doomed.kill()
    doomed.wait()
    fleet.open()
    fleet.worker("--lease=1", "--until-idle").succeeded()

    assert [fleet.starts()[key] for key in range(50)] == [1] * 50
    failed = [job for job in (each.get() for each in once) if job.state != "completed"]
    assert [(job.state, job.errors[-1].type) for job in failed] == [("failed", "Interrupted")] * 3
    assert "only one attempt" in failed[0].errors[-1].message


def test_ledger_jobs_write_one_row_each_under_kills_and_freezes(fleet, sql, table):
    sql("CREATE TABLE ledger (entry integer)")
    tasks = itertools.cycle(["ledger", "async_ledger", "ledger_by_hand"])
    chance = random.Random(7)
    workers = [fleet.worker("--lease=1", "--concurrency=8") for _ in range(3)]
    for wave in range(10):
        started = len(fleet.events())
        keys = range(wave * 200, wave * 200 + 200)
        fleet.app.enqueue_many(fleet.call(next(tasks), key) for key in keys)
        busiest = fleet.wait_for(started + chance.randrange(10, 60), timeout=60)[-1].pid
        victim = next((worker for worker in workers if worker.pid == busiest), workers[0])
        if wave % 3 == 1:
            victim.freeze()
            time.sleep(2)
            victim.thaw()
        else:
            victim.kill()
            workers.remove(victim)
            workers.append(fleet.worker("--lease=1", "--concurrency=8"))
    until(lambda: sql(f"SELECT COUNT(*) FROM {table('job')}") == [(0,)], timeout=90)

    assert sorted(sql("SELECT entry FROM ledger")) == [(key,) for key in range(2_000)]
    assert max(fleet.starts().values()) > 1, "no fault caught a job half done"


@pytest.mark.only("sqlite")
def test_a_crash_suspect_does_not_wait_for_ever_for_a_long_job(fleet, sql, table):
    fleet.send("gated", 1)
    fleet.worker("--lease=2")
    fleet.wait_for(1)
    sql(
        f"""INSERT INTO {table("job")} (queue, task, payload, rescues, open_starts)
            VALUES ('default', 'quick', '{{"key": 2}}', 6, 5)"""
    )
    fleet.wait_for(2)
    fleet.send("quick", 3).result(20)
