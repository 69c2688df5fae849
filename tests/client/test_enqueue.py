"""Storing jobs, and reading them back."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import pymysql
import pytest

from skiplock import (
    DatabaseError,
    Fail,
    JobCancelled,
    JobFailed,
    JobNotFound,
    ResultTimeout,
    Retry,
    current_job,
)
from tests.support.waiting import until


@pytest.fixture
def double(jobs):
    @jobs.task
    async def double(n: int) -> int:
        if n < 0:
            raise Fail("negative")
        return 2 * n

    return double


def test_a_job_goes_from_enqueue_to_its_result(jobs, double):
    handle, failing, cancelled = double.enqueue(21), double.enqueue(-1), double.enqueue(0)
    job = jobs.get(handle.id)
    assert (job.id, job.task, job.queue, job.state) == (handle.id, "double", "default", "ready")
    assert (job.data, job.attempt, job.priority, job.errors) == ({"n": 21}, 1, 0, [])
    assert (job.result, job.started_at, job.finished_at) == (None, None, None)
    began = time.monotonic()
    with pytest.raises(ResultTimeout, match=f"{handle.id} had not ended after 0.05 s"):
        handle.result(timeout=timedelta(milliseconds=50))
    assert time.monotonic() - began >= 0.05
    assert cancelled.cancel()

    with jobs.worker():
        assert handle.result(30) == 42
        with pytest.raises(JobFailed, match=f"^job {failing.id} failed: Fail: negative$"):
            failing.result(30)
        assert jobs.send("default", {"n": 4}, task="double").result(30) == 8
    with pytest.raises(JobCancelled):
        cancelled.result(0)
    job = handle.get()
    assert (job.state, job.result, job.attempt) == ("completed", 42, 1)
    assert job.created_at <= job.started_at <= job.finished_at
    assert double.handle(handle.id).result() == jobs.handle(handle.id).result() == 42
    assert not handle.cancel()
    for read in (partial(jobs.get, 999), jobs.handle(999).result):
        with pytest.raises(JobNotFound, match="no job 999"):
            read()


def test_the_async_twins_work_on_one_event_loop_after_another(jobs, double):
    async def store():
        handles = [
            await double.aenqueue(1),
            await double.using(priority=1).aenqueue(n=2),
            await jobs.asend("default", {"n": 3}, task="double"),
            *await jobs.aenqueue_many(map(double.prepare, [4, 5])),
        ]
        assert (await jobs.aget(handles[0].id)).state == "ready"
        with pytest.raises(ResultTimeout):
            await handles[0].aresult(0.01)
        return handles

    async def collect(handles):
        async with jobs.worker():
            with pytest.raises(JobFailed, match="negative"):
                await (await double.aenqueue(-1)).aresult(30)
            return await asyncio.gather(*(each.aresult(30) for each in handles))

    assert asyncio.run(collect(asyncio.run(store()))) == [2, 4, 6, 8, 10]


def test_using_adds_options_and_leaves_the_task_as_it_was(jobs, double):
    at = datetime(2131, 1, 1, tzinfo=UTC)
    urgent = double.using(priority=5, queue="other", delay=60)
    enqueuers = [urgent, urgent.using(at=at), urgent.using(at=at).using(delay=0), double]
    singly = [each.enqueue(1) for each in enqueuers]
    for handles in (singly, jobs.enqueue_many(each.prepare(1) for each in enqueuers)):
        stored = [each.get() for each in handles]
        assert [(job.queue, job.priority, job.state) for job in stored] == [
            ("other", 5, "scheduled"),
            ("other", 5, "scheduled"),
            ("other", 5, "ready"),
            ("default", 0, "ready"),
        ]
        assert stored[1].run_at == at


def test_a_call_can_be_stored_twice_and_an_empty_list_stores_nothing(jobs, double):
    call = double.prepare(1)
    first, second, data = jobs.enqueue_many([call, call, jobs.prepare("inbox", [1])])
    assert first.id < second.id < data.id
    assert (data.get().task, data.get().data) == (None, [1])
    assert jobs.enqueue_many([]) == []


def enqueue_beside_a_rival(jobs, rival, calls):
    done = threading.Event()
    rival.send("rival", 0)

    def interfere():
        while not done.wait(0.002):
            rival.enqueue_many([rival.prepare("rival", 0)] * 3)

    with ThreadPoolExecutor() as threads:
        interfering = threads.submit(interfere)
        try:
            handles = jobs.enqueue_many(calls)
        finally:
            done.set()
        interfering.result()
    return handles


def assert_each_handle_has_its_own_job(handles, count, sql, table):
    payloads = dict(sql(f"SELECT id, payload FROM {table('job')} WHERE queue = 'default'"))
    assert len(payloads) == len(handles) == count
    wrong = [n for n, each in enumerate(handles) if payloads.get(each.id) != f'{{"n":{n}}}']
    assert not wrong[:10]


@pytest.mark.slow
def test_100_000_jobs_get_their_ids_in_order_while_others_insert(
    jobs, double, make_app, sql, table
):
    handles = enqueue_beside_a_rival(jobs, make_app(), map(double.prepare, range(100_000)))
    assert_each_handle_has_its_own_job(handles, 100_000, sql, table)


@pytest.mark.slow
@pytest.mark.only("mysql")
def test_bulk_ids_are_right_when_the_server_interleaves_them_and_counts_in_threes(
    private_server, jobs, double, make_app, sql, table
):
    jobs.close()
    private_server.stop()
    private_server.options += ["--innodb-autoinc-lock-mode=2", "--auto-increment-increment=3"]
    private_server.start()
    handles = enqueue_beside_a_rival(jobs, make_app(), map(double.prepare, range(20_000)))
    assert {each.id % 3 for each in handles} == {1}
    assert_each_handle_has_its_own_job(handles, 20_000, sql, table)


@pytest.fixture
def refused(jobs, kind, sql, table):
    """A priority that the database refuses."""
    if kind == "sqlite":
        sql(
            f"""CREATE TRIGGER unlucky BEFORE INSERT ON {table("job")} WHEN NEW.priority = 13
                BEGIN SELECT RAISE(ABORT, 'unlucky'); END"""
        )
    else:
        sql(f"ALTER TABLE {table('job')} ADD CONSTRAINT unlucky CHECK (priority <> 13)")
    return 13


def test_a_bulk_enqueue_stores_all_or_nothing(jobs, double, refused, sql, table):
    # The longer list takes several statements.
    for count in (2, 6_000):
        calls = [double.prepare(1)] * count + [double.using(priority=refused).prepare(1)]
        with pytest.raises(DatabaseError, match="unlucky"):
            jobs.enqueue_many(calls)
    with pytest.raises(ZeroDivisionError):
        jobs.enqueue_many(double.prepare(1 // n) for n in (1, 0))
    kept = double.enqueue(1)
    assert sql(f"SELECT id FROM {table('job')}") == [(kept.id,)]


@pytest.mark.parametrize("callers", ["threads", "tasks"])
def test_concurrent_enqueues_share_commits_and_a_refused_one_fails_alone(
    jobs, double, refused, kind, sql, table, callers
):
    enqueuers = [double.using(priority=refused if n == 37 else 0) for n in range(100)]
    called = []
    # Writes wait for this lock, so the callers gather as they would behind a slow commit.
    lock = sql.connect()
    lock.cursor().execute(
        {
            "postgresql": f"LOCK TABLE {table('job')}",
            "mysql": f"LOCK TABLES {table('job')} WRITE",
            "sqlite": "BEGIN IMMEDIATE",
        }[kind]
    )

    def from_thread(n):
        called.append(n)
        return enqueuers[n].enqueue(n)

    async def from_task(n):
        called.append(n)
        return await enqueuers[n].aenqueue(n)

    async def call_all():
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(100) as threads:
            in_thread = partial(loop.run_in_executor, threads, from_thread)
            call = in_thread if callers == "threads" else from_task
            answers = asyncio.gather(*map(call, range(100)), return_exceptions=True)
            await asyncio.to_thread(until, lambda: len(called) == 100)
            lock.close()
            return await answers

    answers = dict(enumerate(asyncio.run(call_all())))
    refusal = answers.pop(37)
    assert isinstance(refusal, DatabaseError)
    assert "unlucky" in str(refusal)
    rows = sql(f"SELECT id, payload, created_at FROM {table('job')}")
    assert {row[:2] for row in rows} == {(each.id, f'{{"n":{n}}}') for n, each in answers.items()}
    assert len({created_at for _, _, created_at in rows}) <= 25, "one time for each statement"


def test_higher_priorities_run_first_and_equals_in_order(jobs):
    ran = []

    @jobs.task(priority=1)
    async def note(n: int) -> None:
        ran.append(n)

    priorities = [0, -32_767, 5, 32_767, 0, 5, -1]
    for n, priority in enumerate(priorities):
        note.using(priority=priority).enqueue(n)
    note.enqueue(7)
    jobs.worker(concurrency=1).run(until_idle=True)
    assert ran == [3, 2, 5, 7, 0, 4, 6, 1]


@pytest.fixture
def session_in_tokyo(jobs, kind, sql, monkeypatch):
    if kind == "postgresql":
        [(database,)] = sql("SELECT current_database()")
        sql(f"ALTER DATABASE {database} SET timezone = 'Asia/Tokyo'")
    in_tokyo = partial(pymysql.connect, init_command="SET time_zone = '+09:00'")
    monkeypatch.setattr(pymysql, "connect", in_tokyo)
    jobs.close()
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("session_in_tokyo")
def test_run_at_is_an_instant_whatever_the_zone(jobs, double):
    now = datetime.now(UTC)
    instants = [
        datetime(1970, 1, 1, tzinfo=UTC),
        now - timedelta(minutes=5),
        now + timedelta(minutes=5),
        datetime(2038, 1, 19, 3, 14, 8, 123456, timezone(timedelta(hours=-8))),
        datetime(9000, 12, 31, tzinfo=UTC),
    ]
    enqueuers = [double.using(at=at) for at in instants]
    handles = [each.enqueue(1) for each in enqueuers]
    handles += jobs.enqueue_many(each.prepare(1) for each in enqueuers)
    in_a_century = double.using(delay=timedelta(days=36_500)).enqueue(1)
    jobs.worker().run(until_idle=True)

    for handle, at in zip(handles, instants * 2, strict=True):
        job = handle.get()
        assert (job.run_at, job.state) == (at, "completed" if at < now else "scheduled")
        assert abs(job.created_at - now) < timedelta(minutes=2)
    job = in_a_century.get()
    assert abs(job.run_at - job.created_at - timedelta(days=36_500)) < timedelta(seconds=1)


def set_host_clock(monkeypatch, seconds):
    """Move the wall clock that Python code reads. The database, even SQLite, keeps its own."""
    real = time.time

    def wrong():
        return real() + seconds

    class Wrong(type):
        def __instancecheck__(cls, value):
            return isinstance(value, datetime)

        def __getattr__(cls, name):
            return getattr(datetime, name)

    now = staticmethod(lambda tz=None: datetime.fromtimestamp(wrong(), tz))
    fakes = [(real, wrong), (datetime, Wrong("datetime", (), {"now": now}))]
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("skiplock")]
    for module in [time, *ours]:
        for name, value in list(vars(module).items()):
            for original, fake in fakes:
                # The shapes use datetime only as a type.
                if value is original and module.__name__ != "skiplock.model.serialization":
                    monkeypatch.setattr(module, name, fake)


@pytest.mark.usefixtures("session_in_tokyo")
@pytest.mark.parametrize("minutes", [-10, 10])
def test_a_delay_is_as_long_as_asked_on_a_host_whose_clock_is_wrong(jobs, monkeypatch, minutes):
    @jobs.task(retry=Retry(delay=0.1, jitter=0))
    async def second_time() -> float:
        assert current_job().attempt == 2
        return time.monotonic()

    now = datetime.now(UTC)
    set_host_clock(monkeypatch, 60 * minutes)
    later = second_time.using(delay=0.2)
    with jobs.worker(poll_interval=0.05):
        began = time.monotonic()
        for handle in [later.enqueue(), *jobs.enqueue_many([later.prepare()] * 2)]:
            assert handle.result(30) - began >= 0.29
            job = handle.get()
            for at in (job.created_at, job.run_at, job.errors[0].at, job.finished_at):
                assert abs(at - now) < timedelta(minutes=2)


def test_ids_above_2_to_the_53_work_and_are_never_reused(jobs, kind, sql, table):
    @jobs.task(retry=Retry(delay=0.01))
    async def own_id() -> int:
        assert current_job().attempt == 2
        return current_job().id

    first = 2**53 + 1
    sql(
        {
            "postgresql": f"ALTER TABLE {table('job')} ALTER id RESTART WITH {first}",
            "mysql": f"ALTER TABLE {table('job')} AUTO_INCREMENT = {first}",
            "sqlite": f"INSERT INTO sqlite_sequence VALUES ('{table('job')}', {first - 1})",
        }[kind]
    )
    handles = [own_id.enqueue(), *jobs.enqueue_many([own_id.prepare()] * 3)]
    assert [each.id for each in handles] == list(range(first, first + 4))
    cancelled = own_id.using(retention=0).enqueue()
    assert cancelled.cancel()
    with jobs.worker():
        assert [each.result(30) for each in handles] == [each.id for each in handles]

    assert not sql(f"SELECT id FROM {table('job')}")
    jobs.close()
    assert own_id.enqueue().id > cancelled.id


def test_names_that_differ_only_in_case_or_accents_stay_apart(jobs):
    long = "🦔" * 127
    names = [
        "mail",
        "Mail",
        "máil",
        "ma\u0301il",
        "ss",
        "ß",
        "%",
        "_",
        "'\\",
        f"{long}a",
        f"{long}b",
    ]
    for n, name in enumerate(names):
        jobs.queue(name, timeout=n + 1)
        jobs.task(lambda n=n: n, name=name, queue=name)
    handles = [jobs.send(name, {}, task=name) for name in names]
    jobs.queue("Mail").pause()

    jobs.worker(queues=["mail"]).run(until_idle=True)
    assert [each.get().queue for each in handles if each.get().state == "completed"] == ["mail"]
    jobs.worker().run(until_idle=True)
    assert [each.get().result for each in handles] == [0, None, *range(2, len(names))]
    timeouts = [jobs.queue(name).settings().policy.timeout for name in names]
    assert timeouts == list(range(1, len(names) + 1))


def test_headers_reach_the_handler_and_stay_with_the_job(jobs):
    @jobs.task(retry=Retry(delay=0))
    def read() -> dict[str, str]:
        assert current_job().attempt == 2
        return current_job().headers

    largest = {"a": "x" * (16_384 - len('{"a":""}'))}
    sets = [{}, {"traceparent": "00-ab-01"}, {"Ünï\0": "🦔 \"'\\\0", "": ""}, largest]
    enqueuers = [read.using(headers=headers) for headers in sets]
    handles = [each.enqueue() for each in enqueuers]
    handles += jobs.enqueue_many(each.prepare() for each in enqueuers)
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in handles] == sets * 2
    assert [each.get().headers for each in handles] == sets * 2
