"""Each job is a durable function of steps. With no steps, it is a plain job."""

from benchmarks.adapters import orders
from skiplock import Skiplock


class Adapter:
    def __init__(self, url, seen, *, steps, handler="async", typed=False, **worker):
        self.jobs = jobs = Skiplock(url)
        self.worker_options = worker
        order = orders.order()

        async def no_op(n: int) -> int:
            return n

        def plain_no_op(n: int) -> int:
            return n

        async def with_models(n: int, order: orders.Order) -> orders.Order:
            return order

        step = jobs.task(with_models if typed else no_op if handler == "async" else plain_no_op)
        more = [order] if typed else []

        async def function(text: str) -> None:
            for n in range(steps):
                await step.astep(n, *more)
            seen(text)

        def plain_function(text: str) -> None:
            for n in range(steps):
                step.step(n)
            seen(text)

        self.task = jobs.task(function if handler == "async" else plain_function, durable=steps > 0)

    def install(self):
        self.jobs.migrate()

    def enqueue_many(self, texts):
        self.jobs.enqueue_many(map(self.task.prepare, texts))

    def work(self):
        self.jobs.worker(**self.worker_options).run()
