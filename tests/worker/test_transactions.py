"""Effects that commit together with their job: `Transaction(source)` and `job.complete()`."""

# Transaction(...) is meant to be a parameter's default.
# ruff: noqa: B008

import asyncio
import logging
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial, wraps

import asyncpg
import django.db
import psycopg
import psycopg_pool
import pymysql
import pytest
import sqlalchemy
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.utils.connection import ConnectionProxy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio

import skiplock
from skiplock import ClaimLost, Fail, Job, Retry, Transaction, UsageError, current_job
from skiplock.db.adapters.adapter import Adapter
from skiplock.db.transaction_sources import pool_of
from skiplock.worker.execution.execution import Execution
from tests.support import libraries as shared
from tests.support.libraries import AUTOCOMMIT, MODES, address, done, driven, libraries, on, styled
from tests.support.servers import free_port, loopback_url
from tests.support.waiting import until

app, shop, shops = shared.app, shared.shop, shared.shops

TWICE = Retry(2, delay=0)
# Jobs with one attempt take another path through the worker, so these just never come due again.
NO_RETRY_YET = Retry(2, delay=3600, max_delay=3600)
DRIVER = {
    "postgresql": ("psycopg", "asyncpg"),
    "mysql": ("pymysql", "aiomysql"),
    "sqlite": ("pysqlite", "aiosqlite"),
}


@dataclass
class Source:
    """Each has two connections at most, and the strictest isolation level that is common."""

    form: str
    is_async: bool
    is_slow: bool = False

    def __str__(self):
        return "async " * self.is_async + self.form

    @asynccontextmanager
    async def open(self, url, mode=None):
        kind = url.partition(":")[0]
        async with AsyncExitStack() as stack:
            yield await self._make(stack, url, kind, mode or MODES[kind][-1])

    async def _make(self, stack, url, kind, mode):
        if self.form == "nothing":
            return None
        if self.form == "django":
            shared.needs("MySQLdb" if kind == "mysql" else "")
            return shared.django_alias(stack, url, mode)
        if self.form == "asyncpg":
            pool = asyncpg.create_pool(**address(url), min_size=0, max_size=2)
            return await shared.enter(stack, pool)
        if self.form == "psycopg":
            make = (
                psycopg_pool.AsyncConnectionPool if self.is_async else psycopg_pool.ConnectionPool
            )
            options = {"kwargs": {"autocommit": self.is_async}, "open": False}
            return await shared.enter(stack, make(url, min_size=2, **options))
        options = {"isolation_level": mode, "pool_size": 2, "max_overflow": 0}
        engine = shared.make_engine(stack, url, DRIVER[kind][self.is_async], **options)
        if self.form == "sessionmaker":
            return (aio.async_sessionmaker if self.is_async else orm.sessionmaker)(engine)
        return engine if self.form == "engine" else styled(self.is_async, partial(done, engine))


def sources(*more):
    forms = ("nothing", "sessionmaker", "engine", "function", "django", *more)
    listed = [Source(form, is_async) for form in forms for is_async in (False, True)]
    return [source for source in listed if str(source) != "asyncpg"]


def server_sources(*more):
    """A function only returns an engine, so the fast tier leaves that form to SQLite."""
    return [replace(source, is_slow=source.form == "function") for source in sources(*more)]


def each(*forms):
    listed = [source for source in sources() if source.form in forms]
    return pytest.mark.parametrize("source", listed, ids=str)


def looped(test):
    """Run a coroutine test on an event loop, which its worker shares."""
    return wraps(test)(lambda *args, **fixtures: asyncio.run(test(*args, **fixtures)))


async def run(db, sql):
    if isinstance(db, ConnectionProxy):
        query = sync_to_async(shared.on_django) if asyncio._get_running_loop() else shared.on_django
        return await done(query(db, sql))
    is_sqlalchemy = type(db).__module__.startswith("sqlalchemy")
    return await done(db.execute(sqlalchemy.text(sql) if is_sqlalchemy else sql))


async def write(app, db, entry):
    """Make a ledger row, and a job that nobody here runs."""
    await run(db, f"INSERT INTO ledger VALUES ({entry})")
    await done(
        (app.asend if asyncio._get_running_loop() else app.send)("mail", entry, connection=db)
    )


def effects(shop):
    sent = shop.sql(f"SELECT payload FROM {shop.prefix}job WHERE queue = 'mail'")
    assert sorted(int(entry) for (entry,) in sent) == shop.ledger()
    return shop.ledger()


def errors(handle):
    return [error.type for error in handle.get().errors]


def take_over(shop, id):
    """What a rescue and another worker's retry leave behind."""
    with closing(shared.connect(shop.url, autocommit=True)) as connection:
        connection.cursor().execute(
            f"""UPDATE {shop.prefix}job SET claim = claim + 1, worker = 0, state = 'blocked'
                WHERE id = {id}"""
        )


async def drain(app, **options):
    worker = app.worker(**options)
    await worker.arun(until_idle=True)
    # How many jobs a worker claims ahead and hands back depends on timing.
    return {word: count for word, count in worker.counts.items() if word != "handed back"}


async def interrupted(job):
    if asyncio._get_running_loop():
        await asyncio.Event().wait()
    until(lambda: job.cancelled)


class EverySource:
    @pytest.mark.first_case_fast
    @looped
    async def test_many_jobs_at_once_each_commit_their_effects_once(self, source, app, shop):
        async with source.open(shop.url) as given:

            @app.task(name="charge", retry=TWICE)
            @partial(styled, source.is_async)
            async def charge(entry: int, db=Transaction(given)) -> int:
                await run(db, "SELECT COUNT(*) FROM ledger")
                await write(app, db, entry)
                if entry % 4 == 0 and current_job().attempt == 1:
                    raise OSError
                return -entry

            handles = app.enqueue_many(charge.prepare(entry) for entry in range(24))
            assert await drain(app, concurrency=12) == {"completed": 24, "retried": 6}
        assert effects(shop) == list(range(24))
        assert [handle.result(0) for handle in handles] == [-entry for entry in range(24)]
        assert [errors(handle) for handle in handles] == [["OSError"], [], [], []] * 6

    @pytest.mark.first_case_fast
    @looped
    async def test_a_job_that_does_not_complete_leaves_no_effect(self, source, app, shop):
        async with source.open(shop.url) as given:

            @app.task(name="charge", retry=NO_RETRY_YET)
            @partial(styled, source.is_async)
            async def charge(how: str, db=Transaction(given)) -> float:
                await write(app, db, len(how))
                if how == "raise":
                    raise OSError
                if how == "fail":
                    current_job().fail(KeyError())
                if how == "timeout":
                    with suppress(asyncio.CancelledError):
                        await interrupted(current_job())
                return float("nan") if how == "unstorable" else 1.0

            handles = [charge.enqueue(how) for how in ("raise", "fail", "unstorable")]
            handles += [charge.using(timeout=0.05).enqueue("timeout"), charge.enqueue("ok")]
            counts = await drain(app, concurrency=1)
        assert counts == {"retried": 3, "failed": 1, "completed": 1}
        expected = [["OSError"], ["KeyError"], ["InvalidPayload"], ["JobTimeout"], []]
        assert [errors(handle) for handle in handles] == expected
        assert effects(shop) == [len("ok")]

    @looped
    async def test_an_enqueue_joins_the_transaction_by_itself(self, source, app, shop):
        async def enqueue_all(order):
            calls = [app.prepare("receipts", order)]
            if not source.is_async:
                with app.sink() as sink:
                    sink.push(calls[0])
                app.enqueue_workflow(calls)
                return app.enqueue_many(calls), app.send("receipts", order)
            async with app.sink() as sink:
                await sink.apush(calls[0])
            writes = app.aenqueue_workflow(calls), app.aenqueue_many(calls)
            return await asyncio.gather(*writes, app.asend("receipts", order))

        async with source.open(shop.url) as given:

            @app.task(name="charge", retry=TWICE)
            @partial(styled, source.is_async)
            async def charge(order: int, db=Transaction(given)) -> None:
                await enqueue_all(order)
                if order == 1 or current_job().attempt == 1:
                    raise OSError

            app.enqueue_many(charge.prepare(order) for order in (1, 2))
            assert await drain(app) == {"completed": 1, "failed": 1, "retried": 2}
        assert [job.data for job in app.where(queue="receipts")] == [2] * 4

    @looped
    async def test_a_batch_commits_only_when_none_of_it_fails(self, source, app, shop):
        async with source.open(shop.url) as given:

            @app.handler("charges", batch_size=10, retry=TWICE)
            @partial(styled, source.is_async)
            async def charge(batch: list[Job[int]], db=Transaction(given)) -> None:
                for job in batch:
                    await write(app, db, job.data)
                    if job.data == 2 and job.attempt == 1:
                        job.fail(OSError())
                    elif job.data in (1, 3):
                        job.succeed(object() if job.data == 3 else "paid")

            handles = app.enqueue_many(app.prepare("charges", data) for data in (0, 1, 2, 3, "x"))
            counts = await drain(app, concurrency=1)
        assert effects(shop) == [0, 1, 2]
        assert (counts["completed"], counts["retried"], counts["failed"]) == (3, 1, 2)
        assert [len(errors(handle)) for handle in handles] == [0, 0, 1, 1, 1]
        assert [handle.result(0) for handle in handles[:3]] == [None, "paid", None]

    @pytest.mark.first_case_fast
    @looped
    async def test_a_handler_cannot_commit_by_itself(self, source, app, shop):
        async with source.open(shop.url) as given:

            @app.task(name="charge", retry=TWICE)
            @partial(styled, source.is_async)
            async def charge(entry: int, db=Transaction(given)) -> None:
                await write(app, db, entry)
                if entry < 2 and current_job().attempt == 1:
                    with suppress(Exception if entry else ()):
                        await done(db.commit() if hasattr(db, "commit") else run(db, "COMMIT"))

            handles = app.enqueue_many(charge.prepare(entry) for entry in range(4))
            await drain(app, concurrency=1)
        # The later jobs had the same connections, and would have committed anything left on them.
        assert effects(shop) == [0, 1, 2, 3]
        states = [handle.get().state for handle in handles]
        # A COMMIT that goes straight to the server cannot be stopped, but is never repeated.
        assert states[:2] == ["failed" if source.form == "asyncpg" else "completed"] * 2
        assert errors(handles[0])


class EverySourceOnAServer(EverySource):
    """On SQLite nobody else can write while the handler runs."""

    @pytest.mark.first_case_fast
    @looped
    async def test_a_cancel_or_a_lost_claim_rolls_everything_back(self, source, app, shop):
        async with source.open(shop.url) as given:

            @app.task(name="charge", retry=NO_RETRY_YET)
            @partial(styled, source.is_async)
            async def charge(how: str, db=Transaction(given)) -> None:
                await write(app, db, 1)
                if how == "lost":  # And at once, so that only the database can know.
                    return take_over(shop, current_job().id)
                app.cancel(current_job().id, connection=False)
                return await interrupted(current_job())

            lost, cancelled = charge.enqueue("lost"), charge.enqueue("cancel")
            assert (await drain(app, lease=1))["cancelled"] == 1
        assert (lost.get().state, cancelled.get().state) == ("blocked", "cancelled")
        assert (errors(lost), effects(shop)) == ([], [])


@on("postgresql", source=server_sources("psycopg", "asyncpg"))
class TestPostgreSQLSources(EverySourceOnAServer):
    pass


@on("mysql", source=server_sources())
class TestMySQLSources(EverySourceOnAServer):
    pass


@on("sqlite", source=sources())
class TestSQLiteSources(EverySource):
    pass


def test_a_batch_whose_result_is_refused_keeps_no_effect_of_the_jobs_that_it_fails(app, shop):
    @app.handler("charges", batch_size=2)
    def charge(batch: list[Job[int]], db=Transaction()) -> float:
        for job in batch:
            db.execute("INSERT INTO ledger VALUES (%s)", [job.data])
        batch[0].succeed(1.0)
        return float("nan")

    handles = app.enqueue_many(app.prepare("charges", entry) for entry in (1, 2))
    app.worker().run(until_idle=True)
    assert [handle.get().state for handle in handles] == ["completed", "failed"]
    assert shop.ledger() == [1]


@pytest.mark.slow
@pytest.mark.only("sqlite")
@looped
async def test_every_kind_of_source_shares_sqlites_one_writer(app, shop):
    async with AsyncExitStack() as stack:
        tasks = []
        for source in sources():
            given = await stack.enter_async_context(source.open(shop.url))

            @app.task(name=f"charge{len(tasks)}", retry=Retry(1))
            @partial(styled, source.is_async)
            async def charge(db=Transaction(given)) -> None:
                [(count,)] = await run(db, "SELECT COUNT(*) FROM ledger")
                await write(app, db, count)

            tasks.append(charge)
        app.enqueue_many(task.prepare() for task in tasks * 20)
        assert await drain(app, concurrency=50) == {"completed": 200}
    assert effects(shop) == list(range(200))


@each("sessionmaker", "engine")
@looped
async def test_a_source_in_autocommit_is_refused_before_the_handler_runs(source, app, shop):
    async with source.open(shop.url, AUTOCOMMIT) as given:

        @app.task(name="charge", retry=TWICE)
        @partial(styled, source.is_async)
        async def charge(db=Transaction(given)) -> None:
            await write(app, db, 1)

        handle = charge.enqueue()
        assert await drain(app) == {"retried": 1, "failed": 1}
    assert "autocommit" in handle.get().errors[-1].message
    assert effects(shop) == []


@looped
async def test_a_function_is_checked_for_autocommit_every_time(app, shop):
    source = Source("engine", False)
    async with source.open(shop.url) as good, source.open(shop.url, AUTOCOMMIT) as bad:
        engines = iter([good, bad])

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, False)
        async def charge(entry: int, db=Transaction(lambda: next(engines))) -> None:
            await write(app, db, entry)

        app.enqueue_many([charge.prepare(1), charge.prepare(2)])
        assert await drain(app, concurrency=1) == {"completed": 1, "retried": 1}
    assert effects(shop) == [1]


@pytest.mark.only("postgresql", "mysql")
@each("sessionmaker", "engine", "django")
@looped
async def test_a_source_that_cannot_connect_spends_no_attempt(source, app, shop, caplog):
    async with source.open(loopback_url(shop.url, free_port())) as given:

        @app.task(name="charge", retry=Retry(1))
        @partial(styled, source.is_async)
        async def charge(db=Transaction(given)) -> None:
            pass

        handle = charge.enqueue()
        assert (await drain(app)).keys() == {"snoozed"}
    assert (handle.get().attempt, errors(handle)) == (1, [])
    assert "Could not begin the transaction" in caplog.text


@pytest.mark.only("postgresql")
@each("engine")
@looped
async def test_waiting_for_a_connection_is_no_part_of_the_timeout(source, app, shop):
    async with source.open(shop.url) as engine:

        @app.task(name="charge", retry=NO_RETRY_YET, timeout=0.5)
        @partial(styled, source.is_async)
        async def charge(db=Transaction(engine)) -> None:
            await write(app, db, 1)

        @app.task(name="clock", timeout=0.6, on_timeout="fail")
        async def clock() -> None:
            await asyncio.Event().wait()

        held = [await done(engine.connect()) for _ in range(2)]
        handle, timer = charge.enqueue(), clock.enqueue()
        async with app.worker():
            with pytest.raises(skiplock.JobFailed):
                await timer.aresult(30)
            for connection in held:
                await done(connection.close())
            await handle.aresult(10)
    assert (errors(handle), effects(shop)) == ([], [1])


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    "source",
    [each for each in sources("asyncpg", "psycopg") if each.form not in ("nothing", "django")],
    ids=str,
)
@looped
async def test_an_embedded_worker_leaves_the_application_a_share_of_its_pool(source, app, shop):
    running, most = set(), []
    async with source.open(shop.url) as pool:

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, source.is_async)
        async def charge(entry: int, db=Transaction(pool)) -> None:
            running.add(entry)
            await run(db, "SELECT pg_sleep(0.03)")
            most.append(len(running))
            running.remove(entry)

        handles = await app.aenqueue_many(map(charge.prepare, range(4)))
        async with app.worker(concurrency=2), app.worker(concurrency=2):
            for handle in handles:
                await handle.aresult(20)
    assert most == [1] * 4


@pytest.mark.only("postgresql")
def test_djangos_pool_has_a_known_size_and_a_pool_with_no_limit_has_none(shop):
    with ExitStack() as stack:
        plain, pooled = (shared.django_alias(stack, shop.url) for _ in range(2))
        django.db.connections.settings[pooled]["OPTIONS"] = {"pool": {"max_size": 9}}
        stack.callback(django.db.connections[pooled].close_pool)
        assert (pool_of(plain), pool_of(pooled)[1]) == (None, 9)
    url = shop.url.replace("postgresql:", "postgresql+psycopg:")
    assert pool_of(sqlalchemy.create_engine(url))[1] == 15
    assert pool_of(sqlalchemy.create_engine(url, max_overflow=-1)) is None
    assert pool_of(sqlalchemy.create_engine(url, pool_size=0)) is None


async def cause_a_rollback(kind, shop, db):
    """Have the database roll the handler's transaction back, with an error that it then catches."""
    if kind == "sqlite":
        with suppress(Exception):
            await run(db, f"INSERT OR ROLLBACK INTO {shop.prefix}queue (name) VALUES (NULL)")
        return
    if kind == "postgresql":
        with suppress(Exception):
            await run(db, "SELECT 1 / 0")
        return
    lock = f"INSERT INTO {shop.prefix}queue (name) VALUES ('{{}}')".format
    with closing(shared.connect(shop.url)) as rival:
        # InnoDB ends a deadlock by rolling back whoever has written less.
        rival.cursor().execute(f"INSERT INTO ledger VALUES {', '.join(['(9)'] * 100)}")
        rival.cursor().execute(lock("rival"))
        await run(db, lock("handler"))
        waiter = threading.Thread(target=rival.cursor().execute, args=[lock("handler")])
        waiter.start()
        with suppress(pymysql.OperationalError, sqlalchemy.exc.OperationalError, django.db.Error):
            await run(db, lock("rival"))
        waiter.join()
        rival.rollback()


@each("nothing", "sessionmaker", "django")
@looped
async def test_a_job_whose_writes_a_caught_error_undid_is_not_completed(kind, source, app, shop):
    async with source.open(shop.url) as given:

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, source.is_async)
        async def charge(db=Transaction(given)) -> None:
            await write(app, db, 1)
            await cause_a_rollback(kind, shop, db)
            with suppress(Exception):
                await write(app, db, 2)

        handle = charge.enqueue()
        await drain(app)
    assert handle.get().state == ("scheduled" if kind == "postgresql" else "failed")
    # Django leaves SQLite in autocommit under atomic(), which is one reason not to retry.
    assert effects(shop) == ([2] if (kind, source.form) == ("sqlite", "django") else [])


@pytest.mark.only("sqlite")
@looped
async def test_a_session_is_flushed_and_a_failure_at_that_point_completes_nothing(app, shop):
    class Entry:
        pass

    column = sqlalchemy.Column("entry", sqlalchemy.Integer, primary_key=True)
    registry = orm.registry()
    registry.map_imperatively(Entry, sqlalchemy.Table("ledger", registry.metadata, column))
    async with Source("sessionmaker", False).open(shop.url) as maker:

        @app.task(name="charge", retry=TWICE)
        def charge(db=Transaction(orm.scoped_session(maker))) -> None:
            db.add(Entry(entry=object() if current_job().attempt == 1 else 1))

        charge.enqueue()
        assert await drain(app) == {"retried": 1, "completed": 1}
    assert shop.ledger() == [1]


@pytest.mark.only("postgresql")
@looped
async def test_a_rollback_that_the_library_swallows_completes_nothing(app, shop):
    async with Source("psycopg", False).open(shop.url) as pool:

        @app.task(name="charge", retry=NO_RETRY_YET)
        def charge(db=Transaction(pool)) -> None:
            db.execute("INSERT INTO ledger VALUES (1)")
            raise psycopg.Rollback

        handle = charge.enqueue()
        await drain(app)
    assert (errors(handle), shop.ledger()) == (["RolledBack"], [])


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("under", ["a request", "async_to_sync"])
def test_async_django_jobs_never_share_a_connection(app, shop, under):
    async def work():
        async with Source("django", True).open(shop.url) as alias, ThreadSensitiveContext():
            both = asyncio.Barrier(2)

            @app.task(name="charge", retry=NO_RETRY_YET, timeout=10)
            async def charge(entry: int, db=Transaction(alias)) -> None:
                await write(app, db, entry)
                await both.wait()
                if entry == 2:
                    raise Fail("declined")

            app.enqueue_many([charge.prepare(1), charge.prepare(2)])
            return await drain(app)

    counts = asyncio.run(work()) if under == "a request" else async_to_sync(work)()
    assert (counts, effects(shop)) == ({"completed": 1, "failed": 1}, [1])


def test_our_own_connection_is_the_same_on_every_database(app, shop):
    kept = []

    @app.task(name="ask")
    def ask(db: skiplock.Connection = Transaction()) -> list[list[str]]:
        kept.append(db)
        db.execute("SAVEPOINT mine")
        db.execute("INSERT INTO ledger VALUES (%s)", [1])
        db.execute("ROLLBACK TO SAVEPOINT mine")
        rows = db.execute("SELECT %s, 'why?', '5%%'", ["%s"]) + db.execute("SELECT '5%'")
        return [list(row) for row in rows]

    handle = ask.enqueue()
    app.worker().run(until_idle=True)
    assert (handle.result(0), shop.ledger()) == ([["%s", "why?", "5%"], ["5%"]], [])
    with pytest.raises(UsageError, match="ended with its job"):
        kept[0].execute("SELECT 1")


@pytest.mark.only("sqlite")
@looped
async def test_a_source_that_cannot_serve_the_handler_is_a_clear_error(app, shop):
    with closing(sqlite3.connect(":memory:")) as connection:
        for shared_by_all_jobs in (orm.Session(), connection.cursor()):
            with pytest.raises(UsageError, match="Transaction takes"):
                Transaction(shared_by_all_jobs)
    async with Source("engine", True).open(shop.url) as engine:
        wrong = {
            "must be an async def": engine,
            "is async, so the handler": partial(done, engine),
            "returned None": lambda: None,
            "no database with the alias": "absent",
        }
        shared.django_alias(AsyncExitStack(), shop.url)
        handles = {
            reason: app.task(name=f"t{len(reason)}")(lambda db=Transaction(source): None).enqueue()
            for reason, source in wrong.items()
        }
        await drain(app)
    for reason, handle in handles.items():
        assert reason in handle.get().errors[0].message


@pytest.mark.only("sqlite")
def test_complete_inside_a_transaction_handler_cannot_double_its_effects(app, shop):
    calls = []

    @app.task(name="charge", retry=TWICE)
    def charge(db=Transaction()) -> None:
        calls.append(db.execute("INSERT INTO ledger VALUES (1)"))
        if len(calls) == 1:
            db.execute("SAVEPOINT mine")
            current_job().complete(connection=db)
            db.execute("ROLLBACK TO SAVEPOINT mine")

    handle = charge.enqueue()
    with app.worker(lease=1):
        handle.result(30)
    assert shop.ledger() == [1]


class CompletingOnEveryLibrary:
    @driven
    async def test_complete_stands_or_falls_with_the_transaction(
        self, library, kind, app, shop, caplog, monkeypatch
    ):
        caplog.set_level(logging.INFO, "skiplock")
        # Otherwise a heartbeat may find the lost claim, and cancel the handler before `complete`.
        monkeypatch.setattr(Execution, "reason_to_stop", lambda *_: None)
        refusals = {}

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, library.is_async)
        async def charge(entry: int, how: str, mode: str) -> str:
            job = current_job()
            if how == "lost":
                take_over(shop, job.id)
            async with library.open(shop.url, mode) as db:
                complete = partial(db.call, job, "complete", "paid", connection=db.connection)
                try:
                    if how == "no transaction":
                        await complete()
                    async with db.transaction(commit=how != "roll back"):
                        await db.execute(f"INSERT INTO ledger VALUES ({entry})")
                        async with db.transaction(nested=True, commit=how != "savepoint"):
                            await complete()
                except (ClaimLost, UsageError) as error:
                    refusals[how] = type(error)
                    raise
            if how == "raise afterwards":
                raise OSError
            return "ignored"

        strict = MODES[kind][-1]
        cases = [("commit", mode) for mode in MODES[kind]] + [("raise afterwards", strict)]
        good = app.enqueue_many(charge.prepare(1, *case) for case in cases)
        undone, partly, lost, loose = [
            charge.enqueue(2, "roll back", strict),
            charge.enqueue(3, "savepoint", strict),
            charge.enqueue(4, "lost", strict),
            charge.enqueue(5, "no transaction", AUTOCOMMIT),
        ]
        worker = app.worker(concurrency=1)
        await done((worker.arun if library.is_async else worker.run)(until_idle=True))

        assert [(each.result(0), errors(each)) for each in good] == [("paid", [])] * len(good)
        assert shop.ledger() == [*[1] * len(good), 3]
        assert [errors(each) for each in (undone, partly)] == [["RolledBack"]] * 2
        assert (errors(lost), errors(loose)) == ([], ["UsageError"])
        assert refusals == {"lost": ClaimLost, "no transaction": UsageError}
        assert (worker.counts["completed"], worker.counts["retried"]) == (len(good), 3)
        assert caplog.text.count("(charge) completed in") == len(good)
        assert f"after the claim was lost: job {lost.id}." in caplog.text


@on("postgresql", library=libraries("postgresql"))
class TestCompletingOnPostgreSQL(CompletingOnEveryLibrary):
    pass


@on("mysql", library=libraries("mysql"))
class TestCompletingOnMySQL(CompletingOnEveryLibrary):
    pass


@on("sqlite", library=libraries("sqlite"))
class TestCompletingOnSQLite(CompletingOnEveryLibrary):
    pass


def test_a_job_that_was_rolled_back_and_then_lost_is_not_counted_as_completed(app, shop):
    @app.task(name="charge")
    def charge() -> None:
        with closing(shared.connect(shop.url)) as connection:
            current_job().complete(connection=connection)
            connection.rollback()
        take_over(shop, current_job().id)

    handle = charge.enqueue()
    worker = app.worker()
    worker.run(until_idle=True)
    assert (handle.get().state, worker.counts["completed"]) == ("blocked", 0)


@pytest.mark.only("sqlite")
def test_an_exception_after_the_commit_is_logged(app, shop, caplog):
    @app.task(name="charge")
    def charge() -> None:
        with closing(shared.connect(shop.url)) as connection, connection:
            current_job().complete(connection=connection)
        raise OSError("the receipt was not sent")

    handle = charge.enqueue()
    app.worker().run(until_idle=True)
    assert handle.get().state == "completed"
    assert "the receipt was not sent" in caplog.text


@pytest.mark.only("postgresql", "mysql")
def test_an_enqueue_can_stay_out_of_the_transaction(jobs):
    @jobs.task(retry=Retry(attempts=1))
    async def charge(db=Transaction()) -> None:
        await jobs.asend("audit", "async", connection=False)
        jobs.send("audit", "blocking", connection=False)
        jobs.send("audit", "joined")

    handle = charge.enqueue()
    jobs.worker().run(until_idle=True)
    assert [job.data for job in jobs.where(queue="audit")] == ["async", "blocking"]
    assert "unless it has connection=False" in handle.get().errors[0].message


def test_only_calls_for_its_database_and_while_it_is_open_join_a_transaction(jobs, tmp_path):
    left_running = []

    async def later():
        await asyncio.to_thread(until, lambda: handle.get().state == "failed")
        await jobs.asend("audit", "later")

    @jobs.task(retry=Retry(attempts=1))
    async def charge(db=Transaction()) -> None:
        await other.asend("audit", "elsewhere")
        left_running.append(asyncio.create_task(later()))
        raise OSError

    async def work():
        await jobs.worker().arun(until_idle=True)
        await left_running[0]

    with closing(skiplock.Skiplock(f"sqlite:///{tmp_path}/other.db")) as other:
        handle = charge.enqueue()
        asyncio.run(work())
        assert [job.data for job in other.where()] == ["elsewhere"]
    assert [job.data for job in jobs.where(queue="audit")] == ["later"]


def test_a_transaction_that_returns_late_without_being_stopped_commits(jobs, kind, sql, caplog):
    engine = sqlalchemy.create_engine(f"{kind}+{DRIVER[kind][0]}://", creator=sql.connect)

    @jobs.task(timeout=0.01)
    def charge(db=Transaction(engine)) -> None:
        jobs.send("receipts", 1)
        until(lambda: "past its timeout" in caplog.text)

    handle = charge.enqueue()
    jobs.worker().run(until_idle=True)
    engine.dispose()
    assert (handle.get().state, handle.get().errors) == ("completed", [])
    assert jobs.where(queue="receipts").count() == 1


def test_threads_that_share_a_handlers_context_take_turns_on_its_transaction(jobs):
    @jobs.task(retry=Retry(attempts=1))
    def charge(db=Transaction()) -> None:
        send = partial(jobs.send, "receipts")
        with ThreadPoolExecutor(4) as threads:
            keys = [key for key in range(10) for _ in range(4)]
            sent = [threads.submit(copy_context().run, send, key, unique=key) for key in keys]
        assert all(each.result() for each in sent)

    handle = charge.enqueue()
    jobs.worker().run(until_idle=True)
    handle.result(0)
    assert sorted(job.data for job in jobs.where(queue="receipts")) == list(range(10))


@pytest.mark.only("postgresql", "mysql")
def test_a_second_app_makes_its_tables_before_it_joins_a_transaction(jobs, make_app):
    audit = make_app(schema="audit")

    @jobs.task(retry=Retry(attempts=1))
    def charge(db=Transaction()) -> None:
        audit.send("log", 1)

    handle = charge.enqueue()
    jobs.worker().run(until_idle=True)
    assert (handle.result(0), audit.where().count()) == (None, 1)


def test_enqueues_that_a_handler_leaves_running_are_all_stored(jobs):
    threads, sent = ThreadPoolExecutor(8), []

    @jobs.task(retry=Retry(attempts=1))
    def charge(db=Transaction()) -> None:
        sent.extend(threads.submit(copy_context().run, jobs.send, "mail", n) for n in range(100))
        sent[0].result()

    charge.enqueue()
    with threads:
        jobs.worker().run(until_idle=True)
    assert sorted(each.result().get().data for each in sent) == list(range(100))


@pytest.mark.parametrize("source", [Source("engine", False), Source("engine", True)], ids=str)
@looped
async def test_only_the_handlers_own_transaction_is_kept_from_committing(kind, source, app, shop):
    async with source.open(shop.url) as engine:

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, source.is_async)
        async def charge(db=Transaction(engine)) -> None:
            if kind != "sqlite":
                async with AsyncExitStack() as stack:
                    await run(
                        await shared.enter(stack, engine.begin()), "INSERT INTO ledger VALUES (1)"
                    )
            await run(db, "INSERT INTO ledger VALUES (2)")
            await done(db.get_transaction().commit())

        handle = charge.enqueue()
        await drain(app)
        async with AsyncExitStack() as stack:
            await run(await shared.enter(stack, engine.begin()), "INSERT INTO ledger VALUES (3)")
    assert (errors(handle), shop.ledger()) == (["UsageError"], [3] if kind == "sqlite" else [1, 3])


@each("engine", "sessionmaker")
@looped
async def test_a_handler_that_rolls_back_does_not_complete(source, app, shop):
    async with source.open(shop.url) as given:

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, source.is_async)
        async def charge(db=Transaction(given)) -> None:
            await write(app, db, 1)
            await done(db.rollback())

        handle = charge.enqueue()
        assert await drain(app) == {"retried": 1}
    assert (handle.get().state, effects(shop)) == ("scheduled", [])


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("retention", [60, None])
def test_a_transaction_costs_few_statements(kind, jobs, monkeypatch, retention):
    statements, execute = [], Adapter.execute

    @jobs.task(retention=retention)
    def charge(db=Transaction()) -> int:
        return 1

    def counted(self, sql, *params):
        statements.append((current_job().id, sql.split()[0]))
        return execute(self, sql, *params)

    monkeypatch.setattr(Adapter, "execute", counted)
    _, second = charge.enqueue(), charge.enqueue()
    jobs.worker(concurrency=1).run(until_idle=True)
    expected = ["WITH"] if kind == "postgresql" else ["SAVEPOINT", "RELEASE", "INSERT", "DELETE"]
    assert [word for job, word in statements if job == second.id] == expected
    assert second.result(0) == 1


@pytest.mark.only("mysql")
@each("engine")
@looped
async def test_a_pooled_connection_that_has_died_spends_no_attempt(source, app, shop):
    async with source.open(shop.url) as engine:

        @app.task(name="charge", retry=NO_RETRY_YET)
        @partial(styled, source.is_async)
        async def charge(db=Transaction(engine)) -> int:
            return (await run(db, "SELECT CONNECTION_ID()")).scalar()

        first = charge.enqueue()
        async with app.worker(concurrency=1):
            shop.sql(f"KILL {await first.aresult(30)}")
            second = charge.enqueue()
            await asyncio.to_thread(until, lambda: second.get().state in ("scheduled", "completed"))
    assert errors(second) == []


@pytest.mark.only("mysql")
def test_a_connection_that_cannot_count_rows_completes_only_a_job_that_is_held(app, shop):
    class Audited:
        def execute(self, sql, params):
            with connection.cursor() as cursor:
                cursor.execute(sql, params)
                rows = cursor.fetchall()
                cursor.execute("DO 1")
                return list(rows)

    app.send("mail", 1), app.send("mail", 2)
    held, lost = app.queue("mail").fetch(2)
    take_over(shop, lost.job.id)
    with closing(shared.connect(shop.url, autocommit=True)) as connection:
        held.complete(connection=Audited())
        with pytest.raises(ClaimLost):
            lost.complete(connection=Audited())
    assert [app.get(each.job.id).state for each in (held, lost)] == ["completed", "blocked"]
