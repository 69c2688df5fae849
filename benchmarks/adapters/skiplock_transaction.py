"""One INSERT in a transaction: as a job with a `Transaction`, and with no queue."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import sqlalchemy
from sqlalchemy.orm import Session, sessionmaker

from skiplock import Skiplock, Transaction

CONNECTIONS = 10
DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}
INSERT = sqlalchemy.text("INSERT INTO ledger (note) VALUES (:note)")


class Adapter:
    def __init__(self, url, seen, *, library):
        self.url, self.seen, self.library = url, seen, library
        self.jobs = Skiplock(url)
        address = sqlalchemy.make_url(url)
        self.kind = address.get_backend_name()
        # SQLite has one writer, so more connections would only wait for each other.
        self.connections = 1 if self.kind == "sqlite" else CONNECTIONS
        query = address.query if self.kind == "postgresql" else {}
        address = address.set(drivername=DRIVERS[self.kind], query=query)
        self.engine = sqlalchemy.create_engine(address, pool_size=self.connections, max_overflow=0)
        self.sessions, self.pool = sessionmaker(self.engine), None

        def with_session(text: str, session: Session = Transaction(self.sessions)) -> None:
            seen(text)
            session.execute(INSERT, {"note": text})

        async def with_pool(text: str, db: asyncpg.Connection = Transaction(lambda: self.pool)):
            seen(text)
            await db.execute("INSERT INTO ledger (note) VALUES ($1)", text)

        self.task = self.jobs.task(with_pool if library == "asyncpg" else with_session, name="task")

    async def connect(self):
        if self.library == "asyncpg":
            url = self.url.replace("&gssencmode=disable", "")
            self.pool = await asyncpg.create_pool(url, min_size=CONNECTIONS, max_size=CONNECTIONS)

    def install(self):
        self.jobs.migrate()
        with self.engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE ledger (note TEXT NOT NULL)")

    def enqueue_many(self, texts):
        self.jobs.enqueue_many(map(self.task.prepare, texts))

    async def work(self):
        await self.jobs.worker().arun()

    async def without_queue(self, texts):
        """Call the same function in the same transactions, on every connection at once."""
        texts = iter(texts)

        def with_session():
            for text in texts:
                with self.sessions.begin() as session:
                    self.task(text, session)

        async def with_pool():
            for text in texts:
                async with self.pool.acquire() as db, db.transaction():
                    await self.task(text, db)

        if self.pool:
            await asyncio.gather(*(with_pool() for _ in range(self.connections)))
            return
        with ThreadPoolExecutor(self.connections) as threads:
            for each in [threads.submit(with_session) for _ in range(self.connections)]:
                each.result()
