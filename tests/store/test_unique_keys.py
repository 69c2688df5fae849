"""Duplicates: unique keys, throttles, debounces, and editing a job that waits."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

from skiplock import Fail, InvalidOption, Retry, Skiplock, Snooze, Unique
from skiplock.store import maintenance, unique_keys
from skiplock.store.claim import claim
from tests.support.waiting import until

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
WAITING = Unique("k", until="started")


@dataclass
class Order:
    id: UUID
    tags: frozenset[str] = frozenset()


def test_a_duplicate_gets_the_existing_job_until_that_has_finished(jobs):
    first = jobs.send("q", 1, unique="k")
    assert first.created
    assert (again := jobs.send("q", 2, unique="k")) == first
    assert not again.created
    [held] = jobs.queue("q").fetch()
    assert not jobs.send("q", 3, unique="k").created
    held.complete("done")
    assert (again.result(), again.get().data) == ("done", 1)
    assert jobs.send("q", 4, unique="k").created


def test_a_key_belongs_to_one_queue_and_task_and_is_compared_exactly(jobs):
    alike = ["k", "K", "k ", "k\0", "ḱ", "k" * 999, "k" * 1000, ("a/b", "c"), ("a", "b/c")]
    calls = [jobs.prepare("q", 1, unique=key) for key in alike]
    calls += [jobs.prepare("other", 1, unique="k"), jobs.prepare("q", {}, task="t", unique="k")]
    assert all(handle.created for handle in jobs.enqueue_many(calls))
    assert not any(handle.created for handle in jobs.enqueue_many(calls))


def test_in_a_bulk_call_a_duplicate_affects_only_itself(jobs):
    old = jobs.send("q", "old", unique="a")
    calls = [jobs.prepare("q", n, unique=key) for n, key in enumerate(["b", "a", False, "b", "c"])]
    handles = jobs.enqueue_many(calls)
    assert [handle.created for handle in handles] == [True, False, True, False, True]
    assert (handles[1], handles[3]) == (old, handles[0])
    assert [job.data for job in jobs.where()] == ["old", 0, 2, 4]


def test_keys_are_derived_from_the_arguments(jobs):
    @jobs.task(unique=True)
    def whole(order: Order, extra: dict[str, int], note: str = "") -> None: ...

    @jobs.task(unique=lambda order, region: (region, order.id), group=lambda region: region)
    def part(order: Order, note: str, region: str = "eu") -> None: ...

    order = Order(UUID(int=1), frozenset("abcdefgh"))
    same = Order(UUID(int=1), frozenset("hgfedcba"))
    assert whole.enqueue(order, {"a": 1, "b": 2}).created
    assert not whole.enqueue(extra={"b": 2, "a": 1}, order=same, note="").created
    assert whole.enqueue(order, {"a": 1, "b": 2}, "other").created
    assert whole.using(unique=False).enqueue(order, {"a": 1, "b": 2}).created
    assert (first := part.enqueue(order, "one")).get().group == "eu"
    assert not part.enqueue(order, "two", region="eu").created
    assert part.enqueue(order, "two", "us").created
    [found] = jobs.where(queue="default", task="part", unique=("eu", order.id))
    assert found.id == first.id
    with pytest.raises(InvalidOption, match="declares unique"):
        jobs.send("default", {}, task="whole")
    sent = [jobs.send("q", {"id": 1, "n": n}, unique=lambda data: data["id"]) for n in range(2)]
    assert [handle.created for handle in sent] == [True, False]


class Document(pydantic.BaseModel):
    id: int
    text: str = ""


@pytest.mark.parametrize(
    ("kind_of_value", "one", "same", "other"),
    [
        (float, 2, 2.0, 2.5),
        (Decimal, Decimal("1.0"), Decimal("1.00"), Decimal("1." + "0" * 40 + "1")),
        (datetime, NOON, NOON.astimezone(timezone(timedelta(hours=7))), NOON + timedelta(hours=7)),
        (Document, Document(id=1), Document(id=1, text=""), Document(id=1, text=" ")),
        (dict[int, set[int]], {1: {0, 8}, 2: set()}, {2: set(), 1: {8, 0}}, {1: set(), 2: {0, 8}}),
    ],
)
def test_arguments_that_are_equal_are_one_key(kind_of_value, one, same, other):
    @Skiplock("sqlite:///unused.db").task(unique=True)
    def work(value: kind_of_value) -> None: ...

    first, second, third = (work.prepare(value)._job.unique_key for value in (one, same, other))
    assert first == second != third


def test_a_retry_does_not_undo_the_job_that_replaced_it(jobs):
    seen = []

    @jobs.task(unique=Unique("k", replace=True), retry=Retry(delay=0))
    def index(text: str) -> None:
        seen.append(text)
        if text == "old":
            index.enqueue("new")
        if len(seen) < 3:
            raise OSError

    old = index.enqueue("old")
    jobs.worker().run(until_idle=True)
    assert (seen, old.get().state) == (["old", "new", "new"], "cancelled")


@pytest.mark.only("sqlite")
def test_a_rolled_back_handle_with_a_key_leaves_the_next_job_of_its_id_alone(jobs, sql):
    connection, key = sql.connect(), Unique("k", replace=True)
    handles = [jobs.send("q", n, unique=key, connection=connection) for n in range(2)]
    connection.rollback()
    assert jobs.send("other", 1).id == handles[0].id
    assert [handle.cancel() for handle in handles] == [False, False]


def test_a_key_for_a_period_outlives_its_job_and_then_lapses(jobs, store):
    queue = jobs.queue("q", retention=0)
    first = jobs.send("q", 1, unique=Unique("k", until=3600))
    jobs.complete_many(queue.fetch())
    store(unique_keys.prune)
    assert jobs.send("q", 1, unique=Unique("k", until=3600)) == first
    throttled = Unique.throttle(0.2, key="t")
    began = time.monotonic()
    assert jobs.send("q", "first", unique=throttled).created
    until(lambda: jobs.send("q", "later", unique=throttled).created)
    assert time.monotonic() - began >= 0.2 - 0.002
    assert [job.data for job in queue.where()] == ["first", "later"]
    charge = Unique("charge", until=3600)
    jobs.send("q", 1, unique=charge)
    assert queue.where(unique="charge").delete() == 1
    assert jobs.send("q", 1, unique=charge).created


def test_pruning_removes_only_keys_that_nothing_holds(jobs, store, sql, table, monkeypatch):
    monkeypatch.setattr(unique_keys, "FIRST_CHECK", -1)
    jobs.send("q", 1, unique="ended").cancel()
    jobs.send("q", 1, unique=Unique("lapsed", until=1e-6))
    live = jobs.send("q", 1, unique="live")
    time.sleep(0.002)
    assert store(unique_keys.prune).total() == 3
    assert list(sql(f"SELECT job FROM {table('unique_key')}")) == [(live.id,)]
    assert not store(unique_keys.prune)


def test_a_debounce_keeps_the_last_payload_and_waits_no_longer_than_its_limit(jobs):
    debounce = Unique.debounce(100, max_wait=150, key="k")
    first = jobs.send("q", "first", unique=debounce, headers={"a": "b"})
    due = first.get().run_at
    time.sleep(0.005)
    assert jobs.send("q", "🙂 second", unique=debounce, priority=3) == first
    job = first.get()
    assert (job.data, job.priority, job.headers, job.state) == ("🙂 second", 3, {}, "scheduled")
    assert job.run_at > due
    jobs.send("q", "third", unique=Unique.debounce(150, max_wait=150, key="k"))
    assert (first.get().run_at - job.created_at).total_seconds() == pytest.approx(150, abs=1e-3)
    both = jobs.enqueue_many(jobs.prepare("bulk", n, unique=debounce) for n in range(3))
    assert [(handle.created, handle.get().data) for handle in both[:2]] == [(True, 2), (False, 2)]


def test_a_steady_stream_is_debounced_and_its_last_payload_always_runs(jobs):
    seen = []

    @jobs.task(unique=Unique.debounce(0.05, max_wait=0.15, key="k"))
    async def index(version: int) -> None:
        seen.append(version)

    with jobs.worker():
        version = 0
        while len(seen) < 3:
            last = index.enqueue(version := version + 1)
        last.result(30)
    assert max(seen) == version > len(seen)


@pytest.mark.parametrize("way_back", ["fail", "snooze", "hand back", "crash", "retry by hand"])
def test_no_return_to_waiting_collides_with_a_twin(jobs, store, way_back):
    queue = jobs.queue("q", retry=Retry(delay=0))
    first = jobs.send("q", "A", unique=WAITING)
    [held] = store(claim, 1, "q", 1, 10**6, {}) if way_back == "crash" else queue.fetch()
    twin = jobs.send("q", "B", unique=WAITING)
    assert twin.created
    if way_back == "crash":
        assert store(maintenance.rescue, 1, time.time() + 60).total() == 1
    elif way_back == "hand back":
        held.release()
    else:
        held.fail({"fail": OSError(), "snooze": Snooze(0), "retry by hand": Fail()}[way_back])
        queue.where().retry()
    assert jobs.send("q", "C", unique=WAITING) == twin
    assert [each.job.id for each in queue.fetch(5)] == [first.id, twin.id]


def test_fifty_enqueues_at_once_make_one_job(jobs):
    barrier = threading.Barrier(50)

    def send(n):
        barrier.wait()
        return jobs.send("q", n, unique="k")

    with ThreadPoolExecutor(50) as threads:
        handles = list(threads.map(send, range(50)))
    assert (
        sum(handle.created for handle in handles) == len(set(handles)) == jobs.where().count() == 1
    )


@pytest.mark.slow
def test_bulk_calls_with_keys_in_opposite_orders_agree(jobs):
    calls = [jobs.prepare("q", n, unique=n) for n in range(6000)]
    with ThreadPoolExecutor(2) as threads:
        forward, backward = threads.map(jobs.enqueue_many, [calls, calls[::-1]])
    assert forward == backward[::-1]
    assert jobs.where().count() == 6000


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_rival_waits_for_the_transaction_that_has_the_key(jobs, sql, ending):
    connection = sql.connect()
    jobs.send("q", "first", unique="k", connection=connection)
    with ThreadPoolExecutor(1) as threads:
        rival = threads.submit(jobs.send, "q", "second", unique="k")
        time.sleep(0.1)
        assert not rival.done()
        getattr(connection, ending)()
        assert rival.result().created == (ending == "rollback")
    assert [job.data for job in jobs.where()] == ["first" if ending == "commit" else "second"]


@pytest.mark.only("postgresql", "mysql")
def test_a_waiting_job_does_not_start_before_its_duplicate_commits(jobs, sql):
    queue = jobs.queue("q")
    jobs.send("q", "refresh", unique=WAITING)
    connection = sql.connect()
    assert not jobs.send("q", "refresh", unique=WAITING, connection=connection).created
    jobs.send("q", "other")
    assert [each.job.data for each in queue.fetch(5)] == ["other"]
    connection.commit()
    assert [each.job.data for each in queue.fetch(5)] == ["refresh"]


@pytest.mark.only("postgresql", "mysql")
def test_an_open_duplicate_holds_up_neither_the_running_job_nor_other_enqueues(jobs, sql):
    first = jobs.send("q", 1, unique="k")
    [held] = jobs.queue("q").fetch()
    connection = sql.connect()
    assert jobs.send("q", 1, unique="k", connection=connection) == first
    with ThreadPoolExecutor(1) as threads:
        rival = threads.submit(jobs.send, "q", 2, unique="k")
        time.sleep(0.05)
        held.complete()
        assert jobs.send("q", 3).created
        assert jobs.send("q", 4, unique="another").created
        connection.commit()
        assert rival.result().created


@pytest.mark.only("mysql")
def test_a_job_newer_than_the_callers_snapshot_is_still_a_duplicate(jobs, sql, table):
    connection = sql.connect()
    connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    if sql("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):  # With that on, it raises.
        connection.cursor().execute("SET innodb_snapshot_isolation = OFF")
    connection.cursor().execute(f"SELECT COUNT(*) FROM {table('job')}")
    first = jobs.send("q", 1, unique="k")
    assert jobs.send("q", 2, unique="k", connection=connection) == first


@pytest.mark.slow
def test_with_a_busy_worker_every_call_is_followed_by_a_run(jobs):
    latest, seen = [0], []

    @jobs.task(unique=Unique(until="started"))
    async def refresh() -> None:
        seen.append(latest[0])

    async def change():
        for _ in range(40):
            version = latest[0] = latest[0] + 1
            await (await refresh.aenqueue()).aresult(30)
            assert max(seen) >= version

    async def main():
        async with jobs.worker():
            await asyncio.gather(change(), change(), change())

    asyncio.run(main())


def test_a_waiting_job_can_be_updated_and_replaced_until_it_starts(jobs):
    @jobs.task
    def greet(name: str) -> None: ...

    handle = greet.using(delay=3600, timeout=5, headers={"a": "b"}).enqueue("first")
    at = datetime.now(UTC) + timedelta(days=1)
    assert handle.update(priority=4, at=at, expires=60, retry=Retry(1))
    job = handle.get()
    assert (job.priority, job.headers, job.data) == (4, {"a": "b"}, {"name": "first"})
    assert abs(job.run_at - at) < timedelta(milliseconds=1)
    assert (job.expires_at - job.run_at).total_seconds() == pytest.approx(60, abs=1e-3)
    with pytest.raises(InvalidOption, match="same task and queue"):
        handle.replace(jobs.prepare("default", {"name": "x"}))
    assert handle.replace(greet.using(group="g").prepare("second"))
    [held] = jobs.queue("default").fetch()
    job = held.job
    assert (job.data, job.priority, job.group, job.expires_at) == ({"name": "second"}, 0, "g", None)
    assert not handle.update(priority=1)
    held.complete()
    assert not handle.replace(greet.prepare("third"))


def declare(**options):
    def charge(order_id: int) -> None: ...

    return Skiplock("sqlite:///unused.db").task(charge, **options)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Unique(until="waiting"), "'started', 'finished' or a duration"),
        (lambda: Unique(until="finished", replace=True), "replace needs"),
        (lambda: Unique.debounce(10, max_wait=5), "must not be less"),
        (lambda: Unique(None, until=60), "got None"),
        (lambda: declare().using(unique=None), "got None"),
        (lambda: declare(unique=1.5), "a string, an integer"),
        (lambda: declare(group=""), "not empty"),
        (lambda: declare(unique=lambda order: order), r"by name \(order_id\).*`order`"),
        (lambda: declare().using(group=lambda *args: 1), "by name"),
        (lambda: declare(unique=lambda order_id: None).prepare(1), "the unique key must be"),
        (lambda: declare(unique=Unique.debounce(1, max_wait=2)).using(delay=1), "leave out delay"),
    ],
)
def test_a_key_that_makes_no_sense_is_refused(mistake, words):
    with pytest.raises(InvalidOption, match=words):
        mistake()


def test_a_job_sent_by_name_has_the_tasks_own_key_or_is_refused(jobs):
    @jobs.task
    def sync(account: int, parts: list[str]) -> None: ...

    first = sync.using(unique=True).enqueue(1, ["a"])
    assert jobs.send("default", {"parts": ["a"], "account": 1}, task="sync", unique=True) == first

    @jobs.task(unique=True)
    def bill(account: int, express: bool = False) -> None: ...

    for unique in (True, Unique(until="started")):
        with pytest.raises(InvalidOption, match="pass the key as unique="):
            jobs.send("default", {"account": 1, "express": False}, task="bill", unique=unique)
