"""Each hot statement reads about as many rows as it handles, whatever else is in the table.

The databases' own counters are the measure, so that a plan of any shape may pass.
"""

import re
import time
from contextlib import asynccontextmanager

import pytest

from skiplock import Rate
from skiplock.db.drivers.postgresql import ONE_PLAN_LOCALLY
from skiplock.model.durable.records import DurableRecord, tag_of
from skiplock.model.durable.waits import Wait, signal_address, signal_digest
from skiplock.model.outcome import Change, Ending, parked
from skiplock.model.record import NewJob, UniqueKey
from skiplock.store import endings, maintenance, polling, records, unique_keys
from skiplock.store.claim import claim
from skiplock.store.durable import cleanup, signals, updates, waking
from skiplock.store.durable import records as durable_records
from skiplock.store.insert import insert
from skiplock.store.limits import groups, limiters
from skiplock.store.limits.admission import Request, admit
from skiplock.store.settle import settle
from skiplock.store.source import STORE
from tests.support.waiting import until

BALLAST = 20_000
BATCH = 100


def cost(db):
    """A running count of the rows that this connection has read, or its nearest measure."""
    if db.dialect.kind == "postgresql":
        return db.run(
            """SELECT CAST(sum(pg_stat_get_xact_tuples_returned(oid)) AS bigint) FROM pg_class
               WHERE relnamespace = CAST('skiplock' AS regnamespace)""",
            {},
        )[0][0]
    if db.dialect.kind == "mysql":
        rows = db.run("SHOW SESSION STATUS WHERE Variable_name REGEXP '^Handler_(read|icp)'", {})
        return sum(int(value) for _, value in rows)
    if not hasattr(db, "steps"):
        db.steps = []
        db.connection.set_progress_handler(lambda: db.steps.append(1), 10)
    return len(db.steps)


class AsIfInAutocommit:
    """Behind a pooler, only an operation's own transaction may steer the planner."""

    def __init__(self, db):
        self.dialect, self.execute, self.is_callers = db.dialect, db.execute, False
        self._run = db._script if not getattr(db, "_direct", True) else lambda sql: None
        self._run(re.sub(r"= \w+", "= DEFAULT", ONE_PLAN_LOCALLY))

    @asynccontextmanager
    async def transaction(self):
        self._run(ONE_PLAN_LOCALLY)
        yield


def measured(store, costs):
    def run(operation, *args):
        async def measure(db):
            async with db.transaction():
                before = cost(db)
                result = await operation(AsIfInAutocommit(db), *args)
                name = operation.__name__
                costs[name] = max(costs.get(name, 0), cost(db) - before)
            return result

        return store(measure)

    return run


def one_cycle(run):
    """Take a batch of jobs through every operation of a worker."""
    first = run(insert, [NewJob("q", "t", "{}")] * BATCH)[0]
    assert "q" in run(polling.ready_queues, None)
    held = run(claim, 1, "q", BATCH // 2, 10**9, {})
    held += run(claim, 1, "q", BATCH // 2, 10**9, {0: held[-1].id})
    assert (held[0].id, len(held)) == (first, BATCH)
    run(polling.running_kinds)
    run(polling.claims_of, 1)
    run(records.standing_claims, [job.id for job in held])
    run(settle, [Change(job.id, job.claim, "scheduled", 0, 0) for job in held[:30]])
    run(settle, [Change(job.id, job.claim, "blocked", 0, waits_for="q t") for job in held[30:60]])
    run(polling.next_due)
    assert "q t" in run(polling.blocked_on)
    assert run(maintenance.promote).total() == 30
    assert run(maintenance.release, "q t").total() == 30
    assert run(maintenance.rescue, 1, time.time() + 60).total() == 40
    held = run(claim, 1, "q", BATCH, 10**9, {})
    alone, in_transaction, *rest = [Ending(job.id, job.claim, 1e-6) for job in held]
    assert len(run(settle, [alone]) | run(settle, rest)) == BATCH - 1
    assert run(STORE.finish, [in_transaction])
    run(records.get, first)
    time.sleep(0.002)
    assert run(maintenance.prune).total() == BATCH


def add_ballast(store, sql, table):
    store(insert, [NewJob("done", "t", "{}")] * BALLAST)
    done = store(claim, 1, "done", BALLAST, 10**9, {})
    store(settle, [Ending(job.id, job.claim, 3600) for job in done])
    store(insert, [NewJob("q", "t", "{}", priority=5, delay=3600)] * BALLAST)
    store(insert, [NewJob("q", "t", "{}", priority=-5)] * BALLAST)
    store(insert, [NewJob("another", "t", "{}")] * BALLAST)
    store(insert, [NewJob("q", "unknown", "{}", priority=9)] * BALLAST)
    sql(f"UPDATE {table('job')} SET state = 'blocked', waits_for = 'q unknown' WHERE priority = 9")


def check_costs(store):
    one_cycle(store)  # The first pass over dead index entries marks them.
    costs = {}
    one_cycle(measured(store, costs))
    assert costs["claim"] >= BATCH, "the measure counts nothing"
    assert {name: rows for name, rows in costs.items() if rows > 40 * BATCH} == {}


def take_statistics(kind, sql, table, *, vacuum=False):
    verb = "ANALYZE TABLE" if kind == "mysql" else "VACUUM ANALYZE" if vacuum else "ANALYZE"
    for name in ("job", "history"):
        if kind == "postgresql":
            sql(f"ALTER TABLE {table(name)} SET (autovacuum_enabled = off)")
        sql(f"{verb} {table(name)}")


@pytest.mark.slow
def test_plans_hold_with_statistics_from_an_empty_table(store, kind, sql, table):
    take_statistics(kind, sql, table)
    for _ in range(10):  # Enough for PostgreSQL to settle on its plans.
        one_cycle(store)
    add_ballast(store, sql, table)
    check_costs(store)
    take_statistics(kind, sql, table)
    check_costs(store)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["direct", "pooled"])
def test_plans_hold_after_a_vacuum_has_found_only_empty_pages(
    make_app, url, pooled_url, sql, table, route
):
    store = make_app(url if route == "direct" else pooled_url)._database.run
    for _ in range(10):
        one_cycle(store)
    take_statistics("postgresql", sql, table, vacuum=True)
    add_ballast(store, sql, table)
    check_costs(store)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"group_concurrency": 1}, {"ordered": True}])
def test_blocked_jobs_resting_groups_and_old_keys_cost_other_jobs_nothing(jobs, store, limit):
    def cycle(run, name):
        new = [
            NewJob(
                "q",
                "t",
                "{}",
                group_key=f"{name}{n // 2}",
                unique_key=UniqueKey(f"{name}{n}", "started"),
            )
            for n in range(BATCH)
        ]
        assert run(unique_keys.put, new) == run(unique_keys.put, new)
        for _ in range(2):
            held = run(admit, Request(1, "q", BATCH, 10**9)).records
            assert len(run(settle, [Ending(job.id, job.claim, 0) for job in held])) == BATCH / 2
        run(groups.queues_with_work)
        run(polling.blocked_on)
        run(unique_keys.prune)
        run(endings.expire, ["t"], [], lambda *_: {})

    jobs.queue("q", group_rate={"resting*": Rate(1, per=3600)}, **limit)
    for n in range(6):
        cycle(store, f"early{n}/")
    ballast = ["full"] * BALLAST + [f"resting{n // 2}" for n in range(BALLAST // 2)]
    new = [
        NewJob("q", "t", "{}", group_key=g, unique_key=UniqueKey(str(n), 3600.0))
        for n, g in enumerate(ballast)
    ]
    store(unique_keys.put, new)
    while (step := store(admit, Request(2, "q", 5000, 10**9))).records or step.parked:
        store(settle, [Ending(job.id, job.claim, 0) for job in step.records if job.group != "full"])
    cycle(store, "marks/")  # The first pass over dead index entries marks them.
    costs = {}
    cycle(measured(store, costs), "measured/")
    assert costs["admit"] >= BATCH, "the measure counts nothing"
    assert {name: rows for name, rows in costs.items() if rows > 40 * BATCH} == {}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"concurrency": 1}, {"rate": Rate(1, per=3600)}])
def test_jobs_and_keys_that_wait_for_one_limiter_cost_other_jobs_nothing(jobs, store, limit):
    full, free = jobs.limiter("full", **limit), jobs.limiter("free", rate=Rate(10**6))
    customer = jobs.limiter("customer", concurrency=1)

    def send(limiter, count):
        uses = ([limiter, customer.use(key=f"{limiter.name}{n // 2}")] for n in range(count))
        jobs.enqueue_many(jobs.prepare("q", 0, limiters=each) for each in uses)

    def cycle(run):
        send(free, BATCH)
        for _ in range(2):
            held = run(admit, Request(1, "q", BATCH, 10**9)).records
            assert len(run(settle, [Ending(job.id, job.claim, 0) for job in held])) == BATCH / 2
        run(groups.queues_with_work)
        run(limiters.prune, 100)

    jobs.queue("q").resume()
    for _ in range(6):
        cycle(store)
    send(full, BALLAST)
    while (step := store(admit, Request(2, "q", 5000, 10**9))).records or step.parked:
        pass
    cycle(store)  # The first pass over dead index entries marks them.
    costs = {}
    cycle(measured(store, costs))
    assert costs["admit"] >= BATCH, "the measure counts nothing"
    assert {name: rows for name, rows in costs.items() if rows > 40 * BATCH} == {}


@pytest.mark.only("postgresql")
def test_a_resumed_claim_does_not_read_what_an_old_snapshot_keeps_alive(store, sql, table):
    store(insert, [NewJob("q", "t", "{}")] * (BALLAST + 2 * BATCH))
    snapshot = sql.connect()
    snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    snapshot.execute(f"SELECT COUNT(*) FROM {table('job')}")
    position = {0: store(claim, 1, "q", BALLAST, 10**9, {})[-1].id}

    resumed, from_head = {}, {}
    measured(store, resumed)(claim, 1, "q", BATCH, 10**9, position)
    measured(store, from_head)(claim, 1, "q", BATCH, 10**9, {})
    assert resumed["claim"] < 5 * BATCH < BALLAST < from_head["claim"]

    snapshot.rollback()
    sql(f"VACUUM (INDEX_CLEANUP ON) {table('job')}")
    recovered = {}
    measured(store, recovered)(claim, 1, "q", BATCH, 10**9, {})
    assert recovered["claim"] < 5 * BATCH


@pytest.mark.only("postgresql")
def test_a_worker_names_the_session_that_holds_vacuum_back(jobs, sql, caplog):
    @jobs.task
    async def noop() -> None: ...

    snapshot = sql.connect()
    snapshot.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    [(pid,)] = snapshot.execute("SELECT pg_backend_pid()")
    jobs.enqueue_many(noop.prepare() for _ in range(BALLAST))
    with jobs.worker(lease=1):
        until(lambda: f"transaction of backend {pid} " in caplog.text)


@pytest.mark.slow
def test_parked_jobs_their_records_and_unreceived_signals_cost_other_jobs_nothing(jobs, store):
    def park(run, name, count):
        run(insert, [NewJob("q", "t", "{}")] * count)
        held = run(claim, 1, "q", count, 10**9, {})
        made = [DurableRecord(job.id, 1, f"r{tag_of(job)}a", 0, check_in=60) for job in held]
        for start in range(0, count, 1000):
            assert run(durable_records.insert_at_once, made[start : start + 1000])
        digests = [signal_digest(name, str(n)) for n in range(count)]
        waits = [[Wait("signal", name, address=signal_address(each))] for each in digests]
        run(settle, [parked(job, wait, 0) for job, wait in zip(held, waits, strict=True)])
        while run(waking.due_work).waits:
            run(waking.check_waits)
        return digests

    def cycle(run, name):
        digests = park(run, name, BATCH)
        for digest in digests:
            run(signals.send, digest, "1", 3600, None)
        assert not run(signals.absent, list(map(signal_address, digests)))
        assert run(waking.check_signals).queues == {"q"}
        held = run(claim, 1, "q", BATCH, 10**9, {})
        assert len(held) == BATCH
        assert len(run(durable_records.read, held[0].id, tag_of(held[0]))) == 1
        assert run(signals.take, digests[0], None) == "1"
        run(updates.read, STORE, held[0], 0)
        run(settle, [Ending(job.id, job.claim, 0, "failed") for job in held])
        run(cleanup.prune, {"": STORE})
        run(polling.blocked_on)

    async def send_unreceived(db):
        async with db.transaction():
            for n in range(BALLAST // 2):
                await signals.send(db, signal_digest("unreceived", str(n)), "1", 3600, None)

    for n in range(6):
        cycle(store, f"early{n}")
    park(store, "ballast", BALLAST)
    store(send_unreceived)
    while store(waking.due_work).signals:
        store(waking.check_signals)
    cycle(store, "marks")  # The first pass over dead index entries marks them.
    costs = {}
    cycle(measured(store, costs), "measured")
    assert costs["check_signals"] >= BATCH, "the measure counts nothing"
    assert {name: rows for name, rows in costs.items() if rows > 40 * BATCH} == {}
