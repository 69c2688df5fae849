"""Absurd: each task is a durable function of no-op steps."""

import asyncio

import absurdctl
import psycopg
import uvloop
from absurd_sdk import Absurd, AsyncAbsurd

new_event_loop = uvloop.new_event_loop


class Adapter:
    def __init__(self, url, seen, *, steps, clients=1, **worker):
        self.url, self.seen, self.steps = url, seen, steps
        self.clients, self.worker_options = clients, worker

    def install(self):
        with psycopg.connect(self.url) as connection:
            connection.execute(absurdctl.BUNDLED_SCHEMA_SQL)
            Absurd(connection).create_queue()

    def enqueue_many(self, texts):
        with psycopg.connect(self.url) as connection:
            app = Absurd(connection)
            for text in texts:
                app.spawn("function", text, queue="default")

    async def function(self, text, context):
        for n in range(self.steps):

            async def step(n=n):
                return n

            await context.step(f"step{n}", step)
        self.seen(text)

    async def work(self):
        # A client has one connection, which all of its tasks share.
        apps = [AsyncAbsurd(self.url) for _ in range(self.clients)]
        for app in apps:
            app.register_task("function")(self.function)
        await asyncio.gather(*(app.start_worker(**self.worker_options) for app in apps))
