"""Transactions in a FastAPI application: those of its jobs, and those of its routes."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, HTTPException
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from starlette.testclient import TestClient

from skiplock import Job, JobFailed, Retry, Transaction, current_job
from skiplock.integrations.fastapi import SkiplockDep, WorkerDefinition, get_skiplock, install
from tests.support.libraries import address

WAIT = 30
DRIVERS = {
    "postgresql": ("psycopg", "asyncpg"),
    "mysql": ("pymysql", "aiomysql"),
    "sqlite": ("pysqlite", "aiosqlite"),
}


def sqlalchemy_url(url, kind, is_async):
    parts = address(url)
    parts["username"] = parts.pop("user", None)
    return make_url(f"{kind}+{DRIVERS[kind][is_async]}://").set(**parts)


class Shop:
    """An application whose route enqueues a job that writes to a ledger and enqueues a receipt."""

    def __init__(self, url, kind, source, is_async):
        self.url, self.engine_url = url, sqlalchemy_url(url, kind, is_async)
        self.uses_session, self.is_async = source == "session", is_async
        self.app = FastAPI(lifespan=self.lifespan)

        @self.app.post("/orders/{order}")
        def place(order: int, jobs: SkiplockDep):
            return jobs.send("charge", order).id

    @asynccontextmanager
    async def lifespan(self, app):
        if self.is_async:
            engine = create_async_engine(self.engine_url)
            yield {"sessions": async_sessionmaker(engine)}
            await engine.dispose()
        else:
            engine = create_engine(self.engine_url)
            yield {"sessions": sessionmaker(engine)}
            engine.dispose()

    def insert(self, order):
        statement = f"INSERT INTO ledger VALUES ({order})"
        return text(statement) if self.uses_session else statement

    @contextmanager
    def serving(self, after_writing, attempts=1):
        """Yield a function that places an order and returns the handle of its job."""

        def factory(app):
            jobs = get_skiplock(app)
            transaction = Transaction(app.state.sessions) if self.uses_session else Transaction()

            def blocking(job: Job[int], db=transaction) -> int:
                db.execute(self.insert(job.data))
                jobs.send("receipts", job.data)
                after_writing()
                return -job.data

            async def on_loop(job: Job[int], db=transaction) -> int:
                await db.execute(self.insert(job.data))
                await jobs.asend("receipts", job.data)
                await asyncio.to_thread(after_writing)
                return -job.data

            handler = on_loop if self.is_async else blocking
            return WorkerDefinition("charge", handler, retry=Retry(attempts, delay=0))

        install(self.app, self.url, workers=[factory])
        with TestClient(self.app) as client:
            yield lambda order: get_skiplock(self.app).handle(
                client.post(f"/orders/{order}").json()
            )


@pytest.fixture
def effects(jobs, sql):
    """A function that returns the committed ledger entries, and the committed receipts."""
    sql("CREATE TABLE ledger (entry INTEGER)")
    return lambda: (
        [entry for (entry,) in sql("SELECT entry FROM ledger ORDER BY entry")],
        [job.data for job in jobs.where(queue="receipts")],
    )


@pytest.fixture(params=["connection", "async connection", "session", "async session"])
def shop(request, url, kind):
    return Shop(url, kind, request.param.split()[-1], request.param.startswith("async"))


def test_a_handlers_writes_commit_with_its_job(shop, effects):
    written, may_return = threading.Event(), threading.Event()

    def wait():
        written.set()
        assert may_return.wait(WAIT)

    with shop.serving(wait) as place:
        handle = place(7)
        assert written.wait(WAIT)
        uncommitted = effects(), handle.get().state
        may_return.set()
        assert uncommitted == (([], []), "running")
        assert handle.result(WAIT) == -7
        assert effects() == ([7], [7])


def test_a_handler_that_raises_leaves_no_writes(shop, effects):
    def decline():
        raise OSError("declined")

    with shop.serving(decline) as place, pytest.raises(JobFailed, match="OSError: declined"):
        place(7).result(WAIT)
    assert effects() == ([], [])


def test_only_the_attempt_that_succeeds_commits(shop, effects):
    def decline_once():
        if current_job().attempt == 1:
            raise OSError

    with shop.serving(decline_once, attempts=2) as place:
        handle = place(7)
        assert handle.result(WAIT) == -7
        assert [error.type for error in handle.get().errors] == ["OSError"]
    assert effects() == ([7], [7])


def test_a_route_enqueues_in_the_transaction_of_its_request(url, kind, effects):
    app = FastAPI()
    sessions = sessionmaker(create_engine(sqlalchemy_url(url, kind, False), poolclass=NullPool))

    def session():
        with sessions.begin() as opened:
            yield opened

    @app.post("/orders/{order}")
    def place(order: int, jobs: SkiplockDep, db: Annotated[Session, Depends(session)]):
        db.execute(text(f"INSERT INTO ledger VALUES ({order})"))
        jobs.send("receipts", order, connection=db)
        if order < 0:
            raise HTTPException(422)

    install(app, url)
    with TestClient(app) as client:
        assert [client.post(f"/orders/{order}").status_code for order in (-1, 7)] == [422, 200]
    assert effects() == ([7], [7])


def test_a_route_sends_a_signal_in_the_transaction_of_its_request(jobs, url, kind):
    app, approved = FastAPI(), jobs.signal("approved", int)
    engine = create_async_engine(sqlalchemy_url(url, kind, True), poolclass=NullPool)

    @jobs.task(durable=True)
    async def wait() -> int:
        return await approved.areceive("order")

    async def session():
        async with async_sessionmaker(engine).begin() as opened:
            yield opened

    @app.post("/approvals/{cents}")
    async def approve(cents: int, db: Annotated[AsyncSession, Depends(session)]):
        await approved.asend("order", cents, connection=db)
        if cents < 0:
            raise HTTPException(422)

    install(app, jobs)
    with TestClient(app) as client:
        handle = wait.enqueue()
        assert [client.post(f"/approvals/{cents}").status_code for cents in (-1, 7)] == [422, 200]
        assert handle.result(WAIT) == 7
