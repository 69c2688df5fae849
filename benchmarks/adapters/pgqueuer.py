"""pgqueuer on asyncpg and uvloop, as its own command line runs it."""

import asyncio

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

new_event_loop = uvloop.new_event_loop


class Adapter:
    def __init__(self, url, seen, *, pool=None, sleep=0, **run):
        self.url, self.seen, self.pool, self.sleep, self.run = url, seen, pool, sleep, run

    async def connect(self):
        if self.pool:
            pool = await asyncpg.create_pool(self.url, min_size=self.pool, max_size=self.pool)
            self.queries = Queries(AsyncpgPoolDriver(pool))
        else:
            self.queries = Queries(AsyncpgDriver(await asyncpg.connect(self.url)))

    async def install(self):
        await self.queries.install()

    async def aenqueue(self, text):
        await self.queries.enqueue("task", text.encode())

    async def enqueue_many(self, texts):
        count = len(texts)
        await self.queries.enqueue(["task"] * count, [text.encode() for text in texts], [0] * count)

    async def work(self):
        manager, seen, sleep = QueueManager(self.queries), self.seen, self.sleep

        @manager.entrypoint("task")
        async def task(job):
            seen(job.payload)
            if sleep:
                await asyncio.sleep(sleep)

        await manager.run(**self.run)
