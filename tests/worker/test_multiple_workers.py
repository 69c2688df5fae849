"""Several processes on one database."""

import sqlite3
import time
from collections import Counter

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.pgmq

PRODUCE = """
import sys
from tests.support.apps.fleet import jobs, quick, fails_once
first, count = map(int, sys.argv[1:])
for key in range(first, first + count, 10):
    quick.using(retention=0.01).enqueue(key)
    fails_once.using(priority=key % 3).enqueue(key + 1)
    jobs.enqueue_many(quick.using(retention=0.01).prepare(key + n) for n in range(2, 10))
"""


def assert_no_trouble(process):
    assert "will be retried" not in process.log
    # Each planned failure of `fails_once` is logged with one traceback.
    assert process.log.count("Traceback") == process.log.count("(fails_once) failed attempt 1")


@pytest.mark.slow
def test_four_workers_run_each_of_100_000_jobs_once(fleet, sql, table):
    fleet.send_many("quick", range(100_000))
    for worker in [fleet.worker("--until-idle") for _ in range(4)]:
        assert_no_trouble(worker.succeeded())

    assert fleet.starts() == Counter(range(100_000))
    assert len({event.pid for event in fleet.events()}) > 1
    assert sql(f"SELECT COUNT(*) FROM {table('job')}") == [(0,)]
    assert sql(f"SELECT state, COUNT(*) FROM {table('history')} GROUP BY state") == [
        ("completed", 100_000)
    ]


@pytest.mark.slow
def test_eight_processes_start_together_on_an_empty_database(fleet):
    start = """
import sys
from tests.support.apps.fleet import note, quick, wait_for
wait_for(-1, "gate")
quick.enqueue(int(sys.argv[1]))
"""
    processes = [fleet.python("-c", start, key) for key in range(8)]
    fleet.wait_for(8)
    fleet.open()
    for process in processes:
        process.succeeded()
    fleet.worker("--until-idle").succeeded()
    assert fleet.starts() == Counter(range(8)) + Counter({-1: 8})


@pytest.mark.slow
@pytest.mark.own_tables
def test_producers_workers_and_the_pruner_share_a_nearly_empty_table(fleet, kind, sql, table):
    fleet.app.migrate()
    count, each = (4, 1_000) if kind == "sqlite" else (8, 1_000)
    workers = [fleet.worker().started() for _ in range(count)]
    producers = [fleet.python("-c", PRODUCE, n * each, each) for n in range(count)]
    if kind == "sqlite":
        fleet.wait_for(100)
        hog = sqlite3.connect(fleet.url.removeprefix("sqlite:///"), timeout=60)
        hog.execute("BEGIN IMMEDIATE")
        time.sleep(2)
        hog.close()
    for producer in producers:
        producer.succeeded()
    until(lambda: sql(f"SELECT COUNT(*) FROM {table('job')}") == [(0,)], timeout=60)
    until(lambda: sql(f"SELECT COUNT(*) FROM {table('history')}") == [(count * each // 10,)])

    assert fleet.starts() == {key: 1 + (key % 10 == 1) for key in range(count * each)}
    for worker in workers:
        assert_no_trouble(worker)


@pytest.mark.parametrize("row", ["kept", pytest.param("deleted", marks=pytest.mark.slow)])
def test_until_idle_rescues_what_a_killed_worker_left(fleet, sql, table, row):
    handle = fleet.send("gated", 1)
    first = fleet.worker("--lease=1", "--name=pod")
    fleet.wait_for(1)
    first.kill()
    first.wait()
    if row == "deleted":
        sql(f"DELETE FROM {table('worker')}")
    fleet.open()

    second = fleet.worker("--lease=1", "--name=pod", "--until-idle").succeeded()
    assert handle.result(0) == second.pid
    assert (handle.get().attempt, handle.get().errors) == (1, [])


@pytest.mark.pgmq("never/declared")
def test_a_job_from_another_process_starts_without_waiting_for_the_poll(fleet):
    fleet.worker("--poll-interval=300").started()
    for key in range(5):
        fleet.send("quick", key).result(20)
    fleet.send("quick", 5, queue="never/declared").result(20)
    fleet.send("quick", 6, options={"delay": 0.2}).result(20)
    # So fast that most of them send no notification, the last probably among them.
    for handle in [fleet.send("quick", key) for key in range(100, 300)]:
        handle.result(20)
