"""The store's operations, driven directly."""

import threading
import time

import pytest

from skiplock.model.outcome import Change, Ending
from skiplock.model.record import NewJob
from skiplock.store import maintenance, polling, records, workers
from skiplock.store.claim import claim
from skiplock.store.insert import insert
from skiplock.store.settle import settle

MUCH = 10**9


def add(store, count=1, queue="q", payload="{}", **fields):
    return store(insert, [NewJob(queue, "t", payload, **fields)] * count)


def take(store, count, positions=None, *, worker=1, size=MUCH):
    return store(claim, worker, "q", count, size, positions or {})


def ids(claimed):
    return [record.id for record in claimed]


def test_claims_go_by_priority_and_then_by_age(store):
    low, usual, high = (add(store, 3, priority=priority) for priority in (-5, 0, 5))
    add(store, 3, queue="other", priority=9)
    add(store, 3, priority=9, delay=3600)
    assert ids(take(store, 4)) == high + usual[:1]
    assert ids(take(store, 100)) == usual[1:] + low


@pytest.mark.only("postgresql", "mysql")
def test_a_resumed_claim_skips_only_what_lies_behind_its_positions(store):
    jobs = {priority: add(store, 3, priority=priority) for priority in (-1, 0, 1, 2, 3)}
    positions = {0: jobs[0][0], 2: jobs[2][1]}
    assert ids(take(store, 5, positions)) == jobs[3] + jobs[2][2:] + jobs[1][:1]
    assert ids(take(store, 100, positions)) == jobs[1][1:] + jobs[0][1:] + jobs[-1]
    assert ids(take(store, 100)) == jobs[2][:2] + jobs[0][:1]


def test_a_claim_stops_at_its_size_but_always_takes_one_job(store):
    add(store, 10, payload=f'"{"é" * 499}"')
    assert len(take(store, 10, size=2_500)) == 3
    assert len(take(store, 10, size=1)) == 1
    assert len(take(store, 10)) == 6


def test_an_outcome_for_an_older_claim_is_refused(store):
    [job] = add(store)
    [old] = take(store, 1)
    assert store(maintenance.rescue, 1, time.time() + 60) == {"q": 1}
    stale = [Ending(job, old.claim, None, result='"old"'), Change(job, old.claim, "ready", 0)]
    assert store(settle, stale) == set()

    [new] = take(store, 1)
    assert store(settle, stale) == set()
    ending = Ending(job, new.claim, None, result='"new"')
    assert store(settle, [ending]) == {(job, new.claim)}
    assert store(settle, [ending]) == set()
    assert store(records.get, job).result == '"new"'


def test_a_rescue_spares_a_worker_that_has_been_heard_since_it_was_found_dead(store):
    add(store)
    take(store, 1)
    time.sleep(0.01)
    found_dead, _ = store(workers.last_heartbeats)
    time.sleep(0.01)
    store(workers.beat, 1, "back", 10, "{}", "")
    assert store(maintenance.rescue, 1, found_dead) == {}
    assert store(maintenance.rescue, 1, found_dead + 60) == {"q": 1}


def test_a_repeated_retry_spends_one_attempt(store):
    [job] = add(store)
    [held] = take(store, 1)
    retry = Change(job, held.claim, "scheduled", 0, 60, "[]")
    assert [store(settle, [retry]) for _ in range(2)] == [{(job, held.claim)}, set()]
    assert store(records.get, job).failures == 1
    assert 55 < store(polling.next_due) <= 60.001


@pytest.mark.only("postgresql", "mysql")
def test_open_transactions_of_others_hold_up_no_operation(store, sql, table):
    locked, *free = add(store, 5)
    held = take(store, 5)
    add(store, 2, delay=0.001)
    cursor = sql.connect().cursor()
    cursor.execute(f"SELECT id FROM {table('job')} WHERE id = {locked} FOR UPDATE")
    for state in ("ready", "scheduled"):
        cursor.execute(
            f"INSERT INTO {table('job')} (queue, payload, state) VALUES ('q', '1', '{state}')"
        )
    time.sleep(0.002)

    outcomes = [Ending(job.id, job.claim, 0.001) for job in held[:3]]
    outcomes += [Change(job.id, job.claim, "ready", 0) for job in held[3:]]
    assert store(settle, outcomes) == {(job, 1) for job in free}
    assert store(records.standing_claims, ids(held)) == {(locked, 1): False}
    assert store(maintenance.promote) == {"q": 2}
    assert len(take(store, 100, worker=2)) == 4
    assert store(maintenance.rescue, 1, time.time() + 60) == {}
    assert store(maintenance.prune) == {"q": 2}


@pytest.mark.only("postgresql", "mysql")
def test_an_open_claim_locks_only_the_jobs_that_it_takes(store):
    jobs = add(store, 10_000)
    others = []

    def meanwhile():
        others.extend(ids(take(store, 10, worker=2)))
        add(store)

    async def hold_a_claim_open(db):
        async with db.transaction():
            mine = await claim(db, 1, "q", 10, MUCH, {})
            thread = threading.Thread(target=meanwhile)
            thread.start()
            thread.join(8)
            assert not thread.is_alive()
        return mine

    assert ids(store(hold_a_claim_open)) == jobs[:10]
    assert others == jobs[10:20]


@pytest.mark.only("postgresql")
def test_a_claim_takes_no_more_than_it_asked_whatever_the_plan(store, sql, table):
    add(store)
    sql(f"ANALYZE {table('job')}")
    add(store, 1_000)

    async def claim_by_nested_loops(db):
        async with db.transaction():
            for method in ("hashjoin", "mergejoin", "hashagg", "material"):
                await db.execute(f"SET LOCAL enable_{method} = off", {})
            return await claim(db, 1, "q", 1, MUCH, {})

    assert len(store(claim_by_nested_loops)) == 1
    assert sql(f"SELECT COUNT(*) FROM {table('job')} WHERE state = 'running'") == [(1,)]


def test_the_survey_finds_ready_queues_in_any_alphabet(store):
    names = ["Z", "a", "a/b", "b", "é", "😀"]
    for name in names:
        add(store, 2, queue=name)
    add(store, queue="later", delay=60)
    assert store(polling.ready_queues, None) == dict.fromkeys(names, ("t", False))
    assert {"a/b", "😀"} <= store(polling.ready_queues, ["😀", "a/b", "none"]).keys()
