"""Enqueueing a mix of jobs, and noting what the caller was told of each."""

import sqlite3
import time
from collections import deque
from contextlib import closing, suppress
from itertools import count, cycle, islice

import psycopg
import pymysql

from skiplock import ConnectionLost, DatabaseError, DatabaseUnavailable
from tests.soak.limits import LIMITED
from tests.soak.queues import ON_PGMQ, ORDERED, ORDINARY, SHARING
from tests.support.on_pgmq import OnPgmq, app_for
from tests.support.servers import connect

DRIVER_ERRORS = (psycopg.Error, pymysql.Error, sqlite3.Error)

# Each task's weight, and its longest run in leases.
MIX = {
    "quick": (500, 0),
    "plain": (150, 0.002),
    "batch": (150, 0.01),
    "flaky": (30, 0),
    "snoozes": (20, 0.3),
    "resumes": (10, 0.5),
    "once": (20, 0.2),
    "once_plain": (10, 0.02),
    "in_child": (2, 0.05),
    "long": (2, 3),
    "long_plain": (1, 3),
    "blocks_loop": (0.2, 1.5),
    "ledger": (30, 0.001),
    "ledger_async": (30, 0.001),
    "ledger_by_hand": (30, 0.5),  # Long enough to be frozen, and to wake without its claim.
    "ledger_doomed": (5, 0),
    "ledger_in_child": (1, 0.001),
}
# These come in bursts, so that they press on their limits, and seldom, so that they keep up.
BURSTS = (*LIMITED, "unique")
BURST_SIZE = 12
BURST_EVERY = 15
LONGEST_IN_BURST = 0.03
# A burst under the limiters goes to both of their queues, and usually costs more than the rate.
SHARED_BURST_SIZE = 16
SHARED_BURST_EVERY = 75
# These add up exactly as floats.
COSTS = (0.5, 1, 1, 1, 1, 2, 2, 3, 5, 20)
# How much of the mix goes to pgmq, where there is one.
PGMQ_SHARE = 0.25
# These end too soon for a cancel to find them, or are faults, which must have their full effect.
NOT_CANCELLED = ("quick", "plain", None, "poison", "hangs", "keeps_gil", "keeps_gil_briefly")


class Producers:
    def __init__(self, record, lease, calm, pgmq_queues):
        self._record = record
        self._lease = lease
        self._calm = calm
        self._pgmq_queues = pgmq_queues
        self.queues = (*ORDINARY, "batch", *LIMITED, *SHARING, *pgmq_queues)
        self.keys = count(1)
        # The (key, id, queue) of recent jobs that last long enough for a cancel to find them.
        self.cancellable = deque(maxlen=40)
        # When each producer, by its number, last had an enqueue acknowledged.
        self.served_at = {}

    def open_app(self, url):
        return app_for(self._pgmq_queues and OnPgmq(self._pgmq_queues), url)

    def run(self, number, url, rng, *, borrows):
        """Offer about 30 jobs a second until the faults stop."""
        weights = [weight for weight, _ in MIX.values()]
        kinds = [*BURSTS, *(queue for queue in self._pgmq_queues if queue in ORDERED)]
        bursts, rounds = islice(cycle(kinds), number, None), count()
        with closing(self.open_app(url)) as app:
            while not self._calm.wait(rng.uniform(0, 0.3)):
                tasks = rng.choices(list(MIX), weights, k=rng.choice([1, 1, 3, 10]))
                calls = dict(self._prepare(app, task, rng) for task in tasks)
                if (turn := next(rounds)) % BURST_EVERY == 0:
                    calls |= self._burst(app, next(bursts), number, rng)
                elif rng.random() < 0.2:  # So that producers also meet on a key.
                    calls |= self._burst(app, "unique", number, rng, size=1)
                if turn % SHARED_BURST_EVERY == number * BURST_EVERY % SHARED_BURST_EVERY:
                    calls |= self._shared_burst(app, rng)
                if borrows:
                    served = self._on_borrowed(app, calls, url, commit=rng.random() < 0.8)
                else:
                    served = self._on_own(app, calls)
                if served:
                    self.served_at[number] = time.time()

    def send(self, app, task, seconds=0, queue="default", **options):
        """Offer one job that is not of the mix, and return its key."""
        return self.send_many(app, 1, task, seconds, queue, **options)[0]

    def send_many(self, app, number, task, seconds, queue="default", **options):
        calls = {}
        for _ in range(number):
            key = self._offer(task)
            if group := options.get("group"):
                self._record.note("group", key, group)
            data = {"key": key, "seconds": seconds}
            if queue in SHARING:
                data |= {"customer": group, "cost": 1}
            calls[key] = app.prepare(queue, data, task=task, **options)
        self._on_own(app, calls)
        return list(calls)

    def _offer(self, task):
        """Unless more is noted of this key, nobody knows whether its job exists."""
        key = next(self.keys)
        self._record.note("offered", key, task)
        return key

    def _prepare(self, app, task, rng):
        key = self._offer(task)
        data = {"key": key, "seconds": rng.random() * MIX[task][1] * self._lease}
        queue = "batch" if task == "batch" else rng.choice(ORDINARY)
        if self._pgmq_queues and rng.random() < PGMQ_SHARE:
            queue = "pgmq_batch" if task == "batch" else "pgmq"
        options = _priority(queue, rng)
        if rng.random() < 0.1:
            options["delay"] = rng.uniform(0.01, self._lease / 2)
        if task == "batch":
            return key, app.prepare(queue, data, **options)
        return key, app.prepare(queue, data, task=task, **options)

    def _burst(self, app, task, producer, rng, size=BURST_SIZE):
        for _ in range(size):
            key = self._offer(task)
            # Only among one producer's jobs is it known in which order they were committed.
            group = f"producer{producer}" if task in ORDERED else rng.choice("aaaabc")
            self._record.note("group", key, group)
            data = {"key": key, "seconds": rng.random() * LONGEST_IN_BURST * self._lease}
            queue, option = ("default", "unique") if task == "unique" else (task, "group")
            options = {option: group, **_priority(queue, rng)}
            yield key, app.prepare(queue, data, task=task, **options)

    def _shared_burst(self, app, rng):
        for queue in islice(cycle(SHARING), SHARED_BURST_SIZE):
            key, customer, cost = self._offer(queue), rng.choice("aaabcdef"), rng.choice(COSTS)
            self._record.note("group", key, customer)
            self._record.note("cost", key, cost)
            seconds = rng.random() * LONGEST_IN_BURST * self._lease
            data = {"key": key, "seconds": seconds, "customer": customer, "cost": cost}
            uses = app.limiter("vendor").use(cost=cost), app.limiter("customer").use(key=customer)
            # Producers lack the task's code, so a worker must derive each use that is left out.
            options = {"limiters": rng.sample(uses, rng.choice([0, 1, 2, 2]))}
            if SHARING[queue]:  # Its groups cut across the limiter's keys.
                options["group"] = rng.choice("xyz")
            yield key, app.prepare(queue, data, task=queue, **options, **_priority(queue, rng))

    def _on_own(self, app, calls):
        try:
            handles = app.enqueue_many(calls.values())
        except ConnectionLost:
            return False
        except DatabaseError:  # Each of the others promises that nothing was written.
            self._withdrawn(calls, "refused")
            return False
        self._acknowledged(calls, handles)
        return True

    def _on_borrowed(self, app, calls, url, *, commit):
        may_exist = False
        with suppress(DatabaseUnavailable, *DRIVER_ERRORS), closing(connect(url)) as connection:
            handles = app.enqueue_many(calls.values(), connection=connection)
            self._calm.wait(0.01)  # So that later ids commit first.
            if commit:
                may_exist = True
                connection.commit()
                self._acknowledged(calls, handles)
                return True
            connection.rollback()
        if not may_exist:
            self._withdrawn(calls, "rolled back")
        return False

    def _acknowledged(self, calls, handles):
        for (key, call), handle in zip(calls.items(), handles, strict=True):
            if not handle.created:
                self._record.note("duplicate", key, handle.id)
                self._withdrawn([key], "duplicate")
                continue
            self._record.note("acknowledged", key, handle.id)
            if call._job.delay or call._job.task not in NOT_CANCELLED:
                self.cancellable.append((key, handle.id, call._job.queue))

    def _withdrawn(self, calls, how):
        for key in calls:
            self._record.note("withdrawn", key, how)


def _priority(queue, rng):
    return {} if queue in ON_PGMQ else {"priority": rng.choice([0, 0, 0, 1, -1])}
