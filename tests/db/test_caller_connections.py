"""Writing on the application's own connection, with every library that it may come from."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, closing, nullcontext
from datetime import UTC, datetime, timedelta
from functools import cache

import asyncpg
import django.db
import psycopg
import psycopg2.extras
import psycopg_pool
import pytest
import sqlalchemy
from sqlalchemy import orm

from skiplock import SchemaError, Skiplock, Unique, UsageError
from skiplock.db.adapters import adapt
from skiplock.store import lists
from tests.support import libraries as shared
from tests.support.libraries import AUTOCOMMIT, DRIVERS, MODES, address, driven, libraries, on
from tests.support.servers import fresh_database

app, shop, shops = shared.app, shared.shop, shared.shops

AWKWARD = "🙂 naïve 100% %s ? :name $1 \\ ' \" \0"
LATER = datetime(2040, 1, 2, 3, 4, 5, tzinfo=UTC)


@pytest.fixture(scope="module")
def annexes(shared_server_url, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def get(kind):
            url = f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/annex.db"
            if kind != "sqlite":
                url = stack.enter_context(fresh_database(shared_server_url(kind)))
            stack.callback((app := Skiplock(url)).close)
            app.migrate()
            return app

        yield get


@pytest.fixture
def annex(annexes, kind):
    """An app in another database than the shop's."""
    return annexes(kind)


def echo(text: str) -> str:
    return text


async def write_in_every_way(app, db, task, text=AWKWARD):
    """Return the ids of five new jobs."""
    connection = db.connection
    calls = [task.using(delay=60).prepare(text), app.prepare("mail", {"text": text})]
    handles = [
        await db.call(task.using(connection=connection, delay=60, priority=3), "enqueue", "plain"),
        await db.call(task.using(connection=connection, at=LATER, timeout=5), "enqueue", text),
        await db.call(app, "send", "mail", {"text": text}, connection=connection),
        *await db.call(app, "enqueue_many", calls, connection=connection),
    ]
    return [handle.id for handle in handles]


def assert_stored(app, ids, text=AWKWARD):
    jobs = [app.get(id) for id in ids]
    assert [job.data["text"] for job in jobs] == ["plain", *[text] * 4]
    assert [job.state for job in jobs] == ["scheduled", "scheduled", "ready", "scheduled", "ready"]
    assert (jobs[0].priority, jobs[1].run_at) == (3, LATER)


class EveryLibrary:
    @driven
    async def test_writes_commit_and_roll_back_with_the_caller(
        self, library, mode, app, shop, monkeypatch
    ):
        monkeypatch.setattr(lists, "MOST_ROWS", 1)
        task = app.task(name="echo")(echo)
        old = task.enqueue("old")
        async with library.open(shop.url, mode) as db:
            cancel = [app, "cancel", old.id]
            # Each kind of write has its turn at being the first statement.
            for first in (
                [app, "send", "mail", 1],
                [app, "enqueue_many", [task.prepare("a")] * 2],
                cancel,
            ):
                async with db.transaction(commit=False):
                    await db.call(*first, connection=db.connection)
                    await db.execute("INSERT INTO ledger VALUES (1)")
                    await write_in_every_way(app, db, task)
                assert (shop.live(), shop.ledger()) == ([old.id], [])

            async with db.transaction():
                await db.execute("INSERT INTO ledger VALUES (2)")
                async with db.transaction(nested=True, commit=False):
                    await write_in_every_way(app, db, task)
                    assert await db.call(*cancel, connection=db.connection)
                ids = await write_in_every_way(app, db, task)
                assert await db.call(*cancel, connection=db.connection)
                assert not await db.call(*cancel, connection=db.connection)
                assert (shop.live(), shop.ledger()) == ([old.id], [])
            assert (shop.live(), shop.ledger(), old.get().state) == (ids, [2], "cancelled")
        assert_stored(app, ids)

    @driven
    async def test_keys_edits_events_filters_and_claims_join_the_caller(
        self, library, kind, app, shop
    ):
        queue, group = app.queue("mail/é"), "🙂 %s"
        queue.subscribe("é.*")
        fetched = app.send(queue.name, "fetched")
        [claim] = queue.fetch()
        async with library.open(shop.url, MODES[kind][0]) as db:
            for commit in (False, True):
                async with db.transaction(commit=commit):

                    def call(*args, **options):
                        return db.call(*args, connection=db.connection, **options)

                    options = {"unique": Unique("k", replace=True), "group": group, "expires": 60}
                    first = await call(app, "send", queue.name, "old", **options)
                    assert await call(app, "send", queue.name, AWKWARD, **options) == first
                    assert await call(first, "update", priority=3, delay=5)
                    [event] = await call(app, "publish", "é.x", 1, unique=Unique(until=60))
                    assert await call(event, "replace", app.prepare(queue.name, AWKWARD))
                    states = ["waiting", "cancelled"]
                    wanted = queue.where(state=states, group=group, created_before=LATER)
                    assert await call(wanted, "cancel") == await call(wanted, "retry") == 1
                    await call(claim, "complete", AWKWARD)
                    made = await call(app.schedules, "set", "é🙂", 60, app.prepare("q", AWKWARD))
                    assert await call(app.schedules, "delete", made.name)
                assert shop.live() == ([first.id, event.id] if commit else [fetched.id])
        stored = [(job.data, job.priority, job.group) for job in queue.where(state="ready")]
        assert (stored, fetched.result()) == ([(AWKWARD, 3, group), (AWKWARD, 0, None)], AWKWARD)

    @driven
    async def test_in_autocommit_each_write_is_whole_and_leaves_no_transaction(
        self, library, app, shop, monkeypatch
    ):
        monkeypatch.setattr(lists, "MOST_ROWS", 1)
        calls = [app.prepare("mail", 1), app.prepare("refused", 2)]
        async with library.open(shop.url, AUTOCOMMIT) as db:
            with pytest.raises(Exception, match="refused"):
                await db.call(app, "enqueue_many", calls, connection=db.connection)
            assert shop.live() == []
            ids = await write_in_every_way(app, db, app.task(name="echo")(echo))
            assert shop.live() == ids
            assert await db.call(app, "cancel", ids[0], connection=db.connection)
            await db.execute("INSERT INTO ledger VALUES (1)")
            assert (shop.live(), shop.ledger()) == (ids[1:], [1])

    @driven
    async def test_a_plain_enqueue_is_one_statement_and_its_commit_wakes_a_worker(
        self, library, kind, app, shop, monkeypatch
    ):
        task = app.task(name="echo")(echo)
        async with library.open(shop.url, MODES[kind][-1]) as db:
            async with db.transaction():  # The first call also asks which database it is.
                await db.call(app, "cancel", 1, connection=db.connection)
            adapter = type(adapt(db.connection, app._database.dialect))
            fetch, statements = adapter.fetch, []

            def record(self, sql, values):
                statements.append(sql.split()[0])
                return fetch(self, sql, values)

            monkeypatch.setattr(adapter, "fetch", record)
            with app.worker(poll_interval=300):
                # Once it has run this, the worker is past the look that it takes at its start.
                task.enqueue("first").result(30)
                async with db.transaction():
                    handle = await db.call(task.using(connection=db.connection), "enqueue", "hi")
                assert handle.result(30) == "hi"
        # The one-method protocol has no other way to learn an id from MySQL.
        asks_for_id = kind == "mysql" and library.name.startswith("homemade")
        # A connection of sqlite3 takes no weak reference, so it is asked each time.
        assert statements == [
            *["PRAGMA"] * (library.name == "sqlite3"),
            "INSERT",
            *["SELECT"] * asks_for_id,
        ]

    @driven
    async def test_a_connection_to_another_database_is_refused(self, library, kind, shop, annex):
        async with library.open(shop.url, MODES[kind][-1]) as db, db.transaction():
            for write in (["send", "mail", 1], ["cancel", 1]):
                with pytest.raises(UsageError, match="The connection is to another database"):
                    await db.call(annex, *write, connection=db.connection)
            await db.execute("INSERT INTO ledger VALUES (1)")
        assert (shop.live(), shop.ledger(), annex.where().count()) == ([], [1], 0)

    @driven
    async def test_mistakes_are_clear_errors_and_write_nothing(self, library, kind, app, shop):
        other = "postgresql://nobody@127.0.0.1/none" if kind == "sqlite" else "sqlite:///none.db"
        async with library.open(shop.url, AUTOCOMMIT) as db:
            if library.is_async and not library.name.startswith("django"):
                with pytest.raises(UsageError, match="is async, and this call is blocking"):
                    app.send("mail", 1, connection=db.connection)
            if not library.name.startswith("homemade"):
                with pytest.raises(UsageError, match=r"connection is to \w+, but this app keeps"):
                    await db.call(Skiplock(other), "cancel", 1, connection=db.connection)
            unmigrated = Skiplock(shop.url, schema="absent")
            for write in (["send", "mail", 1], ["cancel", 1]):
                with pytest.raises(SchemaError, match=r"migrate\(\)"):
                    await db.call(unmigrated, *write, connection=db.connection)
        assert shop.live() == []
        assert shop.sql(unmigrated._database.dialect.has_table("job")) == []


@on("postgresql", library=libraries("postgresql"), mode=MODES["postgresql"])
class TestPostgreSQL(EveryLibrary):
    pass


@on("mysql", library=libraries("mysql"), mode=MODES["mysql"])
class TestMySQL(EveryLibrary):
    pass


@on("sqlite", library=libraries("sqlite"), mode=MODES["sqlite"])
class TestSQLite(EveryLibrary):
    pass


async def customise(db, library):
    """Give a driver's connection the settings that applications like, and Skiplock does not."""
    connection = db.connection
    if library.name == "psycopg2":
        connection.cursor_factory = psycopg2.extras.RealDictCursor
        psycopg2.extras.register_default_json(connection, loads=lambda text: "mangled")
    elif library.name.startswith("psycopg"):
        connection.row_factory = psycopg.rows.dict_row
        connection.cursor_factory = psycopg.AsyncRawCursor if db.is_async else psycopg.ClientCursor
        psycopg.types.json.set_json_loads(lambda text: "mangled", connection)
    elif library.name.startswith("asyncpg"):
        for name in ("json", "jsonb"):
            codec = {"encoder": json.dumps, "decoder": json.loads}
            await connection.set_type_codec(name, schema="pg_catalog", **codec)
    else:
        connection.row_factory = lambda cursor, row: {
            column[0]: value for column, value in zip(cursor.description, row, strict=True)
        }


class EveryDriver:
    async def check_round_trip(self, app, db):
        async with db.transaction():
            ids = await write_in_every_way(app, db, app.task(name="echo")(echo))
            extra = await db.call(app, "send", "mail", 1, connection=db.connection)
            assert await db.call(extra, "cancel", connection=db.connection)
        assert_stored(app, ids)
        assert extra.get().state == "cancelled"

    @driven
    async def test_a_bulk_too_large_for_one_statement_is_all_or_none(self, library, app, shop):
        calls = [app.prepare("mail", n) for n in range(lists.MOST_ROWS + 1)]
        spoilt = [*calls, app.prepare("refused", 0)]
        async with library.open(shop.url, AUTOCOMMIT) as db:
            with pytest.raises(Exception, match="refused"):
                await db.call(app, "enqueue_many", spoilt, connection=db.connection)
            handles = await db.call(app, "enqueue_many", calls, connection=db.connection)
        assert shop.live() == [handle.id for handle in handles]
        assert handles[-1].get().data == lists.MOST_ROWS


class OwnRowsAndCodecs(EveryDriver):
    @driven
    async def test_dict_rows_and_json_codecs_change_nothing(self, library, app, shop):
        async with library.open(shop.url, AUTOCOMMIT) as db:
            await customise(db, library)
            await self.check_round_trip(app, db)


class SurvivesAnError:
    @driven
    async def test_a_failed_bulk_leaves_nothing_in_a_transaction_that_goes_on(
        self, library, kind, app, shop, monkeypatch
    ):
        monkeypatch.setattr(lists, "MOST_ROWS", 1)
        calls = [app.prepare("mail", 1), app.prepare("refused", 2)]
        async with library.open(shop.url, MODES[kind][-1]) as db, db.transaction():
            await db.execute("INSERT INTO ledger VALUES (1)")
            with pytest.raises(Exception, match="refused"):
                await db.call(app, "enqueue_many", calls, connection=db.connection)
        assert (shop.live(), shop.ledger()) == ([], [1])


@on("postgresql", library=DRIVERS["postgresql"])
class TestPostgreSQLDrivers(OwnRowsAndCodecs):
    pass


@on("sqlite", library=DRIVERS["sqlite"])
class TestSQLiteDrivers(OwnRowsAndCodecs, SurvivesAnError):
    pass


@on("mysql", library=DRIVERS["mysql"])
class TestMySQLDrivers(EveryDriver, SurvivesAnError):
    @pytest.mark.parametrize("charset", ["latin1", "utf8"])  # The second is utf8mb3.
    @driven
    async def test_dict_rows_and_a_narrow_character_set_change_nothing(
        self, library, charset, app, shop
    ):
        cursors = __import__(library.module or library.name, fromlist=["cursors"]).cursors
        option = "cursor_cls" if library.name == "asyncmy" else "cursorclass"
        options = {"charset": charset, option: cursors.DictCursor}
        async with library.open(shop.url, AUTOCOMMIT, **options) as db:
            await db.execute("SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES'")
            await self.check_round_trip(app, db)


def test_a_delay_counts_from_its_statement_in_any_time_zone(kind, jobs, sql):
    connection = sql.connect()
    zones = {"postgresql": "SET TIME ZONE 'Asia/Tokyo'", "mysql": "SET time_zone = '+09:00'"}
    connection.cursor().execute(zones.get(kind, "SELECT 1"))
    first = jobs.send("mail", 1, connection=connection)
    connection.cursor().execute(
        {"postgresql": "SELECT pg_sleep(0.1)", "mysql": "SELECT SLEEP(0.1)"}.get(kind, "SELECT 1")
    )
    one = jobs.send("mail", 2, delay=60, connection=connection)
    many = jobs.enqueue_many([jobs.prepare("mail", 3, delay=60)] * 2, connection=connection)
    connection.commit()

    began = first.get().created_at
    assert abs(began - datetime.now(UTC)) < timedelta(minutes=5)
    for handle in (one, *many):
        least = 59.999 if kind == "sqlite" else 60.09
        assert least <= (handle.get().run_at - began).total_seconds() < 120


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_psycopg_pipeline_keeps_its_transaction(app, shop, in_transaction):
    with (
        psycopg.connect(shop.url, autocommit=True) as connection,
        connection.pipeline(),
        connection.transaction(force_rollback=True) if in_transaction else nullcontext(),
    ):
        kept, gone = app.enqueue_many([app.prepare("mail", 1)] * 2, connection=connection)
        assert gone.cancel(connection=connection)
    assert shop.live() == ([] if in_transaction else [kept.id])


@pytest.mark.only("sqlite")
def test_a_django_connection_that_was_looked_up_on_the_event_loop_works(app, shop):
    async def view():
        [library] = [each for each in libraries("sqlite") if each.name == "django async"]
        async with library.open(shop.url, AUTOCOMMIT) as db:
            connection = django.db.connections[db.connection.alias]
            async with db.transaction(commit=False):
                await app.asend("mail", 1, connection=connection)
            return await app.asend("mail", 2, connection=connection)

    kept = asyncio.run(view())
    assert shop.live() == [kept.id]


@pytest.mark.only("postgresql")
def test_a_pool_an_engine_or_a_cursor_is_refused(app, shop):
    async def refuse_each():
        async with AsyncExitStack() as stack:
            engine = shared.make_engine(stack, shop.url, "psycopg")
            for wrong in (
                engine,
                orm.sessionmaker(engine),
                shared.make_engine(stack, shop.url, "asyncpg"),
                psycopg_pool.ConnectionPool(shop.url, open=False),
                await shared.enter(stack, asyncpg.create_pool(**address(shop.url), min_size=0)),
                stack.enter_context(psycopg.connect(shop.url)).cursor(),
                stack.enter_context(closing(sqlite3.connect(":memory:"))).cursor(),
                "default",
            ):
                with pytest.raises(UsageError, match="takes a connection or a session"):
                    await app.asend("mail", 1, connection=wrong)

    asyncio.run(refuse_each())
    assert shop.live() == []


@pytest.mark.only("sqlite")
def test_a_session_with_no_engine_of_its_own_is_told_what_to_pass(app, shop):
    ledger = sqlalchemy.Table("ledger", sqlalchemy.MetaData())
    session = orm.Session(binds={ledger: sqlalchemy.create_engine(shop.url)})
    with pytest.raises(UsageError, match=r"session\.connection\("):
        app.send("mail", 1, connection=session)


@pytest.mark.only("postgresql")
def test_a_homemade_connection_may_choose_its_placeholders(app, shop):
    class Wrapper:
        paramstyle = "numeric_dollar"

        async def execute(self, sql, params):
            return [dict(row) for row in await self.inner.fetch(sql, *params)]

    async def send():
        async with DRIVERS["postgresql"][3].open(shop.url, AUTOCOMMIT) as db:
            Wrapper.inner, db.connection = db.connection, Wrapper()
            return await write_in_every_way(app, db, app.task(name="echo")(echo))

    assert_stored(app, asyncio.run(send()))
    Wrapper.paramstyle = "named"
    with pytest.raises(UsageError, match="paramstyle must be one of"):
        app.send("mail", 1, connection=Wrapper())


def test_no_library_is_imported_unless_the_application_uses_it(tmp_path):
    program = """
import sqlite3, sys, skiplock
app = skiplock.Skiplock("sqlite:///jobs.db")
app.send("mail", 1)
app.send("mail", 2, connection=sqlite3.connect("jobs.db"))
skiplock.Transaction(), skiplock.Transaction("default")
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    unwanted = """sqlalchemy django asgiref psycopg psycopg_pool psycopg2 asyncpg pymysql MySQLdb
        aiomysql asyncmy aiosqlite skiplock.worker.execution.execution"""
    assert set(output.split()) & {"skiplock", *unwanted.split()} == {"skiplock"}
