"""SQLAlchemy sessions whose `get_bind` sends reads to a replica."""

import asyncio
from contextlib import suppress

import pytest
from sqlalchemy import Delete, Insert, Update, create_engine, event, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from skiplock import Retry, Transaction
from skiplock.db.transaction_sources import pool_of
from tests.support.libraries import Undo, sqlalchemy_url

RULES = {
    "by the flush": lambda session, clause: session._flushing,
    "by the statement": lambda session, clause: isinstance(clause, Insert | Update | Delete),
    "by updates and deletes": lambda session, clause: isinstance(clause, Update | Delete),
}
each_rule = pytest.mark.parametrize("rule", RULES)


@pytest.fixture
def routing(url):
    """Make a session class from the writer's engine. Its replica refuses every statement."""
    replica = create_engine(sqlalchemy_url(url))

    @event.listens_for(replica, "engine_connect")
    def refuse(connection):
        raise AssertionError("It went to the replica.")

    def make(writer, rule="by the statement"):
        class RoutingSession(Session):
            def get_bind(self, mapper=None, clause=None):
                return writer if RULES[rule](self, clause) else replica

        return RoutingSession

    yield make
    replica.dispose()


@pytest.fixture
def writer(url):
    yield (engine := create_engine(sqlalchemy_url(url)))
    engine.dispose()


@each_rule
def test_an_enqueue_joins_the_writers_transaction(jobs, routing, writer, rule):
    sessions = sessionmaker(class_=routing(writer, rule))
    with suppress(Undo), sessions.begin() as session:
        jobs.send("q", "undone", connection=session)
        raise Undo
    with sessions.begin() as session:
        jobs.send("q", "kept", connection=session)
        assert not session._flushing
    assert [job.data for job in jobs.where()] == ["kept"]


def test_a_transaction_completes_its_job_on_the_writer(jobs, routing, writer):
    sessions = sessionmaker(class_=routing(writer))

    @jobs.task(retry=Retry(attempts=1))
    def work(commits: bool, db=Transaction(sessions)) -> None:
        jobs.send("q", commits)
        if commits:
            db.commit()

    kept, refused = work.enqueue(False), work.enqueue(True)
    jobs.worker(queues=["default"]).run(until_idle=True)

    assert kept.get().state == "completed"
    assert "do not commit it" in refused.get().errors[0].message
    assert [job.data for job in jobs.where(queue="q")] == [False]
    assert pool_of(sessions()) == (writer.pool, 15)


def test_an_async_session_uses_the_writer_for_both(jobs, routing, url):
    writer = create_async_engine(sqlalchemy_url(url, is_async=True))
    sessions = async_sessionmaker(sync_session_class=routing(writer.sync_engine))

    @jobs.task(retry=Retry(attempts=1))
    async def work(db=Transaction(sessions)) -> None:
        await jobs.asend("q", "from the job")

    async def main():
        try:
            with suppress(Undo):
                async with sessions.begin() as session:
                    await jobs.asend("q", "undone", connection=session)
                    raise Undo
            async with sessions.begin() as session:
                await work.using(connection=session).aenqueue()
            await jobs.worker(queues=["default"]).arun(until_idle=True)
        finally:
            await writer.dispose()

    asyncio.run(main())
    assert [job.state for job in jobs.where(queue="default")] == ["completed"]
    assert [job.data for job in jobs.where(queue="q")] == ["from the job"]


def test_a_session_that_is_bound_to_a_connection_stays_in_its_transaction(jobs, writer):
    with writer.connect() as connection, Session(connection) as session:
        connection.execute(text("SELECT 1"))
        jobs.send("q", 1, connection=session)
        connection.rollback()
    assert jobs.where().count() == 0
