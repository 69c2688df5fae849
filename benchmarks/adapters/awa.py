"""awa-pg, a Rust engine with Python handlers, on uvloop."""

import asyncio
from dataclasses import dataclass

import awa
import uvloop

new_event_loop = uvloop.new_event_loop


@dataclass
class Task:
    text: str


class Adapter:
    def __init__(self, url, seen, **queue):
        self.url, self.seen, self.queue = url, seen, queue

    async def connect(self):
        self.client, seen = awa.AsyncClient(self.url), self.seen

        @self.client.task(Task)
        async def task(job):
            seen(job.args.text)

    async def install(self):
        await self.client.migrate()
        # It moves to its faster storage only when a worker starts on an empty database.
        await self.client.start()
        await self.client.shutdown()

    async def aenqueue(self, text):
        await self.client.insert(Task(text))

    async def enqueue_many(self, texts):
        await self.client.enqueue_many_copy([Task(text) for text in texts])

    async def work(self):
        await self.client.start([{"name": "default", **self.queue}] if self.queue else None)
        await asyncio.Event().wait()
