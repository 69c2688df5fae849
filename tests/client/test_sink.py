"""Writing calls in batches: order, back-pressure, and what a failed write leaves."""

import asyncio
import threading
import weakref
from contextlib import closing

import psycopg
import pytest

from skiplock import ConnectionLost, InvalidOption, InvalidPayload, SinkError, UsageError
from skiplock.codecs import Raw
from tests.support.on_pgmq import OnPgmq
from tests.support.servers import connect
from tests.support.waiting import until

on_one_database = pytest.mark.only("sqlite")


def calls(jobs, values):
    return [jobs.prepare("default", value) for value in values]


def stored(jobs):
    return [job.data for job in jobs.where(queue="default")]


@pytest.fixture
def poison(jobs, kind, sql, table):
    """A value that the database refuses."""
    if kind == "sqlite":
        sql(f"""CREATE TRIGGER no_poison BEFORE INSERT ON {table("job")}
                WHEN NEW.payload LIKE '%poison%' BEGIN SELECT RAISE(ABORT, 'no_poison'); END""")
    else:
        on_pgmq = isinstance(kind, OnPgmq)
        name, text = ("pgmq.q_default", "message::text") if on_pgmq else (table("job"), "payload")
        sql(f"ALTER TABLE {name} ADD CONSTRAINT no_poison CHECK ({text} NOT LIKE '%poison%')")
    return "poison"


@pytest.fixture
def write_lock(jobs, url):
    """Holds up every write to SQLite until its `rollback()`."""
    with closing(connect(url, autocommit=True)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield connection


@pytest.mark.pgmq
def test_calls_are_stored_in_order_and_are_durable_after_a_flush(jobs):
    with jobs.sink(batch_size=40) as sink:
        sink.push(jobs.prepare("default", 0))
        sink.push_all(iter(calls(jobs, range(1, 150))))
        sink.flush()
        assert (sink.written, jobs.where().count()) == (150, 150)
        sink.push_all(calls(jobs, range(150, 200)))
    assert (sink.written, stored(jobs)) == (200, list(range(200)))


@on_one_database
def test_the_async_forms_take_both_kinds_of_iterable(jobs):
    async def more():
        for call in calls(jobs, range(50, 100)):
            yield call

    async def write():
        async with jobs.sink(batch_size=7) as sink:
            await sink.apush(jobs.prepare("default", 0))
            await sink.apush_all(calls(jobs, range(1, 50)))
            await sink.aflush()
            assert await jobs.where().acount() == 50
            await sink.apush_all(more())
        return sink.written

    assert (asyncio.run(write()), stored(jobs)) == (100, list(range(100)))


@on_one_database
def test_a_lone_call_runs_without_a_flush(jobs):
    ran = threading.Semaphore(0)
    task = jobs.task(lambda: ran.release(), name="release")
    with jobs.worker(), jobs.sink() as sink:
        for _ in range(3):
            sink.push(task.prepare())
            assert ran.acquire(timeout=30)


def test_duplicates_count_as_written(jobs):
    with jobs.sink(batch_size=4) as sink:
        sink.push_all(jobs.prepare("default", n, unique=n % 3 + 1) for n in range(12))
    assert (sink.written, stored(jobs)) == (12, [0, 1, 2])


@on_one_database
def test_threads_that_share_a_sink_each_keep_their_order(jobs):
    with jobs.sink(batch_size=20) as sink:
        shares = [calls(jobs, ([who, n] for n in range(100))) for who in range(4)]
        threads = [threading.Thread(target=sink.push_all, args=[share]) for share in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = stored(jobs)
    assert [[n for by, n in found if by == who] for who in range(4)] == [list(range(100))] * 4


@on_one_database
@pytest.mark.parametrize(
    ("batch_size", "size", "full"), [(10, 1, 10), (5_000, 2**20, 4)], ids=["calls", "bytes"]
)
def test_push_waits_once_a_batch_has_gathered_behind_a_write(
    jobs, write_lock, batch_size, size, full
):
    taken = []

    def source():
        for n in range(2 * full + 2):
            taken.append(n)
            yield jobs.prepare("default", "x" * size)

    with jobs.sink(batch_size=batch_size) as sink:
        (pusher := threading.Thread(target=sink.push_all, args=[source()])).start()
        until(lambda: len(taken) > full)
        pusher.join(0.2)
        held_at = len(taken)
        write_lock.rollback()
        pusher.join()
    assert held_at <= 2 * full
    assert sink.written == jobs.where().count() == 2 * full + 2


@on_one_database
def test_apush_waits_without_blocking_the_loop(jobs, write_lock):
    async def write():
        async with jobs.sink(batch_size=5) as sink:
            pushing = asyncio.create_task(sink.apush_all(calls(jobs, range(30))))
            done, _ = await asyncio.wait([pushing], timeout=0.1)
            write_lock.rollback()
            await pushing
        return done

    assert not asyncio.run(write())
    assert stored(jobs) == list(range(30))


@on_one_database
def test_a_sink_keeps_no_call_that_it_has_written(jobs):
    class Tag:
        pass

    alive, most = weakref.WeakSet(), 0
    with jobs.sink(batch_size=50) as sink:
        for n in range(1_000):
            call = jobs.prepare("default", n)
            # A call takes no weak reference, so something that only it holds stands for it.
            call._data = Tag()
            alive.add(call._data)
            sink.push(call)
            most = max(most, len(alive))
    assert most <= 3 * 50


@on_one_database
def test_leaving_by_an_error_writes_what_was_pushed(jobs):
    def source(values):
        yield from calls(jobs, values)
        raise KeyError

    async def write():
        async with jobs.sink() as sink:
            await sink.apush_all(source(range(20, 40)))

    with pytest.raises(KeyError), jobs.sink() as sink:
        sink.push_all(source(range(20)))
    assert stored(jobs) == list(range(20))
    with pytest.raises(KeyError):
        asyncio.run(write())
    assert stored(jobs) == list(range(40))


@on_one_database
def test_a_cancelled_task_still_writes_what_it_had_pushed(jobs, write_lock):
    async def write(pushed):
        async with jobs.sink() as sink:
            await sink.apush_all(calls(jobs, range(10)))
            pushed.set()
            await asyncio.Event().wait()

    async def cancel():
        task = asyncio.create_task(write(pushed := asyncio.Event()))
        await pushed.wait()
        task.cancel()
        asyncio.get_running_loop().call_later(0.05, write_lock.rollback)
        with pytest.raises(asyncio.CancelledError):
            await task
        return stored(jobs)

    assert asyncio.run(cancel()) == list(range(10))


@pytest.mark.pgmq
@pytest.mark.parametrize("style", ["plain", "async"])
def test_after_a_refused_write_every_call_is_accounted_for(jobs, poison, style):
    every = calls(jobs, [*range(35), poison, *range(36, 100)])
    source, sink = iter(every), jobs.sink(batch_size=10)

    def write():
        with sink:
            sink.push_all(source)

    async def awrite():
        async with sink:
            await sink.apush_all(source)

    with pytest.raises(SinkError, match="no_poison") as caught:
        write() if style == "plain" else asyncio.run(awrite())
    error, rest = caught.value, list(source)
    assert 25 < error.written == sink.written <= 35
    assert stored(jobs) == list(range(error.written))
    assert (error.unwritten + rest, error.uncertain) == (every[error.written :], [])
    assert len(rest) > 40


@on_one_database
def test_nothing_is_written_after_a_failure_and_each_use_says_so(jobs, poison):
    bad, good = calls(jobs, [poison, 1])
    with jobs.sink() as sink:
        sink.push(bad)
        with pytest.raises(SinkError, match="1 are not"):
            sink.flush()
        with pytest.raises(SinkError) as caught:
            sink.push(good)
    assert (caught.value.unwritten, stored(jobs)) == ([bad, good], [])


@on_one_database
def test_a_failure_of_the_last_write_is_raised_at_the_exit(jobs, poison):
    [bad] = calls(jobs, [poison])
    with pytest.raises(SinkError) as caught, jobs.sink() as sink:
        sink.push(bad)
    assert caught.value.unwritten == [bad]


@on_one_database
def test_a_failure_is_not_raised_before_its_batch_is_accounted_for(jobs, poison):
    """A trace function stops the writer at each line, as a switch of threads may."""
    [bad] = calls(jobs, [poison])
    sink, seen = jobs.sink(), []

    def look():
        try:
            sink._raise_failure()
        except SinkError as error:
            seen.append(error.unwritten)

    def at_each_line(frame, event, arg):
        if frame.f_locals.get("self") is not sink:
            return None
        (thread := threading.Thread(target=look)).start()
        thread.join(0.02)
        return at_each_line

    before = threading.gettrace()
    threading.settrace(
        lambda *step: at_each_line(*step) if step[0].f_code.co_name == "_failed" else None
    )
    try:
        with sink:
            sink.push(bad)
            until(lambda: seen)
    finally:
        threading.settrace(before)
    assert seen[0] == [bad]


@pytest.mark.only("postgresql")
def test_calls_whose_connection_broke_are_uncertain(jobs, sql, table):
    sql("""CREATE FUNCTION hang_up() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END'""")
    sql(f"""CREATE TRIGGER hang_up BEFORE INSERT ON {table("job")} FOR EACH ROW
            WHEN (NEW.payload = '35') EXECUTE FUNCTION hang_up()""")
    source = iter(every := calls(jobs, range(100)))
    with pytest.raises(SinkError, match="may be") as caught, jobs.sink(batch_size=10) as sink:
        sink.push_all(source)
    error = caught.value
    assert isinstance(error.__cause__, ConnectionLost)
    assert every[35] in error.uncertain
    assert error.uncertain + error.unwritten + list(source) == every[error.written :]
    assert stored(jobs) == list(range(error.written))


@on_one_database
def test_a_call_that_is_refused_at_its_push_does_not_stop_the_sink(jobs):
    jobs.queue("scans", codec=Raw())
    with jobs.sink() as sink:
        with pytest.raises(InvalidPayload, match="takes bytes"):
            sink.push(jobs.prepare("scans", "text"))
        with pytest.raises(InvalidOption, match="prepare"):
            sink.push("text")
        sink.push(jobs.prepare("default", 1))
    assert (sink.written, jobs.where().count()) == (1, 1)


@on_one_database
def test_a_sink_takes_calls_only_inside_its_block(jobs):
    sink, call = jobs.sink(), jobs.prepare("default", 1)
    with pytest.raises(UsageError, match="inside"):
        sink.push(call)
    with sink:
        pass
    with pytest.raises(UsageError, match="inside"):
        sink.push(call)
    with pytest.raises(InvalidOption, match="batch_size"):
        jobs.sink(batch_size=0)


@pytest.mark.pgmq
def test_on_a_connection_full_batches_are_written_in_its_transaction(jobs, sql):
    connection = sql.connect()
    for end, expected in ((connection.rollback, []), (connection.commit, list(range(25)))):
        with jobs.sink(batch_size=10, connection=connection) as sink:
            sink.push_all(calls(jobs, range(25)))
            assert sink.written == 20
        assert (sink.written, stored(jobs)) == (25, [])
        end()
        assert stored(jobs) == expected


@pytest.mark.only("postgresql")
def test_an_async_connection_takes_batches_and_accounts_for_a_failure(jobs, url, poison):
    source = iter(every := calls(jobs, [*range(25), poison, *range(26, 40)]))

    async def write():
        connection = await psycopg.AsyncConnection.connect(url, autocommit=True)
        async with connection, jobs.sink(batch_size=10, connection=connection) as sink:
            await sink.apush_all(source)

    with pytest.raises(SinkError) as caught:
        asyncio.run(write())
    error = caught.value
    assert (error.written, stored(jobs)) == (20, list(range(20)))
    assert (error.uncertain + error.unwritten, list(source)) == (every[20:30], every[30:])
