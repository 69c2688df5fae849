"""The libraries whose connections an application may hand over, behind one interface.

Tests of them are coroutines. With a blocking library they never suspend, and run without a loop.
"""

import asyncio
import inspect
import os
import secrets
import sqlite3
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib.util import find_spec
from itertools import cycle

import aiomysql
import aiosqlite
import asyncmy
import asyncpg
import django.db
import psycopg
import psycopg2
import pymysql
import pytest
import sqlalchemy
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.db.transaction import atomic
from django.utils.connection import ConnectionProxy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio

from skiplock import Skiplock
from skiplock.db.url import parse_url
from skiplock.model.coroutines import finish_now
from tests.support.servers import connect, fresh_database

AUTOCOMMIT = "AUTOCOMMIT"
MODES = {
    "postgresql": (AUTOCOMMIT, "READ COMMITTED", "REPEATABLE READ"),
    "mysql": (AUTOCOMMIT, "READ COMMITTED", "REPEATABLE READ"),
    "sqlite": (AUTOCOMMIT, "SERIALIZABLE"),
}


class Undo(Exception):
    """Rolls back the block that it is raised in."""


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def enter(stack, manager):
    if hasattr(manager, "__aenter__"):
        return await stack.enter_async_context(manager)
    return stack.enter_context(manager)


def needs(module):
    if module == "MySQLdb" and not find_spec(module):
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("mysqlclient is not installed: pip install '.[test-mysqlclient]'")


@dataclass
class Db:
    """An open connection. `begin` and `nest` give the library's own context managers."""

    connection: object
    run: Callable
    begin: Callable
    nest: Callable | None = None
    is_async: bool = False

    async def execute(self, sql):
        return await done(self.run(sql))

    async def call(self, owner, method, *args, **kwargs):
        """Call a method of Skiplock's, or its async twin."""
        return await done(getattr(owner, "a" * self.is_async + method)(*args, **kwargs))

    @asynccontextmanager
    async def transaction(self, *, commit=True, nested=False):
        with suppress(Undo):
            async with AsyncExitStack() as stack:
                await enter(stack, (self.nest or self._savepoint)() if nested else self.begin())
                yield
                if not commit:
                    raise Undo

    def _savepoint(self):
        statements = ("SAVEPOINT mine", "RELEASE SAVEPOINT mine", "ROLLBACK TO SAVEPOINT mine")
        return block(*[partial(self.run, sql) for sql in statements])


@asynccontextmanager
async def block(begin, commit, rollback):
    await done(begin())
    try:
        yield
    except BaseException:
        await done(rollback())
        raise
    await done(commit())


def address(url):
    """Where the database is, in the words that most drivers share."""
    params = parse_url(url).params
    if "path" in params:
        return {"database": params["path"]}
    shared = {name: params[name] for name in ("user", "password", "host") if name in params}
    if isinstance(shared.get("password"), bytes):
        shared["password"] = shared["password"].decode()
    port = {"port": int(params["port"])} if "port" in params else {}
    return shared | port | {"database": params.get("dbname") or params["database"]}


def isolate(url, mode):
    level = "READ COMMITTED" if mode == AUTOCOMMIT else mode
    scope = "SESSION" if parse_url(url).kind == "mysql" else "SESSION CHARACTERISTICS AS"
    return f"SET {scope} TRANSACTION ISOLATION LEVEL {level}"


async def on_cursor(connection, sql):
    cursor = await done(connection.cursor())
    try:
        await done(cursor.execute(sql))
        return await done(cursor.fetchall()) if cursor.description else []
    finally:
        await done(cursor.close())


async def plain(stack, connection, mode):
    run = partial(on_cursor, connection)
    stack.push_async_callback(lambda: done(connection.close()))
    # Out of autocommit, it is the library that begins, when it sees fit.
    begin = partial(run, "BEGIN") if mode == AUTOCOMMIT else lambda: None
    return Db(connection, run, partial(block, begin, connection.commit, connection.rollback))


async def open_psycopg(kind, stack, url, mode, **options):
    params = parse_url(url).params
    connection = await done(kind.connect(**params, autocommit=mode == AUTOCOMMIT, **options))
    db = await plain(stack, connection, mode)
    if mode == AUTOCOMMIT:
        db.begin = db.nest = connection.transaction
    else:
        await done(connection.set_isolation_level(psycopg.IsolationLevel[mode.replace(" ", "_")]))
    return db


async def open_psycopg2(stack, url, mode, **options):
    connection = psycopg2.connect(**address(url), **options)
    connection.set_session(
        **{"autocommit": True} if mode == AUTOCOMMIT else {"isolation_level": mode}
    )
    db = await plain(stack, connection, mode)
    db.begin = lambda: connection  # This begins a transaction even in autocommit.
    return db


async def open_asyncpg(pooled, stack, url, mode):
    if pooled:
        pool = await enter(stack, asyncpg.create_pool(**address(url), min_size=0))
        connection = await enter(stack, pool.acquire())
    else:
        connection = await asyncpg.connect(**address(url))
        stack.push_async_callback(connection.close)
    await connection.execute(isolate(url, mode))
    return Db(connection, connection.fetch, connection.transaction, connection.transaction)


async def open_mysql(module, stack, url, mode, **options):
    where = address(url) | options
    if module == "aiomysql":
        where["db"] = where.pop("database")
    if module == "pymysql":
        where["ssl_disabled"] = True
    driver = {"pymysql": pymysql, "aiomysql": aiomysql, "asyncmy": asyncmy}.get(module)
    connect = (driver or __import__(module)).connect
    connection = await done(connect(**where, autocommit=mode == AUTOCOMMIT))
    db = await plain(stack, connection, mode)
    await db.execute(isolate(url, mode))
    return db


async def open_sqlite(module, stack, url, mode, **options):
    level = None if mode == AUTOCOMMIT else ""
    made = module.connect(**address(url), timeout=30, isolation_level=level, **options)
    return await plain(stack, await done(made), mode)


ASYNC_DRIVERS = ("psycopg_async", "asyncpg", "aiomysql", "asyncmy", "aiosqlite")


def sqlalchemy_url(url, is_async=False):
    kind, where = parse_url(url).kind, address(url)
    where["username"] = where.pop("user", None)
    drivers = {
        "postgresql": ("psycopg", "asyncpg"),
        "mysql": ("pymysql", "aiomysql"),
        "sqlite": ("pysqlite", "aiosqlite"),
    }
    return sqlalchemy.URL.create(f"{kind}+{drivers[kind][is_async]}", **where)


def make_engine(stack, url, driver, **options):
    where = address(url)
    where["username"] = where.pop("user", None)
    arguments = {"pymysql": {"ssl_disabled": True}}.get(driver, {})
    create = aio.create_async_engine if driver in ASYNC_DRIVERS else sqlalchemy.create_engine
    target = sqlalchemy.URL.create(f"{parse_url(url).kind}+{driver}", **where)
    engine = create(target, connect_args=arguments, **options)
    stack.push_async_callback(lambda: done(engine.dispose()))
    return engine


async def open_sqlalchemy(driver, form, stack, url, mode):
    engine = make_engine(stack, url, driver, isolation_level=mode)
    is_async = driver in ASYNC_DRIVERS
    maker = (aio.async_sessionmaker if is_async else orm.sessionmaker)(engine)
    if form == "scoped":
        connection = (aio.async_scoped_session if is_async else orm.scoped_session)(maker, int)
        stack.push_async_callback(lambda: done(connection.remove()))
    else:
        connection = await enter(stack, maker() if form == "session" else engine.connect())

    def run(sql):
        return connection.execute(sqlalchemy.text(sql))

    if mode == AUTOCOMMIT:
        ends = [partial(run, sql) for sql in ("BEGIN", "COMMIT", "ROLLBACK")]
        return Db(connection, run, partial(block, *ends))
    begin = partial(block, lambda: None, connection.commit, connection.rollback)
    return Db(connection, run, begin, connection.begin_nested)


def django_alias(stack, url, mode=AUTOCOMMIT):
    if not settings.configured:
        settings.configure(LOGGING_CONFIG=None)
        django.setup()
    kind = parse_url(url).kind
    entry = {name.upper(): value for name, value in address(url).items()}
    entry |= {
        "NAME": entry.pop("DATABASE"),
        "ENGINE": f"django.db.backends.{kind.replace('sqlite', 'sqlite3')}",
    }
    if mode != AUTOCOMMIT and kind == "postgresql":
        entry["OPTIONS"] = {"isolation_level": psycopg.IsolationLevel[mode.replace(" ", "_")]}
    elif mode != AUTOCOMMIT and kind == "mysql":
        entry["OPTIONS"] = {"isolation_level": mode}
    connections, alias = django.db.connections, secrets.token_hex(4)
    connections.settings[alias] = connections.configure_settings({"default": entry})["default"]
    stack.callback(connections.settings.pop, alias)
    return alias


def on_django(connection, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else []


async def open_django(is_async, stack, url, mode):
    alias = django_alias(stack, url, mode)
    connection = ConnectionProxy(django.db.connections, alias)
    if not is_async:
        stack.callback(connection.close)
        begin = partial(atomic, alias)
        return Db(connection, partial(on_django, connection), begin, begin)

    def begin_from_a_loop():
        manager = atomic(alias)
        leave = sync_to_async(manager.__exit__)
        return block(
            sync_to_async(manager.__enter__),
            partial(leave, None, None, None),
            partial(leave, Undo, Undo(), None),
        )

    await enter(stack, ThreadSensitiveContext())
    stack.push_async_callback(sync_to_async(lambda: connection.close()))
    run = partial(sync_to_async(on_django), connection)
    return Db(connection, run, begin_from_a_loop, begin_from_a_loop)


class Homemade:
    def __init__(self, connection):
        self._connection = connection

    def execute(self, sql, params):
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else []


class AsyncHomemade(Homemade):
    async def execute(self, sql, params):
        await asyncio.sleep(0)
        return super().execute(sql, params)


async def open_homemade(wrapper, stack, url, mode):
    db = await DRIVERS[parse_url(url).kind][0].opener(stack, url, mode)
    db.connection = wrapper(db.connection)
    return db


@dataclass
class Library:
    name: str
    opener: Callable
    is_async: bool = False
    module: str = ""
    is_slow: bool = False

    def __str__(self):
        return self.name

    @asynccontextmanager
    async def open(self, url, mode, **options):
        async with AsyncExitStack() as stack:
            db = await self.opener(stack, url, mode, **options)
            db.is_async = self.is_async
            yield db


DRIVERS = {
    "postgresql": [
        Library("psycopg", partial(open_psycopg, psycopg.Connection)),
        Library("psycopg async", partial(open_psycopg, psycopg.AsyncConnection), True),
        Library("psycopg2", open_psycopg2),
        Library("asyncpg", partial(open_asyncpg, False), True),
        Library("asyncpg pooled", partial(open_asyncpg, True), True),
    ],
    "mysql": [
        Library("pymysql", partial(open_mysql, "pymysql")),
        Library("mysqlclient", partial(open_mysql, "MySQLdb"), module="MySQLdb"),
        Library("aiomysql", partial(open_mysql, "aiomysql"), True),
        Library("asyncmy", partial(open_mysql, "asyncmy"), True),
    ],
    "sqlite": [
        Library("sqlite3", partial(open_sqlite, sqlite3)),
        Library("aiosqlite", partial(open_sqlite, aiosqlite), True),
    ],
}
SQLALCHEMY_DRIVERS = {
    "postgresql": ["psycopg", "psycopg2", "psycopg_async", "asyncpg"]
    + (["pg8000"] if find_spec("pg8000") else []),
    "mysql": ["pymysql", "mysqldb", "aiomysql", "asyncmy"],
    "sqlite": ["pysqlite", "aiosqlite"],
}


SQLALCHEMY_FORMS = ("connection", "session", "scoped")


def libraries(kind):
    """On a server, the fast tier has each SQLAlchemy driver and form, but not each pair."""
    under_django = "MySQLdb" if kind == "mysql" else ""
    return [
        *DRIVERS[kind],
        *[
            Library(
                f"sqlalchemy {driver} {form}",
                partial(open_sqlalchemy, driver, form),
                driver in ASYNC_DRIVERS,
                "MySQLdb" if driver == "mysqldb" else "",
                is_slow=kind != "sqlite" and form != fast_form,
            )
            for driver, fast_form in zip(SQLALCHEMY_DRIVERS[kind], cycle(SQLALCHEMY_FORMS))
            for form in SQLALCHEMY_FORMS
        ],
        Library("django", partial(open_django, False), False, under_django),
        Library("django async", partial(open_django, True), True, under_django),
        Library("homemade", partial(open_homemade, Homemade)),
        Library("homemade async", partial(open_homemade, AsyncHomemade), True),
    ]


def in_tiers(values):
    """Return the values as pytest's parameters, marking those whose `is_slow` is true."""
    return [
        pytest.param(each, marks=pytest.mark.slow if getattr(each, "is_slow", False) else ())
        for each in values
    ]


def on(kind, **values):
    """Run a class's tests on one kind of database, with each of `values` as a fixture."""

    def decorate(suite):
        for name, params in values.items():
            fixture = pytest.fixture(params=in_tiers(params), ids=str, name=name)
            setattr(suite, f"_{name}", fixture(lambda self, request: request.param))
        return pytest.mark.only(kind)(suite)

    return decorate


def driven(test):
    """Run a coroutine test, on an event loop if its `library` is async."""

    @wraps(test)
    def run(*args, library, **fixtures):
        needs(library.module)
        (asyncio.run if library.is_async else finish_now)(test(*args, library=library, **fixtures))

    return run


def styled(is_async, function):
    """A coroutine function as it is, or as a plain def with the same parameters."""
    if is_async:
        return function
    return wraps(function)(lambda *args, **kwargs: finish_now(function(*args, **kwargs)))


class Shop:
    """A database with Skiplock's tables and a ledger, as other sessions see it."""

    def __init__(self, url):
        self.url = url
        self.prefix = "skiplock." if parse_url(url).kind == "postgresql" else "skiplock_"
        self._connection = connect(url, autocommit=True)

    def sql(self, statement):
        return list(finish_now(on_cursor(self._connection, statement)))

    def ledger(self):
        return [entry for (entry,) in self.sql("SELECT entry FROM ledger ORDER BY entry")]

    def live(self):
        return [id for (id,) in self.sql(f"SELECT id FROM {self.prefix}job ORDER BY id")]

    def clear(self):
        for name in ("job", "history", "queue", "worker", "unique_key", "subscription", "manifest"):
            self.sql(f"DELETE FROM {self.prefix}{name}")
        self.sql("DELETE FROM ledger")


# The database refuses any job for the queue "refused".
_REFUSE = "ALTER TABLE {job} ADD CONSTRAINT refused CHECK (queue <> 'refused')"
_REFUSE_IN_SQLITE = """
    CREATE TRIGGER refused BEFORE INSERT ON {job} WHEN NEW.queue = 'refused'
    BEGIN SELECT RAISE(ABORT, 'refused'); END"""


@pytest.fixture(scope="session")
def shops(shared_server_url, tmp_path_factory):
    """One database of each kind, since making one takes longer than most of these tests."""
    with ExitStack() as stack:

        @cache
        def get(kind):
            if kind == "sqlite":
                url = f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/shop.db"
            else:
                url = stack.enter_context(fresh_database(shared_server_url(kind)))
            with closing(Skiplock(url)) as app:
                app.migrate()
            shop = Shop(url)
            stack.callback(shop._connection.close)
            shop.sql("CREATE TABLE ledger (entry INTEGER)")
            refuse = _REFUSE_IN_SQLITE if kind == "sqlite" else _REFUSE
            shop.sql(refuse.format(job=f"{shop.prefix}job"))
            return shop

        yield get


@pytest.fixture
def shop(shops, kind):
    shops(kind).clear()
    return shops(kind)


@pytest.fixture
def app(shop):
    with closing(Skiplock(shop.url)) as app:
        yield app
