"""Random sequences of store operations, compared step by step with a model in memory.

The model counts time in hours. An hour passes by moving every stored time back.
"""

import time
from collections import Counter
from dataclasses import dataclass, fields

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from msgspec import structs

from skiplock.model.outcome import Change, Ending
from skiplock.model.record import NewJob
from skiplock.store import maintenance, polling, records
from skiplock.store.actions import cancel_one
from skiplock.store.claim import claim
from skiplock.store.insert import insert
from skiplock.store.settle import settle
from skiplock.store.source import STORE

HOUR = 3600
RETENTIONS = {None: 7 * 24, '{"retention":0}': 0, '{"retention":3600}': 1}

workers = st.sampled_from([1, 2, 2**62])
queues = st.sampled_from(["a", "a", "a", "A"])
priorities = st.sampled_from([0, 1, -1])
keys = st.sampled_from(["a t", "a u"])
errors = st.sampled_from(['["é"]', '["again"]'])
retentions = st.sampled_from([HOUR, None, 0, 2 * HOUR])
new_jobs = st.builds(
    NewJob,
    queue=queues,
    task=st.just("t"),
    payload=st.sampled_from(["1", '"😀 and more"']),
    priority=priorities,
    options=st.sampled_from(list(RETENTIONS)),
    delay=st.sampled_from([None, None, None, HOUR, 2 * HOUR]),
)


def shape(kind, state, **drawn):
    return st.builds(kind, id=st.just(0), claim=st.just(0), state=st.just(state), **drawn)


zero, few, delays = st.just(0), st.integers(0, 2), st.sampled_from([HOUR, 2 * HOUR])
outcomes = st.one_of(
    shape(Change, "ready", open_starts=few),  # Handed back.
    shape(Change, "ready", open_starts=zero, delay=zero, errors=errors),  # Retried at once.
    shape(Change, "scheduled", open_starts=zero, delay=delays, errors=st.none() | errors),
    shape(Change, "blocked", open_starts=few, waits_for=keys),
    shape(Change, "running", open_starts=st.integers(1, 3)),
    shape(Ending, "completed", retention=retentions, result=st.sampled_from([None, '"ü"'])),
    shape(Ending, "failed", retention=retentions, errors=errors),
    shape(Ending, "cancelled", retention=retentions),
)


@dataclass(kw_only=True)
class Row:
    state: str
    queue: str
    payload: str
    priority: int
    options: str | None
    run_at: int
    started_at: int | None = None
    claim: int = 0
    failures: int = 0
    errors: str | None = None


@dataclass(kw_only=True)
class Live(Row):
    worker: int = 0
    rescues: int = 0
    open_starts: int = 0
    cancelling: bool = False
    waits_for: str | None = None


@dataclass(kw_only=True)
class Ended(Row):
    result: str | None
    expires_at: int | None


class Model:
    """What each operation should do and return."""

    def __init__(self):
        self.now = 0
        self.live = {}
        self.history = {}

    def after(self, seconds):
        return None if seconds is None else self.now + seconds // HOUR

    def insert(self, job_id, job):
        self.live[job_id] = Live(
            state="ready" if job.delay is None else "scheduled",
            queue=job.queue,
            payload=job.payload,
            priority=job.priority,
            options=job.options,
            run_at=self.after(job.delay or 0),
        )

    def claimable(self, queue, count, size, positions):
        found = []
        for job_id, job in sorted(self.live.items(), key=lambda p: (-p[1].priority, p[0])):
            ready = job.state == "ready" and job.queue == queue
            if ready and job_id > positions.get(job.priority, 0) and size > 0:
                size -= len(f"{job.payload}{job.errors or ''}".encode())
                found.append(job_id)
        return found[:count]

    def claim(self, worker, job_id):
        job = self.live[job_id]
        job.state, job.worker, job.started_at = "running", worker, self.now
        job.claim += 1
        return job

    def settle(self, outcome):
        job = self.live.get(outcome.id)
        if not job or job.state != "running" or job.claim != outcome.claim:
            return False
        if outcome.errors:
            job.errors, job.failures = outcome.errors, job.failures + 1
        job.state = outcome.state
        if isinstance(outcome, Ending):
            self._end(outcome.id, outcome.result, outcome.retention)
            return True
        job.open_starts, job.waits_for = outcome.open_starts, outcome.waits_for
        if outcome.delay is not None:
            job.run_at = self.after(outcome.delay)
        if job.state != "running":
            job.worker = 0
            if job.cancelling:
                job.state, job.waits_for = "ready", None
        return True

    def cancel(self, job_id):
        if not (job := self.live.get(job_id)):
            return None
        state = job.state
        if state == "running":
            job.cancelling = True
        else:
            job.state = "cancelled"
            self._end(job_id, None, RETENTIONS[job.options] * HOUR)
        return state

    def _end(self, job_id, result, retention):
        job = self.live.pop(job_id)
        if retention != 0:
            kept = {field.name: getattr(job, field.name) for field in fields(Row)}
            self.history[job_id] = Ended(**kept, result=result, expires_at=self.after(retention))

    def make_ready(self, chosen):
        jobs = [job for job in self.live.values() if chosen(job)]
        for job in jobs:
            job.rescues += job.state == "running"
            job.state, job.worker, job.waits_for = "ready", 0, None
        return Counter(job.queue for job in jobs)

    def prune(self):
        expiring = {i: job for i, job in self.history.items() if job.expires_at is not None}
        expired = [job_id for job_id, job in expiring.items() if job.expires_at <= self.now]
        return Counter(self.history.pop(job_id).queue for job_id in expired)


async def execute(db, statement):
    return await db.execute(statement, {})


class StoreAndModel(RuleBasedStateMachine):
    def __init__(self, store, dialect):
        super().__init__()
        self.store = store
        self.d = dialect
        self.model = Model()
        self.ids = []
        # Every (id, claim) that was given out and every batch that was sent, however outdated.
        self.claims = []
        self.batches = []
        for table in (dialect.job, dialect.history):
            store(execute, f"DELETE FROM {table}")

    @initialize(jobs=st.lists(new_jobs, min_size=6, max_size=10))
    def start_with_work(self, jobs):
        self.insert([NewJob("a", "t", "1"), *jobs])
        self.claim(1, "a", 4, 10**6, [])
        self.settle([(0, Change(0, 0, "blocked", 0, waits_for="a t"))])

    @rule(jobs=st.lists(new_jobs, min_size=1, max_size=4))
    def insert(self, jobs):
        ids = self.store(insert, jobs)
        self.ids += ids
        assert self.ids == sorted(set(self.ids))
        for job_id, job in zip(ids, jobs, strict=True):
            self.model.insert(job_id, job)

    @rule(
        worker=workers,
        queue=queues,
        count=st.sampled_from([3, 1, 100]),
        size=st.sampled_from([10**6, 10**6, 1, 17]),
        places=st.lists(st.integers(0, 12), max_size=3),
    )
    def claim(self, worker, queue, count, size, places):
        # At jobs that could be claimed, where being off by one shows.
        live = self.model.live.items()
        ready = [(j.priority, i) for i, j in live if j.state == "ready" and j.queue == queue]
        positions = dict(pick(ready, n) for n in places if ready)
        claimed = self.store(claim, worker, queue, count, size, positions)
        # SQLite has no dead index entries to skip, so it always starts from the head.
        heeded = {} if self.d.kind == "sqlite" else positions
        # The size only bounds memory, so a claim may overshoot it, up to twice over.
        least, most = (self.model.claimable(queue, count, n * size, heeded) for n in (1, 2))
        assert len(claimed) >= len(least)
        assert [record.id for record in claimed] == most[: len(claimed)]
        for record in claimed:
            expected = self.model.claim(worker, record.id)
            names = ("claim", "failures", "errors", "rescues", "open_starts", "cancelling")
            for name in names:
                assert getattr(record, name) == getattr(expected, name), name
            assert (record.id, record.claim) not in self.claims
            self.claims.append((record.id, record.claim))

    @rule(drawn=st.lists(st.tuples(st.integers(0, 12), outcomes), min_size=1, max_size=5))
    def settle(self, drawn):
        # A batch has one outcome for a claim, but may hold an old and a new claim of one job.
        by_claim = {pick(self.claims, n): outcome for n, outcome in drawn}
        self.batches.append([addressed(outcome, *to) for to, outcome in by_claim.items()])
        self.settle_again(0)

    @rule(n=st.integers(0, 5))
    def settle_again(self, n):
        batch = pick(self.batches, n)
        expected = {(each.id, each.claim) for each in batch if self.model.settle(each)}
        assert self.store(settle, batch) == expected

    @rule(worker=workers, hours_ago=st.sampled_from([1, 0, 2]))
    def rescue(self, worker, hours_ago):
        dead_at = self.model.now - hours_ago
        expected = self.model.make_ready(lambda j: j.worker == worker and j.started_at <= dead_at)
        assert (
            self.store(maintenance.rescue, worker, time.time() + (0.5 - hours_ago) * HOUR)
            == expected
        )

    @rule(heir=workers, outcome=outcomes)
    def take_over_from_workers_that_still_report(self, heir, outcome):
        """The race that the fence is for, which single steps would seldom line up."""
        for worker in {job.worker for job in self.model.live.values()} - {0}:
            self.rescue(worker, 0)
        self.batches.append([addressed(outcome, *old) for old in self.claims])
        self.claim(heir, "a", 3, 10**6, [])
        self.settle_again(0)

    @rule()
    def promote(self):
        now = self.model.now
        expected = self.model.make_ready(lambda j: j.state == "scheduled" and j.run_at <= now)
        assert self.store(maintenance.promote) == expected

    @rule(key=keys)
    def release(self, key):
        expected = self.model.make_ready(lambda job: job.waits_for == key)
        assert self.store(maintenance.release, key) == expected

    @rule(n=st.integers(0, 12))
    def cancel(self, n):
        job_id = pick(self.ids, n)
        assert self.store(cancel_one, STORE, job_id, lambda *_: {}) == bool(
            self.model.cancel(job_id)
        )

    @rule(n=st.integers(0, 3), outcome=outcomes)
    def cancel_too_late_for_the_handler(self, n, outcome):
        job_id, _ = pick(self.claims, n)
        assert self.store(cancel_one, STORE, job_id, lambda *_: {}) == bool(
            self.model.cancel(job_id)
        )
        self.settle([(n, outcome)])

    @rule()
    def prune(self):
        assert self.store(maintenance.prune) == self.model.prune()

    @rule()
    def pass_an_hour(self):
        d = self.d
        self.model.now += 1
        for table, extra in ((d.job, []), (d.history, ["expires_at"])):
            # A second more, so that rounding cannot leave a job just short of due.
            moved = [
                f"{column} = {d.instant(f'({d.epoch(column)} - {HOUR + 1})')}"
                for column in ("run_at", "started_at", *extra)
            ]
            self.store(execute, f"UPDATE {table} SET {', '.join(moved)}")

    @invariant()
    def the_tables_match(self):
        assert self.read(self.d.job, Live) == self.model.live
        assert self.read(self.d.history, Ended) == self.model.history

    @invariant()
    def workers_are_told_what_stands(self):
        running = {i: job for i, job in self.model.live.items() if job.state == "running"}
        standing = {(job_id, job.claim): job.cancelling for job_id, job in running.items()}
        assert self.store(records.standing_claims, self.ids) == standing
        ready = {job.queue for job in self.model.live.values() if job.state == "ready"}
        assert self.store(polling.ready_queues, None).keys() == ready

    def read(self, table, kind):
        d, names = self.d, [field.name for field in fields(kind)]
        hours = {n: f"ROUND(({d.epoch(n)} - {d.epoch(d.now)}) / {HOUR})" for n in names}
        columns = [f"{hours[n]} + {self.model.now}" if n.endswith("_at") else n for n in names]
        rows = self.store(execute, f"SELECT id, {', '.join(columns)} FROM {table}")
        jobs = {job_id: kind(**dict(zip(names, row, strict=True))) for job_id, *row in rows}
        for job in jobs.values():
            if kind is Live and not job.claim:  # On MySQL the column is never null.
                job.started_at = None
        return jobs


def pick(items, n):
    """Counting back from the newest, which is the likeliest to be current."""
    return items[-1 - n % len(items)]


def addressed(outcome, job_id, number):
    return structs.replace(outcome, id=job_id, claim=number)


@pytest.mark.slow
def test_the_store_does_what_the_model_does(jobs, store):
    run_state_machine_as_test(
        lambda: StoreAndModel(store, jobs._database.dialect),
        settings=settings(
            derandomize=True,
            max_examples=50,
            stateful_step_count=40,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            # Shrinking against a real database would outlast the test's timeout.
            phases=[Phase.generate],
            report_multiple_bugs=False,
        ),
    )
