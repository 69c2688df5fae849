"""Procrastinate on its async psycopg connector and uvloop."""

import procrastinate
import uvloop

new_event_loop = uvloop.new_event_loop


class Adapter:
    def __init__(self, url, seen, **worker):
        self.app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
        self.worker = worker

        @self.app.task(name="task")
        async def task(text):
            seen(text)

        self.task = task

    async def connect(self):
        await self.app.open_async()

    async def install(self):
        await self.app.schema_manager.apply_schema_async()

    async def aenqueue(self, text):
        await self.task.defer_async(text=text)

    async def enqueue_many(self, texts):
        await self.task.batch_defer_async(*({"text": text} for text in texts))

    async def work(self):
        await self.app.run_worker_async(**self.worker)
