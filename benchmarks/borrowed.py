"""An enqueue on the caller's connection, against a bare INSERT of the same row through it.

Run as `python -m benchmarks.borrowed`. Each is one transaction: the statement, then the commit.
"""

import asyncio
import inspect
import json
import sqlite3
import statistics
import time
from contextlib import asynccontextmanager, closing

import aiomysql
import asyncpg
import psycopg
import psycopg2
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from benchmarks.databases import Servers
from skiplock import Skiplock
from skiplock.db.url import parse_url
from tests.support.servers import connect

ROUNDS, EACH = 15, 300
TEXT = "x" * 100


def insert(kind, marks):
    table = "skiplock.job" if kind == "postgresql" else "skiplock_job"
    return f"INSERT INTO {table} (queue, task, payload, state) VALUES ({marks}, 'ready')"


def row():
    return "default", "noop", json.dumps({"text": TEXT})


@asynccontextmanager
async def dbapi(connection, kind):
    """Each of these gives the connection, a bare insert, and what ends the transaction."""
    sql = insert(kind, "?, ?, ?" if kind == "sqlite" else "%s, %s, %s")
    with closing(connection):
        yield connection, lambda: connection.cursor().execute(sql, row()), connection.commit


@asynccontextmanager
async def with_async_psycopg(url):
    sql = insert("postgresql", "%s, %s, %s")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        yield connection, lambda: connection.execute(sql, row()), connection.commit


@asynccontextmanager
async def with_asyncpg(url):
    sql = insert("postgresql", "$1, $2, $3")
    connection = await asyncpg.connect(url)
    await connection.execute("BEGIN")
    yield (
        connection,
        lambda: connection.execute(sql, *row()),
        lambda: connection.execute("COMMIT; BEGIN"),
    )
    await connection.close()


@asynccontextmanager
async def with_aiomysql(url):
    sql, params = insert("mysql", "%s, %s, %s"), parse_url(url).params
    where = {name: params[name] for name in ("host", "port", "user")}
    async with aiomysql.connect(**where, db=params["database"]) as connection:

        async def bare():
            async with connection.cursor() as cursor:
                await cursor.execute(sql, row())

        yield connection, bare, connection.commit


@asynccontextmanager
async def with_session(url, driver):
    url = url.replace("postgresql:", f"postgresql+{driver}:")
    sql = sqlalchemy.text(insert("postgresql", ":a, :b, :c"))
    engine = (create_async_engine if driver == "asyncpg" else sqlalchemy.create_engine)(url)
    session = (AsyncSession if driver == "asyncpg" else Session)(engine)
    yield (
        session,
        lambda: session.execute(sql, dict(zip("abc", row(), strict=True))),
        session.commit,
    )
    await finish(session.close())
    await finish(engine.dispose())


LIBRARIES = [
    ("psycopg", "postgresql", lambda url: dbapi(psycopg.connect(url), "postgresql")),
    ("psycopg, async", "postgresql", with_async_psycopg),
    ("psycopg2", "postgresql", lambda url: dbapi(psycopg2.connect(url), "postgresql")),
    ("asyncpg", "postgresql", with_asyncpg),
    ("SQLAlchemy Session", "postgresql", lambda url: with_session(url, "psycopg")),
    ("SQLAlchemy AsyncSession", "postgresql", lambda url: with_session(url, "asyncpg")),
    ("PyMySQL", "mysql", lambda url: dbapi(connect(url), "mysql")),
    ("aiomysql", "mysql", with_aiomysql),
    ("sqlite3", "sqlite", lambda url: dbapi(sqlite3.connect(url[len("sqlite:///") :]), "sqlite")),
]


async def finish(result):
    return await result if inspect.isawaitable(result) else result


async def microseconds(action, commit):
    began = time.perf_counter()
    for _ in range(EACH):
        await finish(action())
        await finish(commit())
    return (time.perf_counter() - began) / EACH * 1e6


async def compare(url, opened):
    jobs = Skiplock(url)
    jobs.migrate()

    @jobs.task
    def noop(text: str) -> None: ...

    async with opened as (connection, bare, commit):
        is_async = inspect.isawaitable(first := commit())
        await finish(first)

        def ours():
            task = noop.using(connection=connection)
            return task.aenqueue(TEXT) if is_async else task.enqueue(TEXT)

        times = [[await microseconds(each, commit) for each in (bare, ours)] for _ in range(ROUNDS)]
    jobs.close()
    return [statistics.median(column) for column in zip(*times, strict=True)]


async def main():
    print("| Library | Bare INSERT, µs | Enqueue, µs | Ratio |\n|---|--:|--:|--:|")
    with Servers(postgresql=None, mysql=None) as servers:
        for name, kind, opener in LIBRARIES:
            with servers.fresh(kind) as database:
                bare, ours = await compare(database.url, opener(database.url))
            print(f"| {name} | {bare:.0f} | {ours:.0f} | {ours / bare:.2f}x |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
