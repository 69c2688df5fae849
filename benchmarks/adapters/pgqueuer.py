"""pgqueuer on asyncpg and uvloop, as its own command line runs it."""

import asyncio
from contextlib import contextmanager

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.adapters import orders

new_event_loop = uvloop.new_event_loop


class Adapter:
    def __init__(self, url, seen, *, pool=None, sleep=0, sample=None, **run):
        self.sample = sample and orders.SAMPLES[sample]()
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
        if self.sample:
            texts = [self.sample.model_dump_json(by_alias=True)] * count
        await self.queries.enqueue(["task"] * count, [text.encode() for text in texts], [0] * count)

    async def work(self):
        manager, seen, sleep = QueueManager(self.queries), self.seen, self.sleep

        model, get_prices = type(self.sample), contextmanager(orders.get_prices)

        async def task(job):
            seen(job.payload)
            if sleep:
                await asyncio.sleep(sleep)

        async def typical(job):
            order = model.model_validate_json(job.payload)
            with get_prices() as prices:
                seen(order)
                orders.logger.info("Priced order %s", order.id)
                prices.with_tax(order.total())  # It has nowhere to store a result.

        manager.entrypoint("task")(typical if self.sample else task)
        await manager.run(**self.run)
