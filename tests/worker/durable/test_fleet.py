"""Durable functions on worker processes that are killed, judged by the soak's audit of them."""

import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from tests.soak import tables
from tests.soak.audit import read_stories
from tests.soak.durable.audit import DurableAudit
from tests.soak.durable.callers import Caller
from tests.soak.excuses import Excuses
from tests.soak.record import Record
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SEED = 1
FUNCTIONS = 1000
WORKERS, WATCHERS = 3, 8
# Too few for any job to be failed as the cause, even if each of them strikes that job.
KILLS = 6
# Long enough that a busy machine gets no living worker taken for dead.
LEASE = 3
# Functions are enqueued as the workers take them, so that the kills spread over the work.
BATCH, BACKLOG = 10, 40


class KilledWorkers:
    def __init__(self, fleet, record, rng):
        self._fleet, self._record, self._rng = fleet, record, rng
        self.processes = [self._start() for _ in range(WORKERS)]
        for process in self.processes:
            process.started()

    def _start(self):
        options = f"--lease={LEASE}", "--queue=default,other"
        return self._fleet.worker(*options, app="tests.support.apps.durable")

    def kill_one(self):
        victim = self._rng.choice(self.processes).started()
        self._record.note("upset", victim.pid, "kill")
        victim.kill()
        victim.wait()
        self.processes[self.processes.index(victim)] = self._start()


@pytest.mark.timeout(300)
def test_a_thousand_functions_under_kills_do_each_thing_once(jobs, fleet, url, sql):
    sql("CREATE TABLE ledger (entry integer)")
    rng, record, done = random.Random(SEED), Record(fleet.record), threading.Event()
    workers = KilledWorkers(fleet, record, rng)
    span = FUNCTIONS // (KILLS + 1)
    kill_at = {span * (n + 1) + rng.randrange(span) for n in range(KILLS)}
    caller = Caller(url, random.Random(SEED), count(1), record, done)

    def has_room():
        caller.attend()
        return jobs.where(state="ready").count() < BACKLOG

    with closing(caller), ThreadPoolExecutor(WATCHERS) as threads:
        watchers = [threads.submit(caller.watch) for _ in range(WATCHERS)]
        try:
            for number in range(FUNCTIONS):
                until(caller.launch)  # Some enqueues are rolled back.
                if number in kill_at:
                    workers.kill_one()
                if number % BATCH == 0:
                    until(has_room)
            until(lambda: not caller.attend() and not tables.has_work_left(url, ()), 60)
        finally:
            done.set()
    for watcher in watchers:
        watcher.result()

    stories, of_workers = read_stories(url, record)
    audit = DurableAudit(url, stories, Excuses(of_workers["upset"], [], stories, LEASE))
    violations = defaultdict(list)
    for violation, key in audit.judge():
        violations[violation].append(f"key {key}: {stories[key]}")
    tally = audit.tally()
    print(dict(tally), *(each for found in violations.values() for each in found[:3]), sep="\n")
    assert {violation: len(found) for violation, found in violations.items()} == {}
    assert tally["completed"] + tally["failed"] + tally["cancelled"] == FUNCTIONS
    assert tally["runs cut short by a death"] >= KILLS
    # Among these are steps that a kill interrupted, parked functions and compensations.
    assert [name for name, number in tally.items() if not number] == []
    assert all(process.poll() is None for process in workers.processes)
